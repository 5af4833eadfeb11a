"""The report's two figures, as SVG."""

import io
import warnings

import matplotlib as mpl
from matplotlib.figure import Figure

from cross_learning.experiments.intervals import over_seeds
from cross_learning.experiments.plan import Candidate
from cross_learning.experiments.selection import Outcome

_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_LEVELS = {"consensus": "#009e73", "agnostic": "#d55e00", "fine_tuning": "#888888"}
_CURVE = "#0072b2"
_MOST_NAMED = 10


def _svg(figure: Figure) -> str:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs: the browser draws the text
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()


@mpl.rc_context(_STYLE)  # type: ignore[arg-type]
def score_against_epsilon(outcome: Outcome) -> str | None:
    """A panel per constrained method, at its chosen learning rate, with the baselines as levels."""
    curves = {}
    for method in outcome.plan.epsilons:
        lr = outcome.chosen[method].lr if method in outcome.chosen else outcome.plan.lrs[method][0]
        if points := [c for c in outcome.complete if (c.method, c.lr) == (method, lr)]:
            curves[method] = points
    if not curves:
        return None
    unit = 100 if outcome.sign > 0 else 1

    def estimate(candidate: Candidate) -> tuple[float, float]:
        values = unit * outcome.values(candidate, f"test/{outcome.metric}")
        return values.mean(), float(over_seeds(values))

    figure = Figure(figsize=(max(4.2 * len(curves), 7), 3.8), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for panel, (method, points) in zip(panels, curves.items(), strict=True):
        for name, colour in _LEVELS.items():
            if name in outcome.chosen:
                mean, half_width = estimate(outcome.chosen[name])
                panel.axhline(mean, color=colour, linestyle="--", label=name)
                panel.axhspan(mean - half_width, mean + half_width, color=colour, alpha=0.1, linewidth=0)
        epsilons = [point.epsilon for point in points]
        panel.errorbar(epsilons, *zip(*map(estimate, points), strict=True), color=_CURVE, marker="o", capsize=3)
        if chosen := outcome.chosen.get(method):
            ring = {"markersize": 13, "fillstyle": "none", "color": "black", "label": "chosen on validation"}
            panel.plot(chosen.epsilon, estimate(chosen)[0], "o", **ring)
        panel.set(title=method, xlabel="epsilon", xscale="log")
        panel.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
        panel.minorticks_off()
    panels[0].set_ylabel(f"test {outcome.metric}" + (" (%)" if unit > 1 else " (lower is better)"))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return _svg(figure)


@mpl.rc_context(_STYLE)  # type: ignore[arg-type]
def multipliers_by_epoch(outcome: Outcome, candidate: Candidate) -> str:
    """Each domain's multiplier and distance in the first seed."""
    history, names = outcome.results[candidate, 0]["history"], outcome.spec["domains"]
    figure = Figure(figsize=(8.4, 3.6), layout="constrained")
    for panel, tag in zip(figure.subplots(1, 2), ("multiplier", "distance"), strict=True):
        lines = [panel.plot([epoch.get(f"{tag}/{name}", float("nan")) for epoch in history])[0] for name in names]
        panel.set(xlabel="epoch", ylabel=tag, ylim=(0, None))
        panel.xaxis.get_major_locator().set_params(integer=True)
    bound = panel.axhline(candidate.epsilon, color="black", linestyle="--")
    shown = len(names) if len(names) <= _MOST_NAMED else 0
    labels = [f" {name[:30]}" for name in [*names[:shown], "epsilon"]]  # the space keeps names that start with _
    figure.legend([*lines[:shown], bound], labels, loc="outside right center", frameon=False)
    return _svg(figure)
