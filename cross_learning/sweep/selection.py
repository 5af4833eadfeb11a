"""Choose among a sweep's candidates on validation, and only then look at their test scores."""

import dataclasses
import functools
import re
from typing import Any

import numpy as np

from cross_learning.core.metrics import FOR_CLASSES, FOR_NUMBERS, choose_metric, split_metric
from cross_learning.sweep.intervals import over_seeds, paired_difference
from cross_learning.sweep.plan import EXTREMES, Candidate
from cross_learning.sweep.store import Store

_BINDING_SHARE = 0.99  # without multipliers, a constraint is active where the distance reaches this share of epsilon
# These metrics keep their released place in results.csv, and newer ones follow them.
_FIRST_COLUMNS = re.compile(
    r"((val|test)/(central/)?)?(loss|(balanced_)?accuracy|rmse|mae|recall|distance|multiplier|epsilon)(_mean|_worst|/|$)"
)


def _nan_to_none(value: Any) -> float | None:
    """JSON has no NaN."""
    return None if np.isnan(value) else float(value)


class Outcome:
    """A sweep's results so far. A candidate takes part once all its seeds have finished."""

    def __init__(self, store: Store) -> None:
        self.store, self.plan = store, store.plan
        self.spec, self.metric = store.data["spec"], store.data["metric"]
        self.scorer = choose_metric(store.data.get("scorer", self.metric), FOR_CLASSES + FOR_NUMBERS)[0]
        self.sign = 1 if self.scorer.higher_is_better else -1
        self.unit = 100 if self.scorer.in_percent else 1
        self.difference = functools.cache(self._difference)
        self.results = {run: store.result(*run) for run in self.plan.runs()}
        self.complete = [
            candidate
            for candidate in self.plan.candidates()
            if all(self.results[candidate, seed]["status"] == "done" for seed in range(self.plan.seeds))
        ]
        self.has_validation = store.data["counts"]["val"] > 0
        self.selected = self._best(self.complete)
        self.chosen: dict[str, Candidate] = {}
        """Each method's best candidate on validation, or its only one."""
        for method in self.plan.models:
            own = [candidate for candidate in self.complete if candidate.method == method]
            if own and (self.has_validation or method not in self.plan.epsilons):
                self.chosen[method] = self._best(own) or own[0]

    def _best(self, candidates: list[Candidate]) -> Candidate | None:
        scores = {c: round(self.sign * self.values(c, f"val/{self.metric}").mean(), 9) for c in candidates}
        return max((c for c in candidates if not np.isnan(scores[c])), key=scores.__getitem__, default=None)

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

    def _difference(self, first: Candidate, second: Candidate) -> tuple[np.ndarray, np.ndarray]:
        """The paired difference on test, with half its interval: for each domain, then overall."""
        rows, others = ([self.store.test_rows(c, seed) for seed in range(self.plan.seeds)] for c in (first, second))
        return paired_difference(rows, others, self.spec, self.scorer, split_metric(self.metric)[1])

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

    def table(self) -> list[list[str]]:
        """Each method at its chosen setting; without validation, every candidate."""
        rows = [["method", "epsilon", "lr", f"val {self.metric}", f"test {self.metric}"]]
        for candidate in self.chosen.values() if self.has_validation else self.complete:
            scores = (self.values(candidate, f"{stage}/{self.metric}") for stage in ("val", "test"))
            epsilon = "" if candidate.epsilon is None else f"{candidate.epsilon:g}"
            cells = [self.with_interval(values.mean(), float(over_seeds(values))) for values in scores]
            rows.append([candidate.method, epsilon, f"{candidate.lr:g}", *cells])
        return rows

    def _close_rival(self, winner: Candidate) -> Candidate | None:
        """The best of the other methods, if the winner's lead over it on validation is within its interval."""
        rival = self._best([candidate for candidate in self.complete if candidate.method != winner.method])
        if rival is None:
            return None
        leads = self.values(winner, f"val/{self.metric}") - self.values(rival, f"val/{self.metric}")
        return rival if abs(leads.mean()) <= over_seeds(leads) else None

    @functools.cached_property
    def verdict(self) -> list[str]:
        """The recommendation, in sentences."""
        if not self.has_validation:
            return ["There is no validation split, so nothing is recommended. All scores are from the last epoch."]
        if self.selected is None and self.complete:
            return [f"{self.metric} is undefined on the validation samples. Raise their number, or change the metric."]
        if self.selected is None:
            return ["No candidate has finished all its seeds, so nothing is recommended yet."]
        so_far = " so far" if self.unfinished("missing") else ""
        lines = [f"Recommended{so_far}: {self.selected}, the best on validation."]
        if failed := self.unfinished("failed"):
            lines = [f"Best on validation of those that finished: {self.selected}. {len(failed)} run(s) failed."]
        if (rival := self._close_rival(self.selected)) is not None:
            lines.append(f"Its lead over {rival} on validation is within noise.")
        elif self.selected.method in EXTREMES and not (so_far or self.broken):
            advice = "one model for all domains" if self.selected.method == "consensus" else "one model per domain"
            lines.append(f"The best choice is an extreme: train {advice}.")
        for method in EXTREMES:
            if method in self.chosen and method != self.selected.method:
                change, half_width = (values[-1] for values in self.difference(self.selected, self.chosen[method]))
                direction = "better" if self.sign * change > 0 else "worse"
                judged = "within noise" if abs(change) <= half_width else direction
                shown = self.with_interval(change, half_width, signed=True) + (" points" if self.unit > 1 else "")
                lines.append(f"Against {method} on test: {shown}, which is {judged}.")
        if self.plan.seeds == 1:
            lines.append("With one seed the intervals leave out the noise of training. Raise --seeds.")
        return lines

    def _entry(self, candidate: Candidate | None) -> dict[str, Any] | None:
        if candidate is None:
            return None
        keys = [key for key in self.results[candidate, 0]["metrics"] if re.fullmatch("(val|test)/[^/]*", key)]
        means = {key.replace("/", "_"): _nan_to_none(self.values(candidate, key).mean()) for key in keys}
        scores = self.values(candidate, f"test/{self.metric}")
        interval = _nan_to_none(over_seeds(scores)) if self.plan.seeds > 1 else None
        return dataclasses.asdict(candidate) | means | {"test_interval": interval}

    def summary(self) -> dict[str, Any]:
        """The contents of summary.json."""
        selected = self._entry(self.selected)
        if selected is not None and self.selected is not None:
            checkpoint = self.store.checkpoint(self.selected)
            selected["checkpoint"] = str(checkpoint.resolve()) if checkpoint.exists() else None
        return {
            "metric": self.metric,
            "seeds": self.plan.seeds,
            **{key: self.store.data[key] for key in ("train_per_class", "val_per_class", "counts")},
            **{method: self._entry(self.chosen.get(method)) for method in EXTREMES},
            "selected": selected,
            "methods": {method: self._entry(candidate) for method, candidate in self.chosen.items()},
            "verdict": self.verdict,
            "missing": self.unfinished("missing"),
            "failed": self.unfinished("failed"),
        }

    def rows(self) -> list[list[object]]:
        """The contents of results.csv."""
        keys = sorted({key for result in self.results.values() for key in result.get("metrics", {})})
        keys.sort(key=lambda key: (not _FIRST_COLUMNS.match(key), key.count("/")))
        own = ["method", "epsilon", "lr", "seed", "status", "error", "seconds"]
        # A method logs its epsilon too. pandas and R have always read that second column under this name.
        rows: list[list[object]] = [[*own, *(f"{key}.1" if key in own else key for key in keys)]]
        for (candidate, seed), result in self.results.items():
            run = [candidate.method, candidate.epsilon, candidate.lr, seed]
            run += [result.get(key) for key in ("status", "error", "seconds")]
            rows.append(run + [result.get("metrics", {}).get(key) for key in keys])
        return rows
