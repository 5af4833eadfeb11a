"""Sums and rows over all ranks of a job. In one process they change nothing."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cross_learning.errors import UsageError

_several = False


class _RefusedOnAllRanks(UsageError):
    pass


def work_together(ranks: int) -> None:
    """Say how many ranks share the run. With one, a process group is the caller's own, and is left alone."""
    global _several
    _several = ranks > 1


def are_several() -> bool:
    """Whether other ranks share the run."""
    return _several


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of every rank's tensor."""
    if _several:
        dist.all_reduce(tensor := tensor.contiguous().clone())
    return tensor


def own_share() -> slice:
    """This rank's share of rows that every rank has."""
    return slice(dist.get_rank(), None, dist.get_world_size()) if _several else slice(None)


def of_all_ranks(value: Any) -> list[Any]:
    """Every rank's object."""
    by_rank = [value] * (dist.get_world_size() if _several else 1)
    if _several:
        dist.all_gather_object(by_rank, value)
    for rank, error in enumerate(by_rank):
        if isinstance(error, UsageError):
            raise _RefusedOnAllRanks(
                error if all(str(own) == str(error) for own in by_rank) else f"Rank {rank}: {error}"
            )
    return by_rank


@contextlib.contextmanager
def refusing_together() -> Iterator[None]:
    """Raise any rank's `UsageError` on all of them. Within this, ranks may meet only in `of_all_ranks`."""
    try:
        yield
    except UsageError as error:
        if _several and not isinstance(error, _RefusedOnAllRanks):
            of_all_ranks(UsageError(str(error)))
        raise
    of_all_ranks(None)


def rows_of_all_ranks(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join every rank's batches of per-row values."""
    parts = [part for own in of_all_ranks(parts) for part in own]
    return {name: torch.cat([part[name] for part in parts]) for name in (parts[0] if parts else ())}
