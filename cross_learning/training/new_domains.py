"""Domains that a model was not trained on: add them, fit them, and score those that a run held out."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from cross_learning.core.methods.auto.networks import Sites
from cross_learning.core.sites.layer import SiteLayer
from cross_learning.core.spec import DataSpec
from cross_learning.core.targets import Target
from cross_learning.errors import require
from cross_learning.training.collapse import CollapseWatch
from cross_learning.training.evaluation import Scoreboard, epoch_over
from cross_learning.training.feeds import Managed, ManagedFeed
from cross_learning.training.fingerprints import refuse_seen
from cross_learning.training.launchers import outside_srun
from cross_learning.training.loaders import LoadersAlone, spec_with_domains
from cross_learning.training.model import TrainableModel
from cross_learning.training.transfer import merged_spec

HELD_OUT = "held_out"
_NOTHING_BUT_TRAINING = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def _spec_for(model: TrainableModel, data: Managed | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(data, Mapping):
        return spec_with_domains(model.spec, data)
    data.adopt(model.spec, new_domains=True)
    return data.spec


def add_domains(model: TrainableModel, data: Managed | Mapping[str, Any]) -> list[str]:
    """Add the domains that only the data has, each equal to the central network, and return their names."""
    spec, known = _spec_for(model, data), set(model.spec.domains)
    new = [name for name in spec["domains"] if name not in known]
    if new and isinstance(model.tasks, Sites) and type(model.target).restrict is Target.restrict:  # nothing to rebuild
        places = {name: t for t, name in enumerate(model.spec.domains)}
        model.spec = DataSpec.of(merged_spec(model.spec, spec))
        model.tasks.reorder([places.get(name, -1) for name in model.spec.domains])
    elif new:
        dtype, earlier = model.normalize.scale.dtype, copy.deepcopy(model)
        per_domain = isinstance(model.hparams.get("epsilon"), list | dict)
        bounds = dict(zip(model.spec.domains, model.epsilon.tolist(), strict=True)) if per_domain else None
        model.inherit(earlier, spec, epsilon_by_domain=bounds)
        model.to(earlier.device, dtype).train(earlier.training)
    return new


def adapt(model: TrainableModel, data: Any, epochs: int) -> list[str]:
    """Add the data's domains and fit them to all its samples, leaving the rest of the model as it is."""
    require(isinstance(data, Managed | Mapping), "adapt needs a dict of loaders, or a datamodule of this package.")
    if isinstance(data, Managed) and data.hparams.get("hold_out"):
        data = data.held_out("train")
        require(len(data.sample_ids("train")), "The held-out domains have no training samples. Mark some as train.")
    if managed := isinstance(data, Managed):
        data.use_all_for("train")
    counts, spec = dict(zip(model.spec.domains, model.spec.counts, strict=True)), _spec_for(model, data)
    given, method = dict(zip(spec["domains"], spec["counts"], strict=True)), model.method
    ids = data.sample_ids("train") if managed else model.seen.trained_on[:0]
    if known := [name for name in counts if given.get(name)]:
        _check_takes_rows(model, known[0], ids)
    run = (model.seen.split, model.position, model.history, model.collapse, method.finished, model.intervals)
    new, feed = add_domains(model, data), ManagedFeed(data) if managed else LoadersAlone(data)
    method.finished = model.tasks is None or method.has_site_layer or not new
    model.spec.counts = [0 if name in counts else given[name] for name in model.spec.domains]  # who may train
    try:
        if managed:
            feed.attach(model, model.device)
        if known or method.has_site_layer:
            method.update(epoch_over(model, feed))
        elif managed:
            method.begin(epoch_over(model, feed))
        if not method.finished:
            _train(model, data if managed else {name: data[name] for name in data if str(name) in new}, epochs)
    finally:
        model.seen.split, model.position, model.history, model.collapse, method.finished, model.intervals = run
        model.spec.counts = [counts.get(name, 0) for name in model.spec.domains]
    model.seen.add(ids)
    model.spec.counts = [counts.get(name, 0) + given.get(name, 0) for name in model.spec.domains]
    return new


