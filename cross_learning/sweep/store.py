"""A sweep's folder: sweep.json, and under runs/ a folder for each run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock

from cross_learning.errors import require
from cross_learning.files import replacing, write_json, write_text
from cross_learning.sweep.plan import Candidate, Plan

FORMAT = 1


def _options(settings: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Every option by its dotted name, as JSON gives it back."""
    options = {"methods": list(plan.models), **settings}
    sections = {name: options.pop(name) for name in ("data", "trainer")}
    sections |= {name: {"class": model["class_path"], **model["init_args"]} for name, model in plan.models.items()}
    options |= {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    return json.loads(json.dumps(options | {"lrs": plan.lrs}))


class Store:
    """Shards share it through the file system. Files are written atomically, and a run with a result is finished."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = Plan({}, {}, 0)
        self.settings: dict[str, Any] = {}
        self.data: dict[str, Any] = {}

    def lock(self) -> BaseFileLock:
        """Held while the plan or the report is written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".lock")

    def load(self) -> None:
        """Read the stored plan."""
        file = self.folder / "sweep.json"
        require(file.is_file(), f"{self.folder} holds no sweep. Check --output.")
        stored = json.loads(file.read_bytes())
        require(stored["format"] <= FORMAT, f"{file} is from a newer release. Upgrade cross-learning.")
        self.plan, self.settings, self.data = Plan(**stored["plan"]), stored["settings"], stored["data"]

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

    def result(self, candidate: Candidate, seed: int) -> dict[str, Any]:
        """A run's `status`, with its `metrics` and `history` or its `error`."""
        file = self.run_dir(candidate, seed) / "result.json"
        return json.loads(file.read_bytes()) if file.exists() else {"status": "missing"}

    def test_rows(self, candidate: Candidate, seed: int) -> dict[str, np.ndarray]:
        """A finished run's outcome for each test sample."""
        with np.load(self.run_dir(candidate, seed) / "test.npz") as rows:
            return dict(rows)

    def record(self, candidate: Candidate, seed: int, result: dict[str, Any], rows: Any = None) -> None:
        """Store a run's result."""
        if rows is not None:
            with replacing(self.run_dir(candidate, seed) / "test.npz") as file:
                np.savez_compressed(file, **rows)
        write_json(self.run_dir(candidate, seed) / "result.json", result)
