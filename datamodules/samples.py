"""What a reader hands to the split and the loaders."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from datamodules.errors import DataError, some

STAGES = ("train", "val", "test")
STAGE_NAMES = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
FREE = -1
"""In `Samples.stages`: the split decides."""
Chunks = Iterator[tuple[list[str], list[str] | None, torch.Tensor]]
"""Inputs to predict: their names, their domains if the source states them, and their values."""


def fingerprints(items: Iterable[str | bytes]) -> np.ndarray:
    """Hash each item to 64 bits, the same in every process."""
    sha256 = hashlib.sha256
    digests = [
        sha256(item.encode(errors="surrogatepass") if isinstance(item, str) else item).digest() for item in items
    ]
    return np.frombuffer(b"".join(digests), dtype="<i8")[::4].copy()


@dataclass
class Samples:
    """A data set before its split. Every array has one entry per sample."""

    domain_names: list[str]
    class_names: list[str] | None  # None for numbers and label sets
    domains: np.ndarray
    targets: np.ndarray  # class indices, or floats of shape (samples, outputs); for label sets 0, 1 and NaN for unknown
    inputs: Any  # gives an array, a tensor or a dict of tensors when indexed by an array
    keys: np.ndarray  # fingerprints of names; with the seed, they alone decide the split
    contents: np.ndarray  # fingerprints of contents; equal ones stay on one side of the split
    groups: np.ndarray | None = None  # equal ones stay on one side too
    stages: np.ndarray | None = None  # an index into STAGES where the data states one, else FREE
    problems: list[str] = field(default_factory=list)
    label_names: list[str] | None = None  # for label sets
    split_by_number: bool = False  # the split knows the classes by their numbers, so that naming them does not move it
    class_keys: list[str] | None = None  # or by these, in place of their names
    times: np.ndarray | None = None  # where given, the latest samples are held out in place of drawn ones
    weights: np.ndarray | None = None  # how much each sample counts in training
    places: np.ndarray | None = None  # a model's number for each of the data's own classes or labels
    absent_label: float = np.nan  # the target for a model's label that the data lacks

    def as_served(self, targets: np.ndarray) -> np.ndarray:
        """Targets of shape (samples, values) in the data's own numbering, as `targets` holds them."""
        if self.class_names is not None:
            numbers = targets[:, 0].astype(np.int64)
            return numbers if self.places is None else self.places[numbers]
        if self.label_names is None or self.places is None:
            return targets.astype(self.targets.dtype)
        served = np.full((len(targets), len(self.label_names)), self.absent_label, dtype=np.float32)
        served[:, self.places] = targets
        return served

    @property
    def kind(self) -> str:
        """What the targets are."""
        return target_kind({"classes": self.class_names, "labels": self.label_names})

    def check_trainable(self, counts: np.ndarray) -> None:
        """Refuse what no new model can be built for, given each domain's number of training samples."""
        if self.class_names is not None and len(self.class_names) < 2:
            raise DataError(f"The data has only the class {some(self.class_names)}. Give it two or more.")
        if self.label_names == []:
            raise DataError("No sample has a label. Give some of them one.")
        if empty := [self.domain_names[i] for i in np.flatnonzero(counts == 0)]:
            raise DataError(f"No training samples are left in the domain {some(empty)}. Add some, or remove it.")


def target_kind(spec: dict[str, Any]) -> str:
    """What a spec's targets are, in the words of a message."""
    if spec.get("labels") is not None:
        return "label sets"
    return "classes" if spec.get("classes") else "numbers"
