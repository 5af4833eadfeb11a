"""What `auto` serves: a central network of trees, networks and a linear part, and the site layer on top of it."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cross_learning.core.intervals import LEAST_ROWS
from cross_learning.core.methods.auto.columns import Columns, Features, Parts
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.table import Member, TableNetwork
from cross_learning.core.networks.trees import Forest
from cross_learning.core.sites.layer import Fitted, SharedPart, SiteLayer
from cross_learning.core.sites.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, NegativeBinomial
from cross_learning.core.sites.spread import Spread, count_quantiles
from cross_learning.core.sites.system import Rows
from cross_learning.core.spec import DataSpec
from cross_learning.core.task_networks.base import TaskNetworks
from cross_learning.errors import require

MEMBERS = 5
"""As many as there are folds. Each member holds another one out."""


def _likelihood_of(spec: DataSpec) -> Likelihood:
    if spec.labels or spec.classes:
        return Categorical() if len(spec.classes) > 2 else Bernoulli()
    return NegativeBinomial() if spec.counted else Gaussian()


class Centre(Fitted):
    """g(x): the mean of the members' trees and networks, plus the part of the site layer that all sites share.

    Attributes:
        base: The outputs before anything is learnt.
        ranks: (members, levels of all categories): the order in which a member's trees see a category's levels.
        unit: What the networks' outputs are multiplied by: the noise's deviation, or 1.
        share: The networks' share of the mean, which is 0 until they have trained.
        gauge: (2, outputs): the mean and the deviation of that mean.
        end, trend: The latest time that was trained on, and the slope with which the outputs go on from there.
        own_trend: The share of the layer's slopes in time that goes on from there.
    """

    base: Tensor
    ranks: Tensor
    starts: Tensor
    unit: Tensor
    share: Tensor
    gauge: Tensor
    end: Tensor
    trend: Tensor
    own_trend: Tensor

    def __init__(self, input_shape: Sequence[int], num_outputs: int, *, data: DataSpec, linear: bool = False) -> None:
        columns, binary = Columns(data, math.prod(input_shape), linear), len(data.classes) == 2
        outputs, sizes = 1 if binary else num_outputs, torch.tensor(columns.levels, dtype=torch.int64) + 1
        super().__init__(
            base=torch.zeros(outputs),
            ranks=torch.zeros(MEMBERS, int(sizes.sum())),
            starts=sizes.cumsum(0) - sizes,
            unit=torch.ones(()),
            share=torch.zeros(()),
            gauge=torch.ones(2, outputs),
            end=torch.zeros(()),
            trend=torch.zeros(outputs),
            own_trend=torch.zeros(()),
        )
        self.columns, self.features, self.shared = columns, Features(columns, linear), SharedPart(outputs)
        self.likelihood, self.binary, self.linear = _likelihood_of(data), binary, linear
        self._count_unit = data.target_std[0] if data.counted else None
        self.forest = Forest(MEMBERS, outputs)
        levels = [] if linear else columns.dense_levels
        about = {key: data[key] for key in ("columns", "classes", "labels") if key in data}
        about["input_levels"] = levels or [0]
        self.networks = TableNetwork([len(levels) or 1], outputs, about, 64 if levels else 1, [Member()] * MEMBERS)
        self.has_networks = bool(levels)

    def parts(self, inputs: Tensor) -> tuple[Parts, Tensor]:
        """A row's parts with the time held at its end, and its outputs before the trees and the networks."""
        inputs = inputs.flatten(1)
        offsets = self.base + self.columns.log_exposure(inputs)
        if self.columns.time is None or self.linear:
            return self.columns(inputs), offsets
        beyond = (inputs[:, (place := self.columns.roles["time"][0]), None] - self.end).relu()
        parts = self.columns(inputs - beyond * (torch.arange(inputs.shape[1], device=inputs.device) == place))
        return parts._replace(onward=beyond * self.own_trend), offsets + beyond * self.trend

    def for_trees(self, parts: Parts) -> Tensor:
        """The numbers, and then each member's ranks of the categories."""
        if not self.columns.levels:
            return parts.numbers
        return torch.cat([parts.numbers, self.ranks.T[parts.codes + self.starts].flatten(1)], 1)

    def rows(self, parts: Parts, offsets: Tensor, sites: Tensor, trees: Tensor, networks: Tensor) -> Rows:
        """What the site layer reads, given the outputs of the trees and of the networks."""
        mean = trees.lerp(networks, self.share)
        gauges = torch.stack([mean - self.gauge[0], (networks - trees) * self.share], 2) / self.gauge[1, :, None]
        gauges = gauges[..., : 0 if self.linear else 2]
        return Rows(sites, offsets + mean, self.features(parts.dense, parts.onward), gauges, parts.groups)

    def read(self, inputs: Tensor, sites: Tensor) -> Rows:
        """The same for new rows, which all members predict."""
        parts, offsets = self.parts(inputs)
        trees = torch.zeros_like(offsets) if self.linear else self.forest(self.for_trees(parts)).mean(0)
        networks = self.unit * self.networks.outputs(parts.dense).mean(0) if self.has_networks else trees
        return self.rows(parts, offsets, sites, trees, networks)

    def completed(self, outputs: Tensor) -> Tensor:
        """Outputs as the target takes them: two logits for two classes, and a count's mean."""
        if self._count_unit is not None:
            return self.likelihood.mean(outputs) / self._count_unit
        return functional.pad(outputs, (1, 0)) if self.binary else outputs

    def train(self, mode: bool = True) -> "Centre":
        return super().train(False)  # the method trains a copy of the networks

    def forward(self, inputs: Tensor) -> Tensor:
        with full_precision(inputs):
            return self.completed(self.shared(self.read(inputs, inputs.new_empty(0))))


