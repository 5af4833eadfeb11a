"""When two spellings name the same domain, class or column."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\u2013", "\u2014"})


@functools.lru_cache(maxsize=2**18)
def cased_key(name: str) -> str:
    """Fold Unicode form, and the difference between spaces and underscores."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip())


@functools.lru_cache(maxsize=2**18)
def name_key(name: str) -> str:
    """Fold case too."""
    return cased_key(name).casefold()


def natural_order(key: str) -> tuple[list[str | int], str]:
    """A sort key under which site 2 comes before site 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,4000})", key))], key


def index_names(values: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the distinct names in natural order, each in its commonest spelling, and every value's index."""
    counts = Counter(values)
    keys = {value: name_key(value) for value in counts}
    spelling: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], " " in value, value)):
        spelling.setdefault(keys[value], unicodedata.normalize("NFC", value).strip())
    position = {key: i for i, key in enumerate(sorted(spelling, key=natural_order))}
    index = {value: position[key] for value, key in keys.items()}
    return [spelling[key] for key in position], np.array([index[value] for value in values], dtype=np.int64)


def find_names(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Each name's place among the known ones, or -1. An exact spelling goes first, and no place is given twice."""
    exact, spelt = {name: i for i, name in enumerate(known)}, set(names)
    free = {name_key(name): i for name, i in exact.items() if name not in spelt}
    return np.array([exact[name] if name in exact else free.pop(name_key(name), -1) for name in names], dtype=np.int64)


def look_alikes(names: Sequence[str]) -> list[str]:
    """Notes on names that are kept apart although they differ only in accents or punctuation."""
    first: dict[str, str] = {}
    notes = []
    for name in names:
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))
        if any(map(str.isalpha, letters)) and first.setdefault(letters, name) != name:
            notes.append(f"{first[letters]!r} and {name!r} are taken as different. If they are not, spell them alike.")
    return notes
