"""Train and score the runs of a sweep."""

import contextlib
import gc
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from filelock import Timeout
from lightning.pytorch import Trainer

from cross_learning import fitting
from cross_learning.core.factories import instantiate
from cross_learning.core.metrics import SummedMetric
from cross_learning.core.scores import Rows
from cross_learning.errors import TrainingError, UsageError
from cross_learning.sweep.plan import EXTREMES, REFIT, Candidate, Fold, Trial, describe_trial, grid_below
from cross_learning.sweep.store import Store
from cross_learning.sweep.warm_starts import WarmStart, shared_file
from cross_learning.training.callbacks import RunCheckpoints, save_checkpoint
from cross_learning.training.checkpoints import load
from cross_learning.training.dashboard import naming_events
from cross_learning.training.evaluation import Scoreboard
from cross_learning.training.feeds import Batch

Result = dict[str, Any]


class Runner:
    """Seed k adds k to the training seed and to the data's `draw`, so every method sees the same samples.

    Fold k adds k to the training seed alone. `start` names this start of the sweep, and is the same in all its jobs.
    """

    def __init__(
        self, settings: dict[str, Any], make_trainer: Callable[..., Trainer], store: Store, data: Any, start: str
    ) -> None:
        self._settings, self._make_trainer, self._store, self._start = settings, make_trainer, store, start
        self._data, self._data_of = data, (0, False)

    def data_for(self, trial: Trial, validate: bool = False) -> Any:
        """A trial's datamodule. With `validate`, a fold keeps some of its training samples for validation."""
        wanted: Any = (trial, validate and isinstance(trial, Fold))
        if self._data_of != wanted:
            options = dict((section := self._settings["data"])["init_args"])
            if trial == REFIT:
                options["train_on_val"] = True
            elif isinstance(trial, int) and "draw" in options:
                options["draw"] += trial
            self._data, self._data_of = instantiate(section | {"init_args": options}), wanted
            if isinstance(trial, Fold):
                self._data.use_fold(trial.index, self._store.plan.folds, validate)
        return self._data

    def run_all(self, runs: Sequence[tuple[Candidate, Trial]], wait: bool = True) -> None:
        """Do these runs. One comes last if another process is training it, or the warm start that it shares.

        With `wait`, a run that the other process does not finish is taken over.
        """
        for await_warm_start in (False, True):
            runs = [run for run in runs if not self.run(*run, wait=False, await_warm_start=await_warm_start)]
        if taken := [run for run in runs if wait and not self._is_settled(self._store.result(*run))]:
            print(f"Waiting for {len(taken)} run(s) that another process has started.", flush=True)
        for run in taken:
            self.run(*run)

    def _is_settled(self, result: Result) -> bool:
        return result["status"] == "done" or result.get("start") == self._start

    def run(self, candidate: Candidate, trial: Trial, wait: bool = True, await_warm_start: bool = True) -> bool:
        """Do a run unless it is finished, and say whether it was free. The next start tries a failed one again."""
        store, file, warm_start = self._store, shared_file(self._store, candidate, trial), None
        with contextlib.suppress(Timeout), store.claim(candidate, trial, wait), contextlib.ExitStack() as held:
            if not self._is_settled(stored := store.result(candidate, trial)):
                if file is not None and not store.has_checkpoint(candidate, trial):
                    held.enter_context(store.claim_file(file, await_warm_start))
                    warm_start = WarmStart(file, release=held.close)
                if stored["status"] == "missing" and "error" in stored:
                    print(f"{stored['error']} Its run is done again.")
                store.record(candidate, trial, *self._attempt(candidate, trial, warm_start))
            return True
        return False

    def keep_checkpoint(self, candidate: Candidate, trial: Trial = 0) -> str:
        """Train a run unless it is finished and still has its checkpoint. Return the error if that fails."""
        with self._store.claim(candidate, trial, wait=True):
            done = self._store.result(candidate, trial)["status"] == "done"
            if done and self._store.has_checkpoint(candidate, trial):
                return ""
            result, rows = self._attempt(candidate, trial)
            if result["status"] == "done" or not done:  # or else the earlier result stands
                self._store.record(candidate, trial, result, rows)
            return result.get("error", "")

    def _attempt(self, candidate: Candidate, trial: Trial, warm: WarmStart | None = None) -> tuple[Result, Rows | None]:
        gc.collect()  # the last run's trainer and module refer to each other, and may hold much of a GPU
        started = time.monotonic()
        try:
            with naming_events(self._store.run_dir(candidate, trial)):
                result, rows = self._train(candidate, trial, warm)
            tag = f"val/{self._store.data['metric']}"
            note = f"  {tag} {result['metrics'][tag]:.4f}" if tag in result["metrics"] else ""
        except Exception as error:  # whatever one run does, the others go on
            result, rows = {"status": "failed", "error": " ".join(str(error).split()) or repr(error)}, None
            result["crashed"] = not isinstance(error, TrainingError)  # a collapse is a finding about the setting
            result["start"] = self._start
            note = f"  failed: {result['error']}"
            if not isinstance(error, OSError):  # after which the run can go on from its checkpoint
                shutil.rmtree(self._store.checkpoint(candidate, trial).parent, ignore_errors=True)
        self._data.trainer = None
        seconds = round(time.monotonic() - started, 1)
        print(f"{candidate} {describe_trial(trial)}  {seconds:g} s{note}\n", end="", flush=True)  # one write a line
        return result | {"seconds": seconds}, rows

    def uses_validation(self, candidate: Candidate) -> bool:
        """Whether a candidate's training depends on validation samples."""
        return instantiate(self._store.plan.model(candidate)).method_for(self._data.spec).uses_validation

    def _train(self, candidate: Candidate, trial: Trial, warm_start: WarmStart | None) -> tuple[Result, Rows]:
        settings, folder = self._settings, self._store.run_dir(candidate, trial)
        checkpoint, is_fold = self._store.checkpoint(candidate, trial), isinstance(trial, Fold)
        offset = trial.index if isinstance(trial, Fold) else trial if isinstance(trial, int) else 0
        section = self._store.plan.model(candidate)
        data = self.data_for(trial, validate=is_fold and self.uses_validation(candidate))
        callbacks = [RunCheckpoints(run_dir=folder, every_epoch=False), *filter(None, [warm_start])]
        if warm_start is not None:
            warm_start.hand_over(section, checkpoint)
            gc.collect()  # the networks that it has built
        settings = settings | {"model": section, "seed_everything": int(settings["seed_everything"]) + offset}
        resumed = checkpoint if self._store.has_checkpoint(candidate, trial) else None
        model = fitting.make_model(settings)
        trainer = fitting.fit(settings, model, data, self._make_trainer, callbacks, folder, resumed)
        if trial in (0, REFIT):
            save_checkpoint(trainer, checkpoint)
        else:
            shutil.rmtree(checkpoint.parent, ignore_errors=True)
        model.to(trainer.strategy.root_device)
        scores, rows = dict(model.history[-1]), Rows()
        loaders = {"val": data.test_dataloader()} if is_fold else {"val": data.val_dataloader()}  # see `use_fold`
        for stage, loader in (loaders if is_fold else loaders | {"test": data.test_dataloader()}).items():
            own_scores, own_rows = _score(model, data, loader, stage)
            scores |= own_scores
            rows |= {name if stage == "test" else f"val/{name}": values for name, values in own_rows.items()}
        for logger in trainer.loggers:
            final = {tag: value for tag, value in scores.items() if tag.startswith("val/" if is_fold else "test/")}
            logger.log_metrics(final, step=model.position[0] - 1)
            logger.finalize("success")
        metrics = {name: value for name, value in scores.items() if math.isfinite(value)}
        return {"status": "done", "metrics": metrics, "history": model.history}, rows

    def _extreme(self, name: str) -> Candidate:
        """Consensus or agnostic, at its middle learning rate."""
        return Candidate(name, None, statistics.median_high(self._store.plan.lrs[name]))

    def run_before_grid(self, sharded: bool) -> None:
        """Do the runs that a missing grid needs, and others of the first seed while another process is at those."""
        plan, extremes = self._store.plan, [(self._extreme(name), 0) for name in EXTREMES]
        if not all(plan.epsilons.values()):
            self.run_all(extremes, wait=False)
            for candidate in [] if sharded else plan.candidates():
                if not all(self._is_settled(self._store.result(*run)) for run in extremes):
                    self.run_all([(candidate, 0)], wait=False)

    def _trained_extreme(self, name: str) -> Any:
        """Its first seed's model."""
        candidate = self._extreme(name)
        self.run(candidate, 0)
        if failure := self._store.result(candidate, 0).get("error") or self.keep_checkpoint(candidate):
            raise TrainingError(f"The {name} run failed, and the grid of epsilon depends on it: {failure}")
        return load(self._store.checkpoint(candidate))

    def derive_epsilons(self) -> None:
        """Fill in each missing grid from the distance between the trained extremes, as that method measures it."""
        store = self._store
        without_grid = [method for method, grid in store.plan.epsilons.items() if not grid]
        extremes = {name: self._trained_extreme(name) for name in EXTREMES} if without_grid else {}
        for method in without_grid:
            data, device = self.data_for(0), self._make_trainer().strategy.root_device
            section = store.plan.model(Candidate(method, 1.0, store.plan.lrs[method][0]))
            section["init_args"]["task_networks"] = None  # copies, which can hold the agnostic networks
            model = instantiate(section)
            model.build(data.spec)
            model.attach(data, device)
            try:
                model.take_weights(tasks_from=extremes["agnostic"], central_from=extremes["consensus"])
                distance = float(model.to(device).measure_distances(data).mean())
            except UsageError as error:
                raise UsageError(f"No grid for {method} follows from the extremes. Give its --epsilons.") from error
            store.plan.epsilons[method] = grid_below(distance)
            store.save()
            print(f"{method}: the extremes are {distance:.3g} apart; epsilon takes {store.plan.epsilons[method]}")


def _score(model: Any, data: Any, loader: Iterable[Batch], stage: str) -> tuple[dict[str, float], Rows]:
    """A stage's scores by tag, and each sample's outcome with its index and its group."""
    indices = []

    def noting_indices() -> Iterator[Batch]:
        for batch in loader:
            indices.append(batch["indices"][batch["weights"] > 0])
            yield batch

    board = Scoreboard(model, model.reported_metrics(), keep_rows=True).add_all(data, noting_indices())
    if board.tally is None:
        return {}, {}
    rows = {name: values for name, values in board.tally.rows().items() if not name.startswith("central/")}
    if isinstance(model.selection_metric, SummedMetric):
        rows.pop("predictions", None)
    rows["indices"] = torch.cat(indices).numpy()
    rows["groups"] = data.sample_groups()[rows["indices"]]
    return board.scores(stage, distances=False, recalls=stage == "test") | board.by_domain(stage), rows
