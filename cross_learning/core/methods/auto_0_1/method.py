"""Members with different epsilons train side by side. Each keeps its best epoch, and validation mixes them.

The model's own networks always hold the members' best epochs so far, so any checkpoint can be served. The weights that
train are the learner's. hold.py has the constraint and the dual step.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cross_learning.core.distances import DISTANCES
from cross_learning.core.methods.auto_0_1.hold import Hold
from cross_learning.core.methods.auto_0_1.learner import Learner, Members
from cross_learning.core.methods.auto_0_1.new_domains import fit_domains
from cross_learning.core.methods.base import DEFAULT_LR, Method, insisting
from cross_learning.core.networks.building import evaluating
from cross_learning.core.networks.table import Member, TableNetwork
from cross_learning.core.ranks import sum_over_ranks
from cross_learning.core.spec import DataSpec
from cross_learning.core.step import Epoch, Step
from cross_learning.core.targets import Numbers
from cross_learning.core.task_networks.adapters import TableAdapters
from cross_learning.errors import require

MEMBERS = (
    (1.0, Member(pace=0.15, dropout=0.3, on_hidden=0.3)),
    (0.4, Member(pace=0.5, dropout=0.2)),
    (0.15, Member(pace=0.15, dropout=0.1, on_hidden=0.3)),
    (0.1, Member(pace=0.5, dropout=0.3, linear_path=False, on_inputs=0.1)),
    (0.05, Member(pace=0.3, dropout=0.2)),
    (0.02, Member(pace=0.5, dropout=0.2, linear_path=False, on_inputs=0.1)),
    (0.01, Member(pace=0.05, dropout=0.3)),
    (0.003, Member(pace=0.3, dropout=0.0)),
    (0.0, Member(pace=0.3, dropout=0.2)),
)
"""Each member's epsilon and settings. The last is one pooled network."""


