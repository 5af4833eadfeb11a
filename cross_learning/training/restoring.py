"""What the module writes into a checkpoint, and whether a checkpoint or a datamodule suits it."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from cross_learning.core.factories import UNSTORED, import_path, to_builtins
from cross_learning.core.intervals import Intervals
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.text import TextBackbone
from cross_learning.core.scores import Tally
from cross_learning.errors import UsageError, require
from cross_learning.moved import current_path
from cross_learning.training.checkpoints import KEY, METHOD_WEIGHTS, drop_method_weights, header
from cross_learning.training.distributed import gather
from cross_learning.training.encoder_weights import follow_transformers
from cross_learning.training.health import Health
from cross_learning.training.leaks import SeenSamples
from cross_learning.training.lightning_internals import place_loop

if TYPE_CHECKING:
    from cross_learning.training.module import DomainModule

_START_ANEW = "or start a new run with `start_from`."


def attach(model: DomainNetworks, data: Any, device: torch.device) -> None:
    """Check that a datamodule suits the networks, and have it served as they expect."""
    if hasattr(data, "adopt"):
        data.adopt(model.spec)
    for key in ("domains", "classes", "labels", "input_shape"):
        own, other = model.spec.get(key), to_builtins(data.spec.get(key))
        if own != other:
            odd = sorted(set(own or []) ^ set(other or []), key=str)[:5]
            raise UsageError(f"The data and the model differ in their {key} ({odd}). Use the run's data, {_START_ANEW}")
    limit = model.spec.get("max_tokens")
    require(data.spec.get("max_tokens") in (None, limit), "The model's `max_tokens` cannot change. Leave it out.")
    if hasattr(data, "shuffle_rows"):
        least = model.method.batch_size(sum(model.spec["counts"]))
        data.shuffle_rows(max(data.batch_size, least) if model.one_pass else None)
    if model.tokenizer is not None:
        _serve_text(model.backbone, data, device)
    elif hasattr(data, "use_encoder") and model.backbone is None:
        data.use_encoder(None)
    elif hasattr(data, "use_encoder") and model.backbone is not None:
        encoder = copy.deepcopy(nn.Sequential(*model.preprocessing())).to(device, torch.float32)
        data.use_encoder(lambda images: encoder(images.to(device)), model.backbone.identity(model.normalize))


def _serve_text(backbone: nn.Module | None, data: Any, device: torch.device) -> None:
    """A frozen encoder's features come from the cache, and a new model standardises them by the training rows."""
    require(hasattr(data, "use_embedder"), "The model was trained on a table with text. Give it a TableDataModule.")
    if not isinstance(backbone, TextBackbone):
        data.use_embedder(None)
        return
    encoder = functools.cache(lambda: copy.deepcopy(backbone).to(device, torch.float32))
    data.use_embedder((lambda texts: encoder().embed(texts), backbone.width, backbone.identity()))
    if not backbone.calibrated:
        backbone.calibrate(data.training_embeddings())


def store(model: "DomainModule", checkpoint: dict[str, Any], running: Tally | None) -> None:
    """Add all that rebuilds the networks, guards the split and resumes the run. Every rank must call this."""
    running = running if model.position[1] else None
    checkpoint[KEY].update(
        spec=model.spec,
        seed=model.seed,
        split=model.seen.split,
        trained_on=model.seen.trained_on,
        position=model.position,
        epoch_length=len(model.trainer.train_dataloader or []),
        health=dataclasses.asdict(model.health),
        history=model.history,
        running=running and {"names": running.names, "by_rank": gather(running.sums, model.trainer)},
        finished=model.method.finished,
        intervals=model.intervals and dataclasses.asdict(model.intervals),
    )
    if model.method.finished and model.method_weights is not None:
        drop_method_weights(checkpoint)


def restore(model: "DomainModule", checkpoint: dict[str, Any]) -> None:
    """Build a checkpoint's networks, ready for its weights, and take back what it says of its run."""
    stored, state = header(checkpoint), checkpoint["state_dict"]
    require(
        stored["model_class"] in (UNSTORED, *map(import_path, type(model).__mro__)),
        f"The checkpoint holds a {stored['model_class']}, and the method cannot change. Use that class, {_START_ANEW}",
    )
    _check_same_parts(checkpoint["hyper_parameters"], model.hparams)
    model.seed = stored["seed"]
    model.seen = SeenSamples({stage: ids.cpu() for stage, ids in stored["split"].items()}, stored["trained_on"].cpu())
    if model.spec != stored["spec"]:
        model.make_networks(stored["spec"], download=False)
    model.to(state["normalize.scale"].dtype)
    model.method.finished, own = stored.get("finished", False), model.state_dict()
    if model.method.finished:  # so the checkpoint lacks the method's own weights
        state.update({key: own[key] for key in own if key.startswith(METHOD_WEIGHTS) and key not in state})
    follow_transformers(model, checkpoint)
    _check_same_weights(state, own)
    if model.backbone is not None:  # Lightning loads the weights later, and the features are computed from them now
        model.backbone.load_state_dict({key: state[f"backbone.{key}"] for key in model.backbone.state_dict()})
    model.position, model.health = tuple(stored["position"]), Health(**stored["health"])
    model.history = list(stored["history"])
    model.intervals = Intervals(**stored["intervals"]) if stored.get("intervals") else None


def resume(model: "DomainModule", checkpoint: dict[str, Any], data: Any) -> None:
    """Have Lightning go on from exactly where the checkpoint's run stood."""
    require("optimizer_states" in checkpoint, "This checkpoint cannot be resumed. Train on with `start_from`.")
    model.seen.check_same_split(data)
    resized = data is not None and len(data.train_dataloader()) != checkpoint[KEY]["epoch_length"]
    if resized or model.position[1] % model.optimization.accumulate:
        model.position = (model.position[0], 0)  # the rest of this epoch is no longer defined, so it starts again
    place_loop(checkpoint, *model.position)
    if checkpoint["hyper_parameters"]["optimizer"] != model.hparams["optimizer"]:
        for optimizer in checkpoint["optimizer_states"]:
            optimizer["state"] = {}


def _check_same_parts(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuse options that name other parts than a checkpoint's."""

    def identity(value: Any, with_arguments: bool) -> Any:
        if isinstance(value, Mapping) and "class_path" in value:
            path = current_path(value["class_path"])
            return (path, value.get("init_args")) if with_arguments else path
        return current_path(value) if isinstance(value, str) else value

    for name in ("network", "backbone", "method", "task_networks", "target"):
        before, now = (identity(options.get(name), name == "network") for options in (stored, given))
        require(
            UNSTORED in (before, now) or before == now,
            f"The checkpoint's {name} is {stored.get(name)}, and it cannot change. Leave `{name}` out.",
        )


def _check_same_weights(stored: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse a checkpoint whose weights have other names or shapes than the model's."""
    shapes = [
        {k: v.shape for k, v in state.items() if not k.startswith("method.") and hasattr(v, "shape")}
        for state in (stored, own)
    ]
    require(
        shapes[0] == shapes[1],
        "The checkpoint has other networks than these options give: a changed network, or an epsilon moved to or "
        f"from 0 or inf. Restore them, {_START_ANEW}",
    )
