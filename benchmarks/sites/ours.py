"""Our side, through the command as a user runs it, but inside this process so that no import is timed."""

import contextlib
import functools
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.sites.case import Case

_AUTO = ["--model.method", "auto", "--trainer.max_epochs", "60", "--trainer.check_val_every_n_epoch", "5"]
FLAGS = {"ours": [], "pooled": [*_AUTO, "--model.epsilon", "0"], "unconstrained": [*_AUTO, "--model.epsilon", "inf"]}
"""What each variant adds to a bare `fit`. All three have the same members, schedule and mix."""
VARIANTS = ("ours", "pooled", "separate", "unconstrained")


def _command(log: Path, *args: object) -> float:
    """Run a command with its output in `log`, and return its CPU seconds."""
    import torch  # late, so that a run of the peers alone does without it

    from cross_learning import cli

    torch.set_num_threads(1)
    with log.open("a", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        start = time.process_time()
        try:
            cli.main([str(arg) for arg in args])
        except SystemExit as error:
            if error.code == 130:
                raise KeyboardInterrupt from None
            raise RuntimeError(f"{args[0]} exited with {error.code}. Its output is in {log}.") from None
        return time.process_time() - start


@dataclass(frozen=True)
class Run:
    """A run in `folder / name`. The folder also holds the files that the commands read and write."""

    folder: Path
    name: str = "fit"

    @property
    def checkpoint(self) -> Path:
        return self.folder / self.name / "checkpoints" / "last.ckpt"

    @property
    def _log(self) -> Path:
        return self.folder / "output.txt"

    def _table(self, rows: pd.DataFrame, role: str) -> Path:
        path = self.folder / f"{self.name}-{role}.csv"
        rows.to_csv(path, index=False)
        return path

    def fit(self, case: Case, variant: str) -> float:
        """Start afresh, since a resumed run would report only part of its time. Return the CPU seconds."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        known = case.rows[case.rows["task"].isin(case.side("train")["task"])]
        return _command(
            self._log,
            *("fit", "--data.root", self._table(known, "rows"), "--data.domain", "task", "--data.target", "target"),
            *("--data.task", "classification" if case.classes else "regression", "--data.split", "split"),
            *("--trainer.default_root_dir", self.folder, "--name", self.name, *FLAGS[variant]),
        )

    def adapt(self, rows: pd.DataFrame, name: str) -> tuple["Run", float]:
        """A new run that also serves the sites of `rows`, and the CPU seconds."""
        adapted = Run(self.folder, name)
        seconds = _command(
            self._log,
            *("adapt", "--ckpt_path", self.checkpoint, "--data.root", adapted._table(rows, "rows")),
            *("--name", name, "--trainer.default_root_dir", self.folder),
        )
        return adapted, seconds

    def test(self) -> float:
        return _command(self._log, "test", "--ckpt_path", self.checkpoint)

    def predicted(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, float]:
        """The table that `predict` writes, and the CPU seconds."""
        inputs = self._table(rows.drop(columns=["target", "split"]), "inputs")
        output = self.folder / f"{self.name}-predictions.csv"
        seconds = _command(
            self._log,
            *("predict", "--ckpt_path", self.checkpoint, "--inputs", inputs, "--output", output),
            *("--unknown_domains", "central"),
        )
        table = pd.read_csv(output)
        if len(table) != len(rows):
            raise ValueError(f"{output} has {len(table)} rows for {len(rows)} inputs.")
        return table, seconds

    def predict(self, case: Case, rows: pd.DataFrame) -> tuple[np.ndarray, float]:
        """Predictions as `Case.losses` takes them, and the CPU seconds."""
        table, seconds = self.predicted(rows)
        if not case.classes:
            return (table["label"].to_numpy(float) - case.mean) / case.scale, seconds
        probabilities = table.reindex(columns=[f"probability/{name}" for name in case.classes], fill_value=0.0)
        if not np.allclose(probabilities.sum(axis=1), 1, atol=1e-3):
            raise ValueError(f"The probabilities of the classes {case.classes} in {self.folder} do not add up to 1.")
        return probabilities.to_numpy(float), seconds

    def predict_held_out(self, case: Case) -> tuple[np.ndarray, np.ndarray, float]:
        """Predictions for the validation rows and for the test rows, and the CPU seconds."""
        val = case.side("val")
        predictions, seconds = self.predict(case, pd.concat([val, case.side("test")]))
        return predictions[: len(val)], predictions[len(val) :], seconds


@functools.cache
def warm_up(work: Path) -> None:
    """Fit and predict once on a toy table, since the first commands of a process import much of what they use."""
    x = np.linspace(0, 1, 60)
    sides = np.repeat(["train", "val", "test"], [40, 10, 10])
    case = Case.of(pd.DataFrame({"task": ["a", "b"] * 30, "x": x, "target": x**2, "split": sides}), False)
    run = Run(work / "runs" / f"warm_up-{os.getpid()}")
    run.fit(case, "ours")
    run.predict_held_out(case)
    shutil.rmtree(run.folder)
