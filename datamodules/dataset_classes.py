"""Name and align the classes of Datasets that list their own, as `ImageFolder` does."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from datamodules.names import find_names, index_names, name_key


def _owner(dataset: Any, index: int) -> Any:
    """The Dataset that holds an item, inside any Subsets and ConcatDatasets."""
    if type(dataset) is Subset:  # a subclass may change the targets
        return _owner(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is ConcatDataset:
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _owner(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset


def _names_by_number(dataset: Any) -> dict[int, str]:
    """What a Dataset calls its targets. Empty if it does not say, transforms them, or uses a name twice."""
    classes, numbers = getattr(dataset, "classes", None), getattr(dataset, "class_to_idx", None)
    if not isinstance(classes, Sequence | np.ndarray) or getattr(dataset, "target_transform", None) is not None:
        return {}
    numbers = numbers if isinstance(numbers, Mapping) else {str(name): i for i, name in enumerate(classes)}
    names = {number: str(name) for name, number in numbers.items()}
    return names if len(set(map(name_key, names.values()))) == len(classes) else {}


def listed_classes(
    places: list[tuple[Any, int]], numbers: np.ndarray, given: list[str] | None
) -> tuple[list[str], list[dict[int, int]]] | None:
    """The classes that the Datasets list and, if they number them differently, each item's way to the common numbers.

    None if some item's class has no name, or if the user's own names, `given`, already describe the numbers.
    """
    owners = [_owner(*place) for place in places]
    lists = {key: _names_by_number(owner) for key, owner in {id(owner): owner for owner in owners}.items()}
    names = [lists[id(owner)].get(number, "") for owner, number in zip(owners, numbers.tolist(), strict=True)]
    if "" in names:
        return None
    listed = [pair for own in lists.values() for pair in own.items()]
    pairs = {(number, name_key(name)) for number, name in listed}
    if len(pairs) == len(dict(pairs)) == len({key for _, key in pairs}):  # they agree, so the numbers stay
        agreed = dict(reversed(listed))
        return None if given else ([agreed.get(i, str(i)) for i in range(numbers.max() + 1)], [])
    classes = given or index_names(names + [name for _, name in listed])[0]
    if (find_names(names, classes) < 0).any():
        return None
    common = {key: dict(zip(own, find_names(list(own.values()), classes), strict=True)) for key, own in lists.items()}
    return classes, [common[id(owner)] for owner in owners]
