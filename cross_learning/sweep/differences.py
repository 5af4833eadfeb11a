"""The picture of how the domains differ. Each is a point over its size, so that a thousand of them still read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from cross_learning.core.scores import Rows
from cross_learning.sweep.baselines import read_baselines
from cross_learning.sweep.figures import BLUE, ORANGE, shortened, styled, svg
from cross_learning.sweep.intervals import Z
from cross_learning.sweep.selection import Outcome

_NAMED, _SIZES, _BINS = 6, 25, 8
_GREY = "#8a949c"


@dataclass
class Funnel:
    """A summary of each domain's targets, and the range in which 95% would lie if all domains were alike."""

    label: str
    values: np.ndarray
    low: np.ndarray
    high: np.ndarray


def funnel(rows: Rows, spec: dict[str, Any]) -> Funnel:
    """The mean of a number, the share of the second of two classes, or how far a mix of more is from the pooled one."""
    domains, targets, classes = rows["domains"], rows["targets"], spec.get("classes") or []
    sizes = np.bincount(domains, minlength=len(spec["domains"])).clip(1)
    if len(classes) > 2:
        counts = np.zeros((len(sizes), len(classes)))
        np.add.at(counts, (domains, targets), 1)
        pooled, rng = counts.sum(0) / len(targets), np.random.default_rng(0)

        def apart(counts: np.ndarray) -> np.ndarray:
            return 50 * np.abs(counts / counts.sum(1, keepdims=True).clip(1) - pooled).sum(1)

        grid = np.unique(np.geomspace(sizes.min(), sizes.max(), _SIZES).round().astype(int))
        limits = [np.quantile(apart(rng.multinomial(size, pooled, 1000)), 0.95) for size in grid]
        high = np.interp(np.log(sizes), np.log(grid), limits)
        return Funnel("class mix: distance from pooled (%)", apart(counts), np.zeros(len(sizes)), high)
    if classes:
        low, high = (100 * count / sizes for count in stats.binom.interval(0.95, sizes, targets.mean()))
        shares = 100 * np.bincount(domains, targets, len(sizes)) / sizes
        return Funnel(f"share of class {shortened(classes[1])} (%)", shares, low, high)
    several = targets.reshape(len(targets), -1).astype(float)
    values, label = np.nan_to_num(several[:, 0]), "mean of the first target" if several[0, 1:].size else "mean target"
    if spec.get("labels"):
        values, label = np.nansum(several, 1), "labels per sample"
    reach = Z * values.std() / np.sqrt(sizes)
    return Funnel(label, np.bincount(domains, values, len(sizes)) / sizes, values.mean() - reach, values.mean() + reach)


def _points(panel: Axes, sizes: np.ndarray, values: np.ndarray, marked: np.ndarray) -> None:
    crowd = np.clip(12 / np.sqrt(len(sizes)), 0.3, 1)
    panel.scatter(sizes, values, 34 * crowd, np.where(marked, ORANGE, _GREY), alpha=0.2 + 0.7 * crowd, linewidths=0)
    panel.margins(0.1)
    if sizes.max() > 10 * sizes.min():
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        panel.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        panel.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1))


def _name(panel: Axes, sizes: np.ndarray, values: np.ndarray, names: list[str], weight: np.ndarray) -> None:
    """Name the weightiest points in a column beside the panel, in the order of their heights."""
    chosen = sorted(np.argsort(-weight, kind="stable")[:_NAMED], key=lambda i: values[i])
    for i, height in zip(chosen, np.linspace(0, 1, len(chosen) + 2)[1:], strict=False):
        line = {"arrowstyle": "-", "color": "#b8bec4", "linewidth": 0.6, "relpos": (0, 0.5), "shrinkB": 3}
        place = {"xytext": (1.02, height), "textcoords": "axes fraction", "va": "center", "fontsize": 8}
        panel.annotate(shortened(names[i], 16), (sizes[i], values[i]), arrowprops=line, **place)  # type: ignore[arg-type]


def _draw_targets(panel: Axes, rows: Rows, spec: dict[str, Any], sizes: np.ndarray) -> None:
    found, kept = funnel(rows, spec), np.flatnonzero(sizes)
    kept = kept[np.argsort(sizes[kept], kind="stable")]
    sizes, values, low, high = sizes[kept], found.values[kept], found.low[kept], found.high[kept]
    outside = (values < low - 1e-9) | (values > high + 1e-9)
    edges = np.r_[0.97 * sizes[0], sizes, 1.03 * sizes[-1]]  # so that domains of one size have a band too
    panel.fill_between(edges, np.pad(low, 1, "edge"), np.pad(high, 1, "edge"), color=BLUE, alpha=0.12, linewidth=0)
    _points(panel, sizes, values, outside)
    surprise = np.abs(values - (low + high) / 2) / (high - low + 1e-9)
    _name(panel, sizes, values, [spec["domains"][i] for i in kept], surprise + outside)
    panel.set(ylabel=found.label, title=f"Targets: {outside.sum():,} of {len(kept):,} outside the band")


def _draw_gains(panel: Axes, outcome: Outcome, gains: np.ndarray, sizes: np.ndarray, method: str) -> None:
    kept = np.flatnonzero((sizes > 0) & ~np.isnan(gains))
    kept = kept[np.argsort(sizes[kept], kind="stable")]
    sizes, gains = sizes[kept], outcome.unit * gains[kept]
    panel.axhline(0, color="black", linewidth=0.8)
    _points(panel, sizes, gains, np.zeros(len(kept), dtype=bool))
    if len(kept) >= 5 * _BINS:
        parts = zip(np.array_split(sizes, _BINS), np.array_split(gains, _BINS), strict=True)
        means = np.array([(np.median(size), gain.mean()) for size, gain in parts])
        panel.plot(*means.T, "o-", color=BLUE, markersize=4)
    _name(panel, sizes, gains, [outcome.spec["domains"][i] for i in kept], np.abs(gains) * np.sqrt(sizes))
    panel.set_ylabel(f"gain in test {outcome.scorer.name}{' (points)' * (outcome.unit > 1)}")
    counted = f"of {len(gains):,}, {(gains > 0).sum():,} gain and {(gains < 0).sum():,} lose"
    panel.set_title(f"{shortened(method)} against consensus:\n{counted}")


@styled
def how_domains_differ(outcome: Outcome) -> str:
    """Their targets, and what each gains from a model of its own: the selected method's, or else agnostic's."""
    stored = read_baselines(outcome.store)
    rows, stage = (stored.train, "training") if stored else (outcome.test_rows(outcome.complete[0])[0], "test")
    sizes = np.bincount(rows["domains"], minlength=len(outcome.spec["domains"]))
    pooled, own = outcome.chosen.get("consensus"), outcome.selected
    own = outcome.chosen.get("agnostic") if own in (None, pooled) else own
    gains = np.array([np.nan])
    if own is not None and pooled is not None:
        gains = outcome.sign * (outcome.test_scores(own) - outcome.test_scores(pooled)).mean(0)[:-1]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, 1 if np.isnan(gains).all() else 2, squeeze=False)[0]
    _draw_targets(panels[0], rows, outcome.spec, sizes)
    if own is not None and len(panels) > 1:
        _draw_gains(panels[1], outcome, gains, sizes, own.method)
    for panel in panels:
        panel.set_xlabel(f"{stage} samples of the domain")
    return svg(figure)
