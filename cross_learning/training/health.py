"""Notice a run that has fallen back to guessing."""

from dataclasses import dataclass

_LEARNT = 0.1
_GUESSING = 0.15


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
