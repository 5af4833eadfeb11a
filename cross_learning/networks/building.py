"""Make a network from the `network` option, and check that it fits the data."""

import inspect
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cross_learning.errors import UsageError, require
from cross_learning.factories import Factory, resolve
from cross_learning.networks.built_in import NETWORKS


class Affine(nn.Module):
    """`(x + shift) * scale` along the first axis after the batch: normalisation, or its inverse."""

    shift: Tensor
    scale: Tensor

    def __init__(self, shift: Sequence[float], scale: Sequence[float], trailing_axes: int = 0) -> None:
        super().__init__()
        for name, values in (("shift", shift), ("scale", scale)):
            self.register_buffer(name, torch.tensor(values).view(-1, *[1] * trailing_axes))

    def forward(self, values: Tensor) -> Tensor:
        return (values + self.shift) * self.scale


class Contiguous(nn.Module):
    """Goes before a network that cannot take channels-last images."""

    def forward(self, values: Tensor) -> Tensor:
        return values.contiguous()


def make_network(factory: Factory | None, input_shape: Sequence[int], num_outputs: int) -> nn.Module:
    """Call the factory with as much of the input's shape and the number of outputs as it takes."""
    require(not isinstance(factory, nn.Module), "network is one built module. Give a function that builds it.")
    make = resolve(factory or ("small_cnn" if len(input_shape) == 3 else "mlp"), "network", NETWORKS)
    try:
        parameters = inspect.signature(make).parameters
    except ValueError as error:
        raise UsageError(f"The network does not take its init_args ({error.__cause__}). Correct them.") from error
    offered = {"input_shape": tuple(input_shape), "num_outputs": num_outputs, "num_classes": num_outputs}
    named = {name: value for name, value in offered.items() if name in parameters}
    required = [p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if getattr(getattr(make, "func", make), "__module__", "").startswith("torchvision.models"):
        named["num_classes"] = num_outputs  # which they take through **kwargs
    try:
        network = make(tuple(input_shape), num_outputs) if len(required) == 2 else make(**named)
    except TypeError as error:
        raise UsageError(f"Cannot call the network ({error}). It should take (input_shape, num_outputs).") from error
    require(isinstance(network, nn.Module), f"network returned a {type(network).__name__}. Return an nn.Module.")
    return network


@torch.no_grad()
def probe(network: nn.Module, input_shape: Sequence[int], layout: torch.memory_format | None = None) -> Tensor:
    """Run two rows through a network without changing it."""
    training = [module.training for module in network.modules()]
    inputs = torch.linspace(0, 1, 2 * math.prod(input_shape)).view(2, *input_shape).to(next(network.parameters()))
    try:
        return network.eval()(inputs.contiguous(memory_format=layout or torch.contiguous_format))
    finally:
        for module, mode in zip(network.modules(), training, strict=True):
            module.training = mode


def checked(network: nn.Module, input_shape: Sequence[int], num_outputs: int) -> nn.Module:
    """Check a network's output, and switch it to the faster channels-last layout if it can take that."""
    require(any(p.requires_grad for p in network.parameters()), "The network has no weights to train. Give another.")
    try:
        shape = list(getattr(probe(network, input_shape), "shape", []))
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:
        raise UsageError(f"The network fails on inputs of shape {list(input_shape)} ({error}). Change one.") from error
    require(shape == [2, num_outputs], f"The network maps 2 rows to shape {shape}. It must give [2, {num_outputs}].")
    if len(input_shape) == 3:
        try:
            probe(network.to(memory_format=torch.channels_last), input_shape, torch.channels_last)
        except RuntimeError:  # such as a call of view() on a convolution's output
            return nn.Sequential(Contiguous(), network.to(memory_format=torch.contiguous_format))
    return network