def full_precision(inputs: Tensor) -> Any:
    """A context without autocast, under which the noise of a site with a large level would be rounded away."""
    kind = inputs.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()


class Sites(TaskNetworks):
    """The site layer as the task networks."""

    shares_central = True

    def __init__(self, network: Centre, count: int, example: Any = None) -> None:
        super().__init__()
        self._centre = (network,)  # in a tuple, or its weights would be stored twice
        self.layer, self.spread = SiteLayer(network.likelihood, count, network.shared), Spread(count)

    @property
    def centre(self) -> Centre:
        return self._centre[0]

    def with_central(self, inputs: Any, domains: Tensor) -> tuple[Tensor, Tensor]:
        with full_precision(inputs):
            own, central = self.layer(self.centre.read(inputs, domains))
            return self.centre.completed(own), self.centre.completed(central)

    def forward(self, inputs: Any, domains: Tensor, sizes: list[int]) -> Tensor:
        return self.with_central(inputs, domains)[0]

    def network(self, domain: int) -> nn.Module:
        return _OneSite(self.centre, self.layer.own, self.layer.effects[domain + 1].clone())

    def start_from(self, central: nn.Module) -> None:
        self.layer.effects.zero_()

    def take_from(self, other: TaskNetworks | None, places: Sequence[int], central: nn.Module | None) -> None:
        require(other is not None, "`start_from` has another network. Give a checkpoint of `epsilon` auto.")
        self.load_state_dict(cast(Sites, other).state_dict())
        self.reorder(places)

    def quantiles(self, model: DomainNetworks, probabilities: Sequence[float]) -> nn.Module | None:
        return Quantiles(model, probabilities) if self.layer.counts.sum() >= LEAST_ROWS else None

    def reorder(self, places: Sequence[int]) -> None:
        """Make the present site `places[t]` site t. Where that is -1, the site is new."""
        self.layer.reorder(order := torch.tensor(places))
        self.spread.reorder(order)

    def update(self, rows: Rows, targets: Tensor, weights: Tensor) -> None:
        """Let sites take further rows, and learn from them how noisy they are."""
        sites = rows.sites.unique()
        before, surprises = self.layer.counts[sites + 1], self.layer.update(rows, targets, weights)
        if self.layer.likelihood.is_quadratic:
            self.spread.update(sites, before, self.layer.counts[sites + 1], surprises[:, 0])


class _OneSite(nn.Module):
    """It holds no other site's numbers."""

    own: Tensor
    effects: Tensor

    def __init__(self, centre: Centre, own: Tensor, effects: Tensor) -> None:
        super().__init__()
        self.centre = centre
        self.register_buffer("own", own)
        self.register_buffer("effects", effects)

    def forward(self, inputs: Tensor) -> Tensor:
        with full_precision(inputs):
            rows = self.centre.read(inputs, inputs.new_empty(0))
            departures = (rows.columns().index_select(2, self.own) * self.effects).sum(2)
            return self.centre.completed(self.centre.shared(rows) + departures)


class Quantiles(nn.Module):
    """From (rows, 1) predictions, each row's domain or -1, and the raw inputs to a quantile for each probability."""

    def __init__(self, model: DomainNetworks, probabilities: Sequence[float]) -> None:
        super().__init__()
        sites = cast(Sites, model.tasks)
        self.normalize, self.rescale, self.sites, self.centre = model.normalize, model.rescale, sites, sites.centre
        self.scores, self.counted = sites.spread.scores(probabilities), model.spec.counted

    def forward(self, predictions: Tensor, domains: Tensor, inputs: Any) -> tuple[Tensor, ...]:
        columns, layer, spread = self.centre.columns, self.sites.layer, self.sites.spread
        inputs = inputs["features"] if isinstance(inputs, Mapping) else inputs
        domains = domains.to(self.centre.base.device)
        values = predictions[:, 0].to(domains.device, torch.float32 if domains.is_mps else predictions.dtype)
        groups, further = domains[:, None][:, :0], self.centre.base.new_zeros(())
        if any(columns.groupings) or columns.group_levels or columns.time is not None:
            inputs = functional.pad(self.normalize(inputs.to(self.centre.base)), (columns.first, 0))
            groups, codes = (parts := columns(inputs)).groups, parts.codes
            further = ((codes == 0) * self.centre.features.of_unknown).sum(1) if columns.levels else further
            if columns.time is not None:
                further = further + spread.drifted(inputs[:, columns.roles["time"][0]] - self.centre.end)
        variance = layer.variance(domains, groups)[:, 0] + further
        if self.counted:
            return tuple(q.to(predictions) for q in count_quantiles(values, variance, layer.dispersion, self.scores))
        gaps = spread(self.rescale.undo(values).to(variance), domains, variance, layer.dispersion, self.scores)
        return tuple(predictions[:, 0] + (self.rescale.scale * gap).to(predictions) for gap in gaps)
