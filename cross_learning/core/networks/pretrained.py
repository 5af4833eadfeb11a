"""Pretrained networks by name: `timm/NAME`, `torchvision/NAME` or `hf/NAME`."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.networks import hub
from cross_learning.core.networks.building import example_input, last_linear, takes
from cross_learning.errors import UsageError, require

Normalization = tuple[list[float], list[float]]


def is_pretrained(name: object) -> bool:
    """Whether an option names a pretrained network."""
    return isinstance(name, str) and name.startswith(("timm/", "torchvision/", "hf/"))


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn whatever goes wrong while a model is fetched and built into one line."""
    require(is_pretrained(name), f"Unknown backbone {name!r}. Write timm/NAME, torchvision/NAME or hf/NAME.")
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # each hub's client has error types of its own
        if isinstance(error, ModuleNotFoundError) and (package := error.name) in ("timm", "transformers"):
            raise UsageError(f"{name} needs {package}. Install it with: pip install {package}") from error
        raise UsageError(
            f"Cannot load {name} ({' '.join(str(error).split())[:200]}). Check the name; on a node with no network, "
            "run cross-learning prepare elsewhere first."
        ) from error


def described(name: str, spec: dict[str, Any], describe: Callable[[str], hub.Description]) -> hub.Description:
    """An hf/ model's description: the one that a spec holds, or else a new one, which the spec then keeps."""
    if spec.get("encoder", {}).get("name") != name:
        spec["encoder"] = describe(name)
    return spec["encoder"]


def pretrained(name: str, num_outputs: int, download: bool, spec: dict[str, Any]) -> tuple[nn.Module, Normalization]:
    """Return a network for a spec's images with a new head (none if `num_outputs` is 0), and its mean and std.

    Without `download` its weights are random, for a checkpoint to replace.
    """
    source, _, model = name.partition("/")
    example = example_input(spec["input_shape"])
    with loading(name):
        if source == "hf":
            return _from_hub(described(name, spec, hub.describe_for_images), num_outputs, download, example)
        return (_from_timm if source == "timm" else _from_torchvision)(model, num_outputs, download, example)


def _check_size(network: nn.Module | None, example: Tensor, name: str, usual: int) -> None:
    height, width = example.shape[2:]
    require(
        network is not None and takes(network, example),
        f"{name} cannot take images of {height} x {width} px. Change `image_size`: it was trained on {usual}.",
    )


def _from_hub(about: hub.Description, outputs: int, download: bool, example: Tensor) -> tuple[nn.Module, Normalization]:
    network = hub.ImageEncoder(about, download)
    _check_size(network, example, about["name"], about["size"])
    if outputs:
        network.add_head(example, outputs)
    return network, (about["mean"], about["std"])


def _from_timm(model: str, num_outputs: int, download: bool, example: Tensor) -> tuple[nn.Module, Normalization]:
    import timm

    network: Any = timm.create_model(model, pretrained=download, num_classes=num_outputs)
    about = network.pretrained_cfg
    if not takes(network, example):  # a network of fixed size is built again, and timm resamples its positions
        network = None
        with contextlib.suppress(TypeError, ValueError, AssertionError, RuntimeError, ZeroDivisionError):
            network = timm.create_model(model, download, num_classes=num_outputs, img_size=tuple(example.shape[2:]))
        _check_size(network, example, f"timm/{model}", about["input_size"][-1])
    return network, (list(about["mean"]), list(about["std"]))


def _from_torchvision(model: str, num_outputs: int, download: bool, example: Tensor) -> tuple[nn.Module, Normalization]:
    from torchvision import models

    weights = models.get_model_weights(model).DEFAULT
    inception = {"transform_input": True, "init_weights": False} if model in ("googlenet", "inception_v3") else {}
    network = models.get_model(model, weights=weights if download else None, **inception)
    if inception:  # their auxiliary heads serve only the training on ImageNet
        network.aux_logits, network.AuxLogits, network.aux1, network.aux2 = False, None, None, None
    if isinstance(network, models.SqueezeNet):  # which ends in a convolution
        network.classifier = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1))
    if not (head := last_linear(network)):
        raise ValueError("it does not end in one linear layer")
    if isinstance(network, models.VisionTransformer):
        _resize_positions(network, example.shape[-1], f"torchvision/{model}")
    width, transforms = network.get_submodule(head).in_features, weights.transforms()
    network.set_submodule(head, nn.Linear(width, num_outputs) if num_outputs else nn.Identity())
    _check_size(network, example, f"torchvision/{model}", transforms.crop_size[0])
    return network, (list(transforms.mean), list(transforms.std))


def _resize_positions(vit: Any, side: int, name: str) -> None:
    from torchvision.models.vision_transformer import interpolate_embeddings

    patch, key = vit.patch_size, "encoder.pos_embedding"
    require(
        side % patch == 0,
        f"{name} cuts images into patches of {patch} px, and they have {side}. Set `image_size` to a multiple, such "
        f"as {side + -side % patch}.",
    )
    positions = interpolate_embeddings(side, patch, {key: vit.encoder.pos_embedding.detach()})[key]
    vit.image_size, vit.encoder.pos_embedding = side, nn.Parameter(positions)


class FrozenBackbone(nn.Module):
    """A feature extractor that never trains."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network.eval()(inputs)

    def identity(self, *before: nn.Module) -> str:
        """The key of cached features: a fingerprint of the layers, settings and weights, also of those `before` it."""
        layers = nn.Sequential(*before, self.network)
        configs = {id(layer.config): layer.config for layer in layers.modules() if hasattr(layer, "config")}
        checksum = hashlib.sha256(repr([layers, *configs.values()]).encode())
        for tensor in layers.state_dict().values():
            checksum.update(tensor.to("cpu", torch.float32).contiguous().numpy().data)
        return checksum.hexdigest()
