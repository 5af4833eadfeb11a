"""Choose among a sweep's candidates on held-out samples, and only then look at their test scores."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from cross_learning.core.metrics import FOR_CLASSES, FOR_NUMBERS, choose_metric, split_metric
from cross_learning.core.scores import Rows
from cross_learning.sweep.baselines import read_baselines
from cross_learning.sweep.choice import HeldOut
from cross_learning.sweep.intervals import over_seeds, paired_difference, scores_of
from cross_learning.sweep.plan import REFIT, Candidate, Trial
from cross_learning.sweep.store import Store

_BINDING_SHARE = 0.99  # without multipliers, a constraint is active where the distance reaches this share of epsilon


class Outcome:
    """A sweep's results so far. A candidate takes part once all its seeds and folds have finished."""

    def __init__(self, store: Store) -> None:
        self.store, self.plan = store, store.plan
        self.spec, self.metric = store.data["spec"], store.data["metric"]
        self.scorer = choose_metric(store.data.get("scorer", self.metric), FOR_CLASSES + FOR_NUMBERS)[0]
        self.sign = 1 if self.scorer.higher_is_better else -1
        self.unit = 100 if self.scorer.in_percent else 1
        self.difference, self.test_scores = functools.cache(self._difference), functools.cache(self._test_scores)
        self.results = {run: store.result(*run) for run in self.plan.runs()}
        self.complete = [
            candidate
            for candidate in self.plan.candidates()
            if all(self.results[candidate, trial]["status"] == "done" for trial in self.plan.trials())
        ]
        self.has_validation = store.data["counts"]["val"] > 0 or self.plan.folds > 0
        self.selected_on = "in cross-validation" if self.plan.folds else "on validation"
        self.held_out = HeldOut(store, self.scorer, lambda candidate: self.values(candidate, f"val/{self.metric}"))
        best = self.held_out.best
        self.within_noise = self.leaders = list(filter(None, [best(self.complete)]))
        if store.format > 1:
            self.within_noise = self.held_out.within_noise(self.complete)
            self.leaders = self.held_out.with_lowest_loss(self.within_noise)
        self.selected = best([c for c in self.leaders if c.method == self.leaders[0].method])  # the simplest is first
        self.chosen: dict[str, Candidate] = {}
        """Each method's setting: the selected one, its best on held-out samples, or its only one."""
        for method in self.plan.models:
            own = [candidate for candidate in self.complete if candidate.method == method]
            if own and (self.has_validation or method not in self.plan.epsilons):
                self.chosen[method] = self.selected if self.selected in own else best(own) or own[0]

    @functools.cached_property
    def baselines(self) -> dict[str, list[Rows]]:
        """Each simple baseline's test rows in every seed."""
        stored = read_baselines(self.store)
        return stored.rows if stored is not None and stored.seeds == self.plan.seeds else {}

    def best_baseline(self) -> str | None:
        """The one that is best on test, which can only favour the baselines."""
        scores = {name: self.sign * self.test_scores(name)[:, -1].mean() for name in self.baselines}
        return max((name for name in scores if not np.isnan(scores[name])), key=scores.__getitem__, default=None)

    @functools.cached_property
    def refit(self) -> dict[str, Any] | None:
        """The result of the selected candidate's run on all training and validation samples, if it has one."""
        result = {} if self.selected is None else self.store.result(self.selected, REFIT)
        return result if result.get("status") == "done" else None

    def checkpoint(self) -> Path | None:
        """The selected candidate's refitted checkpoint, or else its first seed's."""
        trials: list[Trial] = [REFIT, 0] if self.refit else [0]
        paths = [self.store.checkpoint(self.selected, trial) for trial in trials if self.selected is not None]
        return next(filter(Path.exists, paths), None)

    def values(self, candidate: Candidate, key: str) -> np.ndarray:
        """A logged value in each seed."""
        return np.array([self.results[candidate, seed]["metrics"].get(key, np.nan) for seed in range(self.plan.seeds)])

    def unfinished(self, status: str) -> list[str]:
        """The names of the runs that are missing, or have failed."""
        return [run[0].run_name(run[1]) for run, result in self.results.items() if result["status"] == status]

    @functools.cached_property
    def broken(self) -> bool:
        """Whether failures spoil the comparison: a run crashed, or a method collapsed at every setting."""
        failed = {run[0] for run, result in self.results.items() if result["status"] == "failed"}
        left = {candidate.method for candidate in self.plan.candidates() if candidate not in failed}
        crashed = any(result.get("crashed") for result in self.results.values())
        return crashed or any(candidate.method not in left for candidate in failed)

    def test_rows(self, model: Candidate | str) -> list[Rows]:
        """A candidate's or a baseline's outcome for each test sample, in every seed."""
        if isinstance(model, str):
            return self.baselines[model]
        return [self.store.rows(model, seed) for seed in range(self.plan.seeds)]

    def _test_scores(self, model: Candidate | str) -> np.ndarray:
        """In each seed, its test score for each domain, then overall."""
        if isinstance(model, Candidate):
            tags = [*(f"{self.scorer.name}/{name}" for name in self.spec["domains"]), self.metric]
            return np.column_stack([self.values(model, f"test/{tag}") for tag in tags])
        how = split_metric(self.metric)[1]
        return np.array([scores_of(rows, self.spec, self.scorer, how) for rows in self.baselines[model]])

    def _difference(self, first: Candidate, second: Candidate | str) -> tuple[np.ndarray, np.ndarray]:
        """The paired difference on test, with half its interval: for each domain, then overall."""
        rows = self.test_rows(first), self.test_rows(second)
        return paired_difference(*rows, self.spec, self.scorer, split_metric(self.metric)[1])

    def binding(self, candidate: Candidate) -> dict[str, int]:
        """For each domain, in how many seeds its constraint was active at the end."""
        ends = [self.results[candidate, seed]["history"][-1] for seed in range(self.plan.seeds)]
        bound = _BINDING_SHARE * (candidate.epsilon or 0)
        return {
            name: sum(end.get(f"multiplier/{name}", end.get(f"distance/{name}", 0) - bound) > 0 for end in ends)
            for name in self.spec["domains"]
        }

    def number(self, value: float, signed: bool = False) -> str:
        """Accuracies in percent, and other scores as they are."""
        sign = "+" if signed else ""
        return "" if np.isnan(value) else f"{100 * value:{sign}.1f}" if self.unit > 1 else f"{value:{sign}.3g}"

    def with_interval(self, value: float, half_width: float, signed: bool = False) -> str:
        """A value, and its interval if there is one."""
        return self.number(value, signed) + (f" ± {self.number(half_width)}" if half_width > 0 else "")

    def judged(self, change: float, half_width: float) -> str:
        """A difference with its interval, and whether it is better, worse or within noise."""
        if np.isnan(change):
            return "undefined on these samples"
        direction = "better" if self.sign * change > 0 else "worse"
        shown = self.with_interval(change, half_width, signed=True) + (" points" if self.unit > 1 else "")
        return f"{shown}, which is {direction if abs(change) > half_width else 'within noise'}"

    def shown(self) -> list[Candidate]:
        """Each method at its chosen setting; without validation, every candidate."""
        return list(self.chosen.values()) if self.has_validation else self.complete

    def table(self) -> list[list[str]]:
        """The shown candidates' scores, and then the baselines'."""

        def mean(values: np.ndarray) -> str:
            return self.with_interval(values.mean(), float(over_seeds(values)))

        held_out = "cv" if self.plan.folds else "val"
        rows = [["method", "epsilon", "lr", f"{held_out} {self.metric}", f"test {self.metric}"]]
        for candidate in self.shown():
            epsilon = "" if candidate.epsilon is None else f"{candidate.epsilon:g}"
            val, test = (mean(self.values(candidate, f"{stage}/{self.metric}")) for stage in ("val", "test"))
            val = self.number(self.held_out.score(candidate)) if self.plan.folds else val
            rows.append([candidate.method, epsilon, f"{candidate.lr:g}", val, test])
        return rows + [[name, "", "", "", mean(self.test_scores(name)[:, -1])] for name in self.baselines]