def update_sites(model: TrainableModel, data: Any, names: set[str]) -> Tensor | None:
    """`adapt` for data whose sites have these names, at a cost that hardly grows with the number of other sites.

    Returns the model's index of each of the data's domains. Unless it has a site layer and knows all the sites by these
    very spellings, this does nothing and returns None.
    """
    folded = {name.casefold() for name in names}
    places = [t for t, name in enumerate(model.spec.domains) if name.casefold() in folded]
    own = {key: [model.spec[key][t] for t in places] for key in ("domains", "counts")}
    if not (isinstance(model.tasks, Sites) and names <= set(own["domains"])):
        return None
    view, feed, sites = copy.copy(model), ManagedFeed(data), torch.tensor(places, device=model.device)
    view.spec = DataSpec.of(model.spec | own)  # the same networks, of which the data sees only these sites
    data.use_all_for("train")
    feed.attach(view, model.device)
    _check_takes_rows(model, own["domains"][0], data.sample_ids("train"))
    collect = epoch_over(view, feed).collect

    def collect_for_model(stage: str, values_of: Any) -> Any:
        return collect(stage, lambda step: values_of(dataclasses.replace(step, domains=sites[step.domains])))

    model.method.update(dataclasses.replace(epoch_over(view, feed), collect=collect_for_model))
    model.seen.add(data.sample_ids("train"))
    model.spec.counts = counts = list(model.spec.counts)
    for place, count in zip(places, data.spec["counts"], strict=True):
        counts[place] += count
    return sites


def _check_takes_rows(model: TrainableModel, name: str, ids: Tensor) -> None:
    require(
        model.method.updates_known,
        f"The model already has the domain {name!r}, and no site layer (see `epsilon` auto) that could take its new "
        "rows. Remove its samples, or train on old and new ones with `start_from`.",
    )
    for layer in model.modules():
        if isinstance(layer, SiteLayer) and layer.counts.any():
            layer.check_has_sums()
    if 2 * (again := int(model.seen.includes(ids).sum())) > len(ids):
        repeated = f"{again} rows equal ones that the model has learnt from, and count again. Give only new rows."
        warnings.warn(repeated, stacklevel=4)


def _train(model: TrainableModel, data: Any, epochs: int) -> None:
    model.position, model.history, model.collapse, training = (0, 0), [], CollapseWatch(), model.training
    options: dict[str, Any] = dict.fromkeys(_NOTHING_BUT_TRAINING, False)
    options["precision"] = "64-true" if model.loss_dtype == torch.float64 else "32-true"
    Trainer(max_epochs=epochs, accelerator=model.device.type, devices=1, plugins=outside_srun(), **options).fit(
        model, data
    )
    model.train(training)


def score_held_out(model: TrainableModel, data: Any, all_samples: bool) -> dict[str, float]:
    """Tags as those of `test`, under held_out/. Domains that the model lacks are served by its central network."""
    holds_out = isinstance(data, Managed) and (data.hparams["hold_out"] or data.held_out_domains())
    require(holds_out, "No domain is held out. Name some under `hold_out`.")
    require(model.seen.split, "The model is untrained. Fit it first, or give a checkpoint.")
    part = data.held_out("all" if all_samples else "test")
    part.adopt(model.spec, new_domains=True)
    require(len(part.sample_ids("test")), "The held-out domains have no test samples. Raise `test_fraction`.")
    refuse_seen(part.sample_ids("test"), model.seen.trained_on, "held-out samples were trained on")
    if unknown := part.spec["domains"] != model.spec.domains:
        require(
            model.has_centre,
            "Held-out domains need a trained central network, and this model has none. Give a finite `epsilon`.",
        )
        add_domains(model := copy.deepcopy(model), part)
    model.attach(part, model.device)
    board = Scoreboard(model, model.reported_metrics(), central=not unknown).add_all(part, part.test_dataloader())
    return board.scores(HELD_OUT, distances=False) | board.by_domain(HELD_OUT)
