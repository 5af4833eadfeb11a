"""Where a job keeps its result."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]
Results = dict[str, dict[int, dict[str, Result]]]
"""By set, split and method."""


def write(path: Path, text: str) -> None:
    """The file is either whole or absent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


@dataclass(frozen=True)
class Job:
    """One method on one case. `split` is a seed or a fold's number."""

    data: Path
    work: Path
    part: str
    name: str
    split: int
    method: str

    def __str__(self) -> str:
        return f"{self.part} {self.name} {self.split} {self.method}"

    @property
    def result_file(self) -> Path:
        return self.work / "results" / self.part / f"{self.name}-{self.split}-{self.method}.json"

    def save(self, result: Result) -> None:
        """Refuses numbers that are not finite."""
        names = {"set": self.name, "split": self.split, "method": self.method}
        write(self.result_file, json.dumps(names | result, allow_nan=False))


def read_results(work: Path, part: str) -> Results:
    results: Results = {}
    for path in sorted((work / "results" / part).glob("*.json")):
        result = json.loads(path.read_text(encoding="utf-8"))
        results.setdefault(result["set"], {}).setdefault(result["split"], {})[result["method"]] = result
    return results
