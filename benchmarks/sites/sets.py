"""The sets, and what the protocol needs to know about each."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

CLASSIFICATION = ("fsdd", "heart", "landmine", "mhc", "wisdm")
REGRESSION = ("computer_survey", "king_county", "math_achieve", "parkinsons", "radon", "school", "wages")
NAMES = tuple(sorted(CLASSIFICATION + REGRESSION))


@dataclass(frozen=True)
class Source:
    """A whole set. The index of `rows` is the row's place in the file, and names it in every case made from it.

    Attributes:
        time: Orders the rows of a site, or of a site's class. Rows of equal time stay on one side of a split.
        whole_sites: Sites are so small that a cut takes or leaves each one whole.
    """

    rows: pd.DataFrame
    classification: bool
    time: pd.Series | None = None
    whole_sites: bool = False


def extra(data: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(data / "extra" / f"{name}.csv")


def load(data: Path, name: str) -> Source:
    classification = name in CLASSIFICATION
    types = {"task": str, "target": str if classification else float}
    rows = pd.read_csv(data / f"{name}.csv", dtype=types).copy()  # in one block, or pandas warns of wide tables
    time = None
    if name == "parkinsons":
        time = extra(data, name)["day"]
    elif name == "wisdm":
        time = pd.Series(np.arange(len(rows)))
    return Source(rows, classification, time, whole_sites=name == "wages")
