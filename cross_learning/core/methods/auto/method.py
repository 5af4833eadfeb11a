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

from cross_learning.core import ranks
from cross_learning.core.methods.auto.any_network import AutoAdapters
from cross_learning.core.methods.auto.centre_fitting import grow_trees, start_centre
from cross_learning.core.methods.auto.networks import Centre, Sites, full_precision
from cross_learning.core.methods.auto.sample import ROWS_AT_ONCE, Sample, values_of
from cross_learning.core.methods.auto_0_1.method import NineMembers
from cross_learning.core.methods.base import DEFAULT_LR, Method
from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.scores import merit
from cross_learning.core.sites import reporting
from cross_learning.core.sites.fitting import Fit, Variances
from cross_learning.core.sites.system import Rows
from cross_learning.core.spec import DataSpec
from cross_learning.core.step import Epoch, Step
from cross_learning.core.targets import has_usual_likelihood, make_target
from cross_learning.errors import require

_SOLVE_EVERY, _FIRST_ROUNDS, _LATER_ROUNDS, _LAST_ROUNDS, _LINEAR_ROUNDS = 10, 4, 2, 10, 200
_OUTLYING = 3.0  # root mean squares of the error
_LEAST_GAIN = 2e-3  # of the networks' held-out score, for an epoch to count as an improvement


class Learner(nn.Module):
    """The networks that train, their running average, and its best epoch."""

    def __init__(self, networks: TableNetwork) -> None:
        super().__init__()
        self.live, self.average, self.best = (copy.deepcopy(networks).requires_grad_(i == 0) for i in range(3))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.live.parameter_groups()


