"""The report's tables, and their LaTeX."""

import re
from dataclasses import dataclass

import numpy as np

from cross_learning.sweep.plan import EXTREMES, Candidate
from cross_learning.sweep.selection import Outcome

Table = list[list[str]]
_LONG = 40  # rows, beyond which a table must break across pages
_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # these two would be read as arguments of the line break before them
    "*": "{*}",
}


@dataclass
class ByDomain:
    """Each method's and baseline's mean test score in every domain, and overall in the last row."""

    headings: list[str]
    rows: Table
    best: list[list[bool]]
    """Which of a row's cells hold its best score, as it is printed."""

    def latex(self) -> str:
        """The same with the best scores in bold. Its headings are turned, or it would be twice as wide as a page."""
        kind = "longtable" if len(self.rows) > _LONG else "tabular"

        def line(cells: list[str], bold: list[bool]) -> str:
            texts = (rf"\textbf{{{text}}}" if b else text for text, b in zip(map(as_latex, cells), bold, strict=True))
            return " & ".join(texts) + r" \\"

        body = [line(cells, bold) for cells, bold in zip(self.rows, self.best, strict=True)]
        first, *others = map(as_latex, self.headings)
        lines = [
            rf"% \usepackage{{booktabs,graphicx{',longtable' * (kind == 'longtable')}}}",
            r"\begingroup\small\setlength{\tabcolsep}{3pt}",
            rf"\begin{{{kind}}}{{l{'r' * len(self.headings[1:])}}}",
            r"\toprule",
            " & ".join([first, *(rf"\rotatebox{{90}}{{{text}}}" for text in others)]) + r" \\",
            r"\midrule" + r"\endhead" * (kind == "longtable"),
            *body[:-1],
            r"\midrule",
            body[-1],
            r"\bottomrule",
            rf"\end{{{kind}}}",
            r"\endgroup",
        ]
        return "\n".join(lines) + "\n"


def as_latex(text: str) -> str:
    """Text that LaTeX sets as it stands, on one line."""
    escaped = "".join(_LATEX.get(c, c if c.isprintable() else " ") for c in text)
    return re.sub(r"([-'])(?=\1)", r"\1{}", escaped)  # or they would join into a dash or a quotation mark


def by_domain(outcome: Outcome) -> ByDomain | None:
    """None until a candidate has finished."""
    if not (candidates := outcome.shown()):
        return None
    methods = [candidate.method for candidate in candidates]
    titles = [c.method if methods.count(c.method) == 1 else f"{c.method} {c.epsilon:g}" for c in candidates]
    scores = np.array([outcome.test_scores(model).mean(0) for model in (*candidates, *outcome.baselines)]).T
    counts = np.bincount(outcome.test_rows(candidates[0])[0]["domains"], minlength=len(outcome.spec["domains"]))
    names, rows, best = [*outcome.spec["domains"], outcome.metric], [], []
    for name, count, own in zip(names, [*counts, counts.sum()], scores, strict=True):
        top = outcome.number(outcome.sign * np.fmax.reduce(outcome.sign * own))
        rows.append([name, str(count), *(cells := list(map(outcome.number, own)))])
        best.append([False, False, *(cell == top != "" for cell in cells)])
    return ByDomain(["domain", "test samples", *titles, *outcome.baselines], rows, best)


def against_extremes(outcome: Outcome, subject: Candidate) -> tuple[Table, Table]:
    """A candidate beside the extremes: its score in each domain, and its recall of each class."""
    others = [outcome.chosen[method] for method in EXTREMES if method in outcome.chosen and method != subject.method]
    shown, differences = [*others, subject], [outcome.difference(subject, other) for other in others]
    means = [outcome.test_scores(candidate).mean(0) for candidate in shown]
    scores = [["domain", *(c.method for c in shown), *(f"against {c.method}" for c in others)]]
    for i, title in enumerate([*outcome.spec["domains"], outcome.metric]):
        changes = (outcome.with_interval(change[i], half_width[i], True) for change, half_width in differences)
        scores.append([title, *(outcome.number(own[i]) for own in means), *changes])
    recalls = [
        [label, *(outcome.number(outcome.values(c, f"test/recall/{label}").mean()) for c in shown)]
        for label in outcome.spec.get("classes") or []
    ]
    return scores, [["class", *(c.method for c in shown)], *recalls]


def constraints(outcome: Outcome, candidate: Candidate) -> Table:
    """Whether each domain's constraint was active at the end, with its distance and multiplier."""
    end = outcome.results[candidate, 0]["history"][-1]
    tags = [tag for tag in ("distance", "multiplier") if any(key.startswith(f"{tag}/") for key in end)]
    rows = [["domain", "binds", *(f"final {tag}" for tag in tags)]]
    for name, seeds in outcome.binding(candidate).items():
        means = (f"{outcome.values(candidate, f'{tag}/{name}').mean():.3g}" for tag in tags)
        rows.append([name, f"in {seeds} of {outcome.plan.seeds} seeds" if seeds else "no", *means])
    return rows
