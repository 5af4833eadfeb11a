"""`auto` for any network: cross-learning on a few numbers per domain, with an epsilon that validation rows set.

    primal step:  descend  mean_t (loss_t + lambda_t * distance_t),  and g's own loss on a fifth of the rows
    dual step:    alpha_t   = the factor for which g + alpha_t (f_t - g) does best on the validation rows
                  epsilon_t = alpha_t^2 * distance_t
                  lambda_t <- lambda_t * sqrt(distance_t / epsilon_t)
    projection:   the domain's own numbers are multiplied by min(alpha_t, 1)

So a domain whose departure does not hold up on new rows is drawn in, and one that could depart further is let go. The
multiplier alone would hold it only on its training rows, where it soon agrees with g anyway.
"""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core.distances import DISTANCES
from cross_learning.core.methods.base import Method, insisting
from cross_learning.core.methods.functional import adaptive_step
from cross_learning.core.sites.head import SiteHead
from cross_learning.core.spec import DataSpec
from cross_learning.core.step import Epoch, Step
from cross_learning.core.targets import Classes, LabelSets, Numbers, has_usual_likelihood
from cross_learning.core.task_networks.gains import Gains
from cross_learning.errors import require

_PAIRED = 5  # one in so many rows also goes through the central network
_TRIED = (0.5, 0.5**0.5, 1.0)
_BEYOND = (2**0.5, 2.0)  # extrapolated, since outputs beyond f_t may be no valid input of a user's loss
_SCALES, _WEIGHTS = (0.35, 0.5, 0.7, 1.0, 1.4), tuple(2.0**power for power in range(-3, 5))
_BORROWED_ROWS = 200  # how many of all domains' validation rows weigh in beside a domain's own


