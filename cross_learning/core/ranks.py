"""Sums and rows over all ranks of a job. In one process they change nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of every rank's tensor."""
    if dist.is_initialized():
        dist.all_reduce(tensor := tensor.contiguous().clone())
    return tensor


def rows_of_all_ranks(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join every rank's batches of per-row values. A rank has no batch only if none has."""
    if dist.is_initialized() and parts:
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, parts)
        parts = [part for own in by_rank for part in own]
    return {name: torch.cat([part[name] for part in parts]) for name in (parts[0] if parts else ())}
