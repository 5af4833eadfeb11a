"""The checkpoint format: Lightning's, plus one entry of builtins and tensors under `KEY`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cross_learning.errors import UsageError, require

KEY = "cross_learning"
FORMAT = 1


def header(checkpoint: object, source: object = "The checkpoint") -> dict[str, Any]:
    """Return our entry of a checkpoint, refusing foreign files and newer formats."""
    entry = checkpoint.get(KEY) if isinstance(checkpoint, Mapping) else None
    if not isinstance(entry, dict) or "format" not in entry:
        raise UsageError(f"{source} was not written by cross-learning. Give a .ckpt file from one of its runs.")
    require(
        entry["format"] <= FORMAT,
        f"{source} has format {entry['format']}, and this version reads up to {FORMAT}. Upgrade cross-learning.",
    )
    return entry


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Load and check a checkpoint, without unpickling any object."""
    require(Path(path).is_file(), f"There is no checkpoint at {path}. Look in the run's checkpoints folder.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # torch reports damage with half a dozen error types
        raise UsageError(f"{path} is truncated or is not a checkpoint. Copy it again or use another.") from error
    header(checkpoint, path)
    return checkpoint
