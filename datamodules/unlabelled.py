"""Read new inputs for prediction, as the training inputs were read."""

from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.errors import DataError
from datamodules.images.unlabelled import read_images
from datamodules.samples import Chunks as Chunks
from datamodules.tables.unlabelled import read_rows


def read_inputs(source: Path | pd.DataFrame, spec: dict[str, Any], options: dict[str, Any]) -> Chunks:
    """Read an image, a folder of images or a table, given the training data's spec and predict's options."""
    if isinstance(source, Path) and not source.exists():
        raise DataError(f"{source} does not exist. Check --inputs.")
    if spec.get("input_kind") == "image":
        if isinstance(source, pd.DataFrame):
            raise DataError("This model was trained on images, not on a table. Give an image or a folder of images.")
        return read_images(source, spec["input_shape"], options.get("skip_unreadable", False))
    if spec.get("input_kind") == "table":
        return read_rows(source, spec, options)
    raise DataError("This model was trained on tensors, not on image files or a table. Predict from Python.")
