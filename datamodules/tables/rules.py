"""How cells are to be understood: which are missing, and which spellings are one name."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from datamodules.errors import DataError
from datamodules.names import MISSING, name_key
from datamodules.readers import TODAY, Reader, reader_numbered, version_in

Role = Literal["number", "category", "class", "name"]  # a name is a domain, group, user or item
_NUMBER = re.compile(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")

# As SAS, Stata, pandas, R, SPSS, Excel and databases write a missing value. Some of these can be names too.
_FROM_EXCEL = {"#null!", "#na", "#value!", "#div/0!", "#ref!", "#num!"}
_NEVER_NAMES = {".", "\\n", "<na>", "(null)", "<null>", "[null]", *_FROM_EXCEL}
_AMONG_NUMBERS = {"nat", "-nan", "n.a.", "missing", "..", "--", "._", *(f".{c}" for c in "abcdefghijklmnopqrstuvwxyz")}
_USUAL: dict[Role, frozenset[str]] = {
    "number": MISSING | _NEVER_NAMES | _AMONG_NUMBERS,
    "category": (MISSING | _NEVER_NAMES) - {"none"},
    "class": (MISSING | _NEVER_NAMES) - {"none", "-"},
    "name": (MISSING | _NEVER_NAMES) - {"none", "-"},
}


def as_texts(names: Any) -> list[str]:
    """An option that takes one name or several, as a list of texts."""
    return [str(name) for name in (names if isinstance(names, Iterable) and not isinstance(names, str) else [names])]


@dataclass(frozen=True)
class Rules:
    """The options that change what a cell means."""

    reader: Reader = TODAY
    missing: tuple[str, ...] | None = None
    merge_spellings: bool = True
    decimal: str | None = None
    day_first: bool | None = None
    row_by_row: bool = False  # in prediction, where the name that a cell is taken for must not depend on other rows

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DataError(f"`decimal` is {self.decimal!r}. Give '.' or ','.")

    def markers(self, role: Role, known: Iterable[str] = ()) -> frozenset[str]:
        """The texts that mean a missing cell, in lower case. Unless declared, none of the `known` names does."""
        declared = {marker.strip().casefold() for marker in self.missing or ()}
        as_floats = {f"{number:.1f}" for number in self.missing_numbers if number % 1 == 0}
        if role == "number":
            return _USUAL[role] | declared | (as_floats if self.reader.finds_compact_dates else set())
        if self.missing is not None:
            return frozenset({"", *declared, *as_floats})
        if not self.reader.all_markers:
            return frozenset({""}) if role == "name" else _USUAL[role] - _NEVER_NAMES
        return _USUAL[role] - {name.casefold() for name in known if name}

    @property
    def missing_numbers(self) -> list[float]:
        """The declared markers that are numbers, and so match however they are spelt."""
        texts = (marker.strip().replace(",", ".") for marker in self.missing or ())
        return [float(text) for text in texts if _NUMBER.fullmatch(text)]

    def key(self, name: str) -> str:
        """What the spellings of one name have in common."""
        return name_key(name) if self.merge_spellings else unicodedata.normalize("NFC", name).strip()

    def stored(self) -> dict[str, Any]:
        """What a spec keeps under "reading". The decimal mark and the order of dates may differ between files."""
        missing = None if self.missing is None else list(self.missing)
        return {"version": self.reader.version, "missing": missing, "merge_spellings": self.merge_spellings}

    def for_model(self, spec: dict[str, Any]) -> Self:
        """The rules that a model's training table was read by, with any further markers of these."""
        stored = spec.get("reading") or {}
        rules = replace(
            self,
            reader=reader_numbered(version_in(spec)),
            missing=None if stored.get("missing") is None else tuple(stored["missing"]),
            merge_spellings=stored.get("merge_spellings", True),
        )
        if more := [marker for marker in self.missing or () if marker not in (rules.missing or ())]:
            before = sorted(rules.markers("name")) if rules.missing is None else rules.missing
            return replace(rules, missing=(*before, *more))
        return rules
