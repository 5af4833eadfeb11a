"""A network for rows of numbers and categories, as one or several members that run side by side."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cross_learning.core.ranks import sum_over_ranks

LOGIT_SCALE = 2.5
"""How much more widely logits spread than a standardised target."""
_BINS, _MOST_BINNED = 12, 64
_CALIBRATION_ROWS = 20_000
_INPUT_FEATURES, _HIDDEN_FEATURES, _LEAST_HIDDEN_FEATURES = 256, 24, 4
_MOST_DOMAIN_NUMBERS = 2_000_000


class Member(NamedTuple):
    """One member's settings."""

    pace: float = 0.3
    """How fast its hidden layers learn. At 0 they are switched off."""
    dropout: float = 0.2
    """Of whole inputs, on their way to the hidden layers."""
    linear_path: bool = True
    on_inputs: float = 1.0
    """How much the inputs count among the features along which a domain may depart."""
    on_hidden: float = 1.0
    """The same for the last hidden layer and the output."""


class Encoder(nn.Module):
    """Scales each input by its quantiles and clips it softly, so that a wild cell counts as merely a large one.

    An input with many values also gets a piecewise-linear code over quantile bins, as in "On Embeddings for Numerical
    Features in Tabular Deep Learning".
    """

    middle: Tensor
    spread: Tensor
    source: Tensor
    low: Tensor
    slope: Tensor
    mean: Tensor
    basis: Tensor

    def __init__(self, bins: Sequence[int], components: int, standardised: bool) -> None:
        super().__init__()
        self.bins, self.standardised, inputs = list(bins), standardised, len(bins)
        source = torch.cat([torch.arange(inputs), torch.arange(inputs).repeat_interleave(torch.tensor(bins))])
        self.register_buffer("source", source)  # the input that each encoded value comes from
        for name, size in (("middle", inputs), ("low", sum(bins)), ("slope", sum(bins)), ("mean", len(source))):
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("spread", torch.ones(inputs))
        self.register_buffer("basis", torch.eye(inputs, min(inputs, components)))

    def calibrate(self, inputs: Tensor) -> None:
        """Fit the scaling, the bins and the main components to training rows."""
        x = inputs[:: math.ceil(len(inputs) / _CALIBRATION_ROWS)].to(self.mean)
        quantiles = x.sort(0).values[torch.linspace(0, len(x) - 1, _BINS + 1).round().long()]
        middle, spread = torch.zeros_like(x[0]), torch.ones_like(x[0])
        if not self.standardised:  # one scale for all, which keeps the geometry of a pretrained network's features
            middle, spread = x.mean(0), spread * x.var(0, correction=0).mean().sqrt().clamp_min(1e-12)
            if len(self.bins) <= _MOST_BINNED:  # so few inputs are measurements, each in its own unit
                spread = torch.where(x.std(0, correction=0) > 0, x.std(0, correction=0), 1)
        inner = (quantiles[-2] - quantiles[1]) / 2  # which a wild cell leaves alone, unlike the deviation
        wild = (inner > 0) & (inner < spread / 2) & (self.standardised or len(self.bins) <= _MOST_BINNED)
        self.middle.copy_(torch.where(wild, quantiles[_BINS // 2], middle))
        self.spread.copy_(torch.where(wild, inner, spread))
        start = 0
        for i, bins in enumerate(self.bins):
            if bins:
                edges = (quantiles[:, i] if bins == _BINS else x[:, i]).unique()[: bins + 1]
                self.low[start : start + len(edges) - 1] = edges[:-1]
                self.slope[start : start + len(edges) - 1] = 1 / edges.diff()
                start += bins
        self.mean += self(x).mean(0)
        clipped = self(x)[:, : x.shape[1]]
        if self.basis.shape[1] < x.shape[1]:
            self.basis.copy_(torch.linalg.eigh((clipped.T @ clipped).cpu().double())[1][:, -self.basis.shape[1] :])
        self.basis /= (clipped @ self.basis).square().sum(1).mean().sqrt().clamp_min(1e-3)

    def forward(self, x: Tensor) -> Tensor:
        codes = ((x.index_select(1, self.source[len(self.bins) :]) - self.low) * self.slope).clamp(0, 1)
        x = ((x - self.middle) / self.spread).clamp(-1e4, 1e4)
        return torch.cat([x * (1 + (x / 3).square()).rsqrt(), codes], 1) - self.mean


class TableNetwork(nn.Module):
    """Two hidden layers and a linear path. Its output is a weighted mean of its members' outputs.

    Every parameter and buffer outside `encoder` has the members along its first axis. Two classes take one logit.
    """

    mix_weights: Tensor
    projection: Tensor
    feature_mean: Tensor
    feature_std: Tensor
    settings: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        spec: Mapping[str, Any] | None = None,
        width: int = 64,
        members: Sequence[Member] = (Member(),),
    ) -> None:
        super().__init__()
        spec, inputs, count = spec or {}, math.prod(input_shape), len(members)
        self.binary = len(spec.get("classes") or []) == 2
        self.unit = LOGIT_SCALE if spec.get("classes") or spec.get("labels") else 1.0
        self.num_outputs = outputs = 1 if self.binary else num_outputs
        bins = [min(_BINS, levels - 1) if levels > 3 else 0 for levels in spec.get("input_levels", [math.inf] * inputs)]
        bins = bins if sum(map(bool, bins)) <= _MOST_BINNED and any(m.pace for m in members) else [0] * inputs
        # With very many domains there are fewer features, so that their numbers stay within a limit.
        room = _MOST_DOMAIN_NUMBERS // (count * outputs * spec.get("first_domains", len(spec.get("domains", [None]))))
        most = max(1, min(_INPUT_FEATURES // outputs, room - _LEAST_HIDDEN_FEATURES - 2))
        self.encoder = Encoder(bins, most, "columns" in spec)
        encoded, components = len(self.encoder.source), self.encoder.basis.shape[1]
        hidden = min(_HIDDEN_FEATURES, max(_LEAST_HIDDEN_FEATURES, room - components - 2))
        self.num_features = components + hidden + (outputs == 1)
        self.register_buffer("settings", torch.tensor(members, dtype=torch.float32)[..., None, None])
        self.register_buffer("mix_weights", torch.full((count,), 1 / count))
        self.register_buffer("projection", torch.randn(count, width, hidden))
        self.register_buffer("feature_mean", torch.zeros(count, 1, self.num_features - components))
        self.register_buffer("feature_std", torch.ones_like(self.feature_mean))
        # Adam's steps have one size, so weights that are stored divided by the pace move at that pace.
        pace = self.settings[:, 0].where(self.settings[:, 0] > 0, 1)
        sizes = ((encoded, width, 1), (width, width, 1), (width, outputs, 0.1))
        self.weights = nn.ParameterList(torch.randn(count, a, b) * gain / a**0.5 / pace for a, b, gain in sizes)
        self.biases = nn.ParameterList(
            torch.randn(count, 1, b) * std for b, std in ((width, 0.3), (width, 0), (outputs, 0))
        )
        self.linear = nn.Parameter(torch.zeros(count, encoded, outputs))
        self.log_gains = nn.Parameter(torch.zeros(count, inputs, 1))  # a soft choice among the inputs

    def calibrate(self, inputs: Tensor) -> None:
        """Fit the encoder to the training inputs."""
        self.encoder.calibrate(inputs.flatten(1))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups, with each one's multiple of `lr`."""
        linear = 10 * self.unit * min(1, 4 / self.linear.shape[1] ** 0.5)
        undecayed = ((list(self.biases), 10), ([self.linear], linear), ([self.log_gains], 60))
        groups: list[dict[str, Any]] = [{"params": list(self.weights), "lr_factor": 10}]
        groups += [{"params": params, "lr_factor": factor, "weight_decay": 0.0} for params, factor in undecayed]
        return [group | {"betas": (0.9, 0.95)} for group in groups]

    def _run(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The encoded inputs, and each member's last hidden layer and outputs."""
        pace, dropout, linear_path = self.settings.unbind(1)[:3]
        source, encoded = self.encoder.source, self.encoder(inputs := inputs.flatten(1))
        gains, hidden = self.log_gains.exp().index_select(1, source), encoded.expand(len(pace), -1, -1)
        if self.training:
            hidden = (torch.rand_like(inputs).index_select(1, source) - dropout).ceil_().mul_(encoded).div_(1 - dropout)
        hidden = torch.baddbmm(self.biases[0], hidden, self.weights[0] * (gains * pace)).relu()
        hidden = torch.baddbmm(self.biases[1], hidden, self.weights[1] * pace).relu()
        outputs = torch.baddbmm(self.biases[2], hidden, self.weights[2] * (pace * self.unit))
        return encoded, hidden, outputs + torch.einsum("ni,kio->kno", encoded, self.linear * (gains * linear_path))

    def outputs(self, inputs: Tensor) -> Tensor:
        """Each member's: (members, rows, outputs)."""
        return self._run(inputs)[2]

    def members(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's outputs, and the features along which a domain may depart from them: (members, rows, ...).

        The features are the inputs or their main components, a fixed projection of the last hidden layer, and a single
        output itself, so that a domain can scale it. They carry no gradient.
        """
        encoded, hidden, outputs = self._run(inputs)
        on_inputs, on_hidden = self.settings.unbind(1)[3:]
        learned, size = hidden.detach() @ self.projection, self.projection.shape[2]
        if self.num_outputs == 1:
            learned = torch.cat([learned, outputs.detach()], 2)
        if self.training:
            self._track(learned)
        learned = (learned - self.feature_mean) * (on_hidden / self.feature_std)
        components = encoded[:, : len(self.encoder.bins)] @ self.encoder.basis * on_inputs
        return outputs, torch.cat([components, learned[..., :size] * size**-0.5, learned[..., size:] * 0.5], 2)

    def _track(self, features: Tensor) -> None:
        """Follow the features' mean and deviation, alike on all ranks."""
        features = features.to(self.feature_mean.dtype)
        sums = features.sum(1, keepdim=True), features.square().sum(1, keepdim=True)
        total, squares, count = sum_over_ranks(torch.stack([*sums, torch.full_like(sums[0], features.shape[1])]))
        self.feature_mean.lerp_(total / count, 0.3)
        variance = (squares - 2 * total * self.feature_mean) / count + self.feature_mean.square()
        self.feature_std.lerp_(variance.clamp_min(0).sqrt() + 0.01, 0.3)

    def completed(self, outputs: Tensor) -> Tensor:
        """Outputs as the target takes them: with a logit of 0 for the first of two classes."""
        return functional.pad(outputs, (1, 0)) if self.binary else outputs

    def mix(self, outputs: Tensor) -> Tensor:
        """The members' outputs as one."""
        return self.completed((outputs * self.mix_weights[:, None, None]).sum(0))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.mix(self._run(inputs)[2])
