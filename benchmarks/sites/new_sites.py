"""A fifth of the sites is held out whole. Each then gives 0, 5 or 20 rows, and is scored on the same other rows.

Every method is first tuned and fitted on the old sites, untimed. A peer is then retrained once at its chosen setting
with the given rows added, and stops early as before; ours adapts to those rows alone. Only that step is timed, and
with no rows there is none. The validation rows and the unit of the error are always the old sites'.
"""

import time
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.sites import markdown, sets
from benchmarks.sites.case import Case, keep
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.ours import Run
from benchmarks.sites.peers import PEERS
from benchmarks.sites.ratios import Ratio, lowest, ratio
from benchmarks.sites.splits import cut_and_split, positions

NAMES = ("computer_survey", "king_county", "landmine", "math_achieve", "mhc", "parkinsons", "school", "wisdm")
RIVALS = ("lightgbm_3", "catboost", "gpboost", "linear")
METHODS = ("ours", *RIVALS)
PLAN = [(name, 101, METHODS) for name in NAMES]
GIVEN = (0, 5, 20)
MIN_SCORED = 10


def given_counts(name: str) -> tuple[int, ...]:
    return GIVEN[:2] if name == "computer_survey" else GIVEN  # its sites have 20 rows in all


def make_cases(source: sets.Source, seed: int, counts: tuple[int, ...]) -> tuple[Case, dict[int, Case]]:
    """The old sites' case, and for each count one in which the new sites' given rows train and their others test.

    The given rows are the earliest where time counts (of each class, in proportion), and else are drawn by lot. Smaller
    counts are part of larger ones. No scored row shares its time with a given one.
    """
    rng, rows = np.random.default_rng(seed), source.rows
    sizes = rows.groupby("task").size()
    large = sizes.index[sizes >= max(counts) + MIN_SCORED].to_numpy()
    is_new = rows["task"].isin(rng.permutation(large)[: max(1, round(len(sizes) / 5))])
    old = Case.of(cut_and_split(source, rows[~is_new], rng), source.classification)
    if source.classification:
        old = replace(old, classes=tuple(sorted(rows["target"].unique())))

    new = rows[is_new]
    places = pd.Series(rng.random(len(new)), new.index) if source.time is None else positions(source, new, rng)
    turn = places.groupby(new["task"]).rank(method="first")
    last_given = places.where(turn <= max(counts)).groupby(new["task"]).transform("max")
    scored = new[places > last_given].assign(split="test")
    known = old.rows[old.rows["split"] != "test"]
    return old, {
        count: replace(old, rows=pd.concat([known, new[turn <= count].assign(split="train"), scored]))
        for count in counts
    }


def _retrained(job: Job, old: Case, cases: dict[int, Case]) -> Result:
    peer, start = PEERS[job.method], time.process_time()
    first, setting, tried = peer.tune(old, job.seconds)
    result: Result = {"fit_seconds": time.process_time() - start, "setting": setting, "settings_tried": tried}
    for count, case in cases.items():
        start = time.process_time()
        predict = peer.fit(case, setting) if count else first
        seconds = time.process_time() - start if count else 0.0
        scores = case.score(predict(case.side("val")), predict(case.side("test")))
        result[f"given_{count}"] = {"cpu_seconds": seconds} | scores
    return result


def _adapted(job: Job, old: Case, cases: dict[int, Case]) -> Result:
    first = Run(job.run_folder)
    result: Result = {"fit_seconds": first.fit(old, job.method)}
    for count, case in cases.items():
        given = case.side("train").drop(old.side("train").index)
        adapted, seconds = first.adapt(given, f"given_{count}") if count else (first, 0.0)
        val, test, _ = adapted.predict_held_out(case)
        result[f"given_{count}"] = {"cpu_seconds": seconds} | case.score(val, test)
    return result


def run(job: Job) -> Result:
    old, cases = make_cases(sets.load(job.data, job.name), job.split, given_counts(job.name))
    keep(old.rows, job.case_file())
    for count, case in cases.items():
        keep(case.rows, job.case_file(f"-given_{count}"))
    return (_retrained if job.method in PEERS else _adapted)(job, old, cases)


def _tables(results: Results, count: int) -> list[str]:
    found = {
        name: {method: result[f"given_{count}"] for method, result in split.items()}
        for name, splits in results.items()
        for split in splits.values()
        if count in given_counts(name)
    }

    def against(method: str, key: str) -> list[Ratio | None]:
        chosen = [(name, own, lowest(own, RIVALS, key)) for name, own in found.items()]
        return [ratio(name, [(own[method], own[best])] if best and method in own else []) for name, own, best in chosen]

    columns = [*(against(method, "validation") for method in METHODS), against("ours", "test")]
    errors = [
        [name, lowest(own, RIVALS), row[0], *(entry and f"{entry.value:.3f}" for entry in row[1:])]
        for (name, own), *row in zip(found.items(), *columns, strict=True)
    ]
    wanted = sum(count in given_counts(name) for name in NAMES)
    errors.append(["Geometric mean", "", *(markdown.overall(column, wanted) for column in columns)])
    caption = (
        f"New sites with {count} rows each: test error over that of the peer that validates best on the old sites. The "
        "last column takes the peer that turns out best on the new sites."
    )
    tables = [markdown.table(caption, ["Set", "Best peer", *METHODS, "ours / best in hindsight"], errors)]
    if count:

        def seconds(names: list[str]) -> list[str]:
            values = [[found[name][m]["cpu_seconds"] for name in names if m in found[name]] for m in METHODS]
            return [markdown.mean(own, 2) for own in values]

        times = [*([name, *seconds([name])] for name in found), ["Mean", *seconds([*found])]]
        tables.append(markdown.table(f"CPU seconds to adapt or retrain with {count} rows.", ["Set", *METHODS], times))
    return tables


def report(results: Results) -> list[str]:
    return [table for count in GIVEN for table in _tables(results, count)]