class Auto(Method):
    """Sharing that sets itself, for tables and other vectors. Any other network gets `AutoAdapters`.

    Args:
        epsilon: Fixes the mean square by which a site's slopes move its outputs, in units of the noise's variance. At 0
            all sites are pooled. By default the marginal likelihood sets it.
        patience: Stop after this many epochs in which the networks have not improved on the rows that they hold out.
        lr: In place of the module's `lr`, which scales the networks' step sizes. That one's default becomes 0.0003 on a
            backbone's features.
    """

    selects_epoch = has_site_layer = updates_known = unlearns = splits_by_domain = True
    weights: Learner

    def __init__(self, epsilon: float | None = None, patience: int = 5, lr: float | None = None) -> None:
        require(epsilon is None or epsilon >= 0, f"`epsilon` is {epsilon}. Give 0, a positive number, or inf.")
        require(lr is None or 0 < lr < math.inf, f"The method's lr is {lr}. Give a positive number.")
        self._epsilon, self.patience, self._given_lr = epsilon, patience, lr
        self._run: dict[str, Tensor] = {}  # the members' effects of the levels, and the layer's `Variances`
        self._epochs, self._improved_at, self._record = 0, 0, -math.inf
        self._kept: tuple[Sample, Tensor] | None = None  # all rows, and the trees' outputs without them
        self._remarks: list[str] = []

    def suited_to(self, options: Mapping[str, Any], spec: DataSpec) -> Method:
        vectors = isinstance(spec.input_shape, list) and len(spec.input_shape) < 3
        if options["network"] in (("table", "linear", None) if vectors else ("table",)) and not spec.get("dense"):
            solvable = has_usual_likelihood(make_target(spec, options["target"], options["loss"], None))
            return self if solvable else NineMembers(self._epsilon, lr=self._given_lr)
        require(
            self._epsilon is None and self._given_lr is None,
            "On this network, `auto` takes no arguments. Leave them out, or give `epsilon` a number.",
        )
        return AutoAdapters()

    def configure(self, options: Mapping[str, Any], spec: DataSpec) -> dict[str, Any]:
        option, lr_is_given = options["network"], options["lr"] != DEFAULT_LR
        require(options["task_networks"] in (None, "adapters"), "`epsilon` auto sets `task_networks`. Leave it out.")
        require(not lr_is_given or self._given_lr in (None, options["lr"]), "`lr` is given twice. Keep one.")
        self._by_metric, self._by_domain = options["metric"] is not None, options["weighting"] == "domain"
        lr = self._given_lr or (3e-4 if options["backbone"] and not lr_is_given else options["lr"])
        network = functools.partial(Centre, data=spec, linear=option == "linear")
        return {"network": network, "task_networks": Sites, "weighting": "sample", "lr": lr}

    def setup(self) -> None:
        self.sites, self.centre = cast(Sites, self.model.tasks), cast(Centre, self.model.central)
        rows = sum(self.model.spec.counts)
        self.sites.layer.pooled = self._epsilon == 0
        self.sites.least_batch = math.ceil(min(rows / 8, max(256, min(4096, 4 * math.sqrt(rows)))))
        self.weights = Learner(self.centre.networks)
        self.centre.requires_grad_(False).eval()

    # The rows

    def _weighed(self, weights: Tensor, sites: Tensor) -> Tensor:
        """Weights in the unit in which those of the training rows have a mean of 1."""
        return weights / self.sites.layer.weight_unit / (self._counts[sites] if self._by_domain else 1)

    def _collect(self, epoch: Epoch) -> dict[str, Tensor]:
        rows = epoch.collect("train", values_of)
        require(rows["weights"].any(), "All samples have a weight of zero. Give some a positive one.")
        return {name: values[rows["weights"] > 0] for name, values in rows.items()}

    def _sample(self, rows: Mapping[str, Tensor]) -> Sample:
        (parts, offsets), sites = self.centre.parts(rows["inputs"]), rows["sites"]
        sizes = sites.new_tensor([len(self._counts), *self.centre.columns.group_levels])
        codes = torch.cat([(sites[:, None] + 1) * (self._epsilon != 0), parts.groups], 1)
        levels, weights = (codes + sizes.cumsum(0) - sizes) * (codes > 0), self._weighed(rows["weights"], sites)
        return Sample(parts, offsets, rows["targets"], sites, weights, rows["folds"], levels)

    def _with_trees(self, rows: Mapping[str, Tensor]) -> tuple[Sample, Tensor]:
        centre, sample = self.centre, self._sample(rows)
        if centre.linear:
            return sample, torch.zeros_like(sample.offsets)
        return sample, sample.held_out(lambda k, parts: centre.forest(centre.for_trees(parts), k)[0])

    def _of_networks(self, sample: Sample, networks: TableNetwork) -> Tensor:
        return self.centre.unit * sample.held_out(lambda k, parts: networks.eval().outputs(parts.dense)[k])

    # Training

    @torch.no_grad()
    def begin(self, epoch: Epoch) -> None:
        self._counts, rows, self._run = self.model.tensor(self.model.spec.counts), self._collect(epoch), {}
        self._epochs, self._improved_at, self._record = 0, 0, -math.inf
        if self.model.shared_is_fixed and self.model.has_centre:  # others depend on it, so only these sites change
            self.sites.reorder([-1 if count else t for t, count in enumerate(self.model.spec.counts)])
            self._update(rows)
            return
        with torch.random.fork_rng(devices=[]), full_precision(self._counts):
            torch.default_generator.manual_seed(self.model.seed)
            self._fit_centre(rows)
            self._kept = self._with_trees(rows)
            self._solve(*self._kept, _FIRST_ROUNDS)

    def _fit_centre(self, rows: Mapping[str, Tensor]) -> None:
        """All of it but the networks' weights."""
        centre = self.centre
        self.sites.layer.weight_unit *= self._weighed(rows["weights"], rows["sites"]).mean()
        start_centre(centre, rows["inputs"], rows["targets"], self._weighed(rows["weights"], rows["sites"]))
        sample = self._sample(rows)
        centre.features.calibrate(sample.parts.dense, sample.sites, len(centre.base))
        if not centre.linear:
            effects, drift = grow_trees(centre, sample, 1 + len(self._counts) + sum(centre.columns.group_levels))
            self._run["effects"] = effects
            self.sites.spread.keep(drift=drift)
        if centre.has_networks:
            self.weights.live.calibrate(sample.parts.dense)
            self.weights.average.load_state_dict(self.weights.live.state_dict())

    def start(self) -> None:
        if self.finished:  # go on from the served networks, with new patience
            self._improved_at = self._epochs
            for networks in self.weights.children():
                networks.load_state_dict(self.centre.networks.state_dict())
        self._counts, self.finished = self.model.tensor(self.model.spec.counts), False
        if self._trains:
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
            sample = self._sample(values_of(step))
            offsets = sample.offsets + self._run["effects"][:, sample.levels].sum(2)
            outputs, held = offsets + centre.unit * live.outputs(sample.parts.dense), sample.held
            unseen = (outputs.detach() * held[..., None]).sum(0)  # which training is scored by
            step.outputs = self.model.target.restrict(centre.completed(unseen), step.domains)
            losses = (centre.likelihood.loss(outputs, sample.targets) * ~held).sum(0)
            return step.total(losses * sample.weights) / len(self._counts) / centre.unit**2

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
            kept, self._epochs = self._kept or self._with_trees(self._collect(epoch)), self._epochs + 1
            logged = {"held_out/networks_loss": self._keep_best(kept[0])} if self._trains else {}
            self.finished = epoch.last or not self._trains or self._epochs - self._improved_at >= self.patience
            if self.finished:
                self._solve(*kept, _LINEAR_ROUNDS if self.centre.linear else _LAST_ROUNDS)
            elif self._epochs % _SOLVE_EVERY == 0:
                self._solve(*kept, _LATER_ROUNDS)
        self._kept = None if self.finished else kept
        return logged | reporting.logged(self.sites.layer, self._run["groups"])

    def _keep_best(self, sample: Sample) -> float:
        """Keep the averaged networks if they are the best yet on the rows that they hold out. Return their loss."""
        of_networks = self._of_networks(sample, self.weights.average)
        outputs = sample.offsets + sample.of_levels(self._run["effects"]) + of_networks
        loss = float((self.centre.likelihood.loss(outputs, sample.targets) * sample.weights).mean())
        score = self._merit(sample, outputs) if self._by_metric else -loss
        if self._epochs == 1 or score > self._record + _LEAST_GAIN * abs(score):
            self._improved_at = self._epochs
        if score > self._record:
            self._record = score
            self.weights.best.load_state_dict(self.weights.average.state_dict())
        return loss

    def _merit(self, sample: Sample, outputs: Tensor) -> float:
        model, targets = self.model, sample.targets
        if model.spec.classes:
            targets = targets[:, 0].long() if self.centre.binary else targets.argmax(1)
        elif self.centre.likelihood.is_quadratic:
            targets = model.rescale(targets)
        predictions = model.rescale(model.target.restrict(self.centre.completed(outputs), sample.sites))
        score = merit(model.selection_metric, model.metric, predictions, targets, sample.sites, model.target.strata)
        return float(np.nan_to_num(score))

    def _solve(self, sample: Sample, trees: Tensor, rounds: int) -> None:
        """Serve the networks' best epoch, and fit the layer to the centre's predictions for unseen rows."""
        centre, layer, networks = self.centre, self.sites.layer, trees
        if self._trains and self._epochs:
            centre.networks.load_state_dict(self.weights.best.state_dict())
            centre.share.fill_(0.5)
            networks = self._of_networks(sample, centre.networks)
        mean = trees.lerp(networks, centre.share)
        centre.keep(gauge=torch.stack([mean.mean(0), (mean.std(correction=0) + 0.05 * centre.unit).expand_as(mean[0])]))
        rows, weights = centre.rows(sample.parts, sample.offsets, sample.sites, trees, networks), sample.weights
        if centre.likelihood.is_quadratic and not centre.linear:
            # One outlier would free a whole block of columns, so outliers count for less while the multipliers move.
            squares = (sample.targets - rows.centre - sample.of_levels(self._run["effects"].to(trees))).square().mean(1)
            weights = weights * (_OUTLYING**2 * squares.mean() / squares).nan_to_num(1).clamp_max(1).square()
        fit = self._fit_layer(rows, sample.targets, weights, rounds)
        if self.finished and weights is not sample.weights:
            fit = self._fit_layer(rows, sample.targets, sample.weights, 1)
        left_out = ranks.rows_of_all_ranks([{name: values.cpu() for name, values in fit.left_out().items()}])
        if centre.likelihood.is_quadratic:
            self.sites.spread.calibrate(left_out["outputs"][:, 0], left_out["errors"][:, 0], left_out["sites"])
        std = float(np.mean(self.model.target.std))
        self._remarks = reporting.remarks(layer, self.model.spec.domains, std, left_out)

    def _fit_layer(self, rows: Rows, targets: Tensor, weights: Tensor, rounds: int) -> Fit:
        """Go on from the last fit. Each rank sums its share of the rows."""
        layer, own = self.sites.layer, ranks.own_share()
        device = "cpu" if targets.is_mps else targets.device  # which has no float64
        start = Variances(*(self._run[name].to(device) for name in Variances._fields)) if "own" in self._run else None
        outputs = None if start is None else layer(rows.take(own))[0].to(device)
        targets, weights, *fields = (values[own].to(device) for values in (targets, weights, *rows))
        fit = Fit(layer, self.centre.features.structure(self._epsilon), Rows(*fields), targets, weights, start, outputs)
        self._run |= fit.run(rounds, 1e-5 if self.centre.linear else 3e-3)._asdict()
        self.centre.features.keep_variances(self._run["shared"])
        return fit

    # New rows

    @torch.no_grad()
    def update(self, epoch: Epoch) -> None:
        rows, before = self._collect(epoch), self.sites.layer.counts[1:]
        self._counts = before + rows["sites"].bincount(minlength=len(before))
        self._update(rows)

    def _update(self, rows: Mapping[str, Tensor]) -> None:
        read = map(self.centre.read, rows["inputs"].split(ROWS_AT_ONCE), rows["sites"].split(ROWS_AT_ONCE))
        joined = Rows(*map(torch.cat, zip(*read, strict=True)))
        self.sites.update(joined, rows["targets"], self._weighed(rows["weights"], rows["sites"]))

    # Reporting and storing

    @property
    def multipliers(self) -> np.ndarray:
        """The precision of a site's level, and then of each of its slopes."""
        return 1 / self.sites.layer.prior.diagonal().cpu().numpy()

    def remarks(self, history: list[dict[str, float]]) -> list[str]:
        return self._remarks

    def state_dict(self) -> dict[str, Tensor]:
        progress = torch.tensor([self._epochs, self._improved_at, self._record], dtype=torch.float64)
        return self._run | {"progress": progress}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._run = {name: values.to("cpu", copy=True) for name, values in state.items()}
        epochs, improved_at, self._record = self._run.pop("progress").tolist()
        self._epochs, self._improved_at = int(epochs), int(improved_at)
