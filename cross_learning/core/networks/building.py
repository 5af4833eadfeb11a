"""Make a network from the `network` option, and fit it to the data's inputs."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.factories import Factory, resolve
from cross_learning.core.networks.built_in import NETWORKS
from cross_learning.core.networks.table import TableNetwork
from cross_learning.errors import UsageError, require

FAILURES = (RuntimeError, ValueError, AssertionError, IndexError, TypeError, KeyError, AttributeError)
"""What a network raises on inputs that do not suit it."""
LINEAR = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Contiguous(nn.Module):
    """Goes before a network that cannot take channels-last images."""

    def forward(self, values: Tensor) -> Tensor:
        return values.contiguous()


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply a function to one input, or to each in a dict of them."""
    return {key: function(value) for key, value in inputs.items()} if isinstance(inputs, Mapping) else function(inputs)


def row_shapes(inputs: Any) -> Any:
    """The shape of one row of a tensor, or a dict of them. None unless all are tensors with the same rows first."""
    parts = list(inputs.values()) if isinstance(inputs, Mapping) else [inputs]
    if all(isinstance(part, Tensor) and part.ndim and len(part) == len(parts[0]) for part in parts):
        return map_inputs(lambda part: list(part.shape[1:]), inputs)
    return None


def example_input(shape: Any, dtype: Any = None) -> Any:
    """Two rows of input, for a shape and the name of a dtype, or for dicts of both."""
    if isinstance(shape, Mapping):
        return {key: example_input(shape[key], (dtype or {}).get(key)) for key in shape}
    if dtype is None or getattr(torch, dtype).is_floating_point:
        return torch.linspace(0, 1, 2 * math.prod(shape)).view(2, *shape)
    return torch.ones(2, *shape, dtype=getattr(torch, dtype))


def last_linear(network: nn.Module) -> str:
    """The name of a network's last linear layer, which is its head in nearly every architecture, or else ""."""
    return [name for name, module in network.named_modules() if isinstance(module, nn.Linear) or not name][-1]


def last_layer(network: nn.Module, example: Any) -> tuple[str, Any]:
    """The last linear or convolutional layer that runs on an example, with its name. ("", None) if there is none."""
    names: dict[nn.Module, str] = {layer: name for name, layer in network.named_modules() if isinstance(layer, LINEAR)}
    ran: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: ran.append(layer)))
        takes(network, example)
    return (names[ran[-1]], ran[-1]) if ran else ("", None)


def make_network(factory: Factory | None, input_shape: Any, num_outputs: int, spec: Mapping[str, Any]) -> nn.Module:
    """Copy a built network, or call a factory with as much of the input's shape and the outputs as it takes."""
    if isinstance(factory, nn.Module):
        return copy.deepcopy(factory)
    require(
        factory or isinstance(input_shape, Sequence), "An input is no single tensor. Give a `network` that takes it."
    )
    make = resolve(factory or ("small_cnn" if len(input_shape) == 3 else "mlp"), "network", NETWORKS)
    if getattr(make, "func", make) is TableNetwork:
        make = functools.partial(make, spec=spec)
    try:
        parameters = inspect.signature(make).parameters
    except ValueError as error:
        raise UsageError(f"The network does not take its init_args ({error.__cause__}). Correct them.") from error
    shape = None if input_shape is None else map_inputs(tuple, input_shape)
    offered = {"input_shape": shape, "num_outputs": num_outputs, "num_classes": num_outputs}
    named = {name: value for name, value in offered.items() if name in parameters}
    required = [p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if getattr(getattr(make, "func", make), "__module__", "").startswith("torchvision.models"):
        named["num_classes"] = num_outputs  # which they take through **kwargs
    try:
        network = make(shape, num_outputs) if len(required) == 2 else make(**named)
    except TypeError as error:
        raise UsageError(f"Cannot call the network ({error}). It should take (input_shape, num_outputs).") from error
    require(isinstance(network, nn.Module), f"`network` returned a {type(network).__name__}. Return an nn.Module.")
    return network


@contextlib.contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Switch to eval mode and no gradients, and then put every layer back as it was."""
    modes = [(module, module.training) for module in network.modules()]
    torch.clear_autocast_cache()  # it may hold weights from before the last step
    try:
        with torch.no_grad():
            network.eval()
            yield
    finally:
        torch.clear_autocast_cache()
        for module, mode in modes:
            module.training = mode


def probe(network: nn.Module, example: Any) -> Tensor:
    """Run an example through a network without changing it."""
    weight = next(network.parameters())

    def moved(x: Any) -> Any:
        return x.to(weight if x.is_floating_point() else weight.device) if isinstance(x, Tensor) else x

    with evaluating(network):
        return network(map_inputs(moved, example))


def takes(network: nn.Module, example: Any) -> bool:
    """Whether a network runs on an example."""
    with contextlib.suppress(*FAILURES):
        return probe(network, example) is not None
    return False


def _keep_logits(network: nn.Module, inputs: object, outputs: Any) -> Any:
    """Of a tuple take the first entry, and of a dict "logits" or else the first."""
    if isinstance(outputs, Mapping):
        return outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def _spread_dict(network: nn.Module, args: tuple[Any, ...], kwargs: Any) -> tuple[tuple[Any, ...], Any]:
    return ((), args[0]) if len(args) == 1 and isinstance(args[0], Mapping) else (args, kwargs)


def give_one_tensor(network: nn.Module, example: Any) -> nn.Module:
    """Have a network take a dict as keyword arguments if it names them all, and give only its main output."""
    require(any(p.requires_grad for p in network.parameters()), "The network has no weights to train. Give another.")
    if not isinstance(network[-1] if isinstance(network, nn.Sequential) else network, (*LINEAR, TableNetwork)):
        network.register_forward_hook(_keep_logits)
    if isinstance(example, Mapping) and set(example) <= set(inspect.signature(network.forward).parameters):
        network.register_forward_pre_hook(_spread_dict, with_kwargs=True)
    return network


def checked(network: nn.Module, example: Any, num_outputs: int) -> nn.Module:
    """Make a network give one tensor, check its shape, and switch to the faster channels-last layout if it can."""
    give_one_tensor(network, example)
    try:
        shape = list(getattr(probe(network, example), "shape", []))
    except FAILURES as error:
        raise UsageError(
            f"The network fails on inputs of shape {row_shapes(example)} ({error}). Change one."
        ) from error
    dense = " For masks and other dense targets, give the trainer a dict of loaders." * (len(shape) > 2)
    require(
        shape == [2, num_outputs], f"The network maps 2 rows to shape {shape}. It must give [2, {num_outputs}].{dense}"
    )
    if isinstance(example, Tensor) and example.ndim == 4:
        layout = torch.channels_last
        if not takes(network.to(memory_format=layout), example.contiguous(memory_format=layout)):  # as with view()
            return nn.Sequential(Contiguous(), network.to(memory_format=torch.contiguous_format))
    return network
