"""Write report.html, summary.json and results.csv."""

import base64
import math

import jinja2

from cross_learning.files import write_csv, write_json, write_text
from cross_learning.sweep import figures
from cross_learning.sweep.plan import EXTREMES, Candidate
from cross_learning.sweep.selection import Outcome

Table = list[list[str]]


def describe_data(outcome: Outcome) -> str:
    """How many samples and seeds the figures rest on."""
    data = outcome.store.data
    limits = {stage: data[f"{stage}_per_class"] for stage in ("train", "val")}
    counts = ", ".join(
        f"{count} {stage}" + ("" if limits.get(stage) is None else f" (at most {limits[stage]} per class and domain)")
        for stage, count in data["counts"].items()
    )
    return f"{len(outcome.spec['domains'])} domains; samples: {counts}; seeds: {outcome.plan.seeds}."


def _shown_candidate(outcome: Outcome, method: str) -> Candidate | None:
    """A method's chosen candidate; without validation, the one nearest to the configured epsilon."""
    configured = outcome.plan.models[method]["init_args"].get("epsilon")
    target = configured if isinstance(configured, float) and 0 < configured < math.inf else 1.0
    own = [candidate for candidate in outcome.complete if candidate.method == method]
    return outcome.chosen.get(method) or min(own, key=lambda c: abs(math.log((c.epsilon or 1) / target)), default=None)


def _tables_by_domain(outcome: Outcome, subject: Candidate) -> tuple[Table, Table]:
    """A candidate beside the extremes: its score in each domain, and its recall of each class."""
    others = [outcome.chosen[method] for method in EXTREMES if method in outcome.chosen and method != subject.method]
    shown, differences = [*others, subject], [outcome.difference(subject, other) for other in others]

    def means(tag: str) -> list[str]:
        return [outcome.number(outcome.values(candidate, f"test/{tag}").mean()) for candidate in shown]

    scores = [["domain", *(c.method for c in shown), *(f"against {c.method}" for c in others)]]
    tags = [(name, f"{outcome.scorer.name}/{name}") for name in outcome.spec["domains"]]
    for i, (title, tag) in enumerate([*tags, (outcome.metric, outcome.metric)]):
        scores.append([title, *means(tag), *(outcome.with_interval(d[i], half[i], True) for d, half in differences)])
    recalls = [[label, *means(f"recall/{label}")] for label in outcome.spec.get("classes") or []]
    return scores, [["class", *(c.method for c in shown)], *recalls]


def _constraint_table(outcome: Outcome, candidate: Candidate) -> Table:
    end = outcome.results[candidate, 0]["history"][-1]
    tags = [tag for tag in ("distance", "multiplier") if any(key.startswith(f"{tag}/") for key in end)]
    rows = [["domain", "binds", *(f"final {tag}" for tag in tags)]]
    for name, seeds in outcome.binding(candidate).items():
        means = (f"{outcome.values(candidate, f'{tag}/{name}').mean():.3g}" for tag in tags)
        rows.append([name, f"in {seeds} of {outcome.plan.seeds} seeds" if seeds else "no", *means])
    return rows


def write_report(outcome: Outcome) -> None:
    """Write the three files into the sweep's folder."""
    folder, summary = outcome.store.folder, outcome.summary()
    write_csv(folder / "results.csv", outcome.rows())
    write_json(folder / "summary.json", summary)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    shown = filter(None, (_shown_candidate(outcome, method) for method in reversed(outcome.plan.epsilons)))
    tables = {candidate: _constraint_table(outcome, candidate) for candidate in shown}
    page = templates.get_template("report.html").render(
        outcome=outcome,
        figures=figures,
        tables_by_domain=_tables_by_domain,
        checkpoint=(summary["selected"] or {}).get("checkpoint"),
        notes=[describe_data(outcome), *outcome.store.data["notes"]],
        curves={c.method: (outcome, c.method) for c in outcome.complete if c.epsilon is not None},
        constraints={candidate: rows for candidate, rows in tables.items() if rows[0][2:]},
        unfinished=[
            [candidate.run_name(seed), result["status"], result.get("error", "")]
            for (candidate, seed), result in outcome.results.items()
            if result["status"] != "done"
        ],
    )
    write_text(folder / "report.html", page)
