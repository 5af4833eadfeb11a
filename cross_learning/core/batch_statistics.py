"""BatchNorm's statistics: over this rank's rows, or over the rows of all ranks on any kind of device."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.ranks import sum_over_ranks


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, by BatchNorm's own kernel. On a CPU, torch.var_mean is many times slower."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        mean, variance = torch.batch_norm_update_stats(wide, None, None, 0.0)
        context.save_for_backward(values, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        values, mean = context.saved_tensors
        by_mean, by_variance = (gradient * (len(mean) / values.numel()) for gradient in gradients)
        shape = (-1, *[1] * (values.ndim - 2))
        return torch.addcmul((by_mean - 2 * by_variance * mean).view(shape), values, 2 * by_variance.view(shape))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return sum_over_ranks(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return sum_over_ranks(gradients[0])


def statistics(layer: nn.Module, values: Tensor) -> tuple[Tensor, Tensor, Any]:
    """The mean and variance by which a layer in training normalises these values, and over how many they are taken."""
    (mean, variance), count = _Moments.apply(values), values[:, 0].numel()
    if (weight := vars(layer).get("_weight_in_pool")) is None:
        return mean, variance, count
    own = torch.stack([torch.ones_like(mean).double(), mean.double(), variance + mean.double().square()])
    sums = _Sum.apply(own * count * weight)
    _, first, second = sums / sums[0]
    return first.to(mean.dtype), (second - first.square()).clamp_min(0).to(mean.dtype), sums[0].detach()


class _Pooling(torch.overrides.TorchFunctionMode):
    """Replaces the normalisation alone, so a layer that does more, such as an activation, still does."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._normalise if function is nn.functional.batch_norm else function)(*args, **kwargs or {})

    def _normalise(self, values: Tensor, *running: Tensor | None, weight: Any, bias: Any, **options: Any) -> Tensor:
        mean, variance, count = statistics(self.layer, values)
        for kept, seen in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if kept is not None:
                kept.lerp_(seen.detach().to(kept.dtype), options["momentum"])
        factors = (variance + options["eps"]).rsqrt() * (1 if weight is None else weight)
        offsets, shape = (0 if bias is None else bias) - mean * factors, (-1, *[1] * (values.ndim - 2))
        return torch.addcmul(offsets.view(shape), values, factors.view(shape)).to(values.dtype)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _Pooling(layer) if layer.training else contextlib.nullcontext():
        return type(layer).forward(layer, *args, **kwargs)


@contextlib.contextmanager
def pooling(layers: Sequence[nn.Module], weight: Tensor | bool) -> Iterator[None]:
    """Have layers normalise over all ranks, which must run them equally often. A `weight` of 0 adds no rows."""
    forward = torch.compiler.disable(_forward)
    for layer in layers:
        vars(layer).update(forward=functools.partial(forward, layer), _weight_in_pool=weight)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward, layer._weight_in_pool
