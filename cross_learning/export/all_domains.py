"""One module that serves rows of any domains, with no control flow that depends on them, so that it can be traced."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor, nn

from cross_learning.core.model import DomainNetworks
from cross_learning.core.predictor import ENDS, Predictor
from cross_learning.core.targets import Classes, LabelSets
from cross_learning.core.task_networks.heads import Heads
from cross_learning.core.task_networks.stacked import is_mlp
from cross_learning.errors import UsageError
from cross_learning.export.programs import trace

# These decode to names, which no tensor holds. So a label is its class's index.
_NAMELESS: dict[Any, Any] = {
    Classes.decode: lambda logits: {"label": logits.argmax(1), "probabilities": logits.softmax(1)},
    LabelSets.decode: lambda logits: {"probabilities": logits.sigmoid()},
}


class Served(nn.Module):
    """What a file gives: logits or values with any interval, or after `decode` a `Predictor`'s columns."""

    def __init__(self, model: DomainNetworks, quantiles: Mapping[str, float] = ENDS) -> None:
        super().__init__()
        self.network, self.predictor, self.decodes = AllDomains(model), Predictor(model, quantiles), False
        self.names = ["outputs", *(quantiles if self.predictor.bounds else ())]

    def decode(self, *examples: Any) -> None:
        """Give the columns, if the target's `decode` can be traced. Those of a user's own follow its outputs."""
        names, self.names, self.decodes = self.names, [], True
        with contextlib.suppress(UsageError):
            self.names = list(trace(self, *examples).module()(*examples))[1:]
        self.decodes = bool(self.names)
        if not self.names or not set(self.names) <= {"label", "probabilities", *self.predictor.quantiles}:
            self.names = list(dict.fromkeys(names + self.names))

    def forward(self, inputs: Any, domains: Tensor) -> Any:
        domains = torch.where((domains >= 0) & (domains < self.network.count), domains, -1)
        outputs, bounds = self.network(inputs, domains), self.predictor.bounds
        if not self.decodes:
            return outputs if bounds is None else (outputs, *bounds(outputs, domains, inputs))
        # In a trace, a column stays a tensor where `decode` would make it a list, and a list of constants is empty.
        with mock.patch.multiple(type(outputs), tolist=lambda column: column, __len__=lambda _: 0):
            nameless = _NAMELESS.get(type(self.predictor.target).decode)
            columns = nameless(outputs) if nameless else self.predictor.decode(outputs, domains, inputs)
        columns = {"outputs": outputs} | {name: own for name, own in columns.items() if isinstance(own, Tensor)}
        return tuple(columns[name] for name in self.names) or columns


class AllDomains(nn.Module):
    """From raw inputs and each row's domain to logits or values.

    The index -1 gets the central network, or NaN if the model has none.
    """

    def __init__(self, model: DomainNetworks) -> None:
        super().__init__()
        self.count, tasks = len(model.spec.domains), model.tasks if model.separated else None
        self.serves_unknown = model.has_centre
        self.one_pass = tasks is not None and tasks.shares_central
        self.before, self.target, self.rescale = nn.Sequential(*model.preprocessing()), model.target, model.rescale
        self.central = model.central if self.serves_unknown or self.one_pass or tasks is None else None
        self.trunk: nn.Module = nn.Identity()
        self.tasks: Any = tasks
        if isinstance(tasks, Heads):
            self.trunk, self.tasks = tasks.trunk, _Gathered([nn.Sequential(head) for head in tasks.heads.networks])
        elif tasks is not None and not self.one_pass:
            networks = [tasks.network(domain) for domain in range(self.count)]
            self.tasks = _Gathered(networks) if all(map(is_mlp, networks)) else _EachInTurn(networks)

    def forward(self, inputs: Any, domains: Tensor) -> Tensor:
        known = domains >= 0
        inputs, places = self.before(inputs), torch.where(known, domains, 0)
        if self.one_pass:
            own, central = self.tasks.with_central(inputs, places)
        else:
            central = None if self.central is None else self.central(inputs)
            own = central if self.tasks is None else self.tasks(self.trunk(inputs), places)
        fallback = central if self.serves_unknown else torch.full_like(own, torch.nan)
        return self.rescale(torch.where(known[:, None], self.target.restrict(own, places), fallback))


class _Gathered(nn.Module):
    """MLPs of one shape. Each row looks up its domain's weights, so its cost does not grow with the domains."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        layers = zip(*(cast(nn.Sequential, network) for network in networks), strict=True)
        self.layers = nn.ModuleList(_GatheredLinear(same) if type(same[0]) is nn.Linear else same[0] for same in layers)

    def forward(self, values: Tensor, domains: Tensor) -> Tensor:
        for layer in self.layers:
            values = layer(values, domains) if isinstance(layer, _GatheredLinear) else layer(values)
        return values


class _GatheredLinear(nn.Module):
    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        biases = [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        self.weight = nn.Parameter(torch.stack([layer.weight for layer in layers]).detach())
        self.bias = nn.Parameter(torch.stack(biases).detach())

    def forward(self, values: Tensor, domains: Tensor) -> Tensor:
        products = self.weight.index_select(0, domains) @ values[:, :, None]
        return products[:, :, 0] + self.bias.index_select(0, domains)


class _EachInTurn(nn.Module):
    """Any networks. Each runs on all rows, and a row keeps its own domain's outputs."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, inputs: Any, domains: Tensor) -> Tensor:
        outputs = self.networks[0](inputs)
        for domain, network in enumerate(list(self.networks)[1:], 1):
            outputs = torch.where(domains[:, None] == domain, network(inputs), outputs)
        return outputs
