"""Image trees of any size, made from a folder of photographs."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 8


def photographs(folder: Path, side: int | None = None, most: int | None = None) -> list[bytes]:
    """The JPEG files below a folder, as they are or resized."""
    files = [path.read_bytes() for path in sorted(folder.rglob("*.jpg"))[:most]]
    if not files:
        raise SystemExit(f"There are no .jpg files under {folder}.")
    for i, contents in enumerate(files if side else []):
        Image.open(io.BytesIO(contents)).resize((side, side)).save(resized := io.BytesIO(), "JPEG", quality=90)
        files[i] = resized.getvalue()
    return files


def invent_photographs(folder: Path, count: int = 16) -> Path:
    """Smooth random JPEGs of 1,000 px and about 70 KB, for a machine that has no photographs."""
    folder.mkdir(parents=True)
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (count, 24, 24, 3), dtype=np.uint8)):
        Image.fromarray(pixels).resize((1000, 1000), Image.Resampling.BICUBIC).save(folder / f"{i}.jpg")
    return folder


def make_tree(root: Path, files: Sequence[bytes], count: int, domains: int = 4) -> Path:
    """Deal `count` distinct files into equal domains, unless that has been done."""
    if not root.exists():
        partial = root.with_suffix(".partial")
        for i, contents in zip(range(count), itertools.cycle(files)):
            folder = partial / f"domain_{i % domains}" / f"class_{i // domains % CLASSES}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{i}.jpg").write_bytes(contents + str(i).encode())  # decoders ignore what follows the image
        partial.rename(root)
    return root
