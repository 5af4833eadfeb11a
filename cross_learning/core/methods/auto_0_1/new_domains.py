"""Fit some domains' levels and slopes to their own rows, with all that the domains share held fixed."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core.methods.auto_0_1.learner import Members

_DOMAINS_AT_ONCE = 64
_STEPS = 20
Losses = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the members' outputs, the targets and the domains to each member's and row's negative log-likelihood."""


def fit_domains(members: Members, losses: Losses, curvature: float, rows: dict[str, Tensor]) -> None:
    """Minimise each domain's summed loss plus its terms of the Lagrangian, at the multipliers that training found.

    The steps are Newton's with one fixed bound on the Hessian, so the first is exact for the squared error. A step that
    does not help, as may happen with a user's loss, is taken back and halved.

    Args:
        curvature: The largest second derivative of the loss in an output.
        rows: The "inputs", "targets" and "domains" of the rows.
    """
    hold, adapters = members.hold, members.adapters
    precision = functional.pad(hold.slope_precision(), (1, 0, 1, 0))
    precision[:, :1, :1] = hold.level_precision
    precision = precision + 1e-3 * torch.eye(precision.shape[1]).to(precision)
    for domains in rows["domains"].unique().split(_DOMAINS_AT_ONCE):
        chosen = torch.isin(rows["domains"], domains)
        own = {name: values[chosen] for name, values in rows.items()}
        numbers = _solve(members, losses, curvature, precision, own) * (hold.epsilon > 0)[..., None]
        adapters.levels.data[:, domains], adapters.slopes.data[:, domains] = numbers[..., 0], numbers[..., 1:]


@torch.inference_mode(False)
def _solve(members: Members, losses: Losses, curvature: float, precision: Tensor, rows: dict[str, Tensor]) -> Tensor:
    """(members, domains, outputs, 1 + features): the level and the slopes of each domain among the rows."""
    _, places, sizes = rows["domains"].unique(return_inverse=True, return_counts=True)
    with torch.no_grad():
        central, features = members.central.members(rows["inputs"])
    features = functional.pad(features, (1, 0), value=1.0)
    grams = torch.stack([own.mT @ own for own in features[:, places.argsort()].split(sizes.tolist(), 1)], 1)
    factors = torch.linalg.cholesky((curvature * grams + precision[:, None]).cpu().double())

    @torch.enable_grad()
    def value_and_gradient(numbers: Tensor) -> tuple[Tensor, Tensor]:
        numbers = numbers.detach().requires_grad_()
        outputs = central + (numbers.index_select(1, places) * features[:, :, None]).sum(3)
        values = (numbers @ precision[:, None] * numbers).sum((2, 3)) / 2
        values = values.index_add(1, places, losses(outputs, rows["targets"], rows["domains"]))
        return values.detach()[..., None, None], torch.autograd.grad(values.sum(), numbers)[0]

    numbers = central.new_zeros(len(central), len(sizes), central.shape[2], features.shape[2])
    values, gradient = value_and_gradient(numbers)
    lengths = torch.ones_like(values)
    for _ in range(_STEPS):
        step = torch.cholesky_solve(gradient.mT.cpu().double(), factors).mT.to(numbers)
        if step.abs().max() < 1e-4:
            break
        new_values, new_gradient = value_and_gradient(tried := numbers - lengths * step)
        better = new_values <= values
        numbers, values = tried.where(better, numbers), new_values.where(better, values)
        gradient, lengths = new_gradient.where(better, gradient), lengths.where(better, lengths / 2)
    return numbers
