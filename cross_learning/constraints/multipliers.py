"""The dual step. Both forms raise a multiplier while its distance exceeds epsilon, and lower it towards 0 otherwise."""

import numpy as np

_OFFSET = 0.05
_LARGEST = 100.0


def ascend(multipliers: np.ndarray, distances: np.ndarray, epsilon: np.ndarray, dual_lr: float) -> np.ndarray:
    """Projected ascent with a fixed step: lambda <- max(0, lambda + dual_lr * (distance - epsilon))."""
    return np.maximum(0, multipliers + dual_lr * (distances - epsilon))


def ascend_adaptively(multipliers: np.ndarray, distances: np.ndarray, epsilon: np.ndarray) -> np.ndarray:
    """Projected ascent with a step in proportion to lambda and to the relative excess, so that no scale matters.

    lambda + 0.05 is multiplied by the root of distance / epsilon, but at most doubled or halved. The result is kept
    between 0 and 100: with an epsilon out of reach it would otherwise double in every epoch.
    """
    factors = np.sqrt(np.clip(distances / epsilon, 1 / 4, 4))
    return np.clip((multipliers + _OFFSET) * factors - _OFFSET, 0, _LARGEST)
