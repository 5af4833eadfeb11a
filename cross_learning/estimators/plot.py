"""A figure of how the sites differ from the centre, which reads with three sites and with thousands."""

import matplotlib as mpl
import pandas as pd
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_NAMED, _LONGEST_NAME = 20, 28
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_COLOUR, _OTHERS = "#0072b2", "#999999"


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}\u2026{name[-half:]}"


def _draw_named(panel: Axes, sites: pd.DataFrame, with_class: bool) -> None:
    sites = sites.sort_values("shift")
    places = range(len(sites))
    lengths = sites["spread"]
    if "shift_lower" in sites:
        lengths = [(sites[end] - sites["shift"]).abs() for end in ("shift_lower", "shift_upper")]
    panel.errorbar(sites["shift"], places, xerr=lengths, fmt="o", color=_COLOUR, elinewidth=1)
    notes = [f"{rows} row{'s' * (rows != 1)}" for rows in sites["rows"]]
    if with_class:
        notes = [f"{_shortened(str(label))}; {note}" for label, note in zip(sites["class"], notes, strict=True)]
    panel.set_yticks(places, [f"{_shortened(name)} ({note})" for name, note in zip(sites.index, notes, strict=True)])
    panel.set_ylim(-0.7, len(sites) - 0.3)


def _draw_all(panel: Axes, sites: pd.DataFrame) -> None:
    others, named = sites.iloc[_NAMED:], sites.iloc[:_NAMED]
    opacity = min(0.8, max(0.1, 12 / len(others) ** 0.5))
    panel.scatter(others["shift"], others["rows"], 14, _OTHERS, alpha=opacity, linewidths=0, rasterized=True)
    panel.scatter(named["shift"], named["rows"], 22, _COLOUR, linewidths=0)
    panel.set(title=f"All {len(sites):,} sites", ylabel="rows")
    if sites["rows"].max() > 10 * sites["rows"].min():
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    else:
        panel.yaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


@mpl.rc_context(_STYLE)  # type: ignore[arg-type]
def plot(sites: pd.DataFrame, target: str) -> Figure:
    """Draw the frame of `differences.as_frame`."""
    many, classes = len(sites) > _NAMED, sites["class"].unique() if "class" in sites else []
    size = (11 if many else 7, 1.8 + 0.22 * min(len(sites), _NAMED))
    figure, (panels,) = pyplot.subplots(1, 1 + many, figsize=size, sharex=True, squeeze=False, layout="constrained")
    _draw_named(panels[0], sites.iloc[:_NAMED], with_class=len(classes) > 1)
    panels[0].set_title(f"The {_NAMED} sites that differ most" if many else "How each site differs from the centre")
    if many:
        _draw_all(panels[1], sites)
    for panel in panels:
        panel.axvline(0, color="black", linewidth=0.8, zorder=0)
    what = f"Predicted {target}"
    if len(classes):
        what = (
            f"Probability of {target} = {classes[0]}"
            if len(classes) == 1
            else "Probability of the class that shifts most"
        )
    line = "its 90% interval" if "shift_lower" in sites else "one standard deviation"
    figure.supxlabel(
        f"{what}: site minus centre\nA dot is the mean over the site's rows, and a line {line}.",
        fontsize="medium",
    )
    return figure
