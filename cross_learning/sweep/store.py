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

from cross_learning.errors import UsageError, require
from cross_learning.files import replacing, write_json, write_text
from cross_learning.sweep.plan import Candidate, Plan
from cross_learning.training.checkpoints import read_checkpoint

FORMAT = 1
Lock = AbstractContextManager[Any]
_DAMAGE = (ValueError, TypeError, KeyError, EOFError, FileNotFoundError, zipfile.BadZipFile, zlib.error)


def _options(settings: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Every option by its dotted name, as JSON gives it back."""
    options = {"methods": list(plan.models), **settings}
    sections = {name: options.pop(name) for name in ("data", "trainer")}
    sections |= {name: {"class": model["class_path"], **model["init_args"]} for name, model in plan.models.items()}
    options |= {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    return json.loads(json.dumps(options | {"lrs": plan.lrs}))


class Store:
    """Shards share it through the file system. Files are written atomically, and a run with a result is finished."""

    def __init__(self, folder: Path, locked: Callable[[Path, float], Lock] = FileLock) -> None:
        """`locked` holds the lock of a path, given how many seconds to wait for it, or -1 for ever."""
        self.folder, self._locked = folder, locked
        self.plan = Plan({}, {}, 0)
        self.settings: dict[str, Any] = {}
        self.data: dict[str, Any] = {}

    def lock(self) -> Lock:
        """Held while the plan or the report is written."""
        return self._locked(self.folder / ".lock", -1)

    def claim(self, candidate: Candidate, seed: int, wait: bool) -> Lock:
        """Held while a run trains. Without `wait`, it raises `filelock.Timeout` if another process has it."""
        return self._locked(self.run_dir(candidate, seed) / ".lock", -1 if wait else 0)

    def load(self) -> None:
        """Read the stored plan."""
        file = self.folder / "sweep.json"
        require(file.is_file(), f"{self.folder} holds no sweep. Check --output.")
        try:
            stored = json.loads(file.read_bytes())
            if known := stored["format"] <= FORMAT:
                self.plan, self.settings, self.data = Plan(**stored["plan"]), stored["settings"], stored["data"]
        except _DAMAGE as error:
            raise UsageError(
                f"{file} is damaged. Delete it and repeat the sweep with the same options; finished runs are kept."
            ) from error
        require(known, f"{file} is from a newer release. Upgrade cross-learning.")

    def join(self, plan: Plan, settings: dict[str, Any], data: dict[str, Any]) -> None:
        """Start a sweep, or check that this is the one already there. Only the number of seeds may grow."""
        if (self.folder / "sweep.json").exists():
            self.load()
            stored, given = _options(self.settings, self.plan), _options(settings, plan)
            for name, value in stored.items():  # options that only one side has belong to another release
                require(
                    given.get(name, value) == value,
                    f"{self.folder} holds another sweep: {name} was {value} and is {given.get(name)}. Repeat its "
                    "options, or change --output.",
                )
            self.plan.seeds = max(self.plan.seeds, plan.seeds)
        else:
            self.plan, self.settings, self.data = plan, settings, data
        self.save()

    def save(self) -> None:
        """Write the plan."""
        stored = {"format": FORMAT, "plan": dataclasses.asdict(self.plan), "settings": self.settings, "data": self.data}
        write_text(self.folder / "sweep.json", json.dumps(stored, indent=2))

    def run_dir(self, candidate: Candidate, seed: int) -> Path:
        """A run's folder."""
        return self.folder / "runs" / candidate.run_name(seed)

    def checkpoint(self, candidate: Candidate, seed: int = 0) -> Path:
        """Where a run's checkpoint is, if it has been kept."""
        return self.run_dir(candidate, seed) / "checkpoints" / "last.ckpt"

    def has_checkpoint(self, candidate: Candidate, seed: int = 0) -> bool:
        """Whether a run's checkpoint is there and whole."""
        try:
            return bool(read_checkpoint(self.checkpoint(candidate, seed)))
        except UsageError:
            return False

    def result(self, candidate: Candidate, seed: int) -> dict[str, Any]:
        """A run's `status`, with its `metrics` and `history` or its `error`. A run with a damaged file is missing."""
        file = self.run_dir(candidate, seed) / "result.json"
        if not file.exists():
            return {"status": "missing"}
        try:
            result = json.loads(file.read_bytes())
            if result["status"] == "done":
                file = file.with_name("test.npz")
                self.test_rows(candidate, seed)
        except _DAMAGE:
            return {"status": "missing", "error": f"{file} is damaged."}
        return result

    def test_rows(self, candidate: Candidate, seed: int) -> dict[str, np.ndarray]:
        """A finished run's outcome for each test sample."""
        with (self.run_dir(candidate, seed) / "test.npz").open("rb") as file, np.load(file) as rows:
            return dict(rows)

    def record(self, candidate: Candidate, seed: int, result: dict[str, Any], rows: Any = None) -> None:
        """Store a run's result."""
        if rows is not None:
            with replacing(self.run_dir(candidate, seed) / "test.npz") as file:
                np.savez_compressed(file, **rows)
        write_json(self.run_dir(candidate, seed) / "result.json", result)
