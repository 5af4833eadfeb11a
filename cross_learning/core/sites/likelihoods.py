"""How targets scatter about an output: what a Newton step needs to know of each kind of target."""

import torch
from torch import Tensor


class Likelihood:
    """Outputs, targets and results have the outputs along their last axis. `dispersion` has a value for each output."""

    has_dispersion = False
    is_quadratic = False
    """Whether one Newton step is exact."""
    step = 1.0
    """The share of a Newton step that is safe to take."""

    def mean(self, outputs: Tensor) -> Tensor:
        """The expected target."""
        raise NotImplementedError

    def link(self, means: Tensor) -> Tensor:
        """The inverse of `mean`."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each row's negative log-likelihood, up to a constant and without the dispersion."""
        raise NotImplementedError

    def newton(self, outputs: Tensor, targets: Tensor, dispersion: Tensor) -> tuple[Tensor, Tensor]:
        """The log-likelihood's slope and its expected curvature. Both are 0 where a target is NaN, for unknown."""
        means = self.mean(outputs)
        known = ~targets.isnan()
        return (targets - means).where(known, 0), (means * (1 - means)).clamp_min(1e-6) * known


class Gaussian(Likelihood):
    """Numbers. The dispersion is the noise's variance."""

    has_dispersion = is_quadratic = True

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def link(self, means: Tensor) -> Tensor:
        return means

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().sum(-1) / 2

    def newton(self, outputs: Tensor, targets: Tensor, dispersion: Tensor) -> tuple[Tensor, Tensor]:
        return (targets - outputs) / dispersion, (1 / dispersion).expand_as(outputs)


class Bernoulli(Likelihood):
    """Two classes as one logit, or a label set."""

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def link(self, means: Tensor) -> Tensor:
        return means.logit(1e-4)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = torch.nn.functional.softplus(outputs) - targets.nan_to_num() * outputs
        return (losses * ~targets.isnan()).sum(-1)


class Categorical(Likelihood):
    """One-hot classes. A step treats each logit alone, which may overshoot up to twofold but ends at the optimum."""

    step = 0.7

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def link(self, means: Tensor) -> Tensor:
        return means.clamp_min(1e-4).log()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -(outputs.log_softmax(-1) * targets).sum(-1)


class NegativeBinomial(Likelihood):
    """Counts. The output is the logarithm of the mean m, and the variance is m + dispersion * m^2."""

    has_dispersion = True

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(-30, 30).exp()

    def link(self, means: Tensor) -> Tensor:
        return means.clamp_min(1e-6).log()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        means = self.mean(outputs)
        return (means - targets + torch.xlogy(targets, targets) - targets * means.log()).sum(-1)

    def newton(self, outputs: Tensor, targets: Tensor, dispersion: Tensor) -> tuple[Tensor, Tensor]:
        means = self.mean(outputs)
        return (targets - means) / (1 + dispersion * means), means / (1 + dispersion * means)
