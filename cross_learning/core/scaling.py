"""Between the data's units and the networks'."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_FAR = 1024  # deviations from 0, at which float32 rounds a value by about 0.0001 of one


class Normalize(nn.Module):
    """`(x - mean) / std` along the first axis after the batch."""

    shift: Tensor
    scale: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], trailing_axes: int = 0) -> None:
        super().__init__()
        for name, values in (("shift", [-m for m in mean]), ("scale", [1 / s for s in std])):
            self.register_buffer(name, torch.tensor(values).view(-1, *[1] * trailing_axes))

    def forward(self, values: Tensor) -> Tensor:
        return (values + self.shift) * self.scale


class Rescale(nn.Module):
    """`mean + std * x`. Where float32 would round away what the network predicts, the result is in float64."""

    shift: Tensor
    scale: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], stored: bool = True) -> None:
        super().__init__()
        self.register_buffer("shift", torch.tensor([m / s for m, s in zip(mean, std, strict=True)]), stored)
        self.register_buffer("scale", torch.tensor(std), stored)
        self._idle, self._far = not any(mean) and set(std) == {1}, bool(self.shift.abs().max() > _FAR)
        self._exact_mean = torch.tensor(mean, dtype=torch.float64)  # no buffer, which Lightning might cast

    def is_wide(self, values: Tensor) -> bool:
        """Whether these are numbers that must stay in float64."""
        return self._far and values.device.type != "mps"

    def forward(self, values: Tensor) -> Tensor:
        if self.is_wide(values):
            return (values * self.scale).double() + self._exact_mean.to(values.device)
        return values if self._idle else (values + self.shift) * self.scale

    def undo(self, values: Tensor) -> Tensor:
        """Values in the units of the network's outputs."""
        if self.is_wide(values):
            return (values - self._exact_mean.to(values.device)) / self.scale
        return values / self.scale - self.shift
