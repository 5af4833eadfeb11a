"""The built-in networks. Each is called as `network(input_shape, num_outputs)`."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from cross_learning.core.networks.table import TableNetwork
from cross_learning.errors import require


def _channels(name: str, input_shape: Sequence[int], least: int) -> int:
    require(len(input_shape) == 3, f"{name} needs images, and the inputs have shape {list(input_shape)}. Use mlp.")
    require(min(input_shape[1:]) >= least, f"{name} needs images of {least} px or more. Raise `image_size`.")
    return input_shape[0]


def _pooling(sides: Sequence[int], cells: Sequence[int]) -> nn.Module:
    """Average down to a grid. Unlike adaptive pooling, this has a deterministic gradient on CUDA."""
    if list(sides) == list(cells):
        return nn.Identity()
    strides = [side // count for side, count in zip(sides, cells, strict=True)]
    kernels = [side - (count - 1) * stride for side, count, stride in zip(sides, cells, strides, strict=True)]
    return nn.AvgPool2d((kernels[0], kernels[1]), (strides[0], strides[1]))


class _AdaptivePool(nn.Module):
    """What `nn.AdaptiveAvgPool2d` computes. That has no deterministic gradient on CUDA, and on MPS few sizes work."""

    def __init__(self, cells: int) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        for axis in (-2, -1):
            side, cells = images.shape[axis], self.cells
            windows = [(i * side // cells, ((i + 1) * side + cells - 1) // cells) for i in range(cells)]
            images = torch.stack([images.narrow(axis, start, end - start).mean(axis) for start, end in windows], axis)
        return images


def linear(input_shape: Sequence[int], num_outputs: int) -> nn.Module:
    """Linear or logistic regression."""
    return mlp(input_shape, num_outputs, hidden=())


def mlp(input_shape: Sequence[int], num_outputs: int, hidden: Sequence[int] = (128,), dropout: float = 0) -> nn.Module:
    """Fully connected layers with ReLU, on the flattened input."""
    widths = [math.prod(input_shape), *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], num_outputs))


def small_cnn(input_shape: Sequence[int], num_outputs: int, widths: Sequence[int] = (32, 64, 128)) -> nn.Module:
    """Blocks of convolution, pooling and GroupNorm, which behaves the same in training and on any number of ranks."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([_channels("small_cnn", input_shape, 2 ** len(widths)), *widths]):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(), nn.GroupNorm(8, after)]
    sides = [side >> len(widths) for side in input_shape[1:]]
    cells = [min(side, 4) for side in sides]
    head = nn.Linear(math.prod(cells) * widths[-1], num_outputs)
    return nn.Sequential(*layers, _pooling(sides, cells), nn.Flatten(), head)


def alexnet(
    input_shape: Sequence[int], num_outputs: int, dropout: float = 0.5, he_init: bool = False, stretch: bool = True
) -> nn.Module:
    """The paper's network: torchvision's AlexNet, untrained, with its last hidden layer cut to 256 units.

    Args:
        he_init: Draw the hidden layers' weights so that they keep the signal's size. Under torch's own
            initialisation it shrinks in every layer, and plain SGD is slow to start.
        stretch: Bring the last feature map to the 6 x 6 that it has at 224 px, even if it is smaller. Without that,
            small images are several times cheaper.
    """
    from torchvision.models import AlexNet  # slow to import

    require(_channels("alexnet", input_shape, 63) == 3, "alexnet needs colour images. Use small_cnn.")
    network = AlexNet(num_outputs, dropout)
    network.classifier[4], network.classifier[6] = nn.Linear(4096, 256), nn.Linear(256, num_outputs)
    network.avgpool = nn.Identity() if list(input_shape[1:]) == [224, 224] else _AdaptivePool(6)
    if not stretch and (cells := math.prod((side - 31) // 32 for side in input_shape[1:])) < 36:
        network.avgpool, network.classifier[1] = nn.Identity(), nn.Linear(256 * cells, 4096)
    for layer in (*network.features, *network.classifier[:-1]) if he_init else ():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return network


NETWORKS: dict[str, Callable[..., nn.Module]] = {
    network.__name__: network for network in (small_cnn, mlp, linear, alexnet)
} | {"table": TableNetwork}
