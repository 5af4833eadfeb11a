"""Distances between two networks' outputs. Each maps two (rows, outputs) tensors to one value per row."""

from collections.abc import Callable

import torch
from torch import Tensor

Distance = Callable[[Tensor, Tensor], Tensor]


def l1(a: Tensor, b: Tensor) -> Tensor:
    """|softmax(a) - softmax(b)|_1, from 0 to 2."""
    return (a.softmax(-1) - b.softmax(-1)).abs().sum(-1)


def l2(a: Tensor, b: Tensor) -> Tensor:
    """|softmax(a) - softmax(b)|_2, from 0 to the root of 2."""
    return torch.linalg.vector_norm(a.softmax(-1) - b.softmax(-1), dim=-1)


def l2_squared(a: Tensor, b: Tensor) -> Tensor:
    """|softmax(a) - softmax(b)|_2 squared, from 0 to 2. Unlike a norm's, its gradient fades as the two agree."""
    return (a.softmax(-1) - b.softmax(-1)).square().sum(-1)


def kl(a: Tensor, b: Tensor) -> Tensor:
    """(KL(p, q) + KL(q, p)) / 2 for p = softmax(a) and q = softmax(b). It keeps its gradient when p and q saturate."""
    log_p, log_q = a.log_softmax(-1), b.log_softmax(-1)
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1) / 2


def logits(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared difference of the logits, each less its mean over the classes, which softmax ignores."""
    difference = a - b
    return (difference - difference.mean(-1, keepdim=True)).square().mean(-1)


def squared(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared difference of the raw outputs."""
    return (a - b).square().mean(-1)


def absolute(a: Tensor, b: Tensor) -> Tensor:
    """The mean absolute difference of the raw outputs."""
    return (a - b).abs().mean(-1)


FOR_CLASSES: dict[str, Distance] = {"kl": kl, "l1": l1, "l2": l2, "l2_squared": l2_squared, "logits": logits}
DISTANCES: dict[str, Distance] = {**FOR_CLASSES, "squared": squared, "absolute": absolute}
