"""Adapters for any network: one set of weights, and for each domain a change to its head and to chosen layers."""

import contextlib
import copy
import fnmatch
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cross_learning.core.networks.building import LINEAR, evaluating, map_inputs, probe
from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.task_networks.adapters import Adapters, TableAdapters
from cross_learning.core.task_networks.passes import Call, TwoPasses, trace
from cross_learning.core.task_networks.updates import (
    LowRank,
    Update,
    agree,
    directions_of,
    of_rows,
    update_for,
    without_parametrizations,
)
from cross_learning.errors import require

Layers = str | int | Sequence[str]
_HEAD_RANK, _INNER_RANK = 16, 4
_USUAL_PACE = {"lr_factor": 10.0, "lr_limit": 0.03}


def make_adapters(network: nn.Module, count: int, example: Any, **options: Any) -> Adapters:
    """The adapters that suit a network."""
    kind: Any = TableAdapters if isinstance(network, TableNetwork) else LayerAdapters
    return kind(network, count, example, **options)


class LayerAdapters(Adapters):
    """For a head that is an nn.Linear or a convolution. Low-rank updates lie along directions that domains share.

    Args:
        layers: What is adapted beside the head: nothing (head); the normalisation layers, or without any the channels
            of the others (gains); all; the last so many linear and convolutional layers with the normalisation layers
            after them; or the modules with these names, which may hold a *.
        rank: How many directions each layer learns. By default 16 in the head and 4 elsewhere.
        shared: Whether the network's weights before its head are trained or frozen.
        lr_factor: The adapters' learning rate, as a multiple of `lr`. By default 10, or less where that passes 0.03.
    """

    def __init__(
        self,
        network: nn.Module,
        count: int,
        example: Any,
        rank: int | None = None,
        layers: Layers = "head",
        shared: Literal["trained", "frozen"] = "trained",
        lr_factor: float | None = None,
    ) -> None:
        require(rank is None or (isinstance(rank, int) and rank > 0), f"The adapters' rank is {rank}. Give 1 or more.")
        require(shared in ("trained", "frozen"), f"The adapters' shared is {shared!r}. Give trained or frozen.")
        self._pace = _USUAL_PACE if lr_factor is None else {"lr_factor": float(lr_factor)}
        require(0 < self._pace["lr_factor"] < math.inf, f"The adapters' lr_factor is {lr_factor}. Give more than 0.")
        calls = trace(network, example)
        linear = [call for call in calls if isinstance(network.get_submodule(call.name), LINEAR)]
        problem = (
            "Adapters need a last nn.Linear or convolution that is called on one tensor with the rows first, and whose "
            "weight no hook computes. Give a number for `epsilon`, and use copies."
        )
        require(linear, problem)
        of_head = next((call for call in linear if call.gives(calls[0].outputs)), linear[-1])  # not an auxiliary one
        name, head = of_head.name, cast(Any, network.get_submodule(of_head.name))
        require(of_head.inputs and getattr(head, "groups", 1) == 1 and "weight" not in vars(head), problem)
        rank_in_head = min(rank or _HEAD_RANK, head.weight[0].numel())
        super().__init__(network, count, 1, len(head.weight), rank_in_head)
        self._head, self._axis = name, -1 if isinstance(head, nn.Linear) else 1
        self.directions = _head_directions(head, rank_in_head)
        self.layer_names, self.updates = list[str](), nn.ModuleList()
        # The head's change can be added to the network's outputs, unless something follows it, such as a resizing.
        last = of_head.outputs is calls[0].outputs and not of_head.overwritten
        self._passes = None if last else TwoPasses(network, calls, [name])
        require(self._merges_exactly(example), problem)
        if layers != "head":
            self._adapt_layers(layers, example, calls, count, 0 if layers == "gains" else rank or _INNER_RANK)
        if shared == "frozen":
            _freeze(network, head)

    @property
    def head(self) -> Any:
        """The central network's last linear or convolutional layer."""
        return self._central[0].get_submodule(self._head)

    def _adapt_layers(self, layers: Layers, example: Any, calls: list[Call], count: int, rank: int) -> None:
        (network,), found = self._central, dict[str, Update | None]()
        for call in _with_rows_first(calls, trace(network, map_inputs(lambda x: torch.cat([x, x]), example))):
            layer = network.get_submodule(call.name)
            if call.name not in (self._head, *found) and not list(layer.children()):
                with evaluating(layer):
                    found[call.name] = update_for(layer, call.inputs[0], count, rank)
        updates = {name: update for name, update in found.items() if update is not None}
        norms = [name for name in updates if not isinstance(network.get_submodule(name), LINEAR)]
        self.layer_names = (norms or _chosen("all", updates)) if layers == "gains" else _chosen(layers, updates)
        self.updates.extend(updates[name] for name in self.layer_names)
        self._passes = TwoPasses(network, calls, self.layer_names)
        require(
            self._merges_exactly(example),
            f"With adapters in {layers}, this network gives other outputs than its merged copies. It may use a layer's "
            "weights without calling the layer, or mix its rows. Name other layers, or use copies.",
        )

    @torch.no_grad()
    def _merges_exactly(self, example: Any) -> bool:
        """Give the first domain random adapters. Try a row of it beside one of the last, in one pass and merged."""
        (network,), trial = self._central, torch.Generator().manual_seed(0)
        for values in (self.levels, self.slopes, *(cast(Update, update).per_domain for update in self.updates)):
            values[:, 0].normal_(std=0.1, generator=trial)
        last = self.levels.shape[1] - 1
        with evaluating(network):
            outputs, central = self.with_central(example, torch.tensor([0, last]))
        merged = probe(self.network(0), example)
        exact = agree(outputs - central, torch.stack([merged[0], central[1] if last else merged[1]]) - central)
        self.start_from(network)
        return exact

    def _departure(self, hidden: Tensor, domains: Tensor) -> Tensor:
        """What each row's domain adds to the head's outputs, given the head's inputs."""
        features = self.directions(hidden).movedim(self._axis, -1)
        levels, slopes = of_rows(self.levels, domains), of_rows(self.slopes, domains)
        by_element = levels[:, None] + features.reshape(domains.shape[0], -1, features.shape[-1]) @ slopes.mT
        return by_element.view(*features.shape[:-1], -1).movedim(-1, self._axis)

    @contextlib.contextmanager
    def _changes(self, domains: Tensor) -> Iterator[None]:
        """Give each row its domain's layers."""
        at = self._central[0].get_submodule
        with contextlib.ExitStack() as hooks:
            head = self.head.register_forward_hook(lambda _, args, out: out + self._departure(args[0], domains))
            hooks.enter_context(head)
            for name, update in zip(self.layer_names, self.updates, strict=True):

                def change(_: nn.Module, args: tuple[Tensor, ...], outputs: Tensor, update: Any = update) -> Tensor:
                    return update(args[0], outputs, domains)

                hooks.enter_context(at(name).register_forward_hook(change))
            yield

    def with_central(self, inputs: Any, domains: Tensor) -> tuple[Tensor, Tensor]:
        (network,), hidden = self._central, list[Tensor]()
        with uncompiled():
            if self._passes is not None:
                central, outputs = self._passes(network, inputs, self._changes(domains))
                return outputs, central
            with self.head.register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
                central = network(inputs)
        return central + self._departure(hidden[-1], domains), central

    @torch.no_grad()
    def network(self, domain: int) -> nn.Module:
        """A copy of the central network with the domain's updates merged in."""
        merged = copy.deepcopy(self._central[0])
        for name, update in zip(self.layer_names, self.updates, strict=True):
            cast(Update, update).merge(merged.get_submodule(name), domain)
        head = without_parametrizations(merged.get_submodule(self._head))
        change = torch.tensordot(self.slopes[0, domain], self.directions.weight, 1)
        bias = self.levels[0, domain] + (0 if self.head.bias is None else self.head.bias)
        head.weight, head.bias = nn.Parameter(self.head.weight + change), nn.Parameter(bias)  # others may be tied
        return merged

    def shared_parts(self) -> list[nn.Module]:
        return [self.directions, *(update.directions for update in self.updates if isinstance(update, LowRank))]

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [group | self._pace for group in super().parameter_groups()]


