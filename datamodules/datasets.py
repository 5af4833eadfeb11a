"""Domains given as torch Datasets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from datamodules.base import SplitDataModule
from datamodules.batches import seeded
from datamodules.errors import DataError, some
from datamodules.samples import FREE, STAGES, Samples, fingerprints


class _Items:
    """The inputs of several Datasets, fetched on demand."""

    may_be_random = True

    def __init__(self, places: list[tuple[Any, int]], shape: tuple[int, ...]) -> None:
        self.places, self.shape = places, (len(places), *shape)

    def __getitem__(self, indices: np.ndarray) -> torch.Tensor:
        places = (self.places[index] for index in indices)
        return torch.stack([torch.as_tensor(dataset[i][0]) for dataset, i in places])


class DomainDataModule(SplitDataModule):
    """One map-style Dataset of `(input, target)` pairs per domain. Each is read through once at the start.

    Integer targets mean classification, and float targets regression.

    Args:
        train: The Datasets by domain name. Validation and test samples are drawn from them unless given.
        val: Validation Datasets, for some or all of the domains.
        test: Test Datasets, for some or all of the domains.
        classes: Names of the classes, in the order of the targets.
    """

    def __init__(
        self,
        train: Mapping[str, Dataset],
        val: Mapping[str, Dataset] | None = None,
        test: Mapping[str, Dataset] | None = None,
        classes: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(train, Mapping) or not train:
            raise DataError("train must be a dict of Datasets by domain name, such as {'north': dataset}.")
        if unknown := [name for name in {**(val or {}), **(test or {})} if name not in train]:
            raise DataError(f"val or test has the domain {some(unknown)}, and train does not. Use the same names.")
        self._datasets: tuple[Mapping[str, Any], ...] = (train, val or {}, test or {})
        self._classes = None if classes is None else [str(name) for name in classes]

    def _read(self) -> Samples:
        names = list(self._datasets[0])
        places, domains, stages, keys, targets, contents = [], [], [], [], [], []
        shape = None
        for stage, datasets in enumerate(self._datasets):
            for name, dataset in datasets.items():
                seen: Counter[int] = Counter()
                with seeded((0,)):
                    for i in range(len(dataset)):
                        where = f"{STAGES[stage]}[{name!r}][{i}]"
                        value, target = _pair(dataset[i], where)
                        if value.shape != (shape := shape or value.shape):
                            raise DataError(f"{where} has shape {list(value.shape)}, not {list(shape)}. Resize it.")
                        places.append((dataset, i))
                        domains.append(names.index(name))
                        stages.append(stage or FREE)
                        keys.append(where)
                        targets.append(target.numpy())
                        content = value.double().numpy().tobytes() + target.numpy().tobytes()
                        seen[first := int(fingerprints([content])[0])] += 1
                        contents.append(first ^ seen[first])  # equal items can be different people
        if shape is None:
            raise DataError("The Datasets are empty. Give each domain some samples.")
        values, classes = self._targets(np.stack(targets).reshape(len(targets), -1))
        return Samples(
            [str(name) for name in names],
            classes,
            np.array(domains),
            values,
            _Items(places, tuple(shape)),
            fingerprints(keys),
            np.array(contents),
            stages=np.array(stages),
        )

    def _targets(self, values: np.ndarray) -> tuple[np.ndarray, list[str] | None]:
        if values.dtype.kind == "f" and self._classes is None:
            return values.astype(np.float32), None
        classes = self._classes or [str(label) for label in range(int(values.max()) + 1)]
        if values.shape[1] != 1 or not np.isin(values, range(len(classes))).all():
            raise DataError(f"Class targets must be single integers from 0 to {len(classes) - 1}. Renumber them.")
        return values[:, 0].astype(np.int64), classes


def _pair(item: Any, where: str) -> tuple[torch.Tensor, torch.Tensor]:
    try:
        value, target = (torch.as_tensor(part).detach() for part in item)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{where} is not an (input, target) pair of tensors or numbers. Add a transform.") from error
    if not (value.isfinite().all() and target.isfinite().all()):
        raise DataError(f"{where} holds NaN or infinity. Fill it in or drop the sample.")
    return value, target
