"""The built-in regression example."""

from typing import Any

import numpy as np

from datamodules.base import SplitDataModule
from datamodules.errors import at_least
from datamodules.samples import Samples, fingerprints


class SyntheticRegressionDataModule(SplitDataModule):
    """Synthetic related tasks: y = x . (w + spread * w_t) + noise, with standard normal x and w, w_t of norm about 1.

    Args:
        tasks: Number of tasks.
        samples: Samples per task, before the split.
        features: Length of x.
        spread: How far the tasks lie from their common function.
        noise: Standard deviation of the noise.
    """

    def __init__(
        self,
        tasks: int = 60,
        samples: int = 100,
        features: int = 10,
        spread: float = 0.5,
        noise: float = 0.7,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        at_least(self.hparams, tasks=1, samples=1, features=1)
        self._shape, self._spread, self._noise = (tasks, samples, features), spread, noise

    def _read(self) -> Samples:
        tasks, samples, features = self._shape
        rng = np.random.RandomState(0)  # its stream is frozen across NumPy's releases
        weights = (rng.randn(features) + self._spread * rng.randn(tasks, features)) / np.sqrt(features)
        inputs = rng.randn(*self._shape)
        targets = np.einsum("tnf,tf->tn", inputs, weights) + self._noise * rng.randn(tasks, samples)
        rows = inputs.reshape(-1, features).astype(np.float32)
        names, domains = [f"task_{t}" for t in range(tasks)], np.repeat(np.arange(tasks), samples)
        keys = fingerprints(row.tobytes() for row in rows)
        return Samples(names, None, domains, targets.reshape(-1, 1).astype(np.float32), rows, keys, keys)