def _head_directions(head: Any, rank: int) -> Any:
    if not isinstance(head, nn.Linear):
        return directions_of(head, rank)
    nn.init.orthogonal_((directions := nn.Linear(head.in_features, rank, bias=False)).weight)
    return directions


def uncompiled() -> contextlib.AbstractContextManager:
    """A compiled network would ignore hooks that were added after its first pass."""
    return contextlib.nullcontext() if torch.compiler.is_exporting() else torch.compiler.set_stance("force_eager")


def _with_rows_first(calls: list[Call], doubled: list[Call]) -> list[Call]:
    """The calls whose one input grows with the batch along its first axis, unlike a table of positions."""

    def lengths(calls: list[Call]) -> dict[str, int]:
        single = (call for call in calls if len(call.inputs) == 1 and isinstance(call.inputs[0], Tensor))
        return {call.name: len(call.inputs[0]) for call in single if call.inputs[0].ndim}

    before, after = lengths(calls), lengths(doubled)
    return [call for call in calls if call.name in before and after.get(call.name) == 2 * before[call.name]]


def _chosen(layers: Layers, found: dict[str, Any]) -> list[str]:
    """The names that an option stands for, among those that can be adapted, in the order in which they run."""
    names = list(found)
    require(names, "The network has no layer to adapt before its head. Set the adapters' layers to head.")
    if layers == "all":
        return names
    if isinstance(layers, int):
        require(layers > 0, f"The adapters' layers is {layers}. Give 1 or more, head, all, or names.")
        starts = [place for place, name in enumerate(names) if isinstance(found[name], LowRank)]
        return names[starts[-layers] :] if layers <= len(starts) else names
    chosen: set[str] = set()
    for pattern in map(str, [layers] if isinstance(layers, str) else layers):
        matches = [name for name in names if any(fnmatch.fnmatchcase(name, p) for p in (pattern, f"{pattern}.*"))]
        require(
            matches,
            f"No layer named {pattern!r} can be adapted. Give head, all, a number, or names such as "
            f"{', '.join(names[-6:])}.",
        )
        chosen.update(matches)
    require(chosen, "The adapters' layers is empty. Give head, all, a number, or names.")
    return [name for name in names if name in chosen]


def _freeze(network: nn.Module, head: nn.Module) -> None:
    network.requires_grad_(False)
    head.requires_grad_(True)
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            layer.register_forward_pre_hook(_keep_statistics)


def _keep_statistics(layer: nn.Module, inputs: object) -> None:
    layer.eval()
