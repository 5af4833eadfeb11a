"""What `inspect` says about a data set: its counts, and notes on anything odd."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.errors import some
from datamodules.names import MISSING, look_alikes
from datamodules.samples import STAGES, Samples
from datamodules.split import TEST, TRAIN, units_of

_MOST_NOTES_OF_A_KIND = 5


def summarize(samples: Samples, stages: np.ndarray, spec: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """The classes or labels, each domain's counts by stage, and the notes."""
    names, problems = samples.domain_names, list(notes)
    counts = np.stack([np.bincount(samples.domains[stages == i], minlength=len(names)) for i in range(len(STAGES))], 1)
    problems += [*_on_names(samples, spec), *_on_targets(samples, stages, spec)]
    if untested := [names[i] for i in np.flatnonzero(counts.any(axis=1) & (counts[:, TEST] == 0))]:
        problems.append(f"There is no test sample in {some(untested)}.")
    if copies := int((np.diff(np.sort(samples.contents)) == 0).sum()):
        problems.append(f"{copies} samples are copies of others. A drawn split keeps copies on one side.")
    units = units_of(samples)
    if leaks := int(np.isin(units[stages == TEST], units[stages == TRAIN]).sum()):
        problems.insert(0, f"{leaks} test samples are duplicates of training samples, or share a group with them.")
    return {
        "classes": samples.class_names or [],
        "labels": samples.label_names or [],
        "domains": {
            name: dict(zip(STAGES, row, strict=True)) for name, row in zip(names, counts.tolist(), strict=True)
        },
        "problems": problems,
    } | ({"counted": True} if spec.get("counted") else {})


def _on_names(samples: Samples, spec: dict[str, Any]) -> Iterator[str]:
    domains, targets = samples.domain_names, samples.class_names or samples.label_names or []
    columns = spec.get("columns", [])
    lists = (domains, targets, *(column.get("categories", []) for column in columns))
    alike = [note for names in lists for note in look_alikes(names)]
    if len(alike) > _MOST_NOTES_OF_A_KIND:
        alike = [f"{alike[0]} The same goes for {len(alike) - 1:,} more pairs of names."]
    yield from alike
    markers = MISSING - {"none"}
    declared = spec.get("reading", {}).get("missing") is not None
    if not declared and (blank := [name for name in domains + targets if name.casefold() in markers]):
        yield f"{some(blank)} is taken as a name. If it marks a missing value, remove those samples."
    for column in columns:
        if rare := column.get("rare"):
            kept = len(column["categories"])
            yield (
                f"{column['name']!r} has {kept + rare:,} categories. The {kept} commonest are kept, and the others "
                "count as unseen."
            )


def _on_targets(samples: Samples, stages: np.ndarray, spec: dict[str, Any]) -> Iterator[str]:
    if labels := samples.label_names:
        for value, word in ((1, "has"), (0, "is known to lack")):
            found = (samples.targets[stages == TRAIN] == value).any(axis=0)
            if (stages == TRAIN).any() and not found.all():
                yield f"No training sample {word} the label {some([labels[i] for i in np.flatnonzero(~found)])}."
    if classes := samples.class_names:
        absent = np.array(spec["class_counts"]) == 0
        lacking = np.flatnonzero(absent.any(axis=1) & ~absent.all(axis=1))
        names = [samples.domain_names[i] for i in lacking]
        if len(names) > _MOST_NOTES_OF_A_KIND:
            yield f"{len(names):,} domains have no training sample of some classes: {some(names, 3)}."
        else:
            for name, row in zip(names, absent[lacking], strict=True):
                yield f"{name!r} has no training sample of {some([classes[i] for i in np.flatnonzero(row)])}."
