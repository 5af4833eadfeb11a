"""Write report.html, summary.json, and the tables as CSV and LaTeX."""

import base64
import dataclasses
import math
import re
from typing import Any

import jinja2
import numpy as np

from cross_learning.files import write_csv, write_json, write_text
from cross_learning.sweep import differences, figures, tables, verdict
from cross_learning.sweep.intervals import over_seeds
from cross_learning.sweep.plan import EXTREMES, Candidate, Fold
from cross_learning.sweep.selection import Outcome

REPORT_FILES = ("report.html", "summary.json", "results.csv", "folds.csv", "domains.tex")
# These metrics keep their released place in results.csv, and newer ones follow them.
_FIRST_COLUMNS = re.compile(
    r"((val|test)/(central/)?)?(loss|(balanced_)?accuracy|rmse|mae|recall|distance|multiplier|epsilon)(_mean|_worst|/|$)"
)


def _nan_to_none(value: Any) -> float | None:
    """JSON has no NaN."""
    return None if np.isnan(value) else float(value)


def describe_data(outcome: Outcome) -> str:
    """How many samples and seeds the figures rest on."""
    data = outcome.store.data
    limits = {stage: data[f"{stage}_per_class"] for stage in ("train", "val")}
    counts = ", ".join(
        f"{count} {stage}" + ("" if limits.get(stage) is None else f" (at most {limits[stage]} per class and domain)")
        for stage, count in data["counts"].items()
    )
    folds = f"; folds: {outcome.plan.folds}" if outcome.plan.folds else ""
    return f"{len(outcome.spec['domains'])} domains; samples: {counts}; seeds: {outcome.plan.seeds}{folds}."


def _shown_candidate(outcome: Outcome, method: str) -> Candidate | None:
    """A method's chosen candidate; without validation, the one nearest to the configured epsilon."""
    configured = outcome.plan.models[method]["init_args"].get("epsilon")
    target = configured if isinstance(configured, float) and 0 < configured < math.inf else 1.0
    own = [candidate for candidate in outcome.complete if candidate.method == method]
    return outcome.chosen.get(method) or min(own, key=lambda c: abs(math.log((c.epsilon or 1) / target)), default=None)


def write_report(outcome: Outcome) -> None:
    """Write the files into the sweep's folder."""
    folder, summary = outcome.store.folder, _summary(outcome)
    write_csv(folder / "results.csv", _rows(outcome))
    if outcome.plan.folds:
        write_csv(folder / "folds.csv", _rows(outcome, folds=True))
    if (by_domain := tables.by_domain(outcome)) is not None:
        write_text(folder / "domains.tex", by_domain.latex())
    write_json(folder / "summary.json", summary)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    shown = filter(None, (_shown_candidate(outcome, method) for method in reversed(outcome.plan.epsilons)))
    constraints = {candidate: tables.constraints(outcome, candidate) for candidate in shown}
    checkpoint = outcome.checkpoint()
    page = templates.get_template(
        "report.html"
    ).render(
        outcome=outcome,
        figures=figures,
        differences=differences,
        tables=tables,
        by_domain=by_domain,
        checkpoint=checkpoint and checkpoint.relative_to(folder),  # the page is handed on
        verdict=summary["verdict"],
        notes=[describe_data(outcome), *outcome.store.data["notes"]],
        curves={c.method: (outcome, c.method) for c in outcome.complete if c.epsilon is not None},
        constraints={candidate: rows for candidate, rows in constraints.items() if rows[0][2:]},
        unfinished=[
            [candidate.run_name(trial), result["status"], result.get("error", "")]
            for (candidate, trial), result in outcome.results.items()
            if result["status"] != "done"
        ],
    )
    write_text(folder / "report.html", page)


def _entry(outcome: Outcome, candidate: Candidate | None) -> dict[str, Any] | None:
    if candidate is None:
        return None
    keys = [key for key in outcome.results[candidate, 0]["metrics"] if re.fullmatch("(val|test)/[^/]*", key)]
    means = {key.replace("/", "_"): _nan_to_none(outcome.values(candidate, key).mean()) for key in keys}
    scores = outcome.values(candidate, f"test/{outcome.metric}")
    interval = _nan_to_none(over_seeds(scores)) if outcome.plan.seeds > 1 else None
    folds = {f"cv_{outcome.metric}": _nan_to_none(outcome.held_out.score(candidate))} if outcome.plan.folds else {}
    return dataclasses.asdict(candidate) | means | {"test_interval": interval} | folds


def _summary(outcome: Outcome) -> dict[str, Any]:
    """The contents of summary.json."""
    selected = _entry(outcome, outcome.selected)
    if selected is not None:
        selected["checkpoint"] = (checkpoint := outcome.checkpoint()) and str(checkpoint.resolve())
    refit = (outcome.refit or {}).get("metrics", {})
    return {
        "metric": outcome.metric,
        "seeds": outcome.plan.seeds,
        **{key: outcome.store.data[key] for key in ("train_per_class", "val_per_class", "counts")},
        **{method: _entry(outcome, outcome.chosen.get(method)) for method in EXTREMES},
        "selected": selected,
        "methods": {method: _entry(outcome, candidate) for method, candidate in outcome.chosen.items()},
        "verdict": verdict.sentences(outcome),
        "missing": outcome.unfinished("missing"),
        "failed": outcome.unfinished("failed"),
        "folds": outcome.plan.folds,
        "leaders": list(map(dataclasses.asdict, outcome.leaders)),
        "baselines": {
            name: {f"test_{outcome.metric}": _nan_to_none(outcome.test_scores(name)[:, -1].mean())}
            for name in outcome.baselines
        },
        "refit": {key.replace("/", "_"): refit[key] for key in refit if re.fullmatch("test/[^/]*", key)} or None,
    }


def _rows(outcome: Outcome, folds: bool = False) -> list[list[object]]:
    """The contents of results.csv, or of folds.csv."""
    results = {run: result for run, result in outcome.results.items() if isinstance(run[1], Fold) == folds}
    keys = sorted({key for result in results.values() for key in result.get("metrics", {})})
    keys.sort(key=lambda key: (not _FIRST_COLUMNS.match(key), key.count("/")))
    own = ["method", "epsilon", "lr", "fold" if folds else "seed", "status", "error", "seconds"]
    # A method logs its epsilon too. pandas and R have always read that second column under this name.
    rows: list[list[object]] = [[*own, *(f"{key}.1" if key in own else key for key in keys)]]
    for (candidate, trial), result in results.items():
        run = [candidate.method, candidate.epsilon, candidate.lr, trial.index if isinstance(trial, Fold) else trial]
        run += [result.get(key) for key in ("status", "error", "seconds")]
        rows.append(run + [result.get("metrics", {}).get(key) for key in keys])
    return rows
