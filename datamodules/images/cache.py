"""Images decoded once into a memory-mapped file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from datamodules.images.decoding import decode_images
from datamodules.storage import ArrayFile, build_once, digest, has_sizes, write_chunks

_VERSION = 1  # raise it when decoding gives other pixels


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - Path objects would double a warm start's time
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_mode


def _failures(entry: Path) -> dict[int, str]:
    return {int(i): reason for i, reason in json.loads((entry / "failures.json").read_bytes()).items()}


def cached_images(source: object, paths: list[str], size: int, cache: Path) -> tuple[ArrayFile, np.ndarray, dict]:
    """Return the files' pixels as (images, size, size, 3) bytes, their fingerprints, and why any are unreadable.

    They are decoded again if any name, size or time has changed since `source` was last read.
    """

    def build(folder: Path) -> None:
        contents, failures = [], {}

        def pixels() -> Iterator[bytes]:
            for i, image in enumerate(decode_images(paths, size)):
                contents.append(image.content)
                if image.failure is not None:
                    failures[i] = image.failure
                yield image.pixels

        write_chunks(folder / "pixels", pixels())
        write_chunks(folder / "contents", [np.array(contents, dtype=np.int64).tobytes()])
        write_chunks(folder / "failures.json", [json.dumps(failures).encode()])

    def is_whole(entry: Path) -> bool:
        try:
            _failures(entry)
        except (OSError, ValueError, AttributeError):
            return False
        return has_sizes(entry, sizes)

    sizes = {"pixels": len(paths) * 3 * size * size, "contents": len(paths) * 8}
    name = f"images_{digest((source, size))}-{digest((_VERSION, paths, [_stamp(path) for path in paths]))}"
    entry = build_once(cache / name, sum(sizes.values()), build, is_whole)
    images = ArrayFile(entry / "pixels", np.uint8, (len(paths), size, size, 3))
    return images, np.fromfile(entry / "contents", np.int64, len(paths)), _failures(entry)
