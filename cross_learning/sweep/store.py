"""A sweep's folder: sweep.json, and under runs/ a folder for each run."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from cross_learning import migrate
from cross_learning.core.scores import Rows
from cross_learning.errors import UsageError, require
from cross_learning.files import replacing, write_json, write_text
from cross_learning.sweep.plan import Candidate, Plan, Trial
from cross_learning.training.checkpoints import read_checkpoint

FORMAT = 2
"""Format 1 has no folds and no validation rows, and recommends the best score whatever its lead."""
Lock = AbstractContextManager[Any]
DAMAGE = (ValueError, TypeError, KeyError, EOFError, FileNotFoundError, zipfile.BadZipFile, zlib.error)


def _options(settings: dict[str, Any], plan: Plan, read: Callable[[dict], dict] = dict) -> dict[str, Any]:
    """Every option by its dotted name, as JSON gives it back."""
    options = {"methods": list(plan.models), **settings}
    sections = {name: options.pop(name) for name in ("data", "trainer")}
    sections |= {name: {"class": own["class_path"], **read(own["init_args"])} for name, own in plan.models.items()}
    options |= {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    return json.loads(json.dumps(options | {"lrs": plan.lrs}))


class Store:
    """Shards share it through the file system. Files are written atomically, and a run with a result is finished."""

    def __init__(self, folder: Path, locked: Callable[[Path, float], Lock] = FileLock) -> None:
        """`locked` holds the lock of a path, given how many seconds to wait for it, or -1 for ever."""
        self.folder, self._locked = folder, locked
        self.plan, self.format = Plan({}, {}, 0), FORMAT
        self.settings: dict[str, Any] = {}
        self.data: dict[str, Any] = {}

    def lock(self) -> Lock:
        """Held while the plan or the report is written."""
        return self._locked(self.folder / ".lock", -1)

    def claim(self, candidate: Candidate, trial: Trial, wait: bool) -> Lock:
        """Held while a run trains. Without `wait`, it raises `filelock.Timeout` if another process has it."""
        return self._locked(self.run_dir(candidate, trial) / ".lock", -1 if wait else 0)

    def claim_file(self, file: Path, wait: bool) -> Lock:
        """The same for a file that several runs share."""
        return self._locked(file.with_suffix(".lock"), -1 if wait else 0)

    def load(self) -> None:
        """Read the stored plan."""
        file = self.folder / "sweep.json"
        require(file.is_file(), f"{self.folder} holds no sweep. Check --output.")
        try:
            stored = migrate.options(json.loads(file.read_bytes()))
            if known := stored["format"] <= FORMAT:
                self.plan, self.settings, self.data = Plan(**stored["plan"]), stored["settings"], stored["data"]
                self.format = stored["format"]
        except DAMAGE as error:
            raise UsageError(
                f"{file} is damaged. Delete it and repeat the sweep with the same options; finished runs are kept."
            ) from error
        require(known, f"{file} is from a newer release. Upgrade cross-learning.")

    def join(self, plan: Plan, settings: dict[str, Any], data: dict[str, Any], folds_given: bool) -> None:
        """Start a sweep, or check that this is the one already there. Only seeds may be added, and folds if asked."""
        if (self.folder / "sweep.json").exists():
            self.load()
            stored, given = _options(self.settings, self.plan), _options(settings, plan)
            as_earlier = _options(settings, plan, migrate.with_earlier_adapters)
            for name, value in stored.items():  # options that only one side has belong to another release
                require(
                    value in (given.get(name, value), as_earlier.get(name, value)),
                    f"{self.folder} holds another sweep: {name} was {value} and is {given.get(name)}. Repeat its "
                    "options, or change --output.",
                )
            self.plan.seeds = max(self.plan.seeds, plan.seeds)
            if folds_given and plan.folds != self.plan.folds:
                require(
                    not self.plan.folds,
                    f"{self.folder} holds another sweep: folds was {self.plan.folds} and is {plan.folds}. Leave "
                    "--folds out, or change --output.",
                )
                self.plan.folds, self.format = plan.folds, FORMAT
        else:
            self.plan, self.settings, self.data = plan, settings, data
        self.save()

    def save(self) -> None:
        """Write the plan."""
        plan = {name: value for name, value in dataclasses.asdict(self.plan).items() if value or name != "folds"}
        stored = {"format": self.format, "plan": plan, "settings": self.settings, "data": self.data}
        write_text(self.folder / "sweep.json", json.dumps(stored, indent=2))

    def run_dir(self, candidate: Candidate, trial: Trial) -> Path:
        """A run's folder."""
        return self.folder / "runs" / candidate.run_name(trial)

    def checkpoint(self, candidate: Candidate, trial: Trial = 0) -> Path:
        """Where a run's checkpoint is, if it has been kept."""
        return self.run_dir(candidate, trial) / "checkpoints" / "last.ckpt"

    def has_checkpoint(self, candidate: Candidate, trial: Trial = 0) -> bool:
        """Whether a run's checkpoint is there and whole."""
        try:
            return bool(read_checkpoint(self.checkpoint(candidate, trial)))
        except UsageError:
            return False

    def result(self, candidate: Candidate, trial: Trial) -> dict[str, Any]:
        """A run's `status`, with its `metrics` and `history` or its `error`. A run with a damaged file is missing."""
        file = self.run_dir(candidate, trial) / "result.json"
        if not file.exists():
            return {"status": "missing"}
        try:
            result = json.loads(file.read_bytes())
            if result["status"] == "done":
                file = file.with_name("test.npz")
                self.rows(candidate, trial)
        except DAMAGE:
            return {"status": "missing", "error": f"{file} is damaged."}
        return result

    def rows(self, candidate: Candidate, trial: Trial, stage: str = "test") -> Rows:
        """A finished run's outcome for each sample of test or val. The names of the latter start with val/."""
        with (self.run_dir(candidate, trial) / "test.npz").open("rb") as file, np.load(file) as stored:
            rows = dict(stored)
        return {name.removeprefix("val/"): rows[name] for name in rows if name.startswith("val/") == (stage == "val")}

    def record(self, candidate: Candidate, trial: Trial, result: dict[str, Any], rows: Any = None) -> None:
        """Store a run's result."""
        if rows is not None:
            with replacing(self.run_dir(candidate, trial) / "test.npz") as file:
                np.savez_compressed(file, **rows)
        write_json(self.run_dir(candidate, trial) / "result.json", result)
