"""Write report.html, summary.json, and the tables as CSV and LaTeX."""

import base64
import math

import jinja2

from cross_learning.files import write_csv, write_json, write_text
from cross_learning.sweep import differences, figures, tables
from cross_learning.sweep.plan import Candidate
from cross_learning.sweep.selection import Outcome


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
    folder, summary = outcome.store.folder, outcome.summary()
    write_csv(folder / "results.csv", outcome.rows())
    if outcome.plan.folds:
        write_csv(folder / "folds.csv", outcome.rows(folds=True))
    if (by_domain := tables.by_domain(outcome)) is not None:
        write_text(folder / "domains.tex", by_domain.latex())
    write_json(folder / "summary.json", summary)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    shown = filter(None, (_shown_candidate(outcome, method) for method in reversed(outcome.plan.epsilons)))
    constraints = {candidate: tables.constraints(outcome, candidate) for candidate in shown}
    page = templates.get_template("report.html").render(
        outcome=outcome,
        figures=figures,
        differences=differences,
        tables=tables,
        by_domain=by_domain,
        checkpoint=(summary["selected"] or {}).get("checkpoint"),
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