class AutoAdapters(Method):
    """What `auto` is for images, for an encoder that trains, and for a network of your own."""

    uses_validation = unlearns = splits_by_domain = True
    _validated: bool | None

    def configure(self, options: Mapping[str, Any], spec: DataSpec) -> dict[str, Any]:
        require(not options["compile"], "`epsilon` auto changes the layers in each pass. Leave `compile` out.")
        return insisting(options, task_networks=Gains)

    def setup(self) -> None:
        self.tasks, target = cast(Gains, self.model.tasks), self.model.target
        self._distance, self._validated, self._solved = DISTANCES[target.distance], None, False
        has_logits = target.distance == "logits" and (not target.custom_loss or self.tasks.gives_head)
        self._scales = _SCALES if has_logits else (1.0,)
        # Under a user's loss, the outputs for numbers may stand for something else, such as their logarithms.
        if type(target).loss in (Classes.loss, LabelSets.loss) or has_usual_likelihood(target):
            self.tasks.add_site_head()
        self.updates_known = self.tasks.site_head is not None

    @property
    def multipliers(self) -> np.ndarray:
        """One for each domain."""
        return self.tasks.multipliers.double().cpu().numpy()

    def start(self) -> None:
        self._learns, self._solved = self.model.tensor(self.model.spec.counts) > 0, False
        if self.tasks.site_head is not None:
            self.tasks.site_head.forget(self._learns.tolist())

    def objective(self, step: Step) -> Tensor:
        if self._solved:  # training goes on after all
            self.start()
        total = torch.zeros(())
        for piece in step.pieces:
            rows = _paired_rows(piece.sizes, self.model.position[0] + step.index)
            outputs, central = self.tasks.with_central(piece.inputs, piece.domains, rows)
            piece.outputs, piece.weights = piece.finished(outputs), piece.weights * self._learns[piece.domains]
            total = total + piece.total(piece.loss)
            if len(central):
                pair = piece.take(rows)
                pair.outputs, pair.central = piece.outputs[rows], pair.finished(central)
                held = _PAIRED * self.tasks.multipliers[pair.domains] * self._distances(pair)
                total = total + pair.total(pair.central_loss + held)
        return total / len(self._learns)

    def _distances(self, step: Step) -> Tensor:
        return self.model.target.row_distances(self._distance, step.outputs, step.central, step.targets)

    def after_step(self, step: Step) -> None:
        if not self.model.shared_is_fixed:
            self.tasks.centre(len(step.pieces) > 1)

    @torch.no_grad()
    def after_epoch(self, epoch: Epoch) -> dict[str, float]:
        logged = self._dual_step(epoch) if self.model.position[0] % 2 or epoch.last else {}
        if epoch.last:
            self.conclude(epoch)
        return logged | self._tagged("multiplier", self.multipliers)

    @torch.no_grad()
    def conclude(self, epoch: Epoch) -> None:
        if self.tasks.site_head is not None and not self._solved:
            self._solve_head(self.tasks.site_head, epoch, self._learns)
            self._solved = True

    def _tagged(self, tag: str, values: np.ndarray) -> dict[str, float]:
        return self.model.by_domain(tag, values) or {f"{tag}/mean": float(np.nanmean(values))}

    # The dual step

    def _losses(self, step: Step, mixtures: list[Tensor]) -> Tensor:
        """(rows, scales, mixtures). Logits are tried at several scales, or mere caution would seem an improvement."""
        losses, scales = self.model.target.row_losses, self._scales
        tried = [losses(scale * outputs, step.targets, step.sizes) for scale in scales for outputs in mixtures]
        return torch.stack(tried, 1).unflatten(1, (len(scales), -1))

    def _along_departure(self, step: Step) -> dict[str, Tensor]:
        losses = self._losses(step, [step.central.lerp(step.outputs, alpha) for alpha in _TRIED])
        return {"losses": losses, "distances": self._distances(step), "domains": step.domains}

    def _dual_step(self, epoch: Epoch) -> dict[str, float]:
        rows = {name: values.cpu() for name, values in epoch.collect("val", self._along_departure).items()}
        self._validated = bool(rows)
        if not rows:
            return {}
        domains, count = rows["domains"].numpy(), len(self._learns)
        alphas = _best_factors(rows["losses"], domains, count)
        stepped = self.model.tensor(adaptive_step(self.multipliers, 1 / alphas))
        self.tasks.multipliers.copy_(stepped.where(self._learns, self.tasks.multipliers))
        self.tasks.scale(self.model.tensor(alphas.clip(max=1)).where(self._learns, 1))
        with np.errstate(invalid="ignore"):
            distances = np.bincount(domains, rows["distances"].numpy(), count) / np.bincount(domains, minlength=count)
        return self._tagged("distance", distances) | self._tagged("epsilon", alphas**2 * distances)

    # The site layer

    def _run_head(self, step: Step) -> tuple[Tensor, Tensor]:
        """The head's inputs, and the outputs of each row's domain as (rows, outputs)."""
        seen: list[Tensor] = []
        with self.tasks.head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            outputs = self.tasks(step.inputs, step.domains)
        return seen[-1].to(self.model.loss_dtype), outputs.to(self.model.loss_dtype).view(len(seen[-1]), -1)

    def _solve_head(self, head: SiteHead, epoch: Epoch, domains: Tensor) -> None:
        """Give the site layer the training rows of some domains."""
        target, sketch = self.model.target, head.sketch().to(self.model.loss_dtype)

        def read(step: Step) -> dict[str, Tensor]:
            hidden, outputs = self._run_head(step)
            if isinstance(target, Numbers):
                outputs = outputs - head.weight * head.opinion(hidden.to(head.basis), step.domains)
                wanted = (target.standardise(step.targets.view_as(outputs)).to(outputs) - outputs) / _WEIGHTS[-2]
            elif isinstance(target, Classes):
                wanted = functional.one_hot(step.targets, target.num_outputs).to(outputs) - 1 / target.num_outputs
            else:
                wanted = (step.targets.view_as(outputs).to(outputs) - 0.5).nan_to_num()
            weights = torch.ones_like(step.weights) if step.sample_weights is None else step.sample_weights
            return {"sketched": hidden @ sketch, "targets": wanted, "domains": step.domains, "weights": weights}

        rows = epoch.collect("train", read)
        if is_new := not head.basis.any():
            head.start_from(rows["sketched"])
        head.take(**{name: values[domains[rows["domains"]]] for name, values in rows.items()})
        if is_new:
            self._weigh_head(head, epoch)

    def _weigh_head(self, head: SiteHead, epoch: Epoch) -> None:
        def read(step: Step) -> dict[str, Tensor]:
            hidden, outputs = self._run_head(step)
            opinion = head.opinion(hidden.to(head.basis), step.domains)
            return {"losses": self._losses(step, [step.finished(outputs + (w - 1) * opinion) for w in _WEIGHTS])}

        if rows := epoch.collect("val", read):
            sums = rows["losses"].cpu().double().sum(0).numpy()
            grid, least = np.meshgrid(self._scales, _WEIGHTS, indexing="ij"), sums.min() / len(rows["losses"])
            scale, weight = (torch.tensor(_likely(values.ravel(), sums.ravel(), least)) for values in grid)
            head.keep(scale=scale, weight=weight)

    @torch.no_grad()
    def update(self, epoch: Epoch) -> None:
        """Known domains' rows go to the site layer. New domains, which have `counts`, are left to gradient steps."""
        known = self.model.tensor(self.model.spec.counts) == 0
        self._solve_head(cast(SiteHead, self.tasks.site_head), epoch, known)

    def remarks(self, history: list[dict[str, float]]) -> list[str]:
        remarks = {
            "No layer inside this network can be adapted, so the domains differ only in its head.": (
                not self.tasks.layer_names and self.model.backbone is None
            ),
            "Without validation samples, `epsilon` auto cannot tell how far the domains should depart, and does not "
            "hold them. Give some.": self._validated is False and not self.model.shared_is_fixed,
        }
        return [remark for remark, applies in remarks.items() if applies]


