"""Read a table's target: classes, numbers, or a label set from several columns."""

import re
from collections.abc import Sequence

import numpy as np

from datamodules.errors import DataError
from datamodules.names import MISSING, index_names, name_key
from datamodules.tables.columns import holds_numbers
from datamodules.tables.delimited import Table

_MOST_NUMBERED_CLASSES = 20
_MISSING_TARGETS = MISSING - {"none", "-"}  # which can be classes
_ANSWERS = (
    dict.fromkeys(("1", "yes", "y", "true", "t"), 1.0)
    | dict.fromkeys(("0", "no", "n", "false", "f"), 0.0)
    | dict.fromkeys(_MISSING_TARGETS, np.nan)
)


def read_target(
    table: Table, name: str, task: str | None, decimal: str | None, known_classes: Sequence[str] = ()
) -> tuple[list[str] | None, np.ndarray]:
    """The classes and each row's index among them, or None and each row's number."""
    cells = table.text(name)
    for row, cell in enumerate(cells):
        if cell.casefold() in _MISSING_TARGETS:
            raise table.error(row, f"the target is {cell!r}, which means missing. Remove the row.")
    if known_classes and set(map(name_key, cells)) <= set(map(name_key, known_classes)):
        return index_names(cells)
    if task != "regression" and not holds_numbers(table, name):
        return index_names(cells)
    try:
        values = table.numbers(name, decimal)
    except DataError:
        if task == "classification":
            return index_names(cells)
        raise
    distinct, whole = len(np.unique(values)), bool((values == np.round(values)).all())
    if task is None and whole and 2 < distinct <= _MOST_NUMBERED_CLASSES:
        raise DataError(
            f"{table.path}: {name!r} holds {distinct} different whole numbers, which may be classes or amounts. Set "
            "`task` to classification or regression."
        )
    if task == "classification" or (task is None and distinct <= 2):
        return index_names([f"{value:.15g}" for value in values])
    return None, values.astype(np.float32)[:, None]


def read_label(table: Table, name: str) -> np.ndarray:
    """A column of 0/1, no/yes or false/true as floats, NaN where the answer is missing."""
    cells, answers = table.text(name, allow_empty=True), {}
    for cell in dict.fromkeys(cells):
        answer = re.sub(r"^([01])[.,]0+$", r"\1", cell).casefold()  # pandas writes 1.0 in a column with gaps
        if answer not in _ANSWERS:
            raise table.error(
                cells.index(cell),
                f"{cell!r} in {name!r} does not say whether the label applies. With a list as target, write 1 or 0, "
                "yes or no, true or false, or nothing where it is unknown.",
            )
        answers[cell] = _ANSWERS[answer]
    return np.array([answers[cell] for cell in cells], dtype=np.float32)
