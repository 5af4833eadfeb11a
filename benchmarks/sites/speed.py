"""How time and memory grow with rows and with sites, on generated tables. The networks train for three epochs."""

import resource
import time

import numpy as np
import pandas as pd

from benchmarks.sites import markdown
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import fit_ours, predict_ours, warm_up

FEATURES, TEST_ROWS = 10, 2000
SIZES = {"small": (10_000, 1000), "few_sites": (100_000, 100), "medium": (100_000, 10_000), "large": (10**6, 10**5)}
PLAN = [(name, 101, ("ours",)) for name in SIZES]


def generate(rows: int, sites: int, seed: int) -> Case:
    """A nonlinear signal, a level and three slopes per site, and noise of variance 0.25. Sites are uneven."""
    rng, shares, count = np.random.default_rng(seed), 1 / np.arange(1, sites + 1), rows + TEST_ROWS
    site = np.r_[np.arange(sites), rng.choice(sites, count - sites, p=shares / shares.sum())]
    x = rng.normal(size=(count, FEATURES))
    signal = np.sin(2 * x[:, 0]) + 0.7 * x[:, 1] * x[:, 2] + np.abs(x[:, 3]) + 0.3 * x[:, 4:].sum(1)
    effects = 0.7 * rng.normal(size=sites)[site] + 0.3 * (rng.normal(size=(sites, 3))[site] * x[:, 4:7]).sum(1)
    table = pd.DataFrame(x.round(4), columns=[f"x{i}" for i in range(FEATURES)])
    table["task"], table["target"] = [f"site{i}" for i in site], signal + effects + 0.5 * rng.normal(size=count)
    return Case(table.assign(split=np.where(np.arange(count) < rows, "train", "test")))


def run(job: Job) -> Result:
    """The memory is the process's peak, so the sizes go from small to large."""
    case = generate(*SIZES[job.name], job.split)
    warm_up()
    start = time.process_time()
    model = fit_ours(case, max_epochs=3)
    seconds, test, updates = time.process_time() - start, case.side("test"), []
    error = case.score(predict_ours(model, case, test))["test"]
    for first in range(0, 25, 5):
        start = time.process_time()
        model.adapt(test[first : first + 5].assign(task="site7"), "target")
        updates.append(1000 * (time.process_time() - start))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"seconds": seconds, "gigabytes": memory, "update": float(np.median(updates)), "error": error}


def report(results: Results) -> list[str]:
    keys = ("seconds", "gigabytes", "update", "error")
    rows = [
        [*(f"{size:,}" for size in SIZES[name]), *(f"{results[name][101]['ours'][key]:.2f}" for key in keys)]
        for name in SIZES
        if name in results
    ]
    head = ["Rows", "Sites", "fit, CPU seconds", "Peak memory, GB", "adapt one site, ms", "Test error"]
    return [markdown.table("Generated tables.", head, rows)]