class NineMembers(Method):
    """It takes only gradient steps, so it also serves `auto` on a table with a loss of the user's own."""

    selects_epoch = uses_validation = True
    weights: Learner

    def __init__(self, epsilon: float | None = None, patience: int = 12, lr: float | None = None) -> None:
        self.epsilons = [own if epsilon is None else float(epsilon) for own, _ in MEMBERS]
        self.patience, self._given_lr = patience, lr
        self._epochs, self._improved_at, self._records = 0, 0, torch.full((len(MEMBERS),), math.inf)

    def configure(self, options: Mapping[str, Any], spec: DataSpec) -> dict[str, Any]:
        option = options["network"]
        linear = {"pace": 0.0, "linear_path": True, "on_inputs": 1.0, "on_hidden": 0.0} if option == "linear" else {}
        members = [member._replace(**linear) for _, member in MEMBERS]  # type: ignore[arg-type]
        chosen: dict[str, Any] = {
            "network": functools.partial(TableNetwork, members=members, width=1 if linear else 64)
        }
        if lr := self._given_lr or (options["backbone"] and options["lr"] == DEFAULT_LR and 3e-4):
            chosen["lr"] = lr
        return chosen | insisting(options, task_networks="adapters", weighting="sample")

    def setup(self) -> None:
        adapters, target, rows = self.model.tasks, self.model.target, sum(self.model.spec.counts)
        assert isinstance(adapters, TableAdapters)
        adapters.hold = Hold(self.epsilons, adapters.central.num_features, adapters.central.unit)
        # At least four steps an epoch. Steps grow with the rows, and with the count of the domains' numbers.
        for_domains = min(rows / 10, adapters.slopes[0].numel() / 40)
        adapters.least_batch = math.ceil(min(rows / 4, max(256, min(4096, 5 * math.sqrt(rows)), for_domains)))
        self.served = Members(adapters)
        self.served.central.mix_weights.copy_(self._first_votes() / self._first_votes().sum())
        self.weights = Learner(self.served)
        self.served.requires_grad_(False)
        self.distance, self._logits = DISTANCES[target.distance], adapters.central.unit != 1
        # A target's loss is a mean over its outputs, and the hold is weighed against a negative log-likelihood.
        self._loss_scale = 1 if self.model.spec.classes else target.num_outputs / (1 if self._logits else 2)

    def _first_votes(self) -> Tensor:
        """The mix starts even, so that a small validation set does not decide alone. A pooled member starts at 0."""
        return torch.tensor([0.5 if epsilon > 0 or not any(self.epsilons) else 0.0 for epsilon in self.epsilons])

    def losses(self, outputs: Tensor, targets: Tensor, domains: Tensor) -> Tensor:
        """Each member's and row's loss."""
        outputs = self.model.target.restrict(self.served.central.completed(outputs), domains)
        repeated = targets.expand(len(outputs), *targets.shape).flatten(0, 1)
        losses = self.model.target.loss(outputs.flatten(0, 1), repeated)
        require(losses.ndim, "`epsilon` auto needs a `loss` with a value per row. Leave its mean out.")
        return self._loss_scale * losses.view(len(outputs), -1)

    # Training

    def begin(self, epoch: Epoch) -> None:
        if self.model.shared_is_fixed:
            self._adapt(epoch)
        elif not self.model.central_trained:
            self._initialise(epoch)

    @torch.no_grad()
    def _initialise(self, epoch: Epoch) -> None:
        """Start at the class frequencies, or with the levels half way to the domains' shrunken means."""
        rows = epoch.collect("train", lambda step: {"targets": step.targets, "domains": step.domains})
        central, target = self.served.central, self.model.target
        if counts := self.model.spec.class_counts:
            logits = (self.model.tensor(counts).sum(0) + 1).log()
            central.biases[-1].add_(logits[1] - logits[0] if central.binary else logits - logits.mean())
        elif isinstance(target, Numbers):
            sizes, values = self.model.tensor(self.model.spec.counts)[:, None], target.standardise(rows["targets"])
            means = (
                sizes.new_zeros(len(sizes), values.shape[1]).index_add_(0, rows["domains"], values.to(sizes)) / sizes
            )
            self.served.adapters.levels.add_(means * sizes / (sizes + 2) / 2 * (self.served.hold.epsilon > 0))

    def start(self) -> None:
        self._counts = self.model.tensor(self.model.spec.counts)
        if self.finished or self.model.position == (0, 0):
            self.weights.restart(self.served)
        self.finished, self._improved_at = False, self._epochs if self.finished else self._improved_at

    def objective(self, step: Step) -> Tensor:
        """The members' Lagrangians, per training row. A row carries its share of its domain's terms."""
        live = self.weights.live
        with torch.autocast(step.weights.device.type, enabled=False):
            central, features = live.central.members(step.inputs.to(self.model.loss_dtype))
            departures, levels, slopes = live.adapters.departures(features, step.domains)
            outputs = central + departures * (live.hold.epsilon > 0)
            losses = self.losses(outputs, step.targets, step.domains)
            self._observe(step, outputs.detach(), central.detach(), features, losses.detach())
            penalties = live.hold.penalty(levels, slopes) / self._counts[step.domains]
            return step.total((losses + penalties).sum(0)) / len(self._counts)

    def _observe(self, step: Step, outputs: Tensor, central: Tensor, features: Tensor, losses: Tensor) -> None:
        """Keep the sums for the dual step, and give the step the outputs that training is scored by."""
        network, real = self.weights.live.central, step.weights > 0
        step.outputs, step.central = (
            self.model.target.restrict(network.mix(o), step.domains) for o in (outputs, central)
        )
        noise = losses / self._loss_scale
        if self._logits:
            probabilities = outputs.softmax(2) if self.model.spec.classes and not network.binary else outputs.sigmoid()
            noise = (probabilities * (1 - probabilities)).mean(2)
        self.weights.moments += sum_over_ranks(features.mT @ (features * real[:, None]))
        self.weights.noise += sum_over_ranks((noise * real).sum(1))[:, None, None]

    def after_step(self, step: Step) -> None:
        per_epoch = math.ceil(step.epoch_length / step.accumulate)
        self.weights.after_step(self._epochs * per_epoch + step.index // step.accumulate + 1, per_epoch)

    def after_epoch(self, epoch: Epoch) -> dict[str, Any]:
        with torch.no_grad(), torch.autocast(self._counts.device.type, enabled=False):
            if self.model.shared_is_fixed:
                self._adapt(epoch)
                return {}
            self.weights.after_epoch(self._counts, dual=self._epochs > 0)
            self._epochs += 1
            losses = self._keep_best(epoch)
            if epoch.last or self._epochs - self._improved_at > self.patience:
                self._finish(epoch)
        hold = self.weights.live.hold
        found = {"multiplier": hold.multipliers, "distance": hold.distances, "member_loss": losses}
        return {
            f"{tag}/member_{k}_epsilon_{self.epsilons[k]:g}": value
            for tag, values in found.items()
            for k, value in enumerate(values.flatten().tolist())
            if math.isfinite(value)
        }

    def _keep_best(self, epoch: Epoch) -> Tensor:
        """Serve the members whose validation loss is their lowest yet, or with no validation all. Return the losses."""
        average = self.weights.average
        rows = epoch.collect(
            "val", lambda s: {"losses": self.losses(average(s.inputs, s.domains), s.targets, s.domains).T}
        )
        losses = rows["losses"].mean(0).cpu().float() if rows else torch.full_like(self._records, math.nan)
        if not rows or ((losses < 0.998 * self._records) & (losses < 1.1 * self._records.min())).any():
            self._improved_at = self._epochs
        self.served.take(average, (losses < self._records) | (not rows))
        self._records = torch.fmin(losses, self._records)
        return losses

    def _finish(self, epoch: Epoch) -> None:
        """Choose the mix greedily."""
        served = self.served
        rows = epoch.collect(
            "val",
            lambda s: {
                "outputs": served(s.inputs, s.domains).transpose(0, 1),
                "targets": s.targets,
                "domains": s.domains,
            },
        )
        votes = self._first_votes().to(self._counts)
        outputs = rows["outputs"].transpose(0, 1) if rows else None
        for _ in range(12 if rows else 0):
            mixes = torch.einsum("mk,kno->mno", (votes + torch.eye(len(votes)).to(votes)) / (votes.sum() + 1), outputs)
            votes[self.losses(mixes, rows["targets"], rows["domains"]).mean(1).argmin()] += 1
        served.central.mix_weights.copy_(votes / votes.sum())
        self.finished = True

    def _adapt(self, epoch: Epoch) -> None:
        """Fit the domains that have training rows, and nothing else."""
        rows = epoch.collect("train", lambda s: {"inputs": s.inputs, "targets": s.targets, "domains": s.domains})
        curvature = 1 if not self._logits else 1 / 2 if self.model.target.strata > 2 else 1 / 4
        with evaluating(self.served):
            fit_domains(self.served, self.losses, curvature, rows)
        self.finished = True

    @property
    def multipliers(self) -> Any:
        """Each member's, at its best epoch."""
        return self.served.hold.multipliers.flatten().cpu().numpy()

    def state_dict(self) -> dict[str, Tensor]:
        return {"records": self._records, "epochs": torch.tensor([self._epochs, self._improved_at])}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._records, (self._epochs, self._improved_at) = state["records"].cpu(), state["epochs"].tolist()
