"""Write report.html, summary.json and results.csv."""

import base64
import html
import math
from collections.abc import Iterator, Sequence

from cross_learning.experiments import figures
from cross_learning.experiments.plan import EXTREMES, Candidate
from cross_learning.experiments.selection import Outcome
from cross_learning.files import write_csv, write_json, write_text
from cross_learning.modules.metrics import split_metric

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Cross-learning sweep</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem; color: #1b1b1b }
h2 { margin-top: 2.2rem; font-size: 1.2rem }
img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .3rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.verdict { background: #eef5fb; border-left: 4px solid #0072b2; padding: .3rem 1rem; overflow-wrap: anywhere }
.verdict p { margin: .4rem 0 }
.note { color: #555; font-size: .9rem }
</style>
<h1>How much should the domains share?</h1>
"""


def _tag(name: str, text: object, kind: str = "") -> str:
    return f"<{name}{f' class={kind}' if kind else ''}>{html.escape(str(text))}</{name}>"


def _table(rows: Sequence[Sequence[object]]) -> str:
    lines = ("".join(_tag("td" if i else "th", cell) for cell in row) for i, row in enumerate(rows))
    return "<table>" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def _image(svg: str, description: str) -> str:
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">'


def describe_data(outcome: Outcome) -> str:
    """How many samples and seeds the figures rest on."""
    data = outcome.store.data
    limits = {stage: data[f"{stage}_per_class"] for stage in ("train", "val")}
    counts = ", ".join(
        f"{count} {stage}" + ("" if limits.get(stage) is None else f" (at most {limits[stage]} per class and domain)")
        for stage, count in data["counts"].items()
    )
    return f"{len(outcome.spec['domains'])} domains; samples: {counts}; seeds: {outcome.plan.seeds}."


def _constrained(outcome: Outcome, method: str) -> Candidate | None:
    """A method's chosen candidate; without validation, the one nearest to the configured epsilon."""
    configured = outcome.plan.models[method]["init_args"].get("epsilon")
    target = configured if isinstance(configured, float) and 0 < configured < math.inf else 1.0
    own = [candidate for candidate in outcome.complete if candidate.method == method]
    return outcome.chosen.get(method) or min(own, key=lambda c: abs(math.log((c.epsilon or 1) / target)), default=None)


def _by_domain(outcome: Outcome, subject: Candidate) -> Iterator[str]:
    others = [outcome.chosen[method] for method in EXTREMES if method in outcome.chosen and method != subject.method]
    differences = [outcome.difference(subject, other) for other in others]
    name = split_metric(outcome.metric)[0]
    keys = [
        *((domain, f"test/{name}/{domain}") for domain in outcome.spec["domains"]),
        (outcome.metric, f"test/{outcome.metric}"),
    ]
    rows = [["domain", *(c.method for c in (*others, subject)), *(f"against {c.method}" for c in others)]]
    for i, (title, key) in enumerate(keys):
        scores = [outcome.number(outcome.values(c, key).mean()) for c in (*others, subject)]
        rows.append([title, *scores, *(outcome.with_interval(d[i], half[i], signed=True) for d, half in differences)])
    yield _tag("h2", f"Test {name} by domain: {subject}")
    yield _table(rows)
    yield _tag(
        "p",
        "Differences are paired by seed and sample. Their 95% intervals cover the spread over seeds and the sampling "
        "of the test set.",
        "note",
    )
    if classes := outcome.spec.get("classes"):
        recalls = [
            [label, *(outcome.number(outcome.values(c, f"test/recall/{label}").mean()) for c in (*others, subject))]
            for label in classes
        ]
        header = ["class", *(c.method for c in (*others, subject))]
        yield f"<details><summary>Recall by class</summary>{_table([header, *recalls])}</details>"


def _constraints(outcome: Outcome, candidate: Candidate) -> Iterator[str]:
    yield _tag("h2", f"Constraints of {candidate}")
    end = outcome.results[candidate, 0]["history"][-1]
    tags = [tag for tag in ("distance", "multiplier") if any(key.startswith(f"{tag}/") for key in end)]
    if "multiplier" in tags:
        yield _image(figures.multipliers_by_epoch(outcome, candidate), "Multipliers and distances by epoch")
        yield _tag(
            "p", "First seed. A larger multiplier marks a domain that pulls harder against the central network.", "note"
        )
    rows = [["domain", "binds", *(f"final {tag}" for tag in tags)]]
    for name, seeds in outcome.binding(candidate).items():
        means = (f"{outcome.values(candidate, f'{tag}/{name}').mean():.3g}" for tag in tags)
        rows.append([name, f"in {seeds} of {outcome.plan.seeds} seeds" if seeds else "no", *means])
    yield _table(rows)


def _sections(outcome: Outcome, checkpoint: str | None) -> Iterator[str]:
    lines = [*outcome.verdict, *([f"Checkpoint: {checkpoint}"] if checkpoint else [])]
    yield f"<div class=verdict>{''.join(_tag('p', line) for line in lines)}</div>"
    for note in (describe_data(outcome), *outcome.store.data["notes"]):
        yield _tag("p", note, "note")
    if curves := {c.method: (outcome, c.method) for c in outcome.complete if c.epsilon is not None}:
        yield _tag("h2", "Test score against epsilon")
        yield _image(figures.score_against_epsilon(curves), "Test score against epsilon, with both extremes")
    yield _tag("h2", "Methods")
    yield _table(outcome.table())
    yield _tag(
        "p",
        "Means with 95% intervals over seeds. Each seed draws its own training and validation samples.",
        "note",
    )
    if outcome.selected is not None:
        yield from _by_domain(outcome, outcome.selected)
    for method in reversed(outcome.plan.epsilons):
        if candidate := _constrained(outcome, method):
            yield from () if outcome.validates else _by_domain(outcome, candidate)
            yield from _constraints(outcome, candidate)
    if unfinished := [(run, result) for run, result in outcome.results.items() if result["status"] != "done"]:
        yield _tag("h2", "Missing and failed runs")
        rows = [[c.run_name(seed), result["status"], result.get("error", "")] for (c, seed), result in unfinished]
        yield _table([["run", "status", "error"], *rows])


def write_report(outcome: Outcome) -> None:
    """Write the three files into the sweep's folder."""
    folder, summary = outcome.store.folder, outcome.summary()
    write_csv(folder / "results.csv", outcome.rows())
    write_json(folder / "summary.json", summary)
    sections = _sections(outcome, (summary["selected"] or {}).get("checkpoint"))
    write_text(folder / "report.html", _PAGE + "\n".join(sections) + "\n</html>\n")
