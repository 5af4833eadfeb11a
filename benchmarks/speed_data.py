"""Image trees of any size, made from a folder of photographs."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path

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
