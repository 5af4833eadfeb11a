"""What both kinds of cross-learning share: epsilon, and the distances that it bounds."""

import abc
from typing import Any

import numpy as np

from cross_learning.constraints.epsilon import Epsilon, networks_needed, per_domain
from cross_learning.modules.base import DomainModule


class ConstrainedModule(DomainModule, abc.ABC):
    """Task networks within epsilon of a central one. With epsilon 0 or inf it is exactly that extreme."""

    def __init__(self, epsilon: Epsilon, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._epsilon_option, self._needed = epsilon, networks_needed(epsilon)

    def _needs(self) -> tuple[bool, bool]:
        return self._needed

    def _prepare(self) -> None:
        super()._prepare()
        self.epsilon = np.array(per_domain(self._epsilon_option, self.spec["domains"]))

    @property
    def constrained(self) -> bool:
        """Whether there is a constraint: not at an extreme, and not during a warm start."""
        return all(self._needed) and not self._pooled

    @abc.abstractmethod
    def measure_distances(self, datamodule: Any) -> np.ndarray:
        """Each task's distance from the central network at the present weights, in eval mode."""

    def _constraint_log(self, distances: np.ndarray) -> dict[str, float]:
        shared = len(set(self.epsilon)) == 1
        bounds = {"epsilon": float(self.epsilon[0])} if shared else self._by_domain("epsilon", self.epsilon)
        return self._by_domain("distance", distances) | bounds
