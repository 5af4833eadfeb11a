"""The built-in classification example."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from datamodules.base import SplitDataModule
from datamodules.errors import DataError
from datamodules.samples import Samples, fingerprints

_SIZE = 16


class RotatedDigitsDataModule(SplitDataModule):
    """scikit-learn's 1,797 digits, dealt into disjoint domains that are each rotated by their own angle.

    Args:
        angles: One rotation per domain, in degrees.
    """

    def __init__(self, angles: Sequence[int] = (0, 30, 60, 90), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not angles or len(set(angles)) < len(angles):
            raise DataError(f"angles is {list(angles)}. Give one or more distinct angles.")
        self._angles = list(angles)

    def _read(self) -> Samples:
        from sklearn.datasets import load_digits  # slow to import, and no other data needs it

        digits = load_digits()
        domains = np.argsort(np.argsort(digits.target, kind="stable")) % len(self._angles)
        images = [
            Image.fromarray(np.float32(image / 16))
            .resize((_SIZE, _SIZE), Image.Resampling.BILINEAR)
            .rotate(self._angles[domain], Image.Resampling.BILINEAR)
            for image, domain in zip(digits.images, domains, strict=True)
        ]
        names, classes = [f"rotated_{angle}" for angle in self._angles], [str(digit) for digit in range(10)]
        keys = fingerprints(f"digit {i}" for i in range(len(images)))
        return Samples(names, classes, domains, digits.target.astype(np.int64), np.array(images)[:, None], keys, keys)

    def _describe_inputs(self) -> dict[str, Any]:
        return super()._describe_inputs() | {"input_kind": "image", "input_mean": [0.3], "input_std": [0.3]}
