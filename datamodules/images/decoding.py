"""Decode an image of any common kind to 8-bit RGB of one size."""

import errno
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from datamodules.errors import DataError, progress_bar
from datamodules.samples import fingerprints

MAX_PIXELS = 100_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_LASTING = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)
_CHUNK = 64  # images per thread


class Decoded(NamedTuple):
    """An image's pixels and its file's fingerprint, or black and the reason why it cannot be read."""

    pixels: bytes
    content: int
    failure: str | None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float32) * (255 if image.mode == "F" else 1 / 257)
        if not (values.min() >= 0 and values.max() < 255.5):
            raise ValueError("its values lie outside 16 bits, or outside 0 to 1 for floats")
        image = Image.fromarray(np.rint(values).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_image(path: str | Path, size: int) -> Decoded:
    """Decode a file, turn it upright, put it on white, and squash it to `size` x `size`."""
    try:
        raw = Path(path).read_bytes()
        image: Image.Image = Image.open(io.BytesIO(raw), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (size, size))  # JPEGs decode several times faster at a reduced scale
        ImageOps.exif_transpose(image, in_place=True)
        pixels = _to_rgb(image).resize((size, size), Image.Resampling.BILINEAR).tobytes()
        return Decoded(pixels, int(fingerprints([raw])[0]), None)
    except Image.DecompressionBombError:
        failure = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    except Image.UnidentifiedImageError:
        failure = "not an image"
    except Exception as error:  # damaged files raise many types
        if getattr(error, "errno", None) not in (None, *_LASTING):  # so that a passing fault is never cached
            raise DataError(f"Reading {path} failed ({error}). Try again.") from error
        failure = getattr(error, "strerror", None) or str(error)
    return Decoded(bytes(3 * size * size), 0, failure)


def decode_images(paths: Sequence[str | Path], size: int) -> Iterator[Decoded]:
    """Decode in order, on all cores, holding only one chunk in memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, 16)
    progress = progress_bar("Decoding images", " images", total=len(paths))
    with ThreadPoolExecutor(threads) as pool, progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # odd metadata, and sizes below our own limit
        for start in range(0, len(paths), _CHUNK * threads):
            chunk = paths[start : start + _CHUNK * threads]
            yield from pool.map(decode_image, chunk, [size] * len(chunk))
            progress.update(len(chunk))


def unreadable_error(failures: dict[str, str], remedy: str) -> DataError:
    """One error that lists every unreadable file."""
    listed = "".join(f"\n  {path}: {reason}" for path, reason in failures.items())
    return DataError(f"{len(failures)} of the images cannot be read. Mend or remove them, or {remedy}.{listed}")


def to_floats(images: torch.Tensor) -> torch.Tensor:
    """Turn (images, height, width, 3) bytes into (images, 3, height, width) floats in [0, 1], channels-last."""
    return images.permute(0, 3, 1, 2).float().div_(255)
