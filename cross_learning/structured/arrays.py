"""Check a caller's options and arrays, and refuse a problem that memory cannot hold before allocating it."""

import math
import os
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from cross_learning.errors import require

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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


def free_memory(device: torch.device) -> int | None:
    """Bytes that can still be allocated, or None where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return None
    limits = [
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        _read_number("/proc/meminfo", "MemAvailable:", 1024),
    ]
    return min(limit for limit in [*limits, *_room_in_cgroups()] if limit is not None)


def _room_in_cgroups() -> Iterator[int]:
    """A container or a SLURM job is killed at the limit of its cgroup or any above it, whatever the host has free."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    own = {controllers: path.lstrip("/") for _, controllers, path in (line.split(":", 2) for line in lines)}
    for controller, limit, used in (("", "memory.max", "anon "), ("memory", "memory.limit_in_bytes", "total_rss ")):
        group = Path(own.get(controller, ""))
        for folder in (_CGROUPS / controller / level for level in (group, *group.parents)):
            if (allowed := _read_number(folder / limit)) is not None:
                yield allowed - (_read_number(folder / "memory.stat", used) or 0)


def _read_number(path: str | Path, prefix: str = "", unit: int = 1) -> int | None:
    try:
        line = next(line for line in Path(path).read_text().splitlines() if line.startswith(prefix))
        return unit * int(line.removeprefix(prefix).split()[0])
    except (OSError, StopIteration, ValueError):
        return None
