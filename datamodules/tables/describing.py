"""What `inspect` and `predict` say about a table's columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.errors import some
from datamodules.samples import Samples
from datamodules.split import TRAIN, VAL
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
        if column.get("role") == "group":  # whose new levels are expected, and are served as typical ones
            continue
        if new := sorted(set(features[column["name"]].keys) - set(column.get("categories", ()))):
            seen = "saw too rarely or never" if "rare" in column else "never saw"
            yield f"{column['name']!r} has {some(new)}, which training {seen}."


def notes_on_foreign_columns(features: Features, encoding: Encoding) -> Iterator[str]:
    """A note on each column that is mostly unlike the training rows, as after a change of units or codes."""
    for column in (column for column in encoding if column.get("role") != "group"):
        feature = features[column["name"]]
        if feature.kind == "category":
            known = {"", *column["categories"]}
            foreign = np.array([key not in known and "rare" not in column for key in feature.keys])[feature.values]
        else:
            foreign = wild_cells(feature.values, column)
        if foreign.mean() > 0.5:
            yield f"Most values of {feature.heading!r} are unlike any in training. Check its units or its codes."


def notes_on_split(samples: Samples, stages: np.ndarray, asked: float) -> Iterator[str]:
    """Notes on a split that serves training badly. `asked` is the share that should validate or test."""
    held = (stages != TRAIN).mean()
    if samples.stages is None and (samples.groups is not None or samples.times is not None) and held > asked + 0.2:
        yield (
            f"Only {1 - held:.0%} of the rows train, not {1 - asked:.0%}, since equal times and groups stay together. "
            "Give a finer `time` or `group`, or a `split`."
        )
    classes = samples.class_names if (stages == VAL).any() else None
    if classes and len(absent := np.setdiff1d(samples.targets[stages == TRAIN], samples.targets[stages == VAL])):
        yield (
            f"No validation row has the class {some([classes[i] for i in absent])}, so the model is chosen without "
            "regard to it. Raise `val_fraction`, or give a `split`."
        )
