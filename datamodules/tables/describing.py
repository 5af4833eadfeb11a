"""What `inspect` and `predict` say about a table's columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.errors import some
from datamodules.tables import dates
from datamodules.tables.columns import Encoding, Features, wild_cells
from datamodules.tables.features import Feature
from datamodules.tables.table import Table


def describe_column(feature: Feature) -> dict[str, Any]:
    """A column's kind, its number of missing cells, and its range or categories, over all rows."""
    found: dict[str, Any] = {"name": feature.heading, "kind": feature.kind}
    if feature.kind == "category":
        counts = dict(zip(feature.keys, np.bincount(feature.values).tolist(), strict=True))
        missing = counts.pop("", 0)
        commonest = sorted(counts, key=lambda key: -counts[key])[:5]
        return found | {"missing": missing, "categories": len(counts), "commonest": commonest}
    known = feature.values[~np.isnan(feature.values)]
    ends = [float(known.min()), float(known.max())] if len(known) else []
    shown = list(map(dates.written, ends)) if feature.kind == "date" else ends
    return found | {"missing": len(feature.values) - len(known), "range": shown}


def notes_on_wild_cells(places: Table, features: Features, encoding: Encoding) -> Iterator[str]:
    """A note on each column with cells beyond its limits."""
    for column in encoding:
        feature = features[column["name"]]
        if column.get("limits") and (beyond := wild_cells(feature.values, column)).any():
            row, more, (low, high) = int(beyond.argmax()), int(beyond.sum()) - 1, column["range"]
            yield (
                f"{feature.heading!r} has {feature.values[row]:.10g} on {places.place(row)}"
                f"{f', and {more:,} more such,' if more else ''} far from the other training values ({low:g} to "
                f"{high:g}). It counts as the nearer of those two. If it is real, fit with `clip_wild` set to false."
            )


def notes_on_unseen(features: Features, encoding: Encoding) -> Iterator[str]:
    """A note on each column with categories that a model has no input for."""
    for column in encoding:
        if new := sorted(set(features[column["name"]].keys) - set(column.get("categories", ()))):
            seen = "saw too rarely or never" if "rare" in column else "never saw"
            yield f"{column['name']!r} has {some(new)}, which training {seen}."
