"""What both kinds of cross-learning share: epsilon, as one value or one per domain, and the distances it bounds."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cross_learning.core.methods.base import Method
from cross_learning.core.step import Epoch
from cross_learning.errors import UsageError, require

Epsilon = float | list[float] | dict[str, float]


class Constrained(Method):
    """Task networks within epsilon of a central one. With epsilon 0 or inf it is exactly that extreme."""

    splits_by_domain = True

    def __init__(self, epsilon: Epsilon) -> None:
        self._given = {str(name): value for name, value in epsilon.items()} if isinstance(epsilon, Mapping) else epsilon
        per_domain = isinstance(epsilon, Mapping | list | tuple)
        listed: Any = epsilon.values() if isinstance(epsilon, Mapping) else epsilon if per_domain else [epsilon]
        self.epsilon = np.array([_bound(value) for value in listed])
        require(
            not per_domain or (self.epsilon.size and self.epsilon.all()),
            "A per-domain `epsilon` needs a positive value for each domain. Use a small one, or a single 0 for "
            "consensus.",
        )
        self.has_tasks, self.has_central = bool(self.epsilon.any()), any(map(math.isfinite, self.epsilon))
        self.at_extreme = not (self.has_tasks and self.has_central)

    def setup(self) -> None:
        domains, given = self.model.spec.domains, self._given
        if (earlier := self.model.spec.epsilon_by_domain) and isinstance(given, dict | list | tuple):
            given = [earlier.get(name, np.median(list(earlier.values()))) for name in domains]  # domains were added
        elif isinstance(given, dict):
            require(set(given) == set(domains), f"`epsilon` names {list(given)}. Name exactly the domains {domains}.")
            given = [given[name] for name in domains]
        elif isinstance(given, list | tuple):
            require(len(given) == len(domains), f"`epsilon` has {len(given)} values. Give one for each of {domains}.")
        self.epsilon = np.broadcast_to(np.array(given, dtype=float), len(domains)).copy()

    def distances(self, epoch: Epoch) -> np.ndarray:
        """Each task's distance from the central network at the present weights."""
        return epoch.exact()["distance"]

    def log_of(self, distances: np.ndarray) -> dict[str, float]:
        """The distances and their bounds, by tag."""
        shared = len(set(self.epsilon)) == 1
        bounds = {"epsilon": float(self.epsilon[0])} if shared else self.model.by_domain("epsilon", self.epsilon)
        return self.model.by_domain("distance", distances) | bounds

    def remarks(self, history: list[dict[str, float]]) -> list[str]:
        if not self.at_extreme and not self.model.central_trained and len(history) > 1:
            return [f"No constraint was active, so this is agnostic training. {self._how_to_share(history)}"]
        return []

    def _last_distances(self, history: list[dict[str, float]]) -> np.ndarray:
        return np.array([history[-1].get(f"distance/{name}", 0) for name in self.model.spec.domains])

    def _how_to_share(self, history: list[dict[str, float]]) -> str:
        if (self._last_distances(history) > self.epsilon).any():
            return "The distances passed epsilon only at the end, so train for more epochs."
        return "Lower `epsilon` to share more."


def _bound(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError) as error:
        given = "a network, which goes under network=" if callable(value) else repr(value)
        raise UsageError(f"`epsilon` is {given}. Give a number, inf, or one of them per domain.") from error
    require(number >= 0, f"`epsilon` is {value}. Give 0 (consensus), a positive number, or inf (agnostic).")
    return number