def _paired_rows(sizes: list[int], turn: int) -> Tensor:
    """The rows whose turn it is. They follow from a row's place in its domain, so no other domain's rows matter."""
    domains = np.repeat(range(len(sizes)), sizes)
    places = np.arange(len(domains)) - domains.searchsorted(domains)
    return torch.from_numpy(np.flatnonzero((places + domains - turn) % _PAIRED == 0))


def _best_factors(losses: Tensor, domains: np.ndarray, count: int) -> np.ndarray:
    """Each domain's alpha, which without evidence is 1."""
    tried = losses[:, losses.mean(0).argmin(0), range(len(_TRIED))].double().numpy()
    sums = np.stack([np.bincount(domains, column, count) for column in tried.T], 1)
    sums, unit = sums + min(len(domains), _BORROWED_ROWS) * tried.mean(0), tried.mean(0).min()
    (bend, slope, _), ahead = np.polyfit(np.array(_TRIED) - 1, sums.T, 2), np.array(_BEYOND) - 1
    slope = np.maximum(slope, (sums[:, -1] - sums[:, -2]) / (1 - _TRIED[-2]))  # a line, if the parabola turns down
    beyond = sums[:, -1:] + np.outer(slope, ahead) + np.outer(bend.clip(0), ahead**2)
    return _likely(_TRIED + _BEYOND, np.hstack([sums, beyond]), unit)


def _likely(values: Any, losses: np.ndarray, unit: float) -> np.ndarray:
    """The geometric mean of values, weighed by the likelihood of their summed losses, where a row's is about `unit`."""
    weights = np.exp((losses.min(-1, keepdims=True) - losses) / (2 * max(abs(unit), 1e-12)))
    return np.exp(weights @ np.log(values) / weights.sum(-1))
