"""Renumber a data set's domains, classes and labels as a trained model numbers them."""

from dataclasses import replace
from typing import Any

import numpy as np

from datamodules.errors import DataError, some
from datamodules.names import find_names
from datamodules.samples import Samples, target_kind


def in_model_terms(samples: Samples, spec: dict[str, Any], new_domains: bool, absent_label: float) -> Samples:
    """The same samples under the model's names. Its labels that the data lacks get the value `absent_label`."""
    if samples.kind != target_kind(spec):
        raise DataError(
            f"The model predicts {target_kind(spec)}, and the targets of this data are {samples.kind}. "
            "Give targets of the model's kind."
        )
    samples = _with_domains(samples, list(spec["domains"]), new_domains)
    if samples.class_names is not None:
        used = np.bincount(samples.targets, minlength=len(samples.class_names)) > 0
        places = _places(samples.class_names, list(spec["classes"]), used, "class")
        served = replace(samples, class_names=list(spec["classes"]), class_keys=None, places=places)
        return replace(served, targets=places[samples.targets])
    if samples.label_names is not None:
        places = _places(samples.label_names, list(spec["labels"]), True, "label")
        served = replace(samples, label_names=list(spec["labels"]), places=places, absent_label=absent_label)
        return replace(served, targets=served.as_served(samples.targets))
    if (own := samples.targets.shape[1]) != (wanted := len(spec.get("target_mean", samples.targets[0]))):
        raise DataError(f"The model predicts {wanted} numbers per sample, and this data has {own}. Give it {wanted}.")
    return samples


def _with_domains(samples: Samples, known: list[str], new_domains: bool) -> Samples:
    places = find_names(samples.domain_names, known)
    new = [samples.domain_names[i] for i in np.flatnonzero(places < 0)]
    if new and not new_domains:
        raise DataError(
            f"The model has no domain {some(new)}; it has {some(known)}. Correct the name, remove those samples, or "
            "add the domain to the model with adapt."
        )
    if new_domains and len(places) - len(new) == len(known):  # the data has them all, and keeps its order
        names = [name if place < 0 else known[place] for name, place in zip(samples.domain_names, places, strict=True)]
        return replace(samples, domain_names=names)
    places[places < 0] = len(known) + np.arange(len(new))
    return replace(samples, domain_names=known + new, domains=places[samples.domains])


def _places(names: list[str], known: list[str], used: np.ndarray | bool, noun: str) -> np.ndarray:
    places = np.arange(len(names)) if names == known else find_names(names, known)
    if unknown := [names[i] for i in np.flatnonzero((places < 0) & used)]:
        raise DataError(
            f"The model has no {noun} {some(unknown)}; it has {some(known)}. Correct the name, remove it from the "
            "data, or fit a new model."
        )
    return places
