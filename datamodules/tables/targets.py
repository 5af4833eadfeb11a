"""Read a table's target: classes, numbers, or a label set from several columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.errors import Aside, DataError
from datamodules.names import name_key, natural_order
from datamodules.tables import fingerprints, numbers, wild
from datamodules.tables.delimited import text_column
from datamodules.tables.features import holds_numbers, is_typed_as_names
from datamodules.tables.spellings import TRUTHS, leave_out_missing, read_names, whole
from datamodules.tables.table import Table

_MOST_NUMBERED_CLASSES = 20
_UNTRAINABLE = 1e6  # a target this many ranges away leaves the others no digits in float32
_ANSWERS = TRUTHS | {"y": True, "t": True, "n": False, "f": False}


class Targets(NamedTuple):
    """What a table asks to predict."""

    values: np.ndarray
    field: fingerprints.Field  # how it goes into the rows' fingerprints
    classes: list[str] | None = None
    class_keys: list[str] | None = None  # the classes as fingerprints and the split know them


def settle_task(table: Table, name: str, task: str | None) -> str:
    """Return the task. Rows that lack a number are left out first, since they would count as a further value."""
    if task == "classification" or (
        task is None and (is_typed_as_names(table, name) or not holds_numbers(table, name))
    ):
        return "classification"
    leave_out_missing(table, name, "number")
    distinct = np.unique(table.numbers(name))
    if task is None and (distinct == np.round(distinct)).all() and 2 < len(distinct) <= _MOST_NUMBERED_CLASSES:
        raise DataError(
            f"{table.path}: {name!r} holds {len(distinct)} different whole numbers, which may be classes or amounts. "
            "Set `task` to classification or regression."
        )
    return task or ("classification" if len(distinct) <= 2 else "regression")


def read_amounts(table: Table, name: str) -> Targets:
    """A column of numbers to regress on. A wild one gets a note, or an error if no training would survive it."""
    values = table.numbers(name)
    wild.note_markers(table, name, values)
    low, high, _ = wild.ordinary_range(values, reader := table.rules.reader)
    if (distances := np.maximum(low - values, values - high)).max() > 0:
        if distances[row := int(distances.argmax())] > _UNTRAINABLE * (high - low) and reader.finds_wild_cells:
            raise table.error(
                row,
                f"the target is {table.cell(name, row)}, and the others lie from {low:g} to {high:g}. Correct it, or "
                "list it under `missing`.",
            )
        table.notes.append(
            f"The target has {wild.describe(table, name, distances > 0)} far from the others ({low:g} to {high:g}). "
            "It is used as it is. If it is wrong, correct it or list it under `missing`."
        )
    if table.type_of(name) != "number" and not numbers.all_match(table.cells(name), "^([^0]|0$|0[^0-9])"):
        table.notes.append(f"{name!r} has leading zeros, and is read as amounts. If they are codes, set `task`.")
    values = values.astype(reader.precision)
    return Targets(values[:, None], fingerprints.numbers_field(values))


def read_counts(table: Table, name: str) -> Targets:
    """A column of how often something happened."""
    leave_out_missing(table, name, "number")
    values = table.numbers(name)
    rule = "A count is a whole number from 0 up. For a rate, give its count, and what it was divided by as `exposure`."
    table.check_rows(name, (values >= 0) & (values == values.round()), rule)
    return Targets(values[:, None], fingerprints.numbers_field(values))


def _as_numbers(table: Table, names: Sequence[str]) -> list[str] | None:
    """Each name as its number in the shortest spelling, if all are numbers."""
    if not all(map(numbers.is_number, names)):
        return None
    cells, usual = text_column(names), table.rules.decimal or table.decimal_mark or table.usual_decimal or "."
    mark = next((mark for mark in (usual, ".", ",") if numbers.fitting(cells, mark).all()), None)
    return None if mark is None else [f"{value:.15g}" for value in numbers.parse(cells, mark)]


def _two_classes_with_marker(table: Table, name: str) -> list[str]:
    """A target's two texts if one is a word such as NA, without which there would be nothing to predict."""
    texts = [text for text in table.distinct(name).texts if text]
    words = [text for text in texts if text.casefold() in table.rules.markers("class")]
    return texts if table.rules.missing is None and len(texts) == 2 and len(words) == 1 else []


def read_classes(table: Table, name: str, known: Sequence[str] = ()) -> Targets:
    """A column of classes, named as they were typed, without the rows that have none. `known` are a model's."""
    rules, known = table.rules, known or _two_classes_with_marker(table, name)
    leave_out_missing(table, name, "class", known)
    if not rules.reader.classes_as_typed:  # but after their numbers, so that 02 is 2
        texts = table.distinct(name).texts
        if not set(map(name_key, texts)) <= set(map(name_key, known)) and (short := _as_numbers(table, texts)):
            table.data[table.heading(name)] = text_column(short).take(table.distinct(name).codes)
    names = read_names(table, name, "class", known)
    shown = list(names.shown)
    if rules.merge_spellings and not known and all(re.fullmatch("[-+]?[0-9]+", whole(text)) for text in shown):
        shown = list(map(whole, shown))
        if changed := [text for text in names.shown if text not in shown]:
            table.notes.append(
                Aside(f"The classes in {name!r} are whole numbers, so {changed[0]!r} is written {whole(changed[0])!r}.")
            )
    # Where that tells them apart, numbered classes are known by their numbers, so that no spelling moves the split.
    every = list(dict.fromkeys([*known, *shown]))
    short = _as_numbers(table, every) if rules.reader.classes_as_typed else None
    key_of = dict(zip(every, short if short and len(set(short)) == len(every) else map(rules.key, every), strict=True))
    value = dict(zip(every, map(float, short), strict=True)) if short and rules.reader.classes_by_value else {}
    order = sorted(range(len(shown)), key=lambda i: (value.get(shown[i], 0), natural_order(key_of[shown[i]])))
    classes, codes = [shown[i] for i in order], np.argsort(order)[names.codes]
    keys = [key_of[text] for text in classes]
    return Targets(codes, fingerprints.names_field(keys, codes), classes, keys)


def read_labels(table: Table, names: Sequence[str]) -> Targets:
    """Columns of 0/1, no/yes or false/true as floats, NaN where the answer is missing."""
    values = np.column_stack([_read_label(table, name) for name in names])
    return Targets(values, fingerprints.lists_field(values[:, np.argsort([name_key(name) for name in names])]))


def _read_label(table: Table, name: str) -> np.ndarray:
    column, answers = table.distinct(name), _ANSWERS | dict.fromkeys(table.rules.markers("number"), np.nan)
    found = []
    for cell in column.texts:
        answer = re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", cell).casefold()  # pandas writes 1.0 in a column with gaps
        if answer not in answers:
            raise table.error(
                column.first_row(cell),
                f"{cell!r} in {name!r} does not say whether the label applies. With a list as target, write 1 or 0, "
                "yes or no, true or false, or nothing where it is unknown.",
            )
        found.append(answers[answer])
    return np.array(found, dtype=np.float32)[column.codes]
