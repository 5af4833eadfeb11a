"""What the Lightning module asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cross_learning.structured.predictor import Predictor
from cross_learning.structured.sparse import SparseMatrix

Batch = Mapping[str, Any]


class Ranker(ABC):
    """Fits, lists and scores under one objective. `options` are the module's hyper-parameters."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.predictor: Predictor | None = None
        self.path: list[dict[str, float]] = []
        """The settings that were validated."""
        self.chosen: dict[str, float] = {}

    @property
    def chooses_regularization(self) -> bool:
        given = self.options["regularization"]
        return given is None or (isinstance(given, list | tuple) and len(given) > 1)

    @abstractmethod
    def check_size(self, size: Mapping[str, int], device: torch.device) -> None:
        """Refuse a fit that would be too large, from the counts of `RatingsDataModule.fit_size`."""

    @abstractmethod
    def fit(self, batch: Batch, device: torch.device, progress: Callable[[dict[str, float]], None]) -> None:
        """Calls `progress` with each point of the path."""

    @abstractmethod
    def scores(self, known: SparseMatrix, times: SparseMatrix | None) -> Tensor:
        """A score for each user and item. Higher is better."""

    @abstractmethod
    def metrics(self, known: SparseMatrix, times: SparseMatrix | None, held_out: SparseMatrix) -> dict[str, Tensor]:
        """Each user's figures, NaN for one who cannot be scored."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a checkpoint needs beside the predictor."""

    @abstractmethod
    def load(self, state: Mapping[str, Any]) -> None: ...


def sparse_in(batch: Batch, name: str, device: torch.device | str = "cpu") -> Any:
    """One of a batch's matrices, or None if it is not there."""
    return SparseMatrix.from_scipy(batch[name], device) if name in batch else None
