"""Several labels in one cell, such as `dog;animal`."""

import re

import numpy as np

from datamodules.errors import some
from datamodules.names import index_names, name_key


def label_sets(cells: list[str], separator: str) -> tuple[list[str], np.ndarray]:
    """The labels' names, and a row of 0 and 1 for each cell."""
    found = [(row, label) for row, cell in enumerate(cells) for label in cell.split(separator) if label.strip()]
    names, columns = index_names([label.strip() for _, label in found])
    targets = np.zeros((len(cells), len(names)), dtype=np.float32)
    targets[[row for row, _ in found], columns] = 1
    return names, targets


def note_on_separators(classes: list[str]) -> list[str]:
    """A note if some classes look like lists of labels. A comma counts only beside the name of another class."""
    keys = set(map(name_key, classes))
    lists = [
        name
        for name in classes
        if re.search("[;|]", name) or ("," in name and keys.intersection(map(name_key, name.split(","))))
    ]
    if not lists:
        return []
    return [f"{some(lists, 3)} is taken as one class. If an image can have several labels, set `label_separator`."]
