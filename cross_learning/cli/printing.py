"""What the commands print."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cross_learning.cli.flags import with_flags
from cross_learning.training.module import DomainModule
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
    names = model.spec["domains"]
    tags = {f"{stage} {score}": f"{stage}/{score}" for stage in stages} | {"central": f"{stages[-1]}/central/{score}"}
    measured = f"{stages[0]}/distance"
    tags |= {"distance": measured if any(key.startswith(measured) for key in metrics) else "distance"}
    tags |= {"multiplier": "multiplier"}
    names = [name for name in names if any(f"{tag}/{name}" in metrics for tag in tags.values())]
    tags = {
        title: tag for title, tag in tags.items() if tag in metrics or any(f"{tag}/{name}" in metrics for name in names)
    }
    rows = [[name, *(metrics.get(f"{tag}/{name}") for tag in tags.values())] for name in names[:_MOST_ROWS]]
    if len(names) > _MOST_ROWS:
        rows.append([f"({len(names) - _MOST_ROWS} more)", *[None] * len(tags)])
    for title, ending in (("mean over domains", "_mean"), ("all samples", "")):
        rows.append([title, *(metrics.get(tag + ending) for tag in tags.values())])
    return table([["domain", *tags], *rows])


def describe_target(summary: Mapping[str, Any], limit: int) -> str:
    """What a data set asks to predict."""
    for kind in ("classes", "labels"):
        if names := summary.get(kind):
            return f"{len(names)} {kind}: {some(names, limit)}"
    return "The target is a number (regression)."


def describe_problems(problems: Sequence[str]) -> list[str]:
    """The first few of a data set's problems."""
    if len(problems) > _MOST_PROBLEMS:
        problems = [*problems[:_MOST_PROBLEMS], f"cross-learning inspect lists all {len(problems)} of these."]
    return [f"Note: {with_flags(problem)}" for problem in problems]


class EpochLines(Callback):
    """One line per epoch, for a log file, where a progress bar would be noise."""

    shows_progress = True  # so a model whose fit is one step prints lines of its own

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            shown = "".join(f"  {name} {value:.4f}" for name, value in sorted(trainer.progress_bar_metrics.items()))
            print(f"epoch {trainer.current_epoch}{shown}", flush=True)
