"""Objects of torchmetrics as metrics: a copy for each domain, updated batch by batch."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cross_learning.core import ranks
from cross_learning.core.factories import UNSTORED, resolve
from cross_learning.core.metrics import Metric, choose_metric, snake_case, split_metric
from cross_learning.core.spec import DataSpec
from cross_learning.core.targets import Target
from cross_learning.errors import UsageError, require

_UNKNOWN = -100


def choose_metrics(option: Any, spec: DataSpec, target: Target) -> tuple[list[Metric], str]:
    """The metrics that an option names, one or a list or dict of them. The first selects, and its tag is returned."""
    if isinstance(option, str) and option == UNSTORED:
        warnings.warn("The checkpoint could not store its `metric`. Pass it again to have it logged.", stacklevel=1)
        option = None
    named = isinstance(option, nn.ModuleDict) or (isinstance(option, Mapping) and "class_path" not in option)
    options = option.items() if named else [("", own) for own in (option if isinstance(option, list) else [option])]
    chosen = [_chosen(own, name, spec, target) for name, own in options]
    names = [metric.name for metric, _ in chosen]
    require(len(set(names)) == len(names), f"`metric` has several named alike: {names}. Give a dict, with own names.")
    if not chosen or chosen[0][0].higher_is_better is None:  # it can be logged, but cannot select
        chosen.insert(0, choose_metric(None, target.metrics))
    return [metric for metric, _ in chosen], chosen[0][1]


def _chosen(option: Any, name: str, spec: DataSpec, target: Target) -> tuple[Metric, str]:
    path, over_domains = split_metric(option) if isinstance(option, str) else (option, "")
    if isinstance(path, dict | type) or (isinstance(path, str) and "." in path):
        make: Any = resolve(path, "metric", {})
        if isinstance(kind := getattr(make, "func", make), type) and issubclass(kind, nn.Module):
            try:
                option = make()
            except (TypeError, ValueError) as error:
                raise UsageError(f"Cannot make the metric ({error}). Check its init_args.") from error
    if not isinstance(option, nn.Module):
        return choose_metric(option, target.metrics)
    metric = TorchMetric(option, name, spec, target)
    return metric, f"{metric.name}_{over_domains or 'mean'}"


class TorchMetric(Metric):
    """It gives the object logits for classes, probabilities for labels, or what its `input_format` asks for."""

    name = ""

    def __init__(self, metric: Any, name: str, spec: DataSpec, target: Target) -> None:
        self.name, self.higher_is_better = snake_case(name or type(metric).__name__), metric.higher_is_better
        self._target, self._classes, self._labels = target, len(spec.classes), bool(spec.labels)
        self._prototype = own = metric.clone()
        own.reset()
        own.dist_sync_fn, own.distributed_available_fn = _gather, ranks.are_several
        own.sync_on_compute = own._to_sync = True
        self._for_masks = hasattr(own, "input_format")
        if self._for_masks:
            own.input_format = "one-hot"  # in which an element can be left out
        if getattr(own, "ignore_index", 0) is None and (self._classes or self._labels):
            own.ignore_index = _UNKNOWN

    def copy(self, device: torch.device) -> Any:
        """An object that has seen no rows."""
        return self._prototype.clone().to(device)

    def update(self, copy: Any, predictions: Tensor, targets: Tensor) -> None:
        """Show it some rows."""
        try:
            copy.update(*self._arguments(*self._target.channels_second(predictions, targets)))
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            cause = " ".join(str(error).split())
            raise UsageError(f"The metric {self.name} does not suit these predictions ({cause}). Change it.") from error

    def _arguments(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        ignored = getattr(self._prototype, "ignore_index", _UNKNOWN)
        if self._classes:
            if self._for_masks:
                both, known = (predictions.argmax(1), targets.clamp_min(0)), (targets >= 0)[:, None]
                predictions, targets = (functional.one_hot(x, self._classes).movedim(-1, 1) * known for x in both)
                return predictions, targets
            if self._classes == 2 and type(self._prototype).__name__.startswith("Binary"):
                predictions = predictions.softmax(1)[:, 1]
            return predictions, targets.where(targets >= 0, ignored)
        if self._labels:
            known, present = ~targets.isnan(), (targets > 0.5).long()
            if self._for_masks:
                return ((predictions > 0) & known).long(), present
            predictions, targets = predictions.sigmoid(), present.where(known, ignored)
        elif isinstance(targets, Tensor) and (unknown := targets.isnan()).any():
            return predictions[~unknown], targets[~unknown]
        return (predictions[:, 0], targets.flatten()) if predictions.shape[1:] == (1,) else (predictions, targets)

    def value(self, copy: Any) -> float:
        """Its score over all ranks."""
        with warnings.catch_warnings(action="ignore"):  # that this rank has shown it no rows
            score = copy.compute()
        require(
            isinstance(score, Tensor) and score.numel() == 1,
            f"The metric {self.name} gives several values. Have it give one, as with average='macro'.",
        )
        return float(score)

    def score(self, predictions: Tensor, targets: Tensor) -> float:
        self.update(copy := self.copy(predictions.device), predictions, targets)
        copy._to_sync = False  # these are all ranks' rows already
        return self.value(copy)


class Running:
    """One pass's copies of a `TorchMetric`: one for each domain, and one for all rows."""

    def __init__(self, metric: TorchMetric, domains: int, device: torch.device) -> None:
        self.metric, self._copies = metric, [metric.copy(device) for _ in range(domains + 1)]

    def add(self, predictions: Tensor, targets: Tensor, domains: Tensor, real: Tensor) -> None:
        """Take in those rows of a batch that are `real`, and no padding."""
        for domain in domains[real].unique().tolist():
            rows = real & (domains == domain)
            for copy in (self._copies[domain], self._copies[-1]):
                self.metric.update(copy, predictions[rows], targets[rows])

    def scores(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each domain's score and that of all rows, given how many each domain has on all ranks."""
        copies = zip(self._copies, [*counts, counts.sum()], strict=True)
        scores = np.array([self.metric.value(copy) if count else np.nan for copy, count in copies])
        return scores[:-1], scores[-1]


def _gather(state: Tensor, group: object = None) -> list[Tensor]:
    """Every rank's state. Unlike torchmetrics' own, it bears a rank that has seen none of a domain's rows."""
    return [own.to(state.device) for own in ranks.of_all_ranks(state.cpu()) if own.numel()] or [state]
