"""Models of the transformers library, from the Hugging Face hub or a folder: `hf/NAME`.

`describe_*` reads all that a model needs besides its weights, as builtins. That travels in the checkpoint's spec, so a
checkpoint opens without the hub or the folder.
"""

import contextlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cross_learning.core.networks.building import probe
from cross_learning.errors import UsageError, require

Description = dict[str, Any]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' report on heads that an encoder has no use for."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def source_of(name: str) -> str:
    """What transformers calls a model: its name on the hub, or its folder."""
    source = name.removeprefix("hf/")
    if source[:1] in "/.~":  # which no name on the hub starts with
        source = str(Path(source).expanduser())
        require(
            (Path(source) / "config.json").is_file(), f"{source} holds no config.json. Give a saved model's folder."
        )
    return source


def stored_config(name: str) -> str:
    """A model's architecture, as JSON."""
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(source_of(name), trust_remote_code=False).to_json_string(use_diff=False)


def model_of(description: Description, download: bool, tower: str) -> Any:
    """The encoder without any head, in training mode. Of a model for both images and text, only the named `tower`."""
    from transformers import AutoConfig, AutoModel

    name, options = description["name"], {"dtype": torch.float32, "trust_remote_code": False}
    # A checkpoint's config names an architecture. It may not choose attention kernels, which are code from the hub.
    entries = json.loads(
        description["config"], object_hook=lambda d: {k: d[k] for k in d if "_implementation" not in k}
    )
    config, missing = AutoConfig.for_model(**entries), []
    with quietly():
        if download:
            model, report = AutoModel.from_pretrained(
                source_of(name), config=config, output_loading_info=True, **options
            )
            missing = sorted(report["missing_keys"])
        else:
            model = AutoModel.from_config(config, **options)
    whole, model = model, model.get_encoder() if hasattr(model, "decoder") else getattr(model, tower, model)
    if hasattr(getattr(model, "pooler", None), "dense"):  # BERT's and ViT's serves pretraining, and is often not stored
        model.pooler = None
    used = set(map(id, model.parameters()))
    lacking = [
        key for key, p in whole.named_parameters() if key in missing and id(p) in used and "mask_token" not in key
    ]
    require(not lacking, f"{name} has no weights for {lacking[:3]}, which would be random. Use another model.")
    return model.train()


def describe_for_images(name: str) -> Description:
    """The architecture, and the mean, std and order of channels that the model's processor gives pixels in [0, 1]."""
    from transformers import AutoImageProcessor

    config = stored_config(name)
    require(
        any(key in config for key in ('"num_channels"', '"vision_config"', '"pretrained_cfg"')),
        f"{name} is no model for images. Name one that is, such as hf/facebook/dinov2-small.",
    )
    with quietly():
        processor = AutoImageProcessor.from_pretrained(source_of(name), trust_remote_code=False)
    size = dict(getattr(processor, "crop_size", None) or processor.size)
    side = size.get("height") or size.get("shortest_edge")
    return {"name": name, "config": config, "size": side, **_colour_scaling(name, processor)}


def _colour_scaling(name: str, processor: Any) -> Description:
    """Measured on plain colours, since each kind of processor has options of its own."""
    colours = [(0, 0, 0), (255, 255, 255), (40, 120, 220)]
    pixels = processor([Image.new("RGB", (64, 64), colour) for colour in colours], return_tensors="pt")["pixel_values"]
    given = torch.tensor(colours[2]) / 255
    for bgr in (False, True) if pixels.shape[:-2] == (3, 3) else ():
        black, white, mixed = (pixels.flip(1) if bgr else pixels).double().flatten(2).median(2).values
        if torch.allclose((mixed - black) / (white - black), given.double(), atol=1e-3):
            return {"mean": (black / (black - white)).tolist(), "std": (1 / (white - black)).tolist(), "bgr": bgr}
    raise UsageError(f"{name}'s image processor does more than to scale and order the colours. Use another model.")


class _BicubicAsProducts(TorchFunctionMode):
    """Resample position embeddings by a matrix for each axis. torch's kernel has no deterministic gradient on CUDA."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.interpolate or kwargs.get("mode") != "bicubic" or not kwargs.get("size"):
            return func(*args, **kwargs)
        (grid,), (height, width) = args, kwargs["size"]
        rows, columns = (torch.eye(side, device=grid.device).to(grid)[None, None] for side in grid.shape[2:])
        rows = func(rows, **kwargs | {"size": (height, grid.shape[2])})
        columns = func(columns, **kwargs | {"size": (grid.shape[3], width)})
        with torch.autocast(grid.device.type, enabled=False):
            return rows @ grid @ columns


class ImageEncoder(nn.Module):
    """From normalised pixels to the model's own pooled features, or else its class token, and then through `head`."""

    def __init__(self, description: Description, download: bool) -> None:
        super().__init__()
        self.model = model_of(description, download, "vision_model")
        if hasattr(self.model.config, "mask_ratio"):  # or a masked autoencoder would see a quarter of the image
            self.model.config.mask_ratio = 0.0
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        self._bgr = description.get("bgr", False)
        self.head: nn.Module = nn.Identity()

    def extra_repr(self) -> str:
        return f"bgr={self._bgr}"

    def add_head(self, example: Tensor, num_outputs: int) -> None:
        """End in a new linear layer."""
        self.head = nn.Linear(probe(self, example).shape[1], num_outputs)

    def forward(self, pixels: Tensor) -> Tensor:
        exact = self.training and torch.are_deterministic_algorithms_enabled()
        with _BicubicAsProducts() if exact else contextlib.nullcontext():
            outputs = self.model(
                pixel_values=pixels.flip(1) if self._bgr else pixels, return_dict=True, **self._options
            )
        if (pooled := outputs.get("pooler_output")) is None:
            hidden = outputs.last_hidden_state
            pooled = hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))
        return self.head(pooled.flatten(1))
