"""The table reader's encoding of raw columns as ONNX nodes, and the look-up of domains by name."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from cross_learning.export import text
from cross_learning.export.graph import Graph
from cross_learning.places import Places, merges_spellings
from datamodules.tables.columns import completed

Column = Mapping[str, Any]
_WHOLE = re.compile(r"(-?[0-9]{1,18})(\.0)?")


def _by_folded(places: Mapping[str, int]) -> dict[str, int]:
    """The places under their folded names. A whole number is also known as a spreadsheet or pandas would write it."""
    names = _unambiguous({(text.folded(name), place) for name, place in places.items()})
    numbers = [(int(match[1]), place) for name, place in names.items() if (match := _WHOLE.fullmatch(name))]
    return _unambiguous({(f"{number}{end}", place) for number, place in numbers for end in ("", ".0")}) | names


def _unambiguous(pairs: set[tuple[str, int]]) -> dict[str, int]:
    counts = Counter(name for name, _ in pairs)
    return {name: place for name, place in sorted(pairs) if counts[name] == 1}


def _category_places(column: Column) -> dict[str, int]:
    """The place of each category, and of each spelling of one. A missing cell that training never had gets -1."""
    places = {category: place for place, category in enumerate(column["categories"])}
    places |= {typed: places[category] for typed, category in column["spellings"].items() if category in places}
    return places | dict.fromkeys(column["missing"], places.get("", -1))


def places_of(graph: Graph, tables: Mapping[str, Mapping[str, int]], merge: bool = True) -> dict[str, str]:
    """For each input of text, each row's place in that input's table, or -1. An exact spelling goes first."""
    if not merge:
        return {name: graph.look_up(name, places) for name, places in tables.items()}
    loose = {name: _by_folded(places) for name, places in tables.items()}
    together = text.fold(graph, graph("Concat", *tables, axis=0), (key for keys in loose.values() for key in keys))
    together, found = graph("Reshape", together, [len(tables), -1]), {}
    for i, (name, places) in enumerate(tables.items()):
        exact, close = graph.look_up(name, places), graph.look_up(graph("Gather", together, i), loose[name])
        found[name] = graph("Where", graph("Less", exact, 0), close, exact)
    return found


def _number(graph: Graph, values: str, column: Column) -> str:
    if column.get("role") == "exposure":  # one that is missing or not above zero leaves the row without a prediction
        return graph("Unsqueeze", graph("Sub", graph("Log", values), float(column.get("offset", 0))), [1])
    missing = graph("IsNaN", values)
    for marker in column["missing_numbers"]:
        missing = graph("Or", missing, graph("Equal", values, float(marker)))
    if column["limits"] is not None:
        beyond = [
            graph(test, values, float(end)) for test, end in zip(("Less", "Greater"), column["limits"], strict=True)
        ]
        for outside, end in zip(beyond, column["range"], strict=True):
            values = graph("Where", outside, float(end), values)
    return _input(graph, values, missing, column)


def _input(graph: Graph, values: str, missing: str, scaling: Column) -> str:
    values = graph("Sub", values, float(scaling.get("offset", 0)))
    return graph("Unsqueeze", graph("Where", missing, float(scaling["mean"]), values), [1])


def _date(graph: Graph, texts: str, column: Column) -> list[str]:
    """Text that is neither a date nor missing gives NaN, so that the row has no prediction in place of a wrong one."""
    days = text.days_of(graph, texts, zoned=column.get("zone") not in (None, "UTC", "+00:00"))
    missing, parts = graph.among(text.fold(graph, texts, []), list(map(text.folded, column["missing"]))), []
    for part in column["parts"]:
        values = days
        if part["period"] is not None:
            turns = graph("Add", graph("Div", days, float(part["period"])), 0.25 if part["wave"] == "cos" else 0.0)
            values = graph("Sin", graph("Mul", graph("Sub", turns, graph("Floor", turns)), 2 * math.pi))
        parts.append(_input(graph, values, missing, part))
    return parts


def encode(graph: Graph, spec: Mapping[str, Any]) -> tuple[str, str]:
    """The networks' inputs and each row's domain, from an input for each column's heading and one for the domain."""
    columns, domain = completed(spec["columns"]), spec["domain_column"]
    tables = {column["heading"]: _category_places(column) for column in columns if column["kind"] == "category"}
    places = places_of(graph, tables | {domain: Places(spec)}, merges_spellings(spec))
    parts = []
    for column in columns:
        if column.get("role") == "group":
            parts.append(graph("Unsqueeze", graph("Add", places[column["heading"]], 1), [1]))
        elif (name := column["heading"]) in tables:
            parts.append(graph("Equal", graph("Unsqueeze", places[name], [1]), np.arange(len(column["categories"]))))
        else:
            parts += _date(graph, name, column) if column["kind"] == "date" else [_number(graph, name, column)]
    return graph("Concat", *(graph("Cast", part, to=TensorProto.FLOAT) for part in parts), axis=1), places[domain]
