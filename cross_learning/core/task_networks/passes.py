"""Run any network a second time with some layers changed, and take from the first pass all that can be taken."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cross_learning.core.batch_statistics import statistics
from cross_learning.core.networks.building import probe
from cross_learning.errors import require

Forward = Callable[..., Any]
Carrier = Callable[[Forward, Any, Any], tuple[Any, Forward]]
"""Runs a module's forward on its arguments in the first pass. Returns the outputs, and what runs in the second."""


@dataclass(eq=False)
class Call:
    """One run of a module within a pass. `start` and `end` count the calls that had begun by then."""

    name: str
    inputs: tuple[Any, ...]
    parent: "Call | None"
    start: int
    end: int = 0
    outputs: Any = None
    version: int = 0

    @property
    def overwritten(self) -> bool:
        """Whether the network went on to change the outputs in place."""
        return isinstance(self.outputs, Tensor) and self.outputs._version != self.version

    def gives(self, outputs: Tensor) -> bool:
        """Whether a later tensor is these outputs, unchanged but perhaps in another shape."""
        same = isinstance(self.outputs, Tensor) and self.outputs.data_ptr() == outputs.data_ptr()
        return same and self.outputs.numel() == outputs.numel() and not self.overwritten


def trace(network: nn.Module, example: Any) -> list[Call]:
    """The modules that run on an example, in the order in which they begin."""
    calls: list[Call] = []
    running: list[Call] = []

    def begin(name: str, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        running.append(Call(name, inputs, running[-1] if running else None, len(calls)))
        calls.append(running[-1])

    def end(_: nn.Module, inputs: Any, outputs: Any) -> None:
        call = running.pop()
        call.end, call.outputs, call.version = len(calls), outputs, getattr(outputs, "_version", 0)

    with contextlib.ExitStack() as hooks:
        for name, module in network.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(begin, name)))
            hooks.enter_context(module.register_forward_hook(end))
        probe(network, example)
    return calls


@contextlib.contextmanager
def _carrying(layer: nn.Module, carrier: Carrier, second_pass: Callable[[], bool]) -> Iterator[None]:
    """Stand in for a module's forward in both passes."""
    attributes, forward, kept = vars(layer), layer.forward, deque[Forward]()
    earlier = {"forward": attributes["forward"]} if "forward" in attributes else {}

    def run(*args: Any, **kwargs: Any) -> Any:
        if second_pass():  # nothing is kept if the first pass skipped this module, as some networks do at random
            return (kept.popleft() if kept else forward)(*args, **kwargs)
        outputs, again = carrier(forward, args, kwargs)
        kept.append(again)
        return outputs

    attributes["forward"] = run
    try:
        yield
    finally:
        del attributes["forward"]
        attributes.update(earlier)


def _same_outputs(overwritten: bool, forward: Forward, args: Any, kwargs: Any) -> tuple[Any, Forward]:
    outputs = forward(*args, **kwargs)
    kept = outputs.clone() if overwritten else outputs
    return outputs, lambda *args, **kwargs: kept


def _same_statistics(layer: Any, twin: nn.Module, forward: Forward, args: Any, kwargs: Any) -> tuple[Any, Forward]:
    """BatchNorm takes no gradient through statistics that it is given, so they go into a twin's weight and bias."""
    require(
        not isinstance(layer, nn.SyncBatchNorm),
        "Adapters before a BatchNorm layer use each rank's own statistics. Leave `sync_batchnorm` out.",
    )
    mean, variance, _ = statistics(layer, args[0])

    def again(*args: Any, **kwargs: Any) -> Any:
        factors = (variance + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
        neutral = {"running_mean": torch.zeros_like(mean), "running_var": torch.full_like(mean, 1 - layer.eps)}
        affine = {"weight": factors, "bias": (layer.bias if layer.affine else 0) - mean * factors}
        return torch.func.functional_call(twin, neutral | affine, args, kwargs)

    return forward(*args, **kwargs), again


def _same_draws(layer: nn.Module, forward: Forward, args: Any, kwargs: Any) -> tuple[Any, Forward]:
    """Puts the random generator back to where it stood when this module first ran."""
    device = next(layer.parameters()).device
    generator: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    state = generator.get_rng_state()

    def again(*args: Any, **kwargs: Any) -> Any:
        generator.set_rng_state(state)
        return forward(*args, **kwargs)

    return forward(*args, **kwargs), again


class TwoPasses:
    """The second pass differs from the first by the changed layers alone.

    From the first it takes the outputs of the trunk (the modules that finish before the first changed layer),
    BatchNorm's statistics and dropout's draws. So the trunk runs once, forwards and backwards.
    """

    def __init__(self, network: nn.Module, calls: list[Call], changed: Collection[str]) -> None:
        first = next(call for call in calls if call.name in changed)
        outermost = [call for call in calls if call.parent and call.end <= first.start < call.parent.end]
        elsewhere = {call.name for call in calls if call not in outermost}
        self._first, self._overwritten = first.name, {call.name for call in outermost if call.overwritten}
        self._trunk = {call.name for call in outermost} - elsewhere
        late = {call.name for call in calls[first.start :]}
        early = {call.name for call in calls} - late
        self._twins = {
            name: copy.deepcopy(layer).eval()
            for name, layer in network.named_modules()
            if isinstance(layer, _BatchNorm) and name not in early
        }

    def __call__(self, network: nn.Module, inputs: Any, changes: contextlib.AbstractContextManager) -> list[Any]:
        """The network's outputs as it is, and within `changes`."""
        at, outputs = network.get_submodule, list[Any]()
        carriers = [(at(name), partial(_same_outputs, name in self._overwritten)) for name in self._trunk]
        for name, twin in self._twins.items():
            if at(name).training:
                carriers.append((at(name), partial(_same_statistics, at(name), twin)))
        if network.training:
            carriers += [(layer, partial(_same_draws, layer)) for layer in (network, at(self._first))]
        with contextlib.ExitStack() as stack:
            for layer, carrier in carriers:
                stack.enter_context(_carrying(layer, carrier, lambda: bool(outputs)))
            outputs.append(network(inputs))
            with changes:
                return [*outputs, network(inputs)]
