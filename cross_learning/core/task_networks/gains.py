"""What `auto` makes of any network: a gain and an offset by domain and channel, and the site layer on its head."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cross_learning.core import ranks
from cross_learning.core.networks.building import map_inputs
from cross_learning.core.sites.head import SiteHead
from cross_learning.core.task_networks.base import TaskNetworks
from cross_learning.core.task_networks.layer_adapters import LayerAdapters, uncompiled
from cross_learning.core.task_networks.passes import trace
from cross_learning.core.task_networks.updates import Update
from cross_learning.errors import UsageError

_MOST_ROWS_FOR_DOMAINS = 256


class Gains(LayerAdapters):
    """One pass serves all domains. Rows go through the central network as further rows of that pass."""

    multipliers: Tensor
    """Of each domain's distance from the central network. They are kept here, so that they follow their domains."""

    def __init__(self, network: nn.Module, count: int, example: Any) -> None:
        self.site_head: SiteHead | None = None
        try:
            super().__init__(network, count, example, layers="gains")
        except UsageError:  # if it is the head that does not suit, this raises again
            super().__init__(network, count, example, layers="head")
        self.least_batch = min(2 * count, _MOST_ROWS_FOR_DOMAINS)  # as many as a pooled model's step has
        self.register_buffer("multipliers", torch.zeros(count))
        calls = trace(network, example)
        names, head = [call.name for call in calls], [call for call in calls if call.name == self._head][-1]
        self.gives_head = head.outputs.ndim == 2 and head.gives(calls[0].outputs)
        """Whether the network's outputs are those of a linear head, in any shape."""
        last = max(
            (i for i, name in enumerate(names) if isinstance(network.get_submodule(name), _BatchNorm)), default=0
        )
        self._before_batch_norm = [name in names[:last] for name in self.layer_names]

    def add_site_head(self) -> None:
        """If the network has a head for it."""
        if self.gives_head and isinstance(self.head, nn.Linear):
            self.site_head = SiteHead(self.head.in_features, self.head.out_features, len(self.multipliers))

    @contextlib.contextmanager
    def _changes(self, domains: Tensor) -> Iterator[None]:
        with super()._changes(domains), contextlib.ExitStack() as hooks:
            if (finish := self.site_head) is not None:
                hooks.enter_context(self.head.register_forward_hook(lambda _, args, out: finish(out, args[0], domains)))
            yield

    def forward(self, inputs: Any, domains: Tensor, sizes: Sequence[int] = ()) -> Tensor:
        with uncompiled(), self._changes(domains):
            return self._central[0](inputs)

    def with_central(self, inputs: Any, domains: Tensor, rows: Any = slice(None)) -> tuple[Tensor, Tensor]:
        """Each row's outputs from its domain's network, and those of some `rows` from the central one."""
        both = torch.cat([domains, torch.full_like(domains[rows], -1)])
        outputs = self(map_inputs(lambda x: torch.cat([x, x[rows]]), inputs), both)
        return outputs[: domains.shape[0]], outputs[domains.shape[0] :]

    @torch.no_grad()
    def network(self, domain: int) -> nn.Module:
        merged = super().network(domain)
        if (finish := self.site_head) is not None:
            head = cast(nn.Linear, merged.get_submodule(self._head))
            head.weight.data, head.bias.data = finish.merged(head.weight, head.bias, domain)
        return merged

    @torch.no_grad()
    def centre(self, domains_ran_apart: bool) -> None:
        """Take away what all domains' numbers have in common, which is for the shared weights to learn.

        If any rank's domains run apart, BatchNorm cancels the gains before it in training only, so those stay 0.
        """
        for values in self.per_domain():
            values.sub_(values.mean(1, keepdim=True))
        if any(self._before_batch_norm) and any(ranks.of_all_ranks(domains_ran_apart)):
            for update in itertools.compress(self.updates, self._before_batch_norm):
                cast(Update, update).per_domain.zero_()

    @torch.no_grad()
    def scale(self, factors: Tensor) -> None:
        """Multiply each domain's numbers, and with them about its departure."""
        for values in self.per_domain():
            values.mul_(factors.view(-1, *[1] * (values.ndim - 2)))

    def take_from(self, other: TaskNetworks | None, places: Sequence[int], central: nn.Module | None) -> None:
        if isinstance(other, Gains):  # a new domain is held as tightly as the typical one
            own, self.multipliers = self.multipliers, other.multipliers.clone()
            super().take_from(other, places, central)
            self.multipliers = torch.cat([other.multipliers, other.multipliers.median()[None]])[list(places)].to(own)
            if self.site_head is not None:
                self.site_head.layer.reorder(torch.tensor(places))
