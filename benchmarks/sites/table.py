"""The main comparison: thirty sets with at most 4,000 training rows, two splits each."""

import numpy as np
from scipy.stats import gmean

from benchmarks.sites import markdown, sets
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import evaluate
from benchmarks.sites.ratios import Ratio, ratio
from benchmarks.sites.splits import cut_and_split

SEEDS = (101, 102)
RIVALS = ("lightgbm", "catboost", "gpboost")
METHODS = ("ours", *RIVALS)
PLAN = [(name, seed, METHODS) for seed in SEEDS for name in sets.NAMES]


def make_case(source: sets.Source, seed: int) -> Case:
    return Case(cut_and_split(source, np.random.default_rng(seed)), source.kind)


def run(job: Job) -> Result:
    return evaluate(job.method, make_case(sets.load(job.data, job.name), job.split))


def report(results: Results) -> list[str]:
    def pairs(name: str, first: str, second: str) -> list[tuple[Result, Result]]:
        return [(own[first], own[second]) for own in results.get(name, {}).values() if first in own and second in own]

    def over(name: str, rival: str) -> Ratio | None:
        return ratio(name, pairs(name, "ours", rival))

    def seconds(names: tuple[str, ...], method: str) -> str:
        times = np.array([[r["cpu_seconds"] for r in pair] for n in names for pair in pairs(n, method, "lightgbm")])
        if not len(times):
            return ""
        return f"{times[:, 0].mean():.1f}; {gmean(times[:, 0] / times[:, 1]):.1f}; {np.divide(*times.sum(0)):.1f}"

    parts = {"Development": sets.DEVELOPMENT, "Held back": sets.HELD_BACK, "All": sets.NAMES}
    errors = [[name, *(over(name, rival) for rival in RIVALS)] for name in sets.NAMES if name in results]
    for title, names in parts.items():
        errors.append([title, *(markdown.overall([over(n, rival) for n in names], len(names)) for rival in RIVALS)])
    return [
        markdown.table(
            "Our test error over each peer's, with 95% intervals. The last rows are geometric means over sets.",
            ["Set", *RIVALS],
            errors,
        ),
        markdown.table(
            "CPU seconds per split, with tuning; over LightGBM's as a geometric mean; and as a ratio of the totals.",
            ["Sets", *METHODS],
            [[title, *(seconds(names, method) for method in METHODS)] for title, names in parts.items()],
        ),
    ]
