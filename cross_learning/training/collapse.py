"""Notice a run that has fallen back to guessing."""

from dataclasses import dataclass

from cross_learning.errors import TrainingError

_LEARNT = 0.1
_GUESSING = 0.15


@dataclass
class CollapseWatch:
    """The best and the latest skill, and for how many epochs in a row it has been near 0 after being well above."""

    best: float = 0.0
    latest: float = 0.0
    fallen_for: int = 0

    def record(self, skill: float, patience: int, remedy: str) -> None:
        """Take in an epoch's skill, and raise a `TrainingError` if it has been gone for `patience` epochs."""
        self.best, self.latest = max(self.best, skill), skill
        self.fallen_for = self.fallen_for + 1 if self.best >= _LEARNT and skill <= _GUESSING * self.best else 0
        if 0 < patience <= self.fallen_for:
            raise TrainingError(
                f"Training collapsed: for {self.fallen_for} epochs it has done little better than always giving the "
                f"commonest answer, after doing well. {remedy}"
            )

    @property
    def good(self) -> bool:
        """Whether the run keeps at least half of what it had learnt."""
        return self.best < _LEARNT or self.latest >= self.best / 2
