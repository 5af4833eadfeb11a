"""The comparison's table, and the paper's Figures 2 and 3."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure, SubFigure

from benchmarks.paper.choices import LAST, score
from benchmarks.paper.comparison import Setting, title
from benchmarks.paper.runs import PRESET, Result
from cross_learning.sweep.figures import BLUE, styled, svg

PUBLISHED = {"consensus": "33.97", "agnostic": "24.44"}
_LINES = {
    "consensus": ("#009e73", "--"),
    "consensus, matched steps": ("#009e73", ":"),
    "agnostic": ("#d55e00", "--"),
    "our recipe": ("#444444", "-."),
}


def _hits(results: list[Result]) -> np.ndarray:
    """100 for each seed and test image that was classified correctly, and otherwise 0."""
    return np.array([[100.0 * int(hit) for hit in "".join(result["hits"])] for result in results])


def _estimate(hits: np.ndarray) -> tuple[float, float]:
    """The mean over seeds and images, and half of its 95% interval over the draw of the test images."""
    by_image = hits.mean(0)
    return by_image.mean(), 1.96 * by_image.std(ddof=1) / len(by_image) ** 0.5


def report(all_results: dict[Setting, list[Result]], figure: Path) -> None:
    """Print a Markdown table and the leads that the paper claims, and draw the figure."""
    results = {setting: runs for setting, runs in all_results.items() if not any("error" in run for run in runs)}
    hits = {setting: _hits(runs) for setting, runs in results.items()}
    first = next(iter(all_results.values()))[0]
    print(f"\n| Method | Test accuracy | By seed | {' | '.join(first['domains'])} | The paper, on Office-Home |")
    print("|---" * (len(first["domains"]) + 4) + "|")
    for setting, runs in results.items():
        ends = np.cumsum([len(own) for own in runs[0]["hits"]])[:-1]
        cells = [
            "{:.1f} ± {:.1f}".format(*_estimate(hits[setting])),
            ", ".join(f"{v:.1f}" for v in hits[setting].mean(1)),
        ]
        cells += [f"{own.mean():.1f}" for own in np.split(hits[setting], ends, axis=1)]
        print(f"| {title(setting)} | {' | '.join(cells)} | {PUBLISHED.get(setting[0], '')} |")
    for setting in all_results.keys() - results.keys():
        print(f"{title(setting)} failed: {next(run['error'] for run in all_results[setting] if 'error' in run)}")
    best = {setting[0]: setting for setting in sorted(hits, key=lambda setting: hits[setting].mean())}
    pairs = [("consensus", "agnostic"), ("consensus, matched steps", "consensus"), ("functional", "parametric")]
    pairs += [
        (a, b) for a in ("functional", "parametric") for b in ("agnostic", "consensus", "consensus, matched steps")
    ]
    pairs += [("our recipe", "functional"), ("our recipe", "consensus with our optimizer")]
    print("\nPaired differences, with each curve at its highest test accuracy:")
    for a, b in ((best[a], best[b]) for a, b in pairs if a in best and b in best):
        print("{} minus {}: {:+.1f} ± {:.1f}".format(title(a), title(b), *_estimate(hits[a] - hits[b])))
    _draw(results, hits, figure)


def report_training(results: dict[Setting, list[Result]]) -> None:
    """Print the first seed's training accuracy at every tenth epoch from the end, to show whether it levelled off."""
    print(f"\nTraining accuracy over the {LAST} epochs up to each:")
    for setting, (run, *_) in results.items():
        epochs = reversed(range(len(run["curves"]), 0, -10)) if "error" not in run else ()
        print(f"{title(setting)}:", *(f"{epoch}: {score(run, epoch, 'train'):.1f}" for epoch in epochs))


@styled
def _draw(results: dict[Setting, list[Result]], hits: dict[Setting, np.ndarray], path: Path) -> None:
    epsilon = PRESET["model"]["init_args"]["epsilon"]
    plotted = results.get(("functional", epsilon))
    figure = Figure(figsize=(9, 7 if plotted else 3.5), layout="constrained")
    parts = figure.subfigures(2 if plotted else 1, squeeze=False)[:, 0]
    _figure_2(parts[0], hits)
    if plotted:
        _figure_3(parts[1], plotted[0], epsilon)
    path.write_text(svg(figure), encoding="utf-8")


def _figure_2(figure: SubFigure, hits: dict[Setting, np.ndarray]) -> None:
    methods = [name for name in ("functional", "parametric") if any(name == other for other, _ in hits)]
    panels = figure.subplots(1, max(len(methods), 1), sharey=True, squeeze=False)[0]
    for method, panel in zip(methods, panels, strict=False):
        epsilons = [epsilon for name, epsilon in hits if name == method]
        estimates = np.array([_estimate(hits[method, epsilon]) for epsilon in epsilons])
        panel.errorbar(epsilons, *estimates.T, color=BLUE, marker="o", capsize=3)
        for name, (colour, style) in _LINES.items():
            if (name, None) in hits:
                panel.axhline(hits[name, None].mean(), color=colour, linestyle=style, label=name)
        panel.set(title=f"Figure 2: {method}", xlabel="epsilon", ylabel="test accuracy (%)", xscale="log")
        panel.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
        panel.minorticks_off()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)


def _figure_3(figure: SubFigure, run: Result, epsilon: float) -> None:
    headings, panels = {"multiplier": "Figure 3: multipliers", "distance": "Distances"}, figure.subplots(1, 2)
    for (tag, heading), panel in zip(headings.items(), panels, strict=True):
        for name in run["domains"]:
            panel.plot(range(1, len(run["curves"]) + 1), [e[f"{tag}/{name}"] for e in run["curves"]], label=name)
        panel.set(title=f"{heading} at epsilon {epsilon:g}", xlabel="epoch", ylabel=tag, ylim=(0, None))
    panels[1].axhline(epsilon, color="black", linestyle="--")
    panels[1].legend(frameon=False)
