"""Which candidates the held-out samples cannot tell apart. No test sample is read here.

The held-out samples are those of the folds, or else each seed's validation samples. All candidates are scored on the
same ones, so differences are paired, and their noise is found by a bootstrap of the samples' groups.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from cross_learning.core.metrics import Metric, split_metric
from cross_learning.core.scores import Rows
from cross_learning.sweep import intervals
from cross_learning.sweep.plan import Candidate, Fold
from cross_learning.sweep.store import Store

_EQUAL_LOSS = 0.01  # losses that differ by less than this share count as equal, however surely they differ
_DECIDE_THE_LOSS = ("loss", "class_weights", "target")


class HeldOut:
    """The candidates' held-out scores. `by_seed` gives a candidate's validation score in each seed."""

    def __init__(self, store: Store, scorer: Metric, by_seed: Callable[[Candidate], np.ndarray]) -> None:
        self._store, self._scorer, self._by_seed = store, scorer, by_seed
        self._sign, self._folds = 1 if scorer.higher_is_better else -1, store.plan.folds
        self._draws: np.ndarray | None = None
        self._resampled = functools.cache(self._resample)

    def _rows(self, candidate: Candidate) -> Rows:
        """Its rows of all folds or seeds as one set. Empty if a run did not store them."""
        trials = map(Fold, range(self._folds)) if self._folds else range(self._store.plan.seeds)
        runs = intervals.in_one_order([self._store.rows(candidate, trial, "val") for trial in trials])
        return {name: np.concatenate([rows[name] for rows in runs]) for name in runs[0] if all(name in r for r in runs)}

    def _resample(self, candidate: Candidate) -> tuple[np.ndarray, np.ndarray] | None:
        """Its score and its loss: on the samples as they are, and then in each resample."""
        if self._store.format == 1 or not (rows := self._rows(candidate)):
            return None
        if self._draws is None:
            self._draws = intervals.draws_of_groups(rows["groups"], self._scorer)
        spec, how = self._store.data["spec"], split_metric(self._store.data["metric"])[1]
        scores = intervals.resampled_scores(rows, spec, self._scorer, how, self._draws)[:, -1]
        return scores, np.array([np.average(rows["loss"], weights=times.astype(float)) for times in self._draws])

    def score(self, candidate: Candidate) -> float:
        """The metric over the folds' samples together, or its mean over the seeds' validation samples."""
        resampled = self._resampled(candidate) if self._folds else None
        return float(self._by_seed(candidate).mean() if resampled is None else resampled[0][0])

    def best(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """The best score. Of equal ones, the first."""
        scores = {candidate: round(self._sign * self.score(candidate), 9) for candidate in candidates}
        return max((c for c in candidates if not np.isnan(scores[c])), key=scores.__getitem__, default=None)

    def difference(self, first: Candidate, second: Candidate) -> tuple[float, float]:
        """First minus second, and half the width of its 95% interval.

        Without folds, the seeds' spread counts where it is larger than the samples', as when training is unstable.
        """
        change, by_seed = self.score(first) - self.score(second), self._by_seed(first) - self._by_seed(second)
        if (a := self._resampled(first)) is None or (b := self._resampled(second)) is None:
            return change, float(intervals.over_seeds(by_seed))
        error = intervals.standard_error((a[0] - b[0])[1:])
        if not self._folds:
            error = np.fmax(error, intervals.standard_error(by_seed) / np.sqrt(len(by_seed)))
        return change, intervals.Z * float(np.nan_to_num(error))

    def within_noise(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """The best candidate, and those whose difference from it lies within its interval."""
        if (best := self.best(candidates)) is None:
            return []
        differences = {candidate: self.difference(best, candidate) for candidate in candidates}
        return [candidate for candidate, (lead, half_width) in differences.items() if abs(lead) <= half_width + 1e-9]

    def with_lowest_loss(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those whose loss is within one standard error of the lowest. It tells apart models that accuracy cannot."""
        options = [self._store.plan.models[candidate.method]["init_args"] for candidate in candidates]
        comparable = all(own.get(name) == options[0].get(name) for own in options for name in _DECIDE_THE_LOSS)
        losses = {c: resampled[1] for c in candidates if (resampled := self._resampled(c)) is not None}
        if not comparable or not losses or len(losses) < len(candidates):
            return list(candidates)
        lowest = min(losses.values(), key=lambda resampled: resampled[0])
        margins = {
            c: np.fmax(intervals.standard_error((losses[c] - lowest)[1:]), _EQUAL_LOSS * abs(lowest[0])) for c in losses
        }
        return [c for c in candidates if not losses[c][0] - lowest[0] > margins[c]]
