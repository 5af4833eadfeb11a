"""Read new inputs for prediction, as the training inputs were read."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.columns import encode_table
from datamodules.delimited import read_table
from datamodules.errors import DataError
from datamodules.image_decoding import decode_images, unreadable_error
from datamodules.image_files import find_images
from datamodules.images import to_floats

Chunks = Iterator[tuple[list[str], list[str] | None, torch.Tensor]]
"""The inputs' names, their domains if the source states them, and their values."""
_ROWS = 64
_LUMA = (0.299, 0.587, 0.114)
_log = logging.getLogger(__name__)


def read_inputs(path: Path, spec: dict[str, Any], options: dict[str, Any]) -> Chunks:
    """Read an image, a folder of images or a table, given the training data's spec and predict's options."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Check --inputs.")
    if spec.get("input_kind") == "image":
        return _images(path, spec["input_shape"], options.get("skip_unreadable", False))
    if spec.get("input_kind") == "table":
        return _rows(path, spec, options)
    raise DataError("This model was trained on tensors, not on image files or a table. Predict from Python.")


def _images(path: Path, shape: list[int], skip_unreadable: bool) -> Chunks:
    names, problems = find_images(path) if path.is_dir() else ([()], [])
    paths = [str(path.joinpath(*name)) for name in names]
    decoded = zip(paths, decode_images(paths, shape[-1]), strict=True)
    failures: dict[str, str] = {}
    while chunk := list(itertools.islice(decoded, _ROWS)):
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
        _log.warning(problem)


def _rows(path: Path, spec: dict[str, Any], options: dict[str, Any]) -> Chunks:
    table = read_table(path, [column["name"] for column in spec["columns"]], options.get("encoding"))
    table.usual_decimal = spec["decimal"]
    values = torch.from_numpy(encode_table(table, spec["columns"], options.get("decimal")))
    domains = table.text(spec["domain_column"], allow_empty=True) if spec["domain_column"] in table else None
    for start in range(0, len(values), 16 * _ROWS):
        rows = slice(start, start + 16 * _ROWS)
        yield [str(row + 1) for row in range(len(values))[rows]], domains and domains[rows], values[rows]
