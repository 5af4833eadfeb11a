"""Read a column of names, and decide which spellings are one name. Domains, classes, categories and ids all do."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from datamodules.errors import some
from datamodules.names import name_key, natural_order
from datamodules.tables.rules import Role
from datamodules.tables.table import Table

_AS_FLOAT = re.compile(r"(-?[0-9]+)[.,](?:0{1,2}|0{4,})")  # three zeros may be thousands
_AS_POWER = re.compile(r"[1-9](?:\.[0-9]+)?e\+[01][0-9]")  # R writes 100000 as 1e+05
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{1,3})?")
_TRUTHS = {"0": "false", "1": "true"}
_DECIMAL_COMMA = re.compile(r",(?![0-9]{3}$)")


class Names(NamedTuple):
    """A column of names, in their natural order unless they are read row by row."""

    keys: list[str]  # what each name's spellings have in common; "" for a missing cell
    shown: list[str]  # each name's commonest spelling
    codes: np.ndarray  # each row's index among them
    spellings: dict[str, str]  # the key of every text in the column


def whole(key: str) -> str:
    """A whole number without the decimals that pandas and R give it in a column with gaps. Other names stay."""
    if match := _AS_FLOAT.fullmatch(key):
        return match[1]
    return str(int(Decimal(key))) if _AS_POWER.fullmatch(key) and float(key) % 1 == 0 else key


def value_of(key: str) -> Decimal | None:
    """The number that a name spells, if any."""
    text = _DECIMAL_COMMA.sub(".", key)
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def match_known(keys: Sequence[str], known: Sequence[str], row_by_row: bool = False) -> dict[str, str]:
    """The known names that some keys are other spellings of, as 7.0 is of 7, or 7 of 007 after a spreadsheet.

    Keys that hold both 7 and 007 mean two names, unless they are taken `row_by_row`.
    """
    exact, given = set(known), set(() if row_by_row else keys)
    if not (new := [key for key in keys if key not in exact and value_of(key) is not None]):
        return {}
    by_whole, by_value = {whole(key): key for key in sorted(known, key=len, reverse=True)}, defaultdict(list)
    for key in known:
        by_value[value_of(key)].append(key)
    found = {}
    for key in new:
        if whole(key) in by_whole:
            found[key] = by_whole[whole(key)]
        elif len(equal := by_value[value_of(key)]) == 1 and equal[0] not in given:
            found[key] = equal[0]
        elif exact - {""} == set(_TRUTHS.values()) and _TRUTHS.get(whole(key), "") in exact - given - {""}:
            found[key] = _TRUTHS[whole(key)]
    return found


def _merge_whole(keys: Sequence[str]) -> dict[str, str]:
    shortest: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: (whole(key) != key, len(key), key)):
        shortest.setdefault(whole(key), key)
    return {key: shortest[whole(key)] for key in keys}


def read_names(
    table: Table, name: str, role: Role, known: Sequence[str] = (), fold: Callable[[str], str] | None = None
) -> Names:
    """Read a column of names, with a note on what was merged. `known` are a model's names, which go first."""
    rules, column = table.rules, table.distinct(name)
    fold, markers = fold or rules.key, rules.markers(role, known)
    spellings = {text: "" if text.casefold() in markers else fold(text) for text in column.texts}
    theirs, keys = {fold(text): text for text in known}, list(dict.fromkeys(spellings.values()))
    renamed: dict[str, str] = {}
    if rules.merge_spellings:
        if renamed := match_known(keys, list(theirs), rules.row_by_row):
            pairs = ", ".join(f"{key!r} as {theirs[other]!r}" for key, other in list(renamed.items())[:3])
            table.notes.append(f"In {name!r}, numbers are read as the model spells them: {pairs}.")
        if rules.version > 1:
            renamed |= _merge_whole([key for key in keys if key not in renamed and key not in theirs])
    groups: dict[str, list[str]] = defaultdict(list)
    counts = dict(zip(column.texts, column.counts.tolist(), strict=True))
    for text in sorted(
        counts,
        key=lambda text: (
            spellings[text] in renamed and renamed[spellings[text]] != spellings[text],
            -counts[text],
            " " in text,
            text,
        ),
    ):
        spellings[text] = renamed.get(spellings[text], spellings[text])
        groups[spellings[text]].append(text)
    keys = list(groups) if rules.row_by_row else sorted(groups, key=lambda key: (natural_order(name_key(key)), key))
    place = {key: i for i, key in enumerate(keys)}
    codes = np.array([place[spellings[text]] for text in column.texts], dtype=np.int32)[column.codes]
    shown = [theirs.get(key) or unicodedata.normalize("NFC", groups[key][0]) for key in keys]
    _note_spellings(table, name, {key: groups[key] for key in keys})
    return Names(keys, shown, codes, dict(sorted(spellings.items())))


def _note_spellings(table: Table, name: str, groups: dict[str, list[str]]) -> None:
    def more(found: list[list[str]]) -> str:
        return f" So are the spellings of {len(found) - 1:,} more." if len(found) > 1 else ""

    if words := [text for text in groups.get("", []) if text]:
        table.notes.append(f"In {name!r}, {some(words)} counts as missing.{keep_hint(table, words)}")
    if merged := [texts for key, texts in groups.items() if key and len(texts) > 1]:
        table.notes.append(
            f"In {name!r}, {some(merged[0])} are taken as one value.{more(merged)} To keep them apart, set "
            "`merge_spellings` to false."
        )
    by_value = defaultdict(list)
    for key, texts in groups.items():
        by_value[value_of(key)].append(texts[0])
    if apart := [texts for value, texts in by_value.items() if value is not None and len(texts) > 1]:
        table.notes.append(
            f"In {name!r}, {some(apart[0])} are kept apart, although they are the same number.{more(apart)} If they "
            "are one value, spell them alike."
        )


def keep_hint(table: Table, words: Sequence[str]) -> str:
    """How to keep a word that was taken for a missing value unasked."""
    if not any(words) or table.rules.missing is not None:
        return ""
    return " If that is a real value, set `missing` to the markers that the file does use, or to []."


def leave_out_missing(table: Table, name: str, role: Role, known: Sequence[str] = ()) -> None:
    """Drop the rows that have no value in a column, with a note."""
    if role == "number":
        return table.leave_out(np.isnan(table.numbers(name, allow_missing=True)), f"has no {name!r}")
    absent = table.among(name, table.rules.markers(role, known))
    words = sorted(set(table.cells(name).filter(absent).unique().to_pylist()) - {""})
    return table.leave_out(
        absent, f"has no {name!r}" + f" (it says {some(words)})" * bool(words), keep_hint(table, words)
    )
