"""Boosted trees as tensors, so that a checkpoint holds no pickle and an export needs no tree library."""

import functools

import torch
from torch import Tensor

from cross_learning.core.sites.layer import Fitted

_TREES_AT_ONCE = 256


class Forest(Fitted):
    """Several members' trees, all complete and of one depth. Node i has the children 2i + 1 and 2i + 2.

    Attributes:
        columns, thresholds: (trees, members, inner nodes). A row goes right if its value is above the threshold.
        leaves: (trees, members, leaves, outputs).
    """

    columns: Tensor
    thresholds: Tensor
    leaves: Tensor

    def __init__(self, members: int, outputs: int) -> None:
        columns = torch.zeros(1, members, 1, dtype=torch.int32)
        super().__init__(columns=columns, thresholds=columns.float(), leaves=torch.zeros(1, members, 2, outputs))

    def forward(self, values: Tensor, member: int | None = None) -> Tensor:
        """From (rows, columns) to each member's sum over its trees, or one's: (members, rows, outputs)."""
        buffers = [part if member is None else part[:, member, None] for part in self.buffers()]
        parts = zip(*(part.split(_TREES_AT_ONCE // part.shape[1]) for part in buffers), strict=True)
        return functools.reduce(torch.add, (_walk(values, *part) for part in parts))


def _walk(values: Tensor, columns: Tensor, thresholds: Tensor, leaves: Tensor) -> Tensor:
    trees, members, inner = columns.shape
    count = values.shape[0]
    columns, thresholds = (part.reshape(1, -1, inner).expand(count, -1, -1) for part in (columns.long(), thresholds))
    nodes = torch.zeros_like(columns[..., :1])
    for _ in range(inner.bit_length()):
        tested = values.gather(1, columns.gather(2, nodes)[..., 0])[..., None]
        nodes = 2 * nodes + 1 + (tested > thresholds.gather(2, nodes))
    first = torch.arange(trees * members, device=values.device) * (inner + 1) - inner
    found = leaves.flatten(0, 2).index_select(0, (nodes[..., 0] + first).flatten())
    return found.view(count, trees, members, leaves.shape[3]).sum(1).transpose(0, 1)
