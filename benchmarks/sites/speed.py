"""How the cost grows with rows and with sites, on generated tables."""

import numpy as np
import pandas as pd

from benchmarks.sites import markdown
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import evaluate
from benchmarks.sites.ours import Run
from benchmarks.sites.sets import Source
from benchmarks.sites.splits import cut_and_split

FEATURES = 20
BY_ROWS = {"few_rows": (4_000, 100), "many_rows": (400_000, 100)}
BY_SITES = {"few_sites": (50_000, 10), "many_sites": (50_000, 10_000)}
METHODS = ("ours", "lightgbm_3")
PLAN = [(name, 101, METHODS) for name in BY_ROWS] + [(name, 101, ("ours",)) for name in BY_SITES]
COSTS = {
    "fit_seconds": "fit, s",
    "test_seconds": "test, s",
    "predict_seconds": "predict, s",
    "checkpoint_mb": "Checkpoint, MB",
    "events_mb": "Events file, MB",
}


def generate(rows: int, sites: int, seed: int) -> Case:
    """A nonlinear signal, and a level and three slopes per site. A site has one row and a share of 1 / its rank."""
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(1, sites + 1)
    site = rng.permutation(np.repeat(np.arange(sites), 1 + rng.multinomial(rows - sites, shares / shares.sum())))
    x = rng.normal(size=(rows, FEATURES))
    signal = np.sin(2 * x[:, 0]) + 0.7 * x[:, 1] * x[:, 2] + np.abs(x[:, 3]) + 0.3 * x[:, 4:10].sum(1)
    effects = 0.7 * rng.normal(size=sites)[site] + 0.3 * (rng.normal(size=(sites, 3))[site] * x[:, 4:7]).sum(1)
    table = pd.DataFrame(x.round(4), columns=[f"x{i}" for i in range(FEATURES)])
    table.insert(0, "task", [f"site{i:05}" for i in site])
    table["target"] = (signal + effects + 0.5 * rng.normal(size=rows)).round(4)
    return Case.of(cut_and_split(Source(table, classification=False), table, rng, limit=rows), classification=False)


def run(job: Job) -> Result:
    result, _ = evaluate(job, generate(*(BY_ROWS | BY_SITES)[job.name], job.split))
    if job.name in BY_SITES:
        fitted = Run(job.run_folder)
        result["events_mb"] = sum(path.stat().st_size for path in fitted.folder.rglob("events.out.tfevents.*")) / 1e6
        result["checkpoint_mb"] = fitted.checkpoint.stat().st_size / 1e6
        result["test_seconds"] = fitted.test()
    return result


def report(results: Results) -> list[str]:
    found = {name: split for name, splits in results.items() for split in splits.values()}
    by_rows = []
    for name, (rows, _) in BY_ROWS.items():
        own = found.get(name, {})
        for method in filter(own.__contains__, METHODS):
            seconds, error = own[method]["cpu_seconds"], own[method]["test"]
            relative = f"{seconds / own['lightgbm_3']['cpu_seconds']:.2f}" if "lightgbm_3" in own else ""
            cells = [f"{seconds:.1f}", f"{1e3 * seconds / rows:.3f}", relative, f"{error:.4f}"]
            by_rows.append([f"{rows:,}", method, *cells])

    costs = {
        f"{sites:,}": np.array([found[name]["ours"][key] for key in COSTS])
        for name, (_, sites) in BY_SITES.items()
        if name in found
    }
    if len(costs) == 2:
        few, many = costs.values()
        costs["Ratio"] = many / few
    return [
        markdown.table(
            "Fitting and predicting with 100 sites.",
            ["Rows", "Method", "CPU seconds", "Seconds per 1,000 rows", "Over lightgbm_3", "Test error"],
            by_rows,
        ),
        markdown.table(
            "Ours on 50,000 rows. `predict` gets the validation and test rows.",
            ["Sites", *COSTS.values()],
            [[label, *(f"{value:.2f}" for value in values)] for label, values in costs.items()],
        ),
    ]
