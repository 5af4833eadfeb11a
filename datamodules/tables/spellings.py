"""Read a column of names, and decide which spellings are one name. Domains, classes, categories and ids all do."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.errors import Aside, some
from datamodules.names import cased_key, name_key, natural_order
from datamodules.tables.rules import Role
from datamodules.tables.table import Distinct, Table

_AS_FLOAT = re.compile(r"(-?[0-9]+)[.,](?:0{1,2}|0{4,})")  # three zeros may be thousands
_AS_POWER = re.compile(r"[1-9](?:\.[0-9]+)?e\+[01][0-9]")  # R writes 100000 as 1e+05
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{1,3})?")
TRUTHS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)
_CODE = re.compile(r"[A-Z]{2,5}|[a-z]{2}")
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


def are_truths(keys: Iterable[str]) -> bool:
    """Whether these names, missing ones aside, all say yes or no, and not only in digits."""
    words = {whole(key.casefold()) for key in keys} - {""}
    return words <= TRUTHS.keys() and any(map(str.isalpha, words))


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
    return found


def _merge_whole(keys: Sequence[str]) -> dict[str, str]:
    shortest: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: (whole(key) != key, len(key), key)):
        shortest.setdefault(whole(key), key)
    return {key: shortest[whole(key)] for key in keys}


def _merge_truths(keys: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """Give all the ways to say yes one name, and those to say no another: the model's, or else the plainest."""
    if not are_truths([*keys, *known]):
        return {}
    names: dict[bool, str] = {}
    for key in (*filter(None, known), *sorted(filter(None, keys), key=lambda key: list(TRUTHS).index(whole(key)))):
        names.setdefault(TRUTHS[whole(key)], key)
    return {key: names[TRUTHS[whole(key)]] for key in keys if key and key not in known}


def markers_in(table: Table, name: str, role: Role, known: Sequence[str] = ()) -> frozenset[str]:
    """The texts that mean a missing cell in a column of names. Typed text has none, and NA among codes is a code."""
    rules = table.rules
    if rules.missing is not None or rules.row_by_row or not rules.reader.names_in_context:
        return rules.markers(role, known)
    if table.type_of(name):
        return frozenset({""})
    markers, texts = rules.markers(role, known), table.cells(name).unique().to_pylist()
    others = [text for text in (*texts, *known) if text.casefold() not in markers]
    among_codes = 2 * sum(bool(_CODE.fullmatch(text)) for text in others) > len(others) and not are_truths(others)
    return markers - {text.casefold() for text in {"Na", "Nan", *(["NA"] * among_codes)}.intersection(texts)}


def _where_case_matters(table: Table, column: Distinct, known: Sequence[str], sites: np.ndarray | None) -> set[str]:
    """The folded names that stand for several, as for the model, or since they are common side by side."""
    cased, theirs = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for texts, found in ((column.texts, cased), (known, theirs)):
        for text in texts:
            found[name_key(text)].add(cased_key(text))
    apart = {key for key, forms in theirs.items() if len(forms) > 1}
    open_keys = {key for key, forms in cased.items() if len(forms) > 1} - theirs.keys() - TRUTHS.keys()
    if table.rules.row_by_row or not open_keys:
        return apart
    forms = np.array([(name_key(text), cased_key(text)) for text in column.texts], object)[column.codes]
    rows = pd.DataFrame(forms, columns=["key", "form"]).assign(site=0 if sites is None else sites)
    rows = rows[rows["key"].isin(open_keys)]
    rows["site"] = rows["site"].where(rows.duplicated(["key", "site"], keep=False), -1)  # lone rows show nothing
    counts = rows.value_counts().groupby(["key", "site"]).agg(["max", "sum"]).groupby("key").sum()
    usual, others = counts["max"], counts["sum"] - counts["max"]
    common = (others >= 5) & (others >= usual / 10) | (others >= 3) & (others >= usual / 2)
    return apart | set(counts.index[common])


def read_names(
    table: Table, name: str, role: Role, known: Sequence[str] = (), fold: Callable[[str], str] | None = None
) -> Names:
    """Read a column of names, with a note on what was merged. `known` are a model's names, which go first."""
    rules, column = table.rules, table.distinct(name)
    if rules.row_by_row and set(known).issuperset(column.texts):  # then the other names, maybe very many, do not matter
        known = list(column.texts)
    in_context = rules.merge_spellings and rules.reader.names_in_context and fold is None
    apart = _where_case_matters(table, column, known, table.sites) if in_context else set()
    markers = markers_in(table, name, role, known)
    fold = fold or (lambda text: cased_key(text) if rules.key(text) in apart else rules.key(text))
    spellings = {text: "" if text.casefold() in markers else fold(text) for text in column.texts}
    theirs, keys = {fold(text): text for text in known}, list(dict.fromkeys(spellings.values()))
    renamed: dict[str, str] = {}
    if rules.merge_spellings:
        if renamed := match_known(keys, list(theirs), rules.row_by_row):
            pairs = ", ".join(f"{key!r} as {theirs[other]!r}" for key, other in list(renamed.items())[:3])
            table.notes.append(f"In {name!r}, numbers are read as the model spells them: {pairs}.")
        if rules.reader.merges_whole_numbers:
            renamed |= _merge_whole([key for key in keys if key not in renamed and key not in theirs])
        if role != "name" and (known or in_context):
            renamed |= _merge_truths(keys, list(theirs))
    groups: dict[str, list[str]] = defaultdict(list)
    counts = dict(zip(column.texts, column.counts.tolist(), strict=True))
    respelt = {text for text, key in spellings.items() if renamed.get(key, key) != key}
    for text in sorted(counts, key=lambda text: (text in respelt, -counts[text], " " in text, text)):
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
    alike = defaultdict(list)
    for key, texts in groups.items():
        alike[name_key(key) if (value := value_of(key)) is None else value].append(texts[0])
    if apart := [texts for texts in alike.values() if len(texts) > 1]:
        table.notes.append(
            Aside(f"In {name!r}, {some(apart[0])} are kept apart.{more(apart)} If they are one, spell them alike.")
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
    absent = table.among(name, markers_in(table, name, role, known))
    words = sorted(set(table.cells(name).filter(absent).unique().to_pylist()) - {""})
    return table.leave_out(
        absent, f"has no {name!r}" + f" (it says {some(words)})" * bool(words), keep_hint(table, words)
    )
