"""Members with different epsilons train side by side. Each keeps its best epoch, and validation mixes them.

The model's own networks always hold the members' best epochs so far, so any checkpoint can be served. The weights that
train are the learner's. hold.py has the constraint and the dual step.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cross_learning.core.distances import DISTANCES
from cross_learning.core.factories import Factory
from cross_learning.core.methods.auto import verdict
from cross_learning.core.methods.auto.hold import Hold
from cross_learning.core.methods.auto.learner import Learner, Members
from cross_learning.core.methods.auto.new_domains import fit_domains
from cross_learning.core.methods.base import Epoch, Method, Step
from cross_learning.core.networks.building import evaluating
from cross_learning.core.networks.table import Member, TableNetwork
from cross_learning.core.ranks import sum_over_ranks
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


class Auto(Method):
    """Sharing that sets itself, on the table network with adapters.

    Args:
        epsilon: One value for all members in place of their own: 0 pools all domains, and inf lifts the constraint.
        patience: Stop after this many epochs in which no useful member has improved on validation.
        lr: Scales all step sizes. By default 0.001, or 0.0003 on a backbone's features. The module's `lr` is not
            used, since it is usually set for another network.
    """

    task_networks, weighting, selects_epoch = "adapters", "sample", True
    lr = 1e-3
    weights: Learner

    def __init__(self, epsilon: float | None = None, patience: int = 12, lr: float | None = None) -> None:
        require(epsilon is None or epsilon >= 0, f"`epsilon` is {epsilon}. Give 0, a positive number, or inf.")
        require(lr is None or 0 < lr < math.inf, f"The method's lr is {lr}. Give a positive number.")
        self.epsilons = [own if epsilon is None else float(epsilon) for own, _ in MEMBERS]
        self.patience, self._given_lr, self.findings = patience, lr, dict[str, Any]()
        self._epochs, self._improved_at, self._records = 0, 0, torch.full((len(MEMBERS),), math.inf)

    def network(self, option: Factory | None) -> Factory:
        require(
            option in (None, "table", "linear")
            and (option or len(self.model.spec["input_shape"]) < 3 or self.model.backbone),
            "`epsilon` auto trains the network table, or linear, on vectors or on a `backbone`'s features. For "
            "another network give `epsilon` a number, or run a sweep.",
        )
        linear = {"pace": 0.0, "linear_path": True, "on_inputs": 1.0, "on_hidden": 0.0} if option == "linear" else {}
        members = [member._replace(**linear) for _, member in MEMBERS]  # type: ignore[arg-type]
        return functools.partial(TableNetwork, members=members, width=1 if linear else 64)

    def batch_size(self, rows: int) -> int:
        """At least four steps an epoch. Steps grow with the rows, and with the count of the domains' numbers."""
        for_domains = min(rows / 10, self.served.adapters.slopes[0].numel() / 40)
        return math.ceil(min(rows / 4, max(256, min(4096, 5 * math.sqrt(rows)), for_domains)))

    def setup(self) -> None:
        adapters, target = self.model.tasks, self.model.target
        assert isinstance(adapters, TableAdapters)
        adapters.hold = Hold(self.epsilons, adapters.central.num_features, adapters.central.unit)
        self.lr = self._given_lr or (1e-3 if self.model.backbone is None else 3e-4)
        self.served = Members(adapters)
        self.served.central.mix_weights.copy_(self._first_votes() / self._first_votes().sum())
        self.weights = Learner(self.served)
        self.served.requires_grad_(False)
        self.distance, self._logits = DISTANCES[target.distance], adapters.central.unit != 1
        # A target's loss is a mean over its outputs, and the hold is weighed against a negative log-likelihood.
        self._loss_scale = 1 if self.model.spec.get("classes") else target.num_outputs / (1 if self._logits else 2)

    def _first_votes(self) -> Tensor:
        """The mix starts even, so that a small validation set does not decide alone. A pooled member starts at 0."""
        return torch.tensor([0.5 if epsilon > 0 or not any(self.epsilons) else 0.0 for epsilon in self.epsilons])

    def losses(self, outputs: Tensor, targets: Tensor, domains: Tensor) -> Tensor:
        """Each member's and row's loss."""
        outputs = self.model.target.restrict(self.served.central.completed(outputs), domains)
        repeated = targets.expand(len(outputs), *targets.shape).flatten(0, 1)
        return self._loss_scale * self.model.target.loss(outputs.flatten(0, 1), repeated).view(len(outputs), -1)

    # Training

    @torch.no_grad()
    def begin(self, epoch: Epoch) -> None:
        """Start at the class frequencies, or with the levels half way to the domains' shrunken means."""
        rows = epoch.collect("train", lambda step: {"targets": step.targets, "domains": step.domains})
        central, means = self.served.central, verdict.own_means(self.model, **rows)
        if counts := self.model.spec.get("class_counts"):
            logits = (self.model.tensor(counts).sum(0) + 1).log()
            central.biases[-1].add_(logits[1] - logits[0] if central.binary else logits - logits.mean())
        elif means is not None and not self._logits:
            sizes = self.model.tensor(self.model.spec["counts"])[:, None]
            self.served.adapters.levels.add_(means * sizes / (sizes + 2) / 2 * (self.served.hold.epsilon > 0))

    def start(self) -> None:
        self._counts = self.model.tensor(self.model.spec["counts"])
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
            probabilities = (
                outputs.softmax(2) if self.model.spec.get("classes") and not network.binary else outputs.sigmoid()
            )
            noise = (probabilities * (1 - probabilities)).mean(2)
        self.weights.moments += sum_over_ranks(features.mT @ (features * real[:, None]))
        self.weights.noise += sum_over_ranks((noise * real).sum(1))[:, None, None]

    def after_step(self, step: Step) -> None:
        per_epoch = math.ceil(step.epoch_length / step.accumulate)
        self.weights.after_step(self._epochs * per_epoch + step.index // step.accumulate + 1, per_epoch)

    def after_epoch(self, epoch: Epoch) -> dict[str, float]:
        with torch.no_grad(), torch.autocast(self._counts.device.type, enabled=False):
            if self.model.shared_is_fixed:
                self.adapt(epoch)
                return {}
            self.weights.after_epoch(self._counts, dual=self._epochs > 0)
            self._epochs += 1
            losses = self._keep_best(epoch)
            if epoch.last or self._epochs - self._improved_at > self.patience:
                self._finish(epoch)
        hold = self.weights.live.hold
        members = verdict.as_builtins(multiplier=hold.multipliers, distance=hold.distances, member_loss=losses)
        return {
            f"{tag}/member_{k}_epsilon_{self.epsilons[k]:g}": value
            for k, member in enumerate(members)
            for tag, value in member.items()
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
        """Choose the mix greedily, and note what the run has found."""
        served, hold = self.served, self.served.hold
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
        self.finished, scores = True, {}
        if outputs is not None:
            rivals = {"this model": served.central.mix(outputs)}
            if 0 in self.epsilons:
                rivals["one pooled network"] = served.central.completed(outputs[self.epsilons.index(0)])
            rivals = {name: self.model.target.restrict(own, rows["domains"]) for name, own in rivals.items()}
            training = epoch.collect("train", lambda step: {"targets": step.targets, "domains": step.domains})
            if (means := verdict.own_means(self.model, **training)) is not None:
                rivals[f"each domain's {'commonest class' if self._logits else 'mean'}"] = means[rows["domains"]]
            scores = verdict.compare(self.model, rivals, rows["targets"])
        path = verdict.as_builtins(
            epsilon=torch.tensor(self.epsilons, dtype=torch.float64),
            validation_loss=self._records,
            weight=served.central.mix_weights,
            multiplier=hold.multipliers,
            distance=hold.distances,
        )
        differences = verdict.differences(self.model, epoch.exact()["distance"])
        self.findings = {"scores": scores, "path": path[::-1], "differences": differences}

    def adapt(self, epoch: Epoch) -> bool:
        """Fit the domains that have training rows, and nothing else."""
        rows = epoch.collect("train", lambda s: {"inputs": s.inputs, "targets": s.targets, "domains": s.domains})
        curvature = 1 if not self._logits else 1 / 2 if self.model.target.strata > 2 else 1 / 4
        with evaluating(self.served):
            fit_domains(self.served, self.losses, curvature, rows)
        self.finished = True
        return True

    # Reporting and storing

    def path(self) -> Sequence[Mapping[str, float]]:
        return self.findings.get("path", [])

    def remarks(self, history: list[dict[str, float]]) -> list[str]:
        return verdict.sentences(self.model, self.findings) if self.findings else []

    @property
    def multipliers(self) -> Any:
        """Each member's, at its best epoch."""
        return self.served.hold.multipliers.flatten().cpu().numpy()

    def state_dict(self) -> dict[str, Tensor]:
        return {"records": self._records, "epochs": torch.tensor([self._epochs, self._improved_at])}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._records, (self._epochs, self._improved_at) = state["records"].cpu(), state["epochs"].tolist()
