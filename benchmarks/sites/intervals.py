"""How many test rows the 90% intervals hold, by the kind of their site, and after a split by time.

Of a set's sites, taken in a random order, two in ten are never seen, and two in ten keep one training row. The former
are also scored after `adapt` has given each five rows. Large sites are the quarter of the others with the most rows.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.sites import markdown, sets, table
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import fit_ours
from benchmarks.sites.splits import cut

BY_SITE, IN_TIME, GIVEN = 201, 202, 5
BY_SITE_SETS = ("chem97", "computer_survey", "king_county", "math_achieve", "radon", "school", "wages")
TIMES = {"hotel_rates": "arrival_date", "orange_juice": "week", "seoul_temperature": "Date", "wages": "year"}
PLAN = [(name, BY_SITE, ("ours",)) for name in BY_SITE_SETS] + [(name, IN_TIME, ("ours",)) for name in TIMES]
KINDS = ("one row", "large", "unseen", "adapted", "later")


def _inside(model: Any, rows: pd.DataFrame) -> list[int]:
    """The rows within their interval, and all rows."""
    with warnings.catch_warnings(action="ignore"):  # of unknown sites
        lower, upper = model.predict_interval(rows).T
    return [int(((lower <= rows["target"]) & (rows["target"] <= upper)).sum()), len(rows)]


def _by_site(rows: pd.DataFrame, rng: np.random.Generator) -> Result:
    rows = rows.iloc[rng.permutation(len(rows))]
    sizes, place = rows["task"].value_counts(), rows.groupby("task").cumcount()
    tenth = rows["task"].map(pd.Series(rng.permutation(len(sizes)) % 10, sizes.index))
    unseen, single, others = tenth < 2, tenth.between(2, 3), tenth > 3
    trains = (others & (rows["split"] == "train")) | (single & (place == 0))
    large = rows["task"].map(sizes) >= sizes[rows["task"][others].unique()].quantile(0.75)
    model = fit_ours(Case(rows.assign(split=np.where(trains, "train", "test"))))
    parts = {"one row": single & ~trains, "large": others & large & ~trains, "unseen": unseen}
    result = {kind: _inside(model, rows[chosen]) for kind, chosen in parts.items()}
    with warnings.catch_warnings(action="ignore"):
        model.adapt(rows[unseen & (place < GIVEN)], "target")
    return result | {"adapted": _inside(model, rows[unseen & (place >= GIVEN)])}


def run(job: Job) -> Result:
    source, rng = sets.load(job.data, job.name), np.random.default_rng(job.split)
    if job.split == BY_SITE:
        return _by_site(table.make_case(source, job.split).rows, rng)
    times = (rows := cut(source.rows, rng))[TIMES[job.name]]
    case = Case(rows.assign(split=np.where(times > times.quantile(0.8), "test", "train")))
    return {"later": _inside(fit_ours(case, data_options={"time": TIMES[job.name]}), case.side("test"))}


def report(results: Results) -> list[str]:
    found = {name: {k: v for split in own.values() for k, v in split["ours"].items()} for name, own in results.items()}

    def share(names: list[str], kind: str) -> str:
        shares = [np.divide(*found[name][kind]) for name in names if kind in found[name]]
        return f"{np.mean(shares):.1%}" if shares else ""

    lines = [*((name, [name]) for name in found), ("Mean over sets", list(found))]
    rows = [[title, *(share(names, kind) for kind in KINDS)] for title, names in lines]
    return [markdown.table("Coverage of the 90% intervals.", ["Set", *KINDS], rows)]
