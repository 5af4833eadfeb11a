"""The main comparison: twelve sets of at most 4,000 rows, three splits each."""

import numpy as np

from benchmarks.sites import markdown, sets
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import evaluate
from benchmarks.sites.ours import VARIANTS
from benchmarks.sites.ratios import Ratio, lowest, ratio
from benchmarks.sites.splits import cut_and_split

SEEDS = (101, 102, 103)
RIVALS = ("lightgbm", "catboost", "gpboost", "linear")
COLUMNS = (*VARIANTS, *RIVALS)
METHODS = (*COLUMNS, "lightgbm_3")
PLAN = [(name, seed, METHODS) for seed in SEEDS for name in sets.NAMES]


def make_case(source: sets.Source, seed: int) -> Case:
    return Case.of(cut_and_split(source, source.rows, np.random.default_rng(seed)), source.classification)


def run(job: Job) -> Result:
    return evaluate(job, make_case(sets.load(job.data, job.name), job.split))[0]


def report(results: Results) -> list[str]:
    def values(name: str, method: str, key: str) -> list[float]:
        return [split[method][key] for split in results[name].values() if method in split]

    def against(method: str, others: tuple[str, ...]) -> list[Ratio | None]:
        """Per set, the ratio to whichever of `others` validates best on each split."""
        ratios = []
        for name, splits in results.items():
            chosen = [(split, lowest(split, others)) for split in splits.values() if method in split]
            ratios.append(ratio(name, [(split[method], split[other]) for split, other in chosen if other]))
        return ratios

    def overall(ratios: list[Ratio | None]) -> str:
        return markdown.overall(ratios, len(sets.NAMES))

    errors = [[name, *(markdown.mean(values(name, m, "test"), 4, len(SEEDS)) for m in COLUMNS)] for name in results]
    errors.append(["Ratio to the best peer", *(overall(against(method, RIVALS)) for method in COLUMNS)])

    references = {"best peer": RIVALS} | {variant: (variant,) for variant in VARIANTS if variant != "ours"}
    ours = [against("ours", others) for others in references.values()]
    ratios = [
        [name, ", ".join(lowest(split, RIVALS) or "none" for split in splits.values()), *row]
        for (name, splits), *row in zip(results.items(), *ours, strict=True)
    ]
    ratios.append(["Geometric mean", "", *map(overall, ours)])

    times = [[name, *(markdown.mean(values(name, m, "cpu_seconds"), 1) for m in METHODS)] for name in results]
    everywhere = [[value for name in results for value in values(name, m, "cpu_seconds")] for m in METHODS]
    times.append(["Mean", *(markdown.mean(seconds, 1, len(PLAN)) for seconds in everywhere)])
    return [
        markdown.table(
            "Mean test error. The best peer is the one that validates best on the split. The last row is a geometric "
            "mean over sets, with its 95% interval.",
            ["Set", *COLUMNS],
            errors,
        ),
        markdown.table(
            "Our test error as a ratio, with 95% intervals.",
            ["Set", "Best peer by split", *(f"ours / {label}" for label in references)],
            ratios,
        ),
        markdown.table("CPU seconds per split, with tuning.", ["Set", *METHODS], times),
    ]
