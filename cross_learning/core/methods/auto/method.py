"""Sharing that sets itself: a cross-fitted centre, and the site layer on its predictions for rows that it has not seen.

Each of five members holds another fold out, and stops early on it, so that every row trains. Their trees grow before
the first step, and their networks take the steps. The layer is solved then, every few epochs and at the end.
"""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cross_learning.core import ranks
from cross_learning.core.methods.auto.centre_fitting import Sample, grow_trees, levels_of
from cross_learning.core.methods.auto.networks import MEMBERS, Centre, Sites, full_precision
from cross_learning.core.methods.base import DEFAULT_LR, Method
from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.scores import merit
from cross_learning.core.sites.fitting import Fit, Variances
from cross_learning.core.sites.system import Rows
from cross_learning.core.spec import DataSpec
from cross_learning.core.step import Epoch, Step
from cross_learning.core.targets.per_row import Classes, Counts, LabelSets, Numbers
from cross_learning.errors import require

_SOLVE_EVERY, _FIRST_ROUNDS, _LAST_ROUNDS = 10, 4, 10
_LEAST_GAIN = 2e-3  # of the networks' held-out score, for an epoch to count as an improvement
_ROWS_AT_ONCE = 8192


class Learner(nn.Module):
    """The networks that train, their running average, and its best epoch."""

    def __init__(self, networks: TableNetwork) -> None:
        super().__init__()
        self.live, self.average, self.best = (copy.deepcopy(networks).requires_grad_(i == 0) for i in range(3))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.live.parameter_groups()


