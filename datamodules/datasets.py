"""Domains given as torch Datasets."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from datamodules.base import SplitDataModule
from datamodules.batches import seeded
from datamodules.dataset_classes import listed_classes
from datamodules.errors import DataError, some
from datamodules.samples import FREE, STAGES, Samples, fingerprints

Parts = dict[str | None, torch.Tensor]
"""An input's tensors by key. An input that is no dict has the one key None."""


def _parts(value: Any) -> Parts:
    items = value.items() if isinstance(value, Mapping) else [(None, value)]
    return {key: torch.as_tensor(part) for key, part in items}


def _whole(parts: dict[str | None, Any]) -> Any:
    """Undo `_parts`."""
    return parts.get(None, parts)


class _Items:
    """The items of several Datasets, fetched on demand."""

    def __init__(self) -> None:
        self.places: list[tuple[Any, int]] = []
        self.shapes: dict[str | None, list[int]] = {}
        self.dtypes: dict[str | None, torch.dtype] = {}
        self.numbering: list[dict[int, int]] = []
        """If the Datasets number their classes differently: for each item, the common number of each of its own."""

    def add(self, dataset: Any, index: int, parts: Parts, where: str) -> None:
        """Take note of an item, which must be shaped like the others."""
        shapes = {key: list(part.shape) for key, part in parts.items()}
        if self.places and shapes != self.shapes:
            raise DataError(f"{where} has shape {_whole(shapes)}, not {_whole(self.shapes)}. Resize or pad it.")
        self.places.append((dataset, index))
        self.shapes = self.shapes or shapes
        for key, part in parts.items():
            self.dtypes[key] = torch.promote_types(self.dtypes.get(key, part.dtype), part.dtype)

    def read(self, indices: np.ndarray, samples: Samples) -> tuple[Any, np.ndarray]:
        """Some items' inputs and targets, from one reading, since a random transform may change both together."""
        values, targets = zip(*(dataset[i] for dataset, i in map(self.places.__getitem__, indices)), strict=True)
        items = list(map(_parts, values))
        inputs = {key: torch.stack([item[key] for item in items]).to(dtype) for key, dtype in self.dtypes.items()}
        own = np.stack([torch.as_tensor(target).detach().flatten().numpy() for target in targets])
        if self.numbering:
            own = np.array([[self.numbering[i][number]] for i, number in zip(indices, own[:, 0], strict=True)])
        return _whole(inputs), samples.as_served(own)


