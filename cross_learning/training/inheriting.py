"""Build a model from an earlier one's weights: for `start_from`, and to add domains."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer

from cross_learning.core.factories import UNSTORED
from cross_learning.core.model import DomainNetworks
from cross_learning.core.task_networks.adapters import Adapters
from cross_learning.errors import UsageError, require
from cross_learning.training.checkpoints import load, read_checkpoint
from cross_learning.training.evaluation import epoch_over
from cross_learning.training.health import Health
from cross_learning.training.launchers import outside_srun
from cross_learning.training.leaks import split_of

if TYPE_CHECKING:
    from cross_learning.training.module import DomainModule

_OTHER_NETWORK = "`start_from` has another network. Give the same network, backbone and task networks."


def earlier_model(path: str | Path, given: Mapping[str, Any]) -> "DomainModule":
    """Load `start_from`. What its checkpoint could not store is taken from the new model's options."""
    stored = read_checkpoint(path, lazily=True)["hyper_parameters"]
    earlier = load(path, **{name: value for name, value in given.items() if stored.get(name) == UNSTORED})
    require(isinstance(earlier, DomainNetworks), f"{path} has no networks to start from. Use another.")
    return earlier


def inherit(model: "DomainModule", earlier: "DomainModule", spec: dict[str, Any], **more: Any) -> None:
    """Give a model the earlier one's preprocessing and weights, and the domains of both it and a datamodule's spec."""
    for key in ("classes", "labels", "input_kind", *([] if "columns" in spec else ["input_shape"])):
        require(earlier.spec.get(key) == spec.get(key), f"`start_from` has other {key} than this data. Use another.")
    counts = dict(zip(spec["domains"], spec["counts"], strict=True))
    counts |= {name: 0 for name in earlier.spec["domains"] if name not in counts}
    merged = {"first_domains": len(earlier.spec["domains"])} | earlier.spec  # which the table network is sized for
    merged |= {"domains": list(counts), "counts": list(counts.values())}
    if "class_counts" in spec:
        before, now = (dict(zip(s["domains"], s.get("class_counts", []), strict=False)) for s in (earlier.spec, spec))
        overall = [sum(column) for column in zip(*before.values(), strict=True)]  # for a new domain with no samples yet
        merged["class_counts"] = [
            now[name] if counts[name] else before.get(name, overall or now[name]) for name in counts
        ]
    kept = {key: value for key, value in merged.items() if key not in ("stacked", "epsilon_by_domain")}
    model.make_networks(kept | more, download=False)
    take_weights(model, earlier, earlier)
    model.intervals = earlier.intervals


def take_weights(model: "DomainModule", tasks_from: "DomainModule", central_from: "DomainModule") -> None:
    """Copy other models' weights. Domains that `tasks_from` lacks get the central network's."""
    central = central_from.central if central_from.central_trained else None
    places = {name: t for t, name in enumerate(tasks_from.spec["domains"])}
    pairs: list[tuple[Any, Any]] = [(model.backbone, central_from.backbone), (model.central, central)]
    try:
        if isinstance(model.tasks, Adapters) and tasks_from.tasks is not None:
            require(type(tasks_from.tasks) is type(model.tasks), _OTHER_NETWORK)
            model.tasks.copy_domains(tasks_from.tasks, [places.get(name, -1) for name in model.spec["domains"]])
        elif model.tasks is not None and not model.tasks.shares_central:
            for t, name in enumerate(model.spec["domains"]):
                pairs.append((model.tasks.network(t), tasks_from.bare_network(name) if name in places else central))
        for own, other in pairs:
            if own is not None and other is None:
                raise UsageError(
                    "The checkpoint has no trained central network to start from, or lacks the backbone. Use another."
                )
            if own is not None:
                own.load_state_dict(other.state_dict())
    except RuntimeError as error:
        raise UsageError(_OTHER_NETWORK) from error
    model.central_trained.fill_(model.central is not None)
    model.seen.trained_on = torch.cat([tasks_from.seen.trained_on, central_from.seen.trained_on]).unique()


def add_domains(model: "DomainModule", data: Any) -> list[str]:
    """Add the domains that only the data has, each equal to the central network, and return their names."""
    data.adopt(model.spec, new_domains=True)
    known = set(model.spec["domains"])
    if new := [name for name in data.spec["domains"] if name not in known]:
        dtype, earlier = model.normalize.scale.dtype, copy.deepcopy(model)
        per_domain = isinstance(model.hparams.get("epsilon"), list | dict)
        bounds = dict(zip(model.spec["domains"], model.epsilon.tolist(), strict=True)) if per_domain else None
        inherit(model, earlier, data.spec, epsilon_by_domain=bounds)
        model.to(earlier.device, dtype).train(earlier.training)
    return new


def adapt(model: "DomainModule", data: Any, epochs: int) -> list[str]:
    """Add the data's domains and fit them to all its samples, leaving the rest of the model as it is."""
    require(hasattr(data, "use_all_for"), "adapt needs one of the datamodules of this package.")
    data.use_all_for("train")
    data.adopt(model.spec, new_domains=True)
    counts = dict(zip(model.spec["domains"], model.spec["counts"], strict=True))
    given = dict(zip(data.spec["domains"], data.spec["counts"], strict=True))
    if known := [name for name in counts if given[name]]:
        raise UsageError(
            f"The model already has the domain {known[0]!r}, and adapt only adds new ones. Remove the samples of known "
            "domains, or train on from this checkpoint with `start_from`."
        )
    run = (model.seen.split, model.position, model.history, model.health, model.method.finished, model.intervals)
    new = add_domains(model, data)
    model.attach(data, model.device)
    if model.tasks is not None and not model.method.adapt(epoch_over(model, data)):
        model.position, model.history, model.health = (0, 0), [], Health()
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        precision: Any = "64-true" if model.loss_dtype == torch.float64 else "32-true"
        options: dict[str, Any] = {"accelerator": model.device.type, "devices": 1, "plugins": outside_srun(), **quiet}
        training = model.training
        Trainer(max_epochs=epochs, precision=precision, **options).fit(model, data)
        model.train(training)
    model.seen.trained_on = torch.cat([model.seen.trained_on, split_of(data)["train"]]).unique()
    model.seen.split, model.position, model.history, model.health, model.method.finished, model.intervals = run
    model.spec["counts"] = [counts.get(name, given[name]) for name in model.spec["domains"]]
    return new
