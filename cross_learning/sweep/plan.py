"""Which runs a sweep consists of."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from cross_learning.errors import UsageError, require

EXTREMES = ("consensus", "agnostic")  # one model for all domains, and one for each: epsilon 0 and infinity
METHODS = {  # simplest first, which is how ties are broken
    "consensus": "cross_learning.Consensus",
    "agnostic": "cross_learning.Agnostic",
    "fine_tuning": "cross_learning.FineTuning",
    "shared_trunk": "cross_learning.SharedTrunk",
    "parametric": "cross_learning.ParametricCrossLearning",
    "functional": "cross_learning.FunctionalCrossLearning",
}
SMALL_VALIDATION = 1000  # with fewer validation samples, an accuracy is uncertain by several points
_GRID_SHARES = (0.02, 0.06, 0.2, 0.6)


@dataclass(frozen=True)
class Fold:
    """One round of cross-validation within the training and validation samples."""

    index: int


REFIT: Final = "refit"
Trial = int | Fold | Literal["refit"]
"""What a run trains on: a seed's draw of the split, all but one fold, or all training and validation samples."""


def describe_trial(trial: Trial) -> str:
    """As in seed 0, fold 2 or refit."""
    return f"fold {trial.index}" if isinstance(trial, Fold) else REFIT if trial == REFIT else f"seed {trial}"


@dataclass(frozen=True)
class Candidate:
    """A method at one setting."""

    method: str
    epsilon: float | None
    lr: float

    def run_name(self, trial: Trial) -> str:
        """The folder of one of its runs."""
        epsilon = "" if self.epsilon is None else f"_eps{self.epsilon!r}"
        return f"{self.method}{epsilon}_lr{self.lr!r}_{describe_trial(trial).replace(' ', '')}"

    def __str__(self) -> str:
        return f"{self.method} ({'' if self.epsilon is None else f'epsilon {self.epsilon:g}, '}lr {self.lr:g})"


@dataclass
class Plan:
    """Every method's model, learning rates and values of epsilon, and the numbers of seeds and folds."""

    models: dict[str, dict[str, Any]]
    lrs: dict[str, list[float]]
    seeds: int
    epsilons: dict[str, list[float]] = field(default_factory=dict)  # for constrained methods; empty until derived
    folds: int = 0

    def candidates(self) -> list[Candidate]:
        """All the settings to compare."""
        return [
            Candidate(method, epsilon, lr)
            for method in self.models
            for epsilon, lr in itertools.product(self.epsilons.get(method, [None]), self.lrs[method])
        ]

    def trials(self) -> list[Trial]:
        """The runs of each candidate. The seeds give its test scores, and the folds, if any, select."""
        return [*range(self.seeds), *map(Fold, range(self.folds))]

    def runs(self) -> list[tuple[Candidate, Trial]]:
        """Trial by trial, so that an unfinished sweep already compares all candidates."""
        return [(candidate, trial) for trial in self.trials() for candidate in self.candidates()]

    def model(self, candidate: Candidate) -> dict[str, Any]:
        """A candidate's class and arguments."""
        section = self.models[candidate.method]
        own = {"lr": candidate.lr} | ({} if candidate.epsilon is None else {"epsilon": candidate.epsilon})
        return section | {"init_args": section["init_args"] | own}


def grid_below(distance: float) -> list[float]:
    """Values of epsilon for networks that end up this far apart when trained without a constraint."""
    if not distance > 0:
        raise UsageError("The two extremes do not differ, so no grid follows from them. Give --epsilons.")
    return [float(f"{share * distance:.2g}") for share in _GRID_SHARES]


def parse_shard(text: str) -> slice:
    """The runs that `i/n` takes. It counts from 0, and n/n is the same as 0/n, so arrays may start at either."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    index, count = map(int, match.groups()) if match else (1, 0)
    require(count > 0 and index <= count, f"--shard is {text!r}. Give i/n, with i from 0 to n-1 or from 1 to n.")
    return slice(index % count, None, count)
