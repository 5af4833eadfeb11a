"""Check that a checkpoint or a datamodule suits a model."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from cross_learning.core.factories import UNSTORED, to_builtins
from cross_learning.core.model import DomainNetworks
from cross_learning.errors import UsageError, require
from cross_learning.moved import current_path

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
    if hasattr(data, "shuffle_rows"):
        least = model.method.batch_size(sum(model.spec["counts"]))
        data.shuffle_rows(max(data.batch_size, least) if model.one_pass else None)
    if hasattr(data, "use_encoder") and model.backbone is None:
        data.use_encoder(None)
    elif hasattr(data, "use_encoder") and model.backbone is not None:
        encoder = copy.deepcopy(nn.Sequential(*model.preprocessing())).to(device, torch.float32)
        data.use_encoder(lambda images: encoder(images.to(device)), model.backbone.identity())


def check_same_parts(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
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


def check_same_weights(stored: Mapping[str, Any], own: Mapping[str, Any]) -> None:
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
