"""Open a checkpoint of an hf/ model under a later version of transformers, which may name its layers otherwise."""

from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.networks import hub
from cross_learning.core.networks.text import TextEncoder
from cross_learning.core.task_networks.layer_adapters import LayerAdapters
from cross_learning.errors import require

_KEY_CAME_FIRST = ("deit", "dinov2", "dinov2_with_registers", "ijepa", "pixio", "vit", "vit_mae", "vit_msn")
"""Until their layers were renamed, these models computed key, value and query in this order."""
_PROJECTIONS = ["q_proj", "k_proj", "v_proj"]


def follow_transformers(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Change a checkpoint's weights to those of the model's encoders, as the installed transformers builds them.

    An optimizer knows its weights by their order alone, so its state is dropped where that has changed.
    """
    state, key_came_first = checkpoint["state_dict"], False
    for name, module in model.named_modules():
        if not isinstance(module, hub.ImageEncoder | TextEncoder):
            continue
        prefix, encoder = f"{name}.model.", module.model
        stored = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if not stored or stored.keys() == encoder.state_dict().keys():
            continue
        converted = _converted(encoder, stored)
        for key in stored:
            del state[prefix + key]
        state.update({prefix + key: value for key, value in converted.items()})
        if encoder.config.model_type in _KEY_CAME_FIRST and any(".attention.key." in key for key in stored):
            key_came_first = True
        same_order = len(stored) == len(converted) and all(map(torch.equal, stored.values(), converted.values()))
        if not same_order and any(weight.requires_grad for weight in encoder.parameters()):
            checkpoint.pop("optimizer_states", None)
    for name, module in model.named_modules() if key_came_first else ():
        if isinstance(module, LayerAdapters) and _put_query_first(module.layer_names, f"{name}.updates.", state):
            checkpoint.pop("optimizer_states", None)


def _converted(encoder: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """By transformers' own rules for weights that an earlier version saved."""
    with hub.quietly(), torch.random.fork_rng(devices=[]):
        loaded, report = type(encoder).from_pretrained(
            None, config=encoder.config, state_dict=dict(stored), output_loading_info=True, dtype=encoder.dtype
        )
    keys, weights = list(encoder.state_dict()), loaded.state_dict()
    require(
        not set(keys) & set(report["missing_keys"]),
        "This version of transformers cannot read the checkpoint's encoder, which a newer one may have written. "
        "Upgrade transformers, or install the version that trained it.",
    )
    return {key: weights[key] for key in keys}


def _put_query_first(layers: list[str], prefix: str, state: dict[str, Tensor]) -> bool:
    """Adapters are numbered in the order in which their layers run. Return whether any has moved."""
    kinds, places = [layer.rpartition(".")[2] for layer in layers], dict[int, int]()
    for i in (i for i in range(len(kinds)) if kinds[i : i + 3] == _PROJECTIONS):
        places |= {i: i + 1, i + 1: i + 2, i + 2: i}
    require(
        len(places) == sum(kind in _PROJECTIONS for kind in kinds),
        "The checkpoint adapts only a part of an attention block, whose layers this version of transformers runs in "
        "another order. Install the version that trained it.",
    )
    moved = {
        f"{prefix}{new}.{key.removeprefix(f'{prefix}{old}.')}": state.pop(key)
        for old, new in places.items()
        for key in list(state)
        if key.startswith(f"{prefix}{old}.")
    }
    state.update(moved)
    return bool(moved)