class DomainDataModule(SplitDataModule):
    """One map-style Dataset of `(input, target)` pairs per domain. Each is read through once at the start.

    An input is a tensor or a dict of tensors, and keeps its dtype. A target is a class if it is an integer, a label set
    if it is a vector of the integers or booleans 0 and 1, and numbers to regress on if it is floats. Datasets that list
    their `classes`, as `ImageFolder` does, are aligned by those names.

    Args:
        train: The Datasets by domain name. Validation and test samples are drawn from them unless given.
        val: Validation Datasets, for some or all of the domains.
        test: Test Datasets, for some or all of the domains.
        classes: Names of the classes, in the order of the targets.
        labels: Names of the labels. Targets are then vectors of 0, 1, and NaN for unknown.
    """

    def __init__(
        self,
        train: Mapping[str, Dataset],
        val: Mapping[str, Dataset] | None = None,
        test: Mapping[str, Dataset] | None = None,
        classes: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(train, Mapping) or not train:
            raise DataError("train must be a dict of Datasets by domain name, such as {'north': dataset}.")
        if unknown := [name for name in {**(val or {}), **(test or {})} if name not in train]:
            raise DataError(f"val or test has the domain {some(unknown)}, and train does not. Use the same names.")
        self._datasets: tuple[Mapping[str, Any], ...] = (train, val or {}, test or {})
        self._classes = None if classes is None else [str(name) for name in classes]
        self._labels = None if labels is None else [str(name) for name in labels]
        if classes is not None and labels is not None:
            raise DataError(
                "Both classes and labels are given. Keep classes if a sample has one, and labels if several."
            )
        if self._labels is not None and (
            isinstance(labels, str) or not 0 < len(set(self._labels)) == len(self._labels)
        ):
            raise DataError(f"labels is {labels!r}. Give a list of distinct names.")
        self._classes_are_listed = False

    def _read(self) -> Samples:
        numbers = {name: number for number, name in enumerate(self._datasets[0])}
        inputs, domains, stages, keys, contents = _Items(), [], [], [], []
        targets: list[np.ndarray] = []
        for stage, datasets in enumerate(self._datasets):
            for name, dataset in datasets.items():
                seen: Counter[int] = Counter()
                with seeded((0,)):
                    for i in range(len(dataset)):
                        where = f"{STAGES[stage]}[{name!r}][{i}]"
                        parts, target = _pair(dataset[i], where, may_be_unknown=self._labels is not None)
                        if targets and len(target) != len(targets[0]):
                            raise DataError(f"{where} has {len(target)} targets, not {len(targets[0])}. Correct it.")
                        inputs.add(dataset, i, parts, where)
                        domains.append(numbers[name])
                        stages.append(stage or FREE)
                        keys.append(where)
                        targets.append(target)
                        values = (parts[key].detach().double().numpy().tobytes() for key in sorted(parts, key=str))
                        seen[first := int(fingerprints([b"".join(values) + target.tobytes()])[0])] += 1
                        contents.append(first ^ seen[first])  # equal items can be different people
        if not targets:
            raise DataError("The Datasets are empty. Give each domain some samples.")
        names, ids = [str(name) for name in numbers], (fingerprints(keys), np.array(contents))
        samples = Samples(names, None, np.array(domains), np.stack(targets), inputs, *ids, stages=np.array(stages))
        return self._interpret_targets(samples)

    def _interpret_targets(self, samples: Samples) -> Samples:
        values, floats = samples.targets, samples.targets.dtype.kind == "f"
        like_labels = values.shape[1] > 1 and self._classes is None and np.isin(values, (0, 1)).all()
        if self._labels or (like_labels and not floats):
            labels = self._labels or _numbered(values.shape[1])
            if values.shape[1] != len(labels) or not (np.isin(values, (0, 1)) | np.isnan(values)).all():
                raise DataError(
                    f"labels has {len(labels)} names, so each target must be {len(labels)} values of 0, 1, or NaN for "
                    "unknown. Correct labels or the targets."
                )
            return replace(samples, targets=values.astype(np.float32), label_names=labels)
        if not floats or self._classes is not None:
            return self._with_classes(samples)
        if like_labels:
            note = "The targets are float vectors of 0 and 1, read as regression. For label sets, give labels=[names]."
            samples.problems.append(note)
            warnings.warn(note, stacklevel=1)
        return replace(samples, targets=values.astype(np.promote_types(values.dtype, np.float32)))

    def _with_classes(self, samples: Samples) -> Samples:
        values = samples.targets
        if values.shape[1] != 1:
            raise DataError(
                "A class must be a single integer, and these targets are vectors. Give floats for regression, or "
                "vectors of 0 and 1 with labels in place of classes."
            )
        numbers = values[:, 0].astype(np.int64)
        if values.dtype.kind != "f" and (listed := listed_classes(samples.inputs.places, numbers, self._classes)):
            classes, samples.inputs.numbering = listed
            self._classes_are_listed = True
            if not samples.inputs.numbering:
                return replace(samples, class_names=classes, targets=numbers, split_by_number=True)
            samples.problems.append(
                "The Datasets number their classes differently, and were aligned by name. If equal numbers do mean "
                "equal classes, give one list of new names as classes."
            )
            aligned = [common[number] for common, number in zip(samples.inputs.numbering, numbers, strict=True)]
            return replace(samples, class_names=classes, targets=np.array(aligned))
        classes = self._classes or _numbered(int(values.max()) + 1)
        if not np.isin(values, range(len(classes))).all():
            raise DataError(f"Class targets must be single integers from 0 to {len(classes) - 1}. Renumber them.")
        return replace(samples, class_names=classes, targets=numbers)

    def _read_for(self, spec: dict[str, Any]) -> Samples:
        samples, classes = self._source, list(spec.get("classes") or [])
        unnamed = classes == _numbered(len(classes)) and not (spec.get("listed_classes") or spec.get("input_kind"))
        count = len(samples.class_names or [])
        if samples.split_by_number and unnamed and count == len(classes):  # the model knows them by number alone
            return replace(samples, class_names=classes)
        return samples

    def _describe_inputs(self) -> dict[str, Any]:
        items: _Items = self._inputs
        spec = {"input_shape": _whole(items.shapes)}
        if None not in items.dtypes or not items.dtypes[None].is_floating_point:
            spec["input_dtype"] = _whole(
                {key: str(dtype).removeprefix("torch.") for key, dtype in items.dtypes.items()}
            )
        if self._classes_are_listed and self._samples.class_names == self._source.class_names:
            spec["listed_classes"] = True  # tells folders named 0, 1, 2 from classes that have no names
        return spec


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _pair(item: Any, where: str, may_be_unknown: bool) -> tuple[Parts, np.ndarray]:
    try:
        value, target = item
        parts, target = _parts(value), torch.as_tensor(target).detach().flatten()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{where} is not an (input, target) pair of tensors or numbers. Add a transform.") from error
    if not all(part.isfinite().all() for part in parts.values()):
        raise DataError(f"{where} holds NaN or infinity. Fill it in or drop the sample.")
    if not (may_be_unknown or target.isfinite().all()):
        raise DataError(
            f"The target of {where} holds NaN or infinity. Fill it in or drop the sample, or give labels if it is a "
            "label set with unknown entries."
        )
    return parts, target.numpy()