class Auto(Method):
    """Sharing that sets itself, for tables and other vectors.

    Args:
        epsilon: Fixes the mean square by which a site's slopes move its outputs, in units of the noise's variance. At 0
            all sites are pooled. By default the marginal likelihood sets it.
        patience: Stop after this many epochs in which the networks have not improved on the rows that they hold out.
        lr: In place of the module's `lr`, which scales the networks' step sizes. That one's default becomes 0.0003 on a
            backbone's features.
    """

    selects_epoch = has_site_layer = True
    weights: Learner

    def __init__(self, epsilon: float | None = None, patience: int = 5, lr: float | None = None) -> None:
        require(epsilon is None or epsilon >= 0, f"`epsilon` is {epsilon}. Give 0, a positive number, or inf.")
        require(lr is None or 0 < lr < math.inf, f"The method's lr is {lr}. Give a positive number.")
        self._epsilon, self.patience, self._given_lr = epsilon, patience, lr
        self._run: dict[str, Tensor] = {}  # what a run needs to go on
        self._rows: tuple[Sample, Tensor] | None = None
        self._remarks: list[str] = []

    def configure(self, options: Mapping[str, Any], spec: DataSpec) -> dict[str, Any]:
        option, lr_is_given = options["network"], options["lr"] != DEFAULT_LR
        vectors = isinstance(spec.input_shape, list) and len(spec.input_shape) < 3
        require(
            option in (None, "table", "linear")
            and (option or vectors or options["backbone"])
            and not spec.get("dense"),
            "`epsilon` auto trains the network table, or linear, on vectors or on a `backbone`'s features. For "
            "another network give `epsilon` a number, or run a sweep.",
        )
        require(options["task_networks"] in (None, "adapters"), "`epsilon` auto sets `task_networks`. Leave it out.")
        require(not lr_is_given or self._given_lr in (None, options["lr"]), "`lr` is given twice. Keep one.")
        self._by_metric, self._by_domain = options["metric"] is not None, options["weighting"] == "domain"
        lr = self._given_lr or (3e-4 if options["backbone"] and not lr_is_given else options["lr"])
        network = functools.partial(Centre, data=spec, linear=option == "linear")
        return {"network": network, "task_networks": Sites, "weighting": "sample", "lr": lr}

    def setup(self) -> None:
        self.sites, self.centre = cast(Sites, self.model.tasks), cast(Centre, self.model.central)
        target, rows = self.model.target, sum(self.model.spec.counts)
        require(
            not target.custom_loss
            and type(target).loss in (kind.loss for kind in (Classes, Counts, LabelSets, Numbers)),
            "`epsilon` auto solves for the likelihood of numbers, counts, classes or labels. For a `loss` of your own, "
            "give `epsilon` a number.",
        )
        self.sites.layer.pooled = self._epsilon == 0
        self.sites.least_batch = math.ceil(min(rows / 8, max(256, min(4096, 4 * math.sqrt(rows)))))
        self.weights = Learner(self.centre.networks)
        self.centre.requires_grad_(False).eval()

    # The rows

    def _values_of(self, step: Step) -> dict[str, Tensor]:
        """What the method reads of a step's rows."""
        target, inputs = self.model.target, step.inputs.to(self.model.loss_dtype).flatten(1)
        weights = inputs.new_ones(len(inputs)) if step.sample_weights is None else step.sample_weights.to(inputs)
        if isinstance(target, Classes):
            targets = functional.one_hot(step.targets, target.num_outputs)[:, int(self.centre.binary) :]
            weights = weights if target.weights is None else weights * target.weights[step.targets]
        else:
            targets = step.targets.view(len(inputs), -1)
            targets = targets if isinstance(target, Counts | LabelSets) else cast(Numbers, target).standardise(targets)
        keys = step.indices if step.groups is None else step.groups
        if keys is None:  # plain loaders do not say which sample a row is, so its bits stand for it
            bits = torch.cat([inputs, targets.to(inputs)], 1).nan_to_num().float().view(torch.int32).long() % 65521
            keys = (bits * torch.arange(1, bits.shape[1] + 1).to(bits)).sum(1) + step.domains
        folds = (
            (keys % 2**31 * 2654435769 + self.model.seed) % 2**32 * MEMBERS // 2**32
        )  # the golden ratio spreads them
        return {
            "inputs": inputs,
            "targets": targets.to(inputs),
            "sites": step.domains,
            "weights": weights,
            "folds": folds,
        }

    def _weighed(self, weights: Tensor, sites: Tensor) -> Tensor:
        """Weights in the unit in which those of the training rows have a mean of 1."""
        return weights / self.sites.layer.weight_unit / (self._counts[sites] if self._by_domain else 1)

    def _collect(self, epoch: Epoch) -> dict[str, Tensor]:
        rows = epoch.collect("train", self._values_of)
        require(rows["weights"].any(), "All samples have a weight of zero. Give some a positive one.")
        return {name: values[rows["weights"] > 0] for name, values in rows.items()}

    def _sample(self, rows: Mapping[str, Tensor]) -> Sample:
        weights = self._weighed(rows["weights"], rows["sites"])
        return Sample(*self.centre.parts(rows["inputs"]), rows["targets"], rows["sites"], weights, rows["folds"])

    def _levels(self, parts: Any, sites: Tensor) -> Tensor:
        return levels_of(self.centre, parts, sites.clamp_max(-1) if self._epsilon == 0 else sites, len(self._counts))

    def _held_out(self, sample: Sample, predict: Any) -> Tensor:
        """Each row's outputs from the member that has not seen it. `predict` takes a member and some of its rows."""
        outputs = torch.zeros_like(sample.offsets)
        for member in range(MEMBERS):
            for rows in (sample.folds == member).nonzero()[:, 0].split(_ROWS_AT_ONCE):
                outputs[rows] = predict(member, type(sample.parts)(*(values[rows] for values in sample.parts)))
        return outputs

    def _with_trees(self, sample: Sample) -> tuple[Sample, Tensor]:
        centre = self.centre
        if centre.linear:
            return sample, torch.zeros_like(sample.offsets)
        return sample, self._held_out(sample, lambda k, parts: centre.forest(centre.for_trees(parts), k)[0])

    def _of_networks(self, sample: Sample, networks: TableNetwork) -> Tensor:
        return self.centre.unit * self._held_out(sample, lambda k, parts: networks.eval().outputs(parts.dense)[k])

    # Training

    @torch.no_grad()
    def begin(self, epoch: Epoch) -> None:
        self._counts, rows, self._run = self.model.tensor(self.model.spec.counts), self._collect(epoch), {}
        if (
            self.model.shared_is_fixed and self.model.has_centre
        ):  # others depend on it, so only these sites are solved anew
            self.sites.reorder([-1 if count else t for t, count in enumerate(self.model.spec.counts)])
            self._update(rows)
            return
        with torch.random.fork_rng(devices=[]), full_precision(self._counts):
            torch.default_generator.manual_seed(self.model.seed)
            self._fit_centre(rows)
            self._solve(_FIRST_ROUNDS)

    def _fit_centre(self, rows: Mapping[str, Tensor]) -> None:
        """All of it but the networks' weights."""
        centre = self.centre
        self.sites.layer.weight_unit *= self._weighed(rows["weights"], rows["sites"]).mean()
        centre.keep(base=torch.zeros_like(centre.base), share=torch.zeros(()), trend=torch.zeros_like(centre.trend))
        if "time" in centre.columns.roles:
            centre.keep(end=rows["inputs"][:, centre.columns.roles["time"][0]].max())
        sample = self._sample(rows)
        sizes = (sample.weights[:, None] * sample.offsets.exp() * ~sample.targets.isnan()).sum(0).clamp_min(1e-30)
        centre.keep(base=centre.likelihood.link((sample.weights[:, None] * sample.targets).nansum(0) / sizes))
        sample = sample._replace(offsets=sample.offsets + centre.base)
        centre.features.calibrate(sample.parts.dense, sample.sites, len(centre.base))
        self._run = {"progress": torch.tensor([0, 0, -math.inf], dtype=torch.float64)}
        if not centre.linear:
            levels = self._levels(sample.parts, sample.sites)
            effects, drift = grow_trees(
                centre, sample, (levels, 1 + len(self._counts) + sum(centre.columns.group_levels))
            )
            self._run["effects"] = effects = effects.to(sample.offsets)
            self.sites.spread.keep(drift=drift)
            if centre.likelihood.is_quadratic:
                left = sample.targets - sample.offsets - effects[sample.folds[:, None], levels].sum(1)
                centre.keep(unit=left.square().mean().sqrt().clamp_min(1e-6))
        if centre.has_networks:
            self.weights.live.calibrate(sample.parts.dense)
            self.weights.average.load_state_dict(self.weights.live.state_dict())
        self._rows = self._with_trees(self._sample(rows))

    def start(self) -> None:
        if self.finished and self._run:  # go on from the served networks, with new patience
            self._run["progress"][1] = self._run["progress"][0]
            for networks in self.weights.children():
                networks.load_state_dict(self.centre.networks.state_dict())
        self._counts, self.finished = self.model.tensor(self.model.spec.counts), False
        if "effects" in self._run:
            self._run["effects"] = self._run["effects"].to(self._counts)

    @property
    def _trains(self) -> bool:
        return "effects" in self._run and self.centre.has_networks

    def objective(self, step: Step) -> Tensor:
        """Each member's loss on the rows that it trains on, beside its own levels of their sites and groups."""
        centre, live = self.centre, self.weights.live
        if not self._trains:
            return 0 * live.linear.sum()
        with full_precision(step.weights):
            rows = self._values_of(step)
            (parts, offsets), folds = centre.parts(rows["inputs"]), rows["folds"]
            offsets = offsets + self._run["effects"][:, self._levels(parts, step.domains)].sum(2)
            outputs = offsets + centre.unit * live.outputs(parts.dense)
            unseen = outputs.detach()[folds, torch.arange(len(folds)).to(folds)]  # which training is scored by
            step.outputs = self.model.target.restrict(centre.completed(unseen), step.domains)
            losses = centre.likelihood.loss(outputs, rows["targets"]) * (
                folds != torch.arange(MEMBERS).to(folds)[:, None]
            )
            weights = self._weighed(rows["weights"], step.domains)
            return step.total(losses.sum(0) * weights) / len(self._counts) / centre.unit**2

    @torch.no_grad()
    def after_step(self, step: Step) -> None:
        per_epoch = math.ceil(step.epoch_length / step.accumulate)
        steps = self.model.position[0] * per_epoch + step.index // step.accumulate + 1
        weight = max(0.7 / max(per_epoch, 10), 3 / (steps + 2))  # a memory of an epoch and a half, and less at first
        for average, live in zip(self.weights.average.parameters(), self.weights.live.parameters(), strict=True):
            average.lerp_(live, weight)

    @torch.no_grad()
    def after_epoch(self, epoch: Epoch) -> dict[str, float]:
        if not self._run:
            self.finished = True
            return {}
        with full_precision(self._counts):
            self._rows = self._rows or self._with_trees(self._sample(self._collect(epoch)))
            progress, logged = self._run["progress"], {}
            progress[0] += 1
            if self._trains:
                logged["held_out/networks_loss"], score = self._score_networks(self._rows[0])
                if progress[0] == 1 or score > progress[2] + _LEAST_GAIN * abs(score):
                    progress[1] = progress[0]
                if score > progress[2]:
                    progress[2] = score
                    self.weights.best.load_state_dict(self.weights.average.state_dict())
            self.finished = bool(epoch.last or not self._trains or progress[0] - progress[1] >= self.patience)
            if self.finished or progress[0] % _SOLVE_EVERY == 0:
                self._solve(2 if not self.finished else 200 if self.centre.linear else _LAST_ROUNDS)
        self._rows = None if self.finished else self._rows
        return logged | self._logged()

    def _score_networks(self, sample: Sample) -> tuple[float, float]:
        """The averaged networks' loss on the rows that they hold out, and their merit by any `metric`."""
        model, effects = (
            self.model,
            self._run["effects"][sample.folds[:, None], self._levels(sample.parts, sample.sites)],
        )
        outputs = sample.offsets + effects.sum(1) + self._of_networks(sample, self.weights.average)
        loss = float((self.centre.likelihood.loss(outputs, sample.targets) * sample.weights).mean())
        if not self._by_metric:
            return loss, -loss
        targets = sample.targets
        if model.spec.classes:
            targets = targets[:, 0].long() if self.centre.binary else targets.argmax(1)
        elif self.centre.likelihood.is_quadratic:
            targets = model.rescale(targets)
        predictions = model.rescale(model.target.restrict(self.centre.completed(outputs), sample.sites))
        score = merit(model.selection_metric, model.metric, predictions, targets, sample.sites, model.target.strata)
        return loss, float(np.nan_to_num(score))

    def _solve(self, rounds: int) -> None:
        """Serve the networks' best epoch, and fit the layer to the centre's predictions for unseen rows."""
        centre, layer, (sample, trees) = self.centre, self.sites.layer, cast(tuple[Sample, Tensor], self._rows)
        networks = trees
        if self._trains and self._run["progress"][0]:
            centre.networks.load_state_dict(self.weights.best.state_dict())
            centre.share.fill_(0.5)
            networks = self._of_networks(sample, centre.networks)
        mean = trees.lerp(networks, centre.share)
        centre.keep(gauge=torch.stack([mean.mean(0), (mean.std(correction=0) + 0.05 * centre.unit).expand_as(mean[0])]))
        rows, own = centre.rows(sample.parts, sample.offsets, sample.sites, trees, networks), ranks.own_share()
        device = "cpu" if trees.device.type == "mps" else trees.device  # which has no float64
        start = Variances(*(self._run[name].to(device) for name in Variances._fields)) if "own" in self._run else None
        outputs = None if start is None else layer(rows.take(own))[0].to(device)
        rows, targets, weights = (
            type(rows)(*(v[own].to(device) for v in rows)),
            sample.targets[own],
            sample.weights[own],
        )
        fit = Fit(
            layer,
            centre.features.structure(self._epsilon),
            rows,
            targets.to(device),
            weights.to(device),
            start,
            outputs,
        )
        self._run |= fit.run(rounds, 1e-5 if centre.linear else 3e-3)._asdict()
        left_out = ranks.rows_of_all_ranks([{name: values.cpu() for name, values in fit.left_out().items()}])
        if centre.likelihood.is_quadratic:
            self.sites.spread.calibrate(left_out["outputs"][:, 0], left_out["errors"][:, 0], left_out["sites"])
        self._remarks = self._describe(left_out)

    # New rows

    @torch.no_grad()
    def update(self, epoch: Epoch) -> None:
        rows, before = self._collect(epoch), self.sites.layer.counts[1:]
        self._counts = before + rows["sites"].bincount(minlength=len(before))
        self._update(rows)

    def _update(self, rows: Mapping[str, Tensor]) -> None:
        read = map(self.centre.read, rows["inputs"].split(_ROWS_AT_ONCE), rows["sites"].split(_ROWS_AT_ONCE))
        joined = Rows(*map(torch.cat, zip(*read, strict=True)))
        self.sites.layer.update(joined, rows["targets"], self._weighed(rows["weights"], rows["sites"]))

    # Reporting and storing

    @property
    def multipliers(self) -> np.ndarray:
        """The precision of a site's level, and then of each of its slopes."""
        return 1 / self.sites.layer.prior.diagonal().cpu().numpy()

    def _logged(self) -> dict[str, float]:
        layer, multipliers = self.sites.layer, self.multipliers
        logged = {"multiplier/level": multipliers[0], "distance/sites": layer.distances().mean().item()}
        logged |= {"multiplier/slopes": 1 / np.mean(1 / multipliers[1:])} if multipliers[1:].size else {}
        logged |= {f"multiplier/groups_{i + 1}": 1 / v for i, v in enumerate(self._run["groups"].tolist())}
        return logged | ({"dispersion": layer.dispersion.mean().item()} if layer.likelihood.has_dispersion else {})

    def _describe(self, left_out: Mapping[str, Tensor]) -> list[str]:
        """How the sites differ, and how well the model predicts."""
        likelihood, names, lines = self.centre.likelihood, self.model.spec.domains, []
        std = float(np.mean(self.model.target.std)) if likelihood.is_quadratic else 1.0
        if len(names) > 1:
            unit = "on the logarithmic scale" if likelihood.has_dispersion else "in logits"
            unit = f"in the target's units (its standard deviation is {std:.3g})" if likelihood.is_quadratic else unit
            sizes = std * self.sites.layer.distances().sqrt()
            most = ", ".join(f"{names[t]!r} ({sizes[t]:.3g})" for t in sizes.argsort(descending=True)[:3].tolist())
            lines.append(f"A domain typically differs from the centre by {sizes.square().mean().sqrt():.3g} {unit}.")
            lines.append(f"Those that differ most: {most}.")
        loss = likelihood.loss(left_out["outputs"], left_out["targets"]).mean()
        name = "RMSE" if likelihood.is_quadratic else "deviance" if likelihood.has_dispersion else "log loss"
        score = std * (2 * loss).sqrt() if likelihood.is_quadratic else loss * (1 + likelihood.has_dispersion)
        return [*lines, f"Predicting each training row without that row gives a {name} of about {score:.4g}."]

    def remarks(self, history: list[dict[str, float]]) -> list[str]:
        return self._remarks

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._run)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._run = {name: values.to("cpu", copy=True) for name, values in state.items()}
