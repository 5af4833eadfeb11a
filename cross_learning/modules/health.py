"""Notice a run that has fallen back to guessing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cross_learning.modules.metrics import domain_means, score

_LEARNT = 0.1
_GUESSING = 0.15


def skill(totals: dict[str, np.ndarray], spec: dict[str, Any], balanced: bool) -> float:
    """An epoch's training fit, averaged over domains: 0 is the best constant prediction and 1 is perfect."""
    if not spec.get("classes"):
        return float(1 - domain_means(totals, "loss").mean())  # the targets are standardised
    counts = totals["count"]
    chance = (1 / (counts > 0).sum(1) if balanced else counts.max(1) / counts.sum(1)).mean()
    accuracy = score("balanced_accuracy" if balanced else "accuracy", totals).mean()
    return float((accuracy - chance) / max(1 - chance, 1e-9))


@dataclass
class Health:
    """The best and the latest skill, and for how many epochs in a row it has been near 0 after being well above."""

    best: float = 0.0
    latest: float = 0.0
    fallen_for: int = 0

    def record(self, value: float) -> None:
        """Take in an epoch's skill."""
        self.best, self.latest = max(self.best, value), value
        self.fallen_for = self.fallen_for + 1 if self.best >= _LEARNT and value <= _GUESSING * self.best else 0

    @property
    def good(self) -> bool:
        """Whether the run keeps at least half of what it had learnt."""
        return self.best < _LEARNT or self.latest >= self.best / 2
