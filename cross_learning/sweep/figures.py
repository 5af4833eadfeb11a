"""The report's two figures, as SVG."""

import io
import warnings

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cross_learning.sweep.intervals import over_seeds
from cross_learning.sweep.plan import EXTREMES, Candidate
from cross_learning.sweep.selection import Outcome

_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_BASELINE_COLOURS = {"consensus": "#009e73", "agnostic": "#d55e00", "fine_tuning": "#444444"}
_CURVE_COLOUR = "#0072b2"
_MAX_LEGEND_ENTRIES = 10


def _svg(figure: Figure) -> str:
    text, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs: the browser draws the text
        figure.savefig(text, format="svg", metadata=no_metadata)
    return text.getvalue()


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
    panel.errorbar(epsilons, means, half_widths, color=_CURVE_COLOUR, marker="o", capsize=3)
    if chosen is not None:
        place = (chosen.epsilon or 0, estimate(chosen)[0])
        panel.plot(*place, "ko", markersize=13, fillstyle="none", label="chosen on validation")
    panel.set(xlabel="epsilon", xscale="log")
    panel.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    panel.minorticks_off()


@mpl.rc_context(_STYLE)  # type: ignore[arg-type]
def score_against_epsilon(curves: dict[str, tuple[Outcome, str]]) -> str:
    """A titled panel for each sweep and method. Panels of one sweep share their scale."""
    first = next(iter(curves.values()))[0]
    figure = Figure(figsize=(max(3 * len(curves), 8), 3.8), layout="constrained")
    shared = all(outcome is first for outcome, _ in curves.values())
    panels = figure.subplots(1, len(curves), sharey=shared, squeeze=False)[0]
    for panel, (title, curve) in zip(panels, curves.items(), strict=True):
        _draw_curve(panel, *curve)
        panel.set_title(title)
    unit = " (%)" if first.unit > 1 else " (higher is better)" if first.sign > 0 else " (lower is better)"
    panels[0].set_ylabel(f"test {first.metric}{unit}")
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
    shown = len(names) if len(names) <= _MAX_LEGEND_ENTRIES else 0
    labels = [f" {name[:30]}" for name in [*names[:shown], "epsilon"]]  # the space keeps names that start with _
    figure.legend([*lines[:shown], bound], labels, loc="outside right center", frameon=False)
    return _svg(figure)
