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
from torch import Tensor, nn

from cross_learning.core.networks.building import probe
from cross_learning.errors import require

Description = dict[str, Any]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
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
    with _quietly():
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
    """The architecture, and the mean and std that the model's processor applies to pixels in [0, 1]."""
    from transformers import AutoImageProcessor

    config = stored_config(name)
    require(
        any(key in config for key in ('"num_channels"', '"vision_config"', '"pretrained_cfg"')),
        f"{name} is no model for images. Name one that is, such as hf/facebook/dinov2-small.",
    )
    with _quietly():
        processor = AutoImageProcessor.from_pretrained(source_of(name), trust_remote_code=False)
    top = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    scaling = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    mean, std = ((torch.tensor(values, dtype=torch.float64) / top).expand(3).tolist() for values in scaling)
    size = dict(getattr(processor, "crop_size", None) or processor.size)
    side = size.get("height") or size.get("shortest_edge")
    return {"name": name, "config": config, "mean": mean, "std": std, "size": side}


class ImageEncoder(nn.Module):
    """From normalised pixels to the model's own pooled features, or else its class token, and then through `head`."""

    def __init__(self, description: Description, download: bool) -> None:
        super().__init__()
        self.model = model_of(description, download, "vision_model")
        if hasattr(self.model.config, "mask_ratio"):  # or a masked autoencoder would see a quarter of the image
            self.model.config.mask_ratio = 0.0
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        self.head: nn.Module = nn.Identity()

    def add_head(self, example: Tensor, num_outputs: int) -> None:
        """End in a new linear layer."""
        self.head = nn.Linear(probe(self, example).shape[1], num_outputs)

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.model(pixel_values=pixels, return_dict=True, **self._options)
        if (pooled := outputs.get("pooler_output")) is None:
            hidden = outputs.last_hidden_state
            pooled = hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))
        return self.head(pooled.flatten(1))
