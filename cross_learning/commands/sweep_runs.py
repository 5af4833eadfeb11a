"""Train and score the runs of a sweep."""

import copy
import gc
import math
import shutil
import time
from typing import Any

import numpy as np
from lightning.pytorch import seed_everything

from cross_learning.commands.options import Options, instantiate
from cross_learning.commands.runs import StoreTrainerSettings, run_logger
from cross_learning.errors import UsageError
from cross_learning.experiments.intervals import totals_of
from cross_learning.experiments.plan import EXTREMES, Candidate, grid_below
from cross_learning.experiments.store import Store
from cross_learning.modules.metrics import recalls, summarize
from cross_learning.modules.stored import load
from cross_learning.saving import RunCheckpoints, save_checkpoint


class Runner:
    """Seed k adds k to the training seed and to the data's `draw`, so every method sees the same samples."""

    def __init__(self, options: Options, store: Store, data: Any) -> None:
        self._options, self._store, self._data = options, store, (0, data)

    def _data_for(self, seed: int) -> Any:
        if self._data[0] != seed:
            section = copy.deepcopy(self._options.settings["data"])
            if "draw" in section["init_args"]:
                section["init_args"]["draw"] += seed
            self._data = (seed, instantiate(section))
        return self._data[1]

    def run(self, candidate: Candidate, seed: int, again: bool = False) -> None:
        """Do a run unless it is finished. A failure is recorded, and is tried again by the next start."""
        if self._store.result(candidate, seed)["status"] == "done" and not again:
            return
        started = time.monotonic()
        try:
            result, rows = self._train(candidate, seed)
            scores = (
                f"  {key} {result['metrics'][key]:.4f}"
                for key in [f"val/{self._store.data['metric']}"]
                if key in result["metrics"]
            )
            note = "".join(scores)
        except Exception as error:  # whatever one run does, the others go on
            result, rows = {"status": "failed", "error": " ".join(str(error).split()) or repr(error)}, None
            note = f"  failed: {result['error']}"
            shutil.rmtree(self._store.checkpoint(candidate, seed).parent, ignore_errors=True)
        self._data[1].trainer = None
        gc.collect()  # a trainer and its module refer to each other, and may hold much of a GPU
        seconds = round(time.monotonic() - started, 1)
        self._store.record(candidate, seed, result | {"seconds": seconds}, rows)
        print(f"{candidate} seed {seed}  {seconds:g} s{note}", flush=True)

    def _train(self, candidate: Candidate, seed: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings, folder = self._options.settings, self._store.run_dir(candidate, seed)
        checkpoint, data = self._store.checkpoint(candidate, seed), self._data_for(seed)
        seed_everything(int(settings["seed_everything"]) + seed, verbose=False)
        model = instantiate(self._store.plan.model(candidate))
        callbacks = [StoreTrainerSettings(settings), RunCheckpoints(run_dir=folder, every_epoch=False)]
        trainer = self._options.make_trainer(callbacks, [run_logger(folder)], **self.trainer_overrides(settings))
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
        if seed == 0:
            save_checkpoint(trainer, checkpoint)
        else:
            shutil.rmtree(checkpoint.parent, ignore_errors=True)
        model.to(trainer.strategy.root_device)
        scores = dict(model.history[-1])
        for stage in ("val", "test"):
            if rows := model.score_samples(data, getattr(data, f"{stage}_dataloader")()):
                totals = totals_of(rows, model.spec)
                found = summarize(totals, model.spec)
                if "central/loss" in totals and model.central_trained:
                    found |= summarize(totals, model.spec, "central/")
                if stage == "test" and model.spec.get("classes"):
                    found |= recalls(totals, model.spec["classes"])
                scores |= {f"{stage}/{name}": value for name, value in found.items()}
        for logger in trainer.loggers:
            logger.log_metrics({k: v for k, v in scores.items() if k.startswith("test/")}, step=model.position[0] - 1)
            logger.finalize("success")
        metrics = {name: value for name, value in scores.items() if math.isfinite(value)}
        kept = {
            name: values
            for name, values in rows.items()
            if name in ("domains", "targets", "correct", "squared", "absolute")
        }
        return {"status": "done", "metrics": metrics, "history": model.history}, kept

    @staticmethod
    def trainer_overrides(settings: dict[str, Any]) -> dict[str, Any]:
        """A sweep's runs take one device each, and print one line each."""
        devices = settings["trainer"]["devices"]
        return {
            "devices": 1 if devices == "auto" else devices,
            "enable_progress_bar": False,
            "enable_checkpointing": True,
        }

    def derive_epsilons(self) -> None:
        """Fill in each missing grid from the distance between the trained extremes, as that method measures it."""
        store = self._store
        extremes: dict[str, Any] = {}
        for method in [method for method, grid in store.plan.epsilons.items() if not grid]:
            for name in EXTREMES if not extremes else ():
                lrs = sorted(store.plan.lrs[name])
                candidate = Candidate(name, None, lrs[len(lrs) // 2])
                self.run(candidate, 0, again=not store.checkpoint(candidate).exists())
                if failure := store.result(candidate, 0).get("error"):
                    raise UsageError(f"The {name} run failed, and the grid of epsilon depends on it: {failure}")
                extremes[name] = load(store.checkpoint(candidate))
            data, device = (
                self._data_for(0),
                self._options.make_trainer(**self.trainer_overrides(self._options.settings)).strategy.root_device,
            )
            model = instantiate(store.plan.model(Candidate(method, 1.0, store.plan.lrs[method][0])))
            model.build(data.spec)
            model.attach(data, device)
            try:
                model.take_weights(tasks_from=extremes["agnostic"], central_from=extremes["consensus"])
            except UsageError as error:
                raise UsageError(f"{method} has another network than the extremes. Give its --epsilons.") from error
            distance = float(model.to(device).measure_distances(data).mean())
            store.plan.epsilons[method] = grid_below(distance)
            store.save()
            print(f"{method}: the extremes are {distance:.3g} apart; epsilon takes {store.plan.epsilons[method]}")
