"""Read new inputs for prediction, as the training inputs were read."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from datamodules.errors import DataError
from datamodules.images.decoding import decode_images, to_floats, unreadable_error
from datamodules.images.files import find_images
from datamodules.samples import Chunks as Chunks
from datamodules.tables.unlabelled import read_rows

_IMAGES_PER_CHUNK = 64
_LUMA = (0.299, 0.587, 0.114)


def read_inputs(source: Path | pd.DataFrame, spec: dict[str, Any], options: dict[str, Any]) -> Chunks:
    """Read an image, a folder of images or a table, given the training data's spec and predict's options."""
    if isinstance(source, Path) and not source.exists():
        raise DataError(f"{source} does not exist. Check --inputs.")
    if spec.get("input_kind") == "image":
        if isinstance(source, pd.DataFrame):
            raise DataError("This model was trained on images, not on a table. Give an image or a folder of images.")
        return _read_images(source, spec["input_shape"], options.get("skip_unreadable", False))
    if spec.get("input_kind") == "table":
        return read_rows(source, spec, options)
    raise DataError("This model was trained on tensors, not on image files or a table. Predict from Python.")


def _read_images(path: Path, shape: list[int], skip_unreadable: bool) -> Chunks:
    """Read an image, or all images below a folder, as the training images were read."""
    names, problems = find_images(path) if path.is_dir() else ([()], [])
    paths = [str(path.joinpath(*name)) for name in names]
    decoded = zip(paths, decode_images(paths, shape[-1]), strict=True)
    failures: dict[str, str] = {}
    while chunk := list(itertools.islice(decoded, _IMAGES_PER_CHUNK)):
        failures |= {name: image.failure for name, image in chunk if image.failure is not None}
        if good := {name: image.pixels for name, image in chunk if image.failure is None}:
            pixels = np.frombuffer(b"".join(good.values()), np.uint8).reshape(-1, *shape[1:], 3)
            images = to_floats(torch.tensor(pixels))
            if shape[0] == 1:
                images = torch.einsum("nchw,c->nhw", images, torch.tensor(_LUMA))[:, None]
            yield list(good), None, images
    if failures and not skip_unreadable:
        raise unreadable_error(failures, "add --skip_unreadable")
    for problem in problems + [f"Skipped {name}: {reason}." for name, reason in failures.items()]:
        logging.getLogger(__name__).warning(problem)
