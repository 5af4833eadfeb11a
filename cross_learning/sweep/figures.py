"""The report's figures of scores and constraints, as SVG."""

import io
import warnings
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cross_learning.sweep.intervals import over_seeds
from cross_learning.sweep.plan import EXTREMES, Candidate
from cross_learning.sweep.selection import Outcome

_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
styled = mpl.rc_context(_STYLE | {"axes.titlesize": 11})  # type: ignore[arg-type]
BLUE, ORANGE = "#0072b2", "#d55e00"
_BASELINE_COLOURS = {"consensus": "#009e73", "agnostic": ORANGE, "fine_tuning": "#444444"}
_MAX_LEGEND_ENTRIES = 10


def shortened(name: str, most: int = 30) -> str:
    """A name on one line, without the control characters that SVG cannot hold. A long one loses its middle."""
    name = "".join(c if c.isprintable() else " " for c in name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-(most - 1) // 2 :]}"


def svg(figure: Figure) -> str:
    """The figure's file, as text."""
    text, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs: the browser draws the text
        figure.savefig(text, format="svg", metadata=no_metadata)
    return text.getvalue()


def _axis_label(outcome: Outcome) -> str:
    unit = "%" if outcome.unit > 1 else "higher is better" if outcome.sign > 0 else "lower is better"
    return f"test {outcome.metric} ({unit})"


@styled
def methods_side_by_side(outcome: Outcome) -> str:
    """How far each method is behind the best on held-out samples, and the test scores with the baselines'."""
    candidates, best = outcome.shown(), outcome.held_out.best(outcome.complete)
    models: list[Candidate | str] = [*candidates, *outcome.baselines]
    figure = Figure(figsize=(10, 1.3 + 0.28 * len(models)), layout="constrained")
    panels = figure.subplots(1, 1 if best is None else 2, sharey=True, squeeze=False)[0]
    for place, model in enumerate(models):
        colour = ORANGE if model == outcome.selected else "#777777" if isinstance(model, str) else BLUE
        scores = outcome.unit * outcome.test_scores(model)[:, -1]
        panels[-1].errorbar(scores.mean(), place, xerr=over_seeds(scores), color=colour, marker="o", capsize=3)
        if best is not None and isinstance(model, Candidate):
            change, half_width = outcome.unit * np.array(outcome.held_out.difference(model, best))
            panels[0].errorbar(change, place, xerr=half_width, color=colour, marker="o", capsize=3)
    if best is not None:
        panels[0].axvline(0, color="black", linewidth=0.8, zorder=0)
        label = f"{outcome.metric} minus the best{' (points)' * (outcome.unit > 1)}"
        panels[0].set(title=f"{outcome.selected_on.capitalize()}, which decides", xlabel=label)
    panels[-1].set(title="On test", xlabel=_axis_label(outcome), ylim=(len(models) - 0.5, -0.5))
    labels = [shortened(c.method) + (f", ε {c.epsilon:g}" if c.epsilon else "") for c in candidates]
    panels[0].set_yticks(range(len(models)), [*labels, *outcome.baselines])
    for panel in panels:
        panel.grid(axis="y", color="#eeeeee")
        panel.set_axisbelow(True)
    return svg(figure)


def _draw_curve(panel: Axes, outcome: Outcome, method: str) -> None:
    """A constrained method at its chosen learning rate, with the baselines as horizontal lines."""
    unit, chosen = outcome.unit, outcome.chosen.get(method)

    def estimate(candidate: Candidate) -> tuple[float, float]:
        values = unit * outcome.values(candidate, f"test/{outcome.metric}")
        return values.mean(), float(over_seeds(values))

    for name, colour in _BASELINE_COLOURS.items():
        if name in outcome.chosen:
            mean, half_width = estimate(outcome.chosen[name])
            panel.axhline(mean, color=colour, linestyle="--" if name in EXTREMES else ":", label=name)
            if name in EXTREMES:
                panel.axhspan(mean - half_width, mean + half_width, color=colour, alpha=0.1, linewidth=0)
    points = [c for c in outcome.complete if c.method == method and (chosen is None or c.lr == chosen.lr)]
    epsilons = [point.epsilon or 0 for point in points]
    means, half_widths = zip(*map(estimate, points), strict=True)
    panel.errorbar(epsilons, means, half_widths, color=BLUE, marker="o", capsize=3)
    if chosen is not None:
        place = (chosen.epsilon or 0, estimate(chosen)[0])
        panel.plot(*place, "ko", markersize=13, fillstyle="none", label=f"chosen {outcome.selected_on}")
    panel.set(xlabel="epsilon", xscale="log")
    panel.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    panel.minorticks_off()


@styled
def score_against_epsilon(curves: dict[str, tuple[Outcome, str]]) -> str:
    """A titled panel for each sweep and method. Panels of one sweep share their scale."""
    first = next(iter(curves.values()))[0]
    figure = Figure(figsize=(max(3 * len(curves), 10), 3.8), layout="constrained")
    shared = all(outcome is first for outcome, _ in curves.values())
    panels = figure.subplots(1, len(curves), sharey=shared, squeeze=False)[0]
    for panel, (title, curve) in zip(panels, curves.items(), strict=True):
        _draw_curve(panel, *curve)
        panel.set_title(shortened(title))
    panels[0].set_ylabel(_axis_label(first))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return svg(figure)


@styled
def multipliers_by_epoch(outcome: Outcome, candidate: Candidate) -> str:
    """Each domain's multiplier and distance in the first seed."""
    history, names = outcome.results[candidate, 0]["history"], outcome.spec["domains"]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for panel, tag in zip(figure.subplots(1, 2), ("multiplier", "distance"), strict=True):
        values = np.array([[epoch.get(f"{tag}/{name}", np.nan) for name in names] for epoch in history])
        if len(names) <= _MAX_LEGEND_ENTRIES:
            lines, labels = list[Any](panel.plot(values)), list(map(shortened, names))
        else:
            low, median, high = np.quantile(np.nan_to_num(values), [0.05, 0.5, 0.95], axis=1)
            band = panel.fill_between(range(len(values)), low, high, color=BLUE, alpha=0.2, linewidth=0)
            lines = [*panel.plot(median, color=BLUE), band, *panel.plot(np.fmax.reduce(values, 1), color=ORANGE)]
            labels = ["median domain", "90% of the domains", "largest"]
        panel.set(xlabel="epoch", ylabel=tag, ylim=(0, None))
        panel.xaxis.get_major_locator().set_params(integer=True)
    bound = panel.axhline(candidate.epsilon, color="black", linestyle="--")
    labels = [f" {label}" for label in [*labels, "epsilon"]]  # the space keeps names that start with _
    figure.legend([*lines, bound], labels, loc="outside right center", frameon=False)
    return svg(figure)
