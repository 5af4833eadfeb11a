"""Pretrained networks by name: `timm/NAME` or `torchvision/NAME`."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.networks.building import last_linear
from cross_learning.errors import UsageError, require

Normalization = tuple[list[float], list[float]]


def is_pretrained(name: object) -> bool:
    """Whether an option names a pretrained network."""
    return isinstance(name, str) and name.startswith(("timm/", "torchvision/"))


def pretrained(name: str, num_outputs: int, download: bool) -> tuple[nn.Module, Normalization]:
    """Return the network with a new head (none if `num_outputs` is 0) and the mean and std that it expects.

    Without `download` its weights are random, for a checkpoint to replace.
    """
    require(is_pretrained(name), f"Unknown backbone {name!r}. Write timm/NAME or torchvision/NAME.")
    source, _, model = name.partition("/")
    try:
        return (_from_timm if source == "timm" else _from_torchvision)(model, num_outputs, download)
    except ImportError as error:
        raise UsageError(f"{name} needs timm. Install it with: pip install timm") from error
    except Exception as error:  # each hub's client has error types of its own
        raise UsageError(
            f"Cannot load {name} ({' '.join(str(error).split())[:200]}). Check the name; on a node with no network, "
            "run cross-learning prepare elsewhere first."
        ) from error


def _from_timm(model: str, num_outputs: int, download: bool) -> tuple[nn.Module, Normalization]:
    import timm

    network: Any = timm.create_model(model, pretrained=download, num_classes=num_outputs)
    return network, (list(network.pretrained_cfg["mean"]), list(network.pretrained_cfg["std"]))


def _from_torchvision(model: str, num_outputs: int, download: bool) -> tuple[nn.Module, Normalization]:
    from torchvision import models

    weights = models.get_model_weights(model).DEFAULT
    network = models.get_model(model, weights=weights if download else None)
    if not (head := last_linear(network)) or hasattr(network, "aux_logits"):
        raise ValueError("it does not end in one linear layer")
    width = network.get_submodule(head).in_features
    network.set_submodule(head, nn.Linear(width, num_outputs) if num_outputs else nn.Identity())
    return network, (list(weights.transforms().mean), list(weights.transforms().std))


class FrozenBackbone(nn.Module):
    """A feature extractor that never trains."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network.eval()(inputs)

    def identity(self) -> str:
        """A fingerprint of the weights, under which their features are cached."""
        checksum = hashlib.sha256()
        for tensor in self.state_dict().values():
            checksum.update(tensor.to("cpu", torch.float32).contiguous().numpy().data)
        return checksum.hexdigest()
