"""Turn scikit-learn's X and y into the table that the reader takes."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array, column_or_1d

from cross_learning.errors import UsageError, require
from datamodules.errors import some
from datamodules.names import name_key
from datamodules.tables.frames import as_pandas

ONLY_DOMAIN = "all"
"""The one domain of an estimator without a `domain`."""


def listed(domain: Any) -> list[Any]:
    """The columns under `domain`: the site's, and then those of any further groupings."""
    return [] if domain is None else list(domain) if isinstance(domain, list | tuple) else [domain]


def as_frame(X: Any, domains: object = None) -> tuple[pd.DataFrame, bool]:
    """X with text for headings, and whether those are its own. Columns without names become x0, x1 and so on.

    A level of the index that is named like the `domain` becomes a column.
    """
    places = [int(domain) for domain in listed(domains) if isinstance(domain, numbers.Integral)]
    if isinstance(X := as_pandas(X), pd.DataFrame):
        require(X.size, f"X has the shape {X.shape}. Give at least one row and one column.")
        for domain in listed(domains):
            if isinstance(domain, str) and domain in X.index.names and domain not in X.columns:
                X = X.reset_index(domain)
        named = set(X.columns) != set(range(X.shape[1]))
        frame = X if named else X.sort_index(axis=1)
        for domain in (place for place in places if 0 <= place < X.shape[1]):
            require(
                domain not in frame.columns or list(frame.columns).index(domain) == domain,
                f"`domain` is {domain}, which is one column's number and another's position. Give the columns names.",
            )
    else:
        if isinstance(X, list) and np.asarray(X).dtype.kind in "Uf":  # which may turn its ids into text or floats
            X = np.array(X, dtype=object)
        frame, named = pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False, input_name="X")), False
        for domain in (place for place in places if -frame.shape[1] <= place < frame.shape[1]):
            frame.isetitem(domain, frame.iloc[:, domain].convert_dtypes())  # site 1, not 1.0
    headings = [str(name) if named else f"x{i}" for i, name in enumerate(frame.columns)]
    return frame.set_axis(headings, axis=1), named


def heading_of(column: object, headings: Sequence[str], option: str) -> str:
    """The heading that an option means, by name or by position."""
    if isinstance(column, numbers.Integral) and -len(headings) <= int(column) < len(headings):
        return headings[int(column)]
    found = [heading for heading in headings if name_key(heading) == name_key(str(column))]
    if not found:
        raise UsageError(
            f"`{option}` is {column!r}, and X has the columns {some(headings)}. Name one, or its position."
        )
    return found[0]


def unused_heading(wanted: str, headings: Iterable[str]) -> str:
    """A heading for a column of our own."""
    taken = set(map(name_key, headings))
    return next(name for i in range(len(taken) + 1) if name_key(name := f"{wanted}{i or ''}") not in taken)


def with_weights(frame: pd.DataFrame, weights: Any, options: dict[str, Any]) -> pd.DataFrame:
    """The frame with a column of any weights, which the reader's `options` then name."""
    if weights is None:
        return frame
    require(not options.get("weight"), "Both `sample_weight` and the option `weight` are given. Keep one.")
    values = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    require(values.shape == (len(frame),), f"`sample_weight` has the shape {values.shape}. Give a weight for each row.")
    options["weight"] = unused_heading("sample_weight", [*frame.columns, options["target"]])
    return frame.assign(**{options["weight"]: values})


def take_target(frame: pd.DataFrame, y: Any) -> tuple[pd.DataFrame, np.ndarray, str | None]:
    """The frame without the target, the target's values, and its name. `y` may name a column of the frame."""
    require(y is not None, "fit requires y to be passed, but the target y is None. Give it, or its column's name.")
    if isinstance(y, str):
        y = frame[heading_of(y, list(frame.columns), "y")]
    name = y.columns[0] if isinstance(y, pd.DataFrame) and y.shape[1] == 1 else getattr(y, "name", None)
    name = name if isinstance(name, str) and name.strip() else None
    values = np.asarray(y)
    require(
        values.ndim == 1 or values.shape[1:] == (1,),
        f"y should be a 1d array, and has the shape {values.shape}. For several yes/no targets use the command.",
    )
    values = column_or_1d(values, warn=True)
    require(len(values) == len(frame), f"X has {len(frame)} rows and y has {len(values)}. Give a target for each row.")
    require(not pd.isna(values).any(), f"y is NaN or missing in {pd.isna(values).sum()} rows. Leave them out.")
    if values.dtype == object and not isinstance(values[0], str):
        values = pd.Series(values).infer_objects().to_numpy()
    if name is not None and name in frame.columns:
        require(
            np.array_equal(np.asarray(frame[name]), values),
            f"X has a column {name!r}, which is y's name too, so it may give the answer away. Drop it, or rename y.",
        )
        frame = frame.drop(columns=name)
    return frame, values, name
