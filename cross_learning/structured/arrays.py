"""Check a caller's options and arrays, and refuse a problem that memory cannot hold before allocating it."""

import math
from numbers import Real
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from cross_learning.errors import require
from cross_learning.memory import free_memory


def check_choice(name: str, value: Any, literal: Any) -> None:
    """Refuse a value that a Literal type does not list."""
    choices = get_args(literal)
    require(value in choices, f"`{name}` is {value!r}: choose {' or '.join(map(repr, choices))}.")


def check_positive(name: str, value: Any) -> None:
    valid = isinstance(value, Real) and 0 < float(value) < math.inf
    require(valid, f"{name} is {value!r}: set `{name}` to a finite number above 0.")


def as_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.detach().cpu().numpy()
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


def as_matrix(values: Any, name: str, device: torch.device | str = "cpu", missing: bool = False) -> Tensor:
    """A float64 matrix, which may share memory with `values`. NaN is accepted only with `missing`."""
    if not isinstance(values, Tensor):
        try:
            values = torch.from_numpy(np.require(as_numpy(values), np.float64, ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers ({error})") from None
    matrix = values.detach().to(device, torch.float64)
    if matrix.ndim != 2 or not matrix.numel():
        raise ValueError(f"{name} must be a matrix with one row per sample, but its shape is {tuple(matrix.shape)}")
    bad = matrix.isinf() if missing else ~matrix.isfinite()
    if bad.any():
        row, column = bad.nonzero()[0].tolist()
        remedy = "mark a missing value with NaN" if missing else "remove or impute it"
        raise ValueError(f"{name}[{row}, {column}] is {float(matrix[row, column])}: {remedy}")
    return matrix


def require_memory(numbers: int, device: torch.device | str, what: str, remedy: str) -> None:
    """Raise MemoryError unless that many float64 numbers fit on the device."""
    needed, free = 8 * numbers, free_memory(torch.device(device))
    if free is not None and needed > free:
        raise MemoryError(f"{what} needs {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free: {remedy}")
