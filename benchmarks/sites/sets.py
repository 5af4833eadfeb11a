"""The sets, and what the protocol needs to know about each."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

DEVELOPMENT = (
    *("chem97", "computer_survey", "county_murders", "cracker", "fsdd", "grouse_ticks", "heart", "hotel_rates"),
    *("king_county", "landmine", "math_achieve", "mhc", "nyc_flights", "parkinsons", "radon", "school"),
    *("seoul_temperature", "spotify", "wages", "wisdm"),
)
HELD_BACK = (
    *("ames", "dative", "epilepsy", "imdb", "insteval", "nfl_field_goals", "orange_juice", "owls", "remifentanil"),
    "star_math",
)
"""Drawn by lot within each kind of target, from the sets that no default had been developed on."""
NAMES = DEVELOPMENT + HELD_BACK
KINDS = dict.fromkeys(("cracker", "dative", "fsdd", "heart", "landmine", "mhc", "nfl_field_goals", "wisdm"), "classes")
KINDS |= dict.fromkeys(("county_murders", "epilepsy", "grouse_ticks", "owls"), "counts")


@dataclass(frozen=True)
class Source:
    """A whole set. The index of `rows` is the row's place in the file, and names it in every case made from it.

    Attributes:
        kind: numbers, classes or counts.
        time: Orders the rows of a site, or of a site's class. Rows of equal time stay on one side of a split.
    """

    rows: pd.DataFrame
    kind: str = "numbers"
    time: pd.Series | None = None


def extra(data: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(data / "extra" / f"{name}.csv")


def load(data: Path, name: str) -> Source:
    """Dates become days, so that every method gets the same number."""
    kind = KINDS.get(name, "numbers")
    types = {"task": str, "target": str if kind == "classes" else float}
    rows = pd.read_csv(data / f"{name}.csv", dtype=types, low_memory=False).copy()  # in one block, or pandas warns
    for heading, column in rows.select_dtypes(exclude=["number", "bool"]).items():
        if column.head(100).astype(str).str.fullmatch(r"\d{4}-\d\d-\d\d").all():
            rows[heading] = (pd.to_datetime(column) - pd.Timestamp(0)).dt.days
    time = None
    if name == "parkinsons":
        time = extra(data, name)["day"]
    elif name == "wisdm":
        time = pd.Series(np.arange(len(rows)))
    return Source(rows, kind, time)
