"""What the commands print."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cross_learning.cli.messages import with_flags
from cross_learning.training.feeds import Managed
from cross_learning.training.module import DomainModule
from cross_learning.training.new_domains import HELD_OUT
from datamodules import RatingsDataModule
from datamodules.errors import some

_MOST_ROWS = 20
_MOST_PROBLEMS = 12


def table(rows: Sequence[Sequence[object]]) -> str:
    """Align rows under their first: text to the left in the first column, the rest to the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) < 1e4 else f"{value:.4g}"
    return "" if value is None else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def results_table(model: LightningModule, metrics: Mapping[str, float], stages: Sequence[str]) -> str:
    """The scores of the stages and the state of the constraints, domain by domain."""
    if not isinstance(model, DomainModule):
        return table([("metric", "value"), *metrics.items()])
    score = model.selection_metric.name
    names = model.spec.domains
    tags = {f"{stage} {score}": f"{stage}/{score}" for stage in stages} | {"central": f"{stages[-1]}/central/{score}"}
    measured = f"{stages[0]}/distance"
    tags |= {"distance": measured if any(key.startswith(measured) for key in metrics) else "distance"}
    tags |= {"multiplier": "multiplier"}
    names = [name for name in names if any(f"{tag}/{name}" in metrics for tag in tags.values())]
    tags = {
        title: tag for title, tag in tags.items() if tag in metrics or any(f"{tag}/{name}" in metrics for name in names)
    }
    columns = {title: (metrics, tag) for title, tag in tags.items()}
    return _by_domain("domain", names, columns, {"mean over domains": "_mean", "all samples": ""})


def held_out_table(model: DomainModule, scores: Mapping[str, Mapping[str, float]]) -> str:
    """Sets of held-out domains' scores, side by side."""
    tag = f"{HELD_OUT}/{(metric := model.selection_metric.name)}"
    names = [key.removeprefix(f"{tag}/") for key in next(iter(scores.values())) if key.startswith(f"{tag}/")]
    columns = {f"{title} {metric}": (own, tag) for title, own in scores.items()}
    return _by_domain("held-out domain", names, columns, {"mean over domains": "_mean"} if names[1:] else {})


def _by_domain(heading: str, names: list[str], columns: Mapping[str, Any], totals: dict[str, str]) -> str:
    """A column is its scores and their tag, and a total is its title and the tag's ending."""
    endings = [(name, f"/{name}") for name in names[:_MOST_ROWS]]
    endings += [(f"({len(names) - _MOST_ROWS} more)", "/")] * (len(names) > _MOST_ROWS) + list(totals.items())
    rows = [[title, *(scores.get(tag + ending) for scores, tag in columns.values())] for title, ending in endings]
    return table([[heading, *columns], *rows])


def finite(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The scores that JSON can hold."""
    return {name: float(value) for name, value in sorted(metrics.items()) if math.isfinite(value)}


def describe_model(model: Any) -> str:
    """Which model this is."""
    parts = {name: model.hparams.get(name) for name in ("method", "epsilon", "network", "backbone", "objective")}
    named = {
        name: part.get("class_path", "by domain") if isinstance(part, dict) else part for name, part in parts.items()
    }
    listed = "".join(f", {name} {part}" for name, part in named.items() if part is not None)
    return f"Model: {type(model).__name__}{listed}."


def describe_data(data: Any) -> list[str]:
    """What one of our datamodules holds, and its problems."""
    if not isinstance(data, Managed):
        return describe_notes(data)
    summary = data.summary()
    counts = [sum(domain[stage] for domain in summary["domains"].values()) for stage in ("train", "val", "test")]
    sizes = "{} domains with {} training, {} validation and {} test samples.".format(len(summary["domains"]), *counts)
    return [sizes, describe_target(summary, 5), *describe_problems(summary["problems"])]


def describe_notes(data: Any) -> list[str]:
    """What one of our readers has merged, dropped or reinterpreted."""
    return describe_problems(data.notes()) if isinstance(data, Managed | RatingsDataModule) else []


def describe_target(summary: Mapping[str, Any], limit: int) -> str:
    """What a data set asks to predict."""
    for kind in ("classes", "labels"):
        if names := summary.get(kind):
            return f"{len(names)} {kind}: {some(names, limit)}"
    return "The target is a count." if summary.get("counted") else "The target is a number (regression)."


def describe_problems(problems: Sequence[str]) -> list[str]:
    """The first few of a data set's problems."""
    if len(problems) > _MOST_PROBLEMS:
        problems = [*problems[:_MOST_PROBLEMS], f"cross-learning inspect lists all {len(problems)} of these."]
    return [f"Note: {with_flags(problem)}" for problem in problems]


def shows_bar(settings: Mapping[str, Any]) -> bool:
    """Unasked, a progress bar is only for a terminal."""
    wanted = settings["trainer"]["enable_progress_bar"]
    return sys.stdout.isatty() if wanted is None else wanted


class EpochLines(Callback):
    """One line per epoch, for a log file, where a progress bar would be noise."""

    shows_progress = True  # so a model whose fit is one step prints lines of its own

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            shown = "".join(f"  {name} {value:.4f}" for name, value in sorted(trainer.progress_bar_metrics.items()))
            print(f"epoch {trainer.current_epoch}{shown}", flush=True)
