"""A classifier's labels keep their type, while a table and a checkpoint know classes by name."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.names import name_key
from datamodules.tables.rules import Rules


def _key(name: str) -> str:
    """What the spellings of a name may have in common for the reader: its number, or its folded text."""
    with contextlib.suppress(ValueError):
        return f"{float(name):.15g}"
    return name_key(name)


def names_for(labels: np.ndarray, numbered: bool = False) -> list[str]:
    """Each label's text. The names are `numbered` where the reader would merge two, or take one for a missing cell."""
    names = [str(label) for label in labels]
    markers = Rules().markers("class")
    lost = len(set(map(_key, names))) < len(names) or any(name.strip().casefold() in markers for name in names)
    return [f"{name} (class {i})".strip() for i, name in enumerate(names)] if lost or numbered else names


def places_among(classes: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Where each of the reader's classes stands among the names that it was given. None if it has changed them."""
    places = {_key(name): place for place, name in enumerate(names)}
    found = [places.get(_key(name), -1) for name in classes]
    return found if sorted(found) == list(range(len(names))) else None


def to_stored(labels: np.ndarray) -> dict[str, Any]:
    """Labels as builtins."""
    values = labels.astype(str) if labels.dtype.kind in "mMO" else labels
    return {"values": values.tolist(), "dtype": labels.dtype.str}


def from_stored(stored: dict[str, Any] | None, classes: Sequence[str]) -> np.ndarray:
    """The labels of a model's classes. A run of the command has only names, which are typed as pandas would."""
    if stored is not None:
        return np.array(stored["values"], dtype=stored["dtype"])
    if {name.casefold() for name in classes} == {"false", "true"}:
        return np.array([name.casefold() == "true" for name in classes])
    with contextlib.suppress(ValueError, OverflowError):
        if all(str(int(name)) == name for name in classes):
            return np.array([int(name) for name in classes], dtype=np.int64)
    return np.array(classes, dtype=object)
