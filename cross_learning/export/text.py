"""Fold case and spaces in ONNX as `name_key` does, and read ISO dates.

ONNX cannot replace text, so a replacement is a split and a join. Its lower-casing needs the machine's locales for
anything but ASCII, so other letters are replaced one by one: those that occur in the names which the model knows.
"""

import unicodedata
from collections.abc import Iterable

import numpy as np
from onnx import TensorProto, helper

from cross_learning.export.graph import Graph, declared
from datamodules.names import name_key

_SPACES = "_\t\r\n\u00a0"
_DATE = r" *[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?(Z|\+00:00)?)? *"


def folded(text: str) -> str:
    """What `fold` makes of a text."""
    return " ".join(name_key(text).replace("_", " ").split())


def _rejoined(graph: Graph, texts: str, old: str | None, new: str) -> str:
    """`new.join(text.split(old))` for each text."""
    pieces, counts = graph.several(2, "StringSplit", texts, **{} if old is None else {"delimiter": old})
    empty = graph("Expand", graph.constant(""), graph("Shape", texts))
    pieces = graph("Concat", pieces, graph("Unsqueeze", empty, [1]), axis=1)  # so that there is a first piece
    body = graph.inner()
    turn, going, so_far = body.name(), body.name(), body.name()
    place = body("Add", turn, 1)
    longer = body(
        "StringConcat", body("StringConcat", so_far, body.constant(new)), body("Gather", pieces, place, axis=1)
    )
    results = body("Identity", going), body("Where", body("Less", place, counts), longer, so_far)
    loop = helper.make_graph(
        body.nodes,
        body.name(),
        [declared(turn, "INT64"), declared(going, "BOOL"), declared(so_far, "STRING", "texts")],
        [declared(results[0], "BOOL"), declared(results[1], "STRING", "texts")],
    )
    turns = graph("Sub", graph("ReduceMax", counts, keepdims=0), 1)
    return graph("Loop", turns, True, graph("Gather", pieces, 0, axis=1), body=loop)


def _replacements(known: Iterable[str]) -> dict[str, str]:
    """What must be replaced, after ASCII is in lower case, for a text to fold into one of the known ones."""
    joined = "\n".join(known)
    letters = sorted(letter for letter in set(joined) if not letter.isascii())
    others = [*map(chr, range(0xA1, 0x100)), "\u03c2", *(letter.upper() for letter in letters)]  # Latin-1, final sigma
    found = {other: folded(other) for other in others if not other.isascii() and folded(other) not in ("", other)}
    found = {old: new for old, new in found.items() if new in joined and not unicodedata.combining(new[0])}
    for letter in letters:  # with the accent as a character of its own
        if len(apart := unicodedata.normalize("NFD", letter)) > 1 and unicodedata.combining(apart[1]):
            found[apart] = letter
    return found


def fold(graph: Graph, texts: str, known: Iterable[str]) -> str:
    """Lower case, with single spaces for spaces and underscores. `known` are the folded texts to be looked up."""
    distinct, _, places = graph.several(3, "Unique", texts, sorted=0)
    distinct = graph("StringNormalizer", distinct, case_change_action="LOWER", is_case_sensitive=1, locale="C")
    for old, new in (dict.fromkeys(_SPACES, " ") | _replacements(known)).items():
        distinct = _rejoined(graph, distinct, old, new)
    return graph("Gather", _rejoined(graph, distinct, None, " "), places)


def days_of(graph: Graph, texts: str, zoned: bool) -> str:
    """Days since 1970 for texts such as 2024-03-01 or 2024-03-01 12:30:00Z. NaN for any other text.

    Where training was `zoned` other than in UTC, the Z or +00:00 is needed, since a time without would be in that zone.
    """
    valid = graph("RegexFullMatch", texts, pattern=_DATE + _TIME)
    if zoned:
        valid = graph("And", valid, graph("RegexFullMatch", texts, pattern=r".*(Z|\+00:00) *"))
    texts = graph("Where", valid, texts, graph.constant("1970-01-01"))
    for mark in ("+00:00", "-", "T", ":", "Z"):
        texts = _rejoined(graph, texts, mark, " ")
    pieces = graph.several(2, "StringSplit", graph("StringConcat", texts, graph.constant(" 0 0 0")))[0]
    numbers = graph("Cast", graph("Slice", pieces, [0], [6], [1]), to=TensorProto.DOUBLE)
    year, month = (graph("Gather", numbers, place, axis=1) for place in (0, 1))
    # With the year starting in March, a leap day comes last.
    year = graph("Where", graph("Less", month, 3.0), graph("Sub", year, 1.0), year)
    starts = np.array([0, 306, 337, 0, 31, 61, 92, 122, 153, 184, 214, 245, 275]) - 719469.0
    days = graph("Gather", starts, graph("Cast", month, to=TensorProto.INT64))
    for years, more in ((1.0, 365.0), (4.0, 1.0), (100.0, -1.0), (400.0, 1.0)):
        days = graph("Add", days, graph("Mul", graph("Floor", graph("Div", year, years)), more))
    within = graph("ReduceSum", graph("Mul", numbers, [0, 0, 1, 1 / 24, 1 / 1440, 1 / 86400]), [1], keepdims=0)
    return graph("Where", valid, graph("Add", days, within), np.nan)
