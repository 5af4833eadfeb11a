"""What `test` and `adapt` say about the domains that a run held out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cross_learning.cli.printing import table
from cross_learning.files import write_json
from cross_learning.training.held_out import STAGE, has_centre, named
from cross_learning.training.module import DomainModule
from datamodules.errors import some

_MOST_ROWS = 20


def _part(model: DomainModule, data: Any, part: str) -> Any:
    (samples := data.held_out(part)).adopt(model.spec, new_domains=True)
    return samples


def _table(model: DomainModule, names: list[str], columns: Mapping[str, Mapping[str, float]]) -> str:
    tag = f"{STAGE}/{model.selection_metric.name}"
    tags = {name: f"{tag}/{name}" for name in names[:_MOST_ROWS]}
    rows = [[name, *(scores.get(key) for scores in columns.values())] for name, key in tags.items()]
    if len(names) > _MOST_ROWS:
        rows.append([f"({len(names) - _MOST_ROWS} more)", *[None] * len(columns)])
    if len(names) > 1:
        rows.append(["mean over domains", *(scores.get(f"{tag}_mean") for scores in columns.values())])
    return table([["held-out domain", *(f"{title} {model.selection_metric.name}" for title in columns)], *rows])


def score_apart(model: DomainModule, data: Any, device: torch.device) -> tuple[Any, tuple[dict[str, float], str]]:
    """The data that is left for `test`, and the held-out domains' scores, by tag and as a paragraph."""
    if not named(data):
        return data, ({}, "")
    data.adopt(model.spec, new_domains=True)
    if not data.domains_with_samples():  # so they are scored as any file of new domains is
        return data.held_out("test" if data.states_split() else "all"), ({}, "")
    if not (names := data.held_out_domains()):
        return data, ({}, "")
    if not has_centre(model):
        return data, ({}, f"The held-out {some(names, 5)} cannot be scored without a trained central network.\n\n")
    unknown = set(_part(model, data, "all").domains_with_samples()).isdisjoint(model.spec["domains"])
    all_samples = unknown and not data.states_split()
    part = _part(model, data, "all" if all_samples else "test")
    if not (count := len(part.sample_ids("test"))):
        return data, ({}, f"The held-out {some(names, 5)} has no test samples.\n\n")
    scores = model.to(device).score_held_out(data, all_samples)
    lines = [_table(model, part.domains_with_samples(), {"central" if unknown else "test": scores})]
    lines.append(f"Scored on {count:,} samples." + " cross-learning adapt adds held-out domains." * unknown)
    return data, (scores, "\n".join(lines) + "\n\n")


def compare(model: DomainModule, data: Any, before: dict[str, float], run: Path) -> str:
    """Score the adapted domains, keep both sets of scores in the run's folder, and put them side by side."""
    after, part = model.score_held_out(data), _part(model, data, "test")
    central = {tag.replace(f"{STAGE}/", f"{STAGE}/central/", 1): value for tag, value in before.items()}
    write_json(run / "metrics.json", dict(sorted((after | central).items())))
    scores = _table(model, part.domains_with_samples(), {"central": before, "adapted": after})
    return f"{scores}\nBoth are scored on the same {len(part.sample_ids('test')):,} test samples.\n"
