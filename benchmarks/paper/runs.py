"""Train variants of the `office_home` preset, several at once, and keep each one's result as a line of JSON."""

import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Callback, seed_everything

import cross_learning
from benchmarks.speed_timing import as_the_command, new_trainer
from cross_learning.core.factories import arguments_of
from cross_learning.errors import TrainingError
from cross_learning.presets import presets
from datamodules import DomainFolderDataModule

PRESET = yaml.safe_load(presets()["office_home"].read_text(encoding="utf-8"))
Result = dict[str, Any]


@dataclass
class Run:
    """A model's class and arguments, and how it is trained. With `validate` it never sees a test image."""

    kind: str
    options: dict[str, Any]
    epochs: int
    seed: int = 0
    validate: bool = False
    data: dict[str, Any] = field(default_factory=lambda: dict(PRESET["data"]["init_args"]))


def from_preset(kind: str, **changes: Any) -> dict[str, Any]:
    """The preset's options that a class takes."""
    taken = arguments_of(getattr(cross_learning, kind))
    return {name: value for name, value in PRESET["model"]["init_args"].items() if name in taken} | changes


class _Curves(Callback):
    """Keeps each epoch's scores, and prints a line for the first epoch and every tenth."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.epochs: list[dict[str, float]] = []

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        wanted = r"train/loss|(train|val)/accuracy|(multiplier|distance)/.*"
        self.epochs.append(
            {k: round(float(v), 4) for k, v in trainer.callback_metrics.items() if re.fullmatch(wanted, k)}
        )
        if (done := len(self.epochs)) == 1 or done % 10 == 0:
            accuracy = self.epochs[-1]["train/accuracy"]
            print(f"{self.name}: epoch {done} of {trainer.max_epochs}, training accuracy {accuracy:.1%}", flush=True)


def _train(name: str, run: Run, root: Path) -> Result:
    as_the_command()
    torch.set_num_threads(1)
    started, curves = time.monotonic(), _Curves(name)
    data = DomainFolderDataModule(root, **run.data | ({"val_fraction": 0.2} if run.validate else {}))
    seed_everything(run.seed, verbose=False)
    model = getattr(cross_learning, run.kind)(**run.options, collapse_patience=0)  # a collapse is a result too
    trainer, result = new_trainer(run.epochs, curves, num_sanity_val_steps=0), {"domains": data.spec["domains"]}
    try:
        trainer.fit(model, data)
    except TrainingError as error:
        return result | {"error": str(error), "curves": curves.epochs}
    if model.central is None:  # how far apart the separate networks end, which places the parametric grid
        weights = torch.stack([torch.cat([p.flatten() for p in task.parameters()]) for task in model.tasks.groups()])
        result["spread"] = (weights - weights.mean(0)).norm(dim=1).tolist()
    if not run.validate:
        batches = trainer.predict(model, data)
        rows = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
        order = rows["indices"].argsort()
        hits = (rows["outputs"].argmax(1) == rows["targets"])[order]
        result["hits"] = [
            "".join(map(str, hits[rows["domains"][order] == d].int().tolist())) for d in range(len(result["domains"]))
        ]
    return result | {"curves": curves.epochs, "seconds": round(time.monotonic() - started)}


@dataclass
class Runner:
    """Runs whose results are in the file are not done again. The last three fields override every run's."""

    root: Path
    file: Path
    jobs: int
    options: dict[str, Any]
    data: dict[str, Any]
    epochs: int | None

    def count_domains(self) -> int:
        """It also fills the cache of decoded images, which the runs then share."""
        return len(DomainFolderDataModule(self.root, **PRESET["data"]["init_args"] | self.data).spec["domains"])

    def results(self, runs: dict[Any, Run]) -> dict[Any, Result]:
        """Each run's result, by the same keys."""
        for run in runs.values():
            run.options, run.data = run.options | self.options, run.data | self.data
            run.epochs = self.epochs or run.epochs
        lines = self.file.read_text(encoding="utf-8").splitlines() if self.file.exists() else []
        done = [json.loads(line) for line in lines]
        due = {name: run for name, run in runs.items() if not any(old["run"] == asdict(run) for old in done)}
        with ProcessPoolExecutor(self.jobs, multiprocessing.get_context("spawn")) as pool:
            started = {pool.submit(_train, str(name), run, self.root): name for name, run in due.items()}
            for future in as_completed(started):
                done.append(result := future.result() | {"run": asdict(due[started[future]])})
                with self.file.open("a", encoding="utf-8") as file:
                    print(json.dumps(result), file=file)
                print(f"Finished {started[future]}: {result.get('error') or str(result['seconds']) + ' s'}", flush=True)
        return {name: next(old for old in done if old["run"] == asdict(run)) for name, run in runs.items()}
