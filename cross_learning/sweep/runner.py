"""Train and score the runs of a sweep."""

import copy
import gc
import math
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from filelock import Timeout
from lightning.pytorch import Trainer, seed_everything

from cross_learning.core.factories import instantiate
from cross_learning.core.metrics import SummedMetric
from cross_learning.errors import TrainingError, UsageError
from cross_learning.sweep.plan import EXTREMES, Candidate, grid_below
from cross_learning.sweep.store import Store
from cross_learning.training.callbacks import RunCheckpoints, StoreTrainerSettings, save_checkpoint
from cross_learning.training.checkpoints import load
from cross_learning.training.dashboard import naming_events, run_logger
from cross_learning.training.evaluation import Scoreboard


class Runner:
    """Seed k adds k to the training seed and to the data's `draw`, so every method sees the same samples."""

    def __init__(self, settings: dict[str, Any], make_trainer: Callable[..., Trainer], store: Store, data: Any) -> None:
        self._settings, self._make_trainer, self._store = settings, make_trainer, store
        self._data, self._data_seed = data, 0

    def _data_for(self, seed: int) -> Any:
        if self._data_seed != seed:
            section = copy.deepcopy(self._settings["data"])
            if "draw" in section["init_args"]:
                section["init_args"]["draw"] += seed
            self._data, self._data_seed = instantiate(section), seed
        return self._data

    def run_all(self, runs: Sequence[tuple[Candidate, int]]) -> None:
        """Do these runs. One that another process is doing comes last, and is taken over if that does not finish it."""
        taken = []
        for run in runs:
            try:
                self.run(*run, wait=False)
            except Timeout:
                taken.append(run)
        if taken:
            print(f"Waiting for {len(taken)} run(s) that another process has started.", flush=True)
        for run in taken:
            self.run(*run)

    def run(self, candidate: Candidate, seed: int, wait: bool = True) -> None:
        """Do a run unless it is finished. A failure is recorded, and is tried again by the next start."""
        with self._store.claim(candidate, seed, wait):
            stored = self._store.result(candidate, seed)
            if stored["status"] == "missing" and "error" in stored:
                print(f"{stored['error']} Its run is done again.")
            if stored["status"] != "done":
                self._store.record(candidate, seed, *self._attempt(candidate, seed))

    def restore_checkpoint(self, candidate: Candidate) -> str:
        """Train a finished first seed again if its checkpoint is gone. Return the error if that fails."""
        with self._store.claim(candidate, 0, wait=True):
            if self._store.has_checkpoint(candidate):
                return ""
            result, rows = self._attempt(candidate, 0)
            if result["status"] == "done":  # or else the earlier result stands
                self._store.record(candidate, 0, result, rows)
            return result.get("error", "")

    def _attempt(self, candidate: Candidate, seed: int) -> tuple[dict[str, Any], dict[str, np.ndarray] | None]:
        started = time.monotonic()
        try:
            with naming_events(self._store.run_dir(candidate, seed)):
                result, rows = self._train(candidate, seed)
            tag = f"val/{self._store.data['metric']}"
            note = f"  {tag} {result['metrics'][tag]:.4f}" if tag in result["metrics"] else ""
        except Exception as error:  # whatever one run does, the others go on
            result, rows = {"status": "failed", "error": " ".join(str(error).split()) or repr(error)}, None
            result["crashed"] = not isinstance(error, TrainingError)  # a collapse is a finding about the setting
            note = f"  failed: {result['error']}"
            if not isinstance(error, OSError):  # after which the run can go on from its checkpoint
                shutil.rmtree(self._store.checkpoint(candidate, seed).parent, ignore_errors=True)
        self._data.trainer = None
        gc.collect()  # a trainer and its module refer to each other, and may hold much of a GPU
        seconds = round(time.monotonic() - started, 1)
        print(f"{candidate} seed {seed}  {seconds:g} s{note}", flush=True)
        return result | {"seconds": seconds}, rows

    def _train(self, candidate: Candidate, seed: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings, folder = self._settings, self._store.run_dir(candidate, seed)
        checkpoint, data = self._store.checkpoint(candidate, seed), self._data_for(seed)
        seed_everything(int(settings["seed_everything"]) + seed, verbose=False)
        model = instantiate(self._store.plan.model(candidate))
        callbacks = [StoreTrainerSettings(settings), RunCheckpoints(run_dir=folder, every_epoch=False)]
        trainer = self._make_trainer(callbacks, [run_logger(folder)])
        resumed = checkpoint if self._store.has_checkpoint(candidate, seed) else None
        trainer.fit(model, datamodule=data, ckpt_path=resumed, weights_only=True)
        if seed == 0:
            save_checkpoint(trainer, checkpoint)
        else:
            shutil.rmtree(checkpoint.parent, ignore_errors=True)
        model.to(trainer.strategy.root_device)
        scores = dict(model.history[-1])
        for stage in ("val", "test"):
            board = Scoreboard(model, model.reported_metrics(), keep_rows=True)
            board.add_all(data, getattr(data, f"{stage}_dataloader")())
            scores |= board.scores(stage, distances=False, recalls=stage == "test") | board.by_domain(stage)
        for logger in trainer.loggers:
            logger.log_metrics({k: v for k, v in scores.items() if k.startswith("test/")}, step=model.position[0] - 1)
            logger.finalize("success")
        metrics = {name: value for name, value in scores.items() if math.isfinite(value)}
        assert board.tally is not None
        rows = {name: values for name, values in board.tally.rows().items() if not name.startswith("central/")}
        if isinstance(model.selection_metric, SummedMetric):
            rows.pop("predictions", None)
        return {"status": "done", "metrics": metrics, "history": model.history}, rows

    def _trained_extreme(self, name: str) -> Any:
        """The first seed's model of consensus or agnostic, at its middle learning rate."""
        candidate = Candidate(name, None, statistics.median_high(self._store.plan.lrs[name]))
        self.run(candidate, 0)
        if failure := self._store.result(candidate, 0).get("error") or self.restore_checkpoint(candidate):
            raise TrainingError(f"The {name} run failed, and the grid of epsilon depends on it: {failure}")
        return load(self._store.checkpoint(candidate))

    def derive_epsilons(self) -> None:
        """Fill in each missing grid from the distance between the trained extremes, as that method measures it."""
        store = self._store
        without_grid = [method for method, grid in store.plan.epsilons.items() if not grid]
        extremes = {name: self._trained_extreme(name) for name in EXTREMES} if without_grid else {}
        for method in without_grid:
            data, device = self._data_for(0), self._make_trainer().strategy.root_device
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
