"""A frozen encoder's features, computed once for each different text and kept in the cache.

They are stored by text, in parts. So another split, fold or file reuses them, and an interrupted job goes on.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from datamodules.errors import progress_bar
from datamodules.samples import fingerprints
from datamodules.storage import build_once, digest, has_sizes, write_chunks
from datamodules.tables.texts import Texts

_TEXTS_PER_PART, _TEXTS_PER_CALL = 2048, 256


class Embedder(NamedTuple):
    """A function from texts to (texts, width), and a fingerprint of all that its values depend on."""

    embed: Callable[[Sequence[str]], torch.Tensor]
    width: int
    identity: str


def _is_whole(part: Path, width: int) -> bool:
    """A part is named after its number of texts."""
    count = int(part.name.rpartition("-")[2])
    return has_sizes(part, {"keys": 8 * count, "features": 4 * width * count})


def cached_embeddings(columns: Texts, embedder: Embedder, cache: Path) -> list[np.ndarray]:
    """For each column, the features of its different texts."""
    every = [text for column in columns.values() for text in column.texts]
    keys, first, places = np.unique(fingerprints(every), return_index=True, return_inverse=True)
    texts, folder, width = [every[i] for i in first], cache / f"texts_{digest(embedder.identity)}", embedder.width
    features, found = np.empty((len(keys), width), np.float32), np.zeros(len(keys), bool)

    def take(part: Path) -> None:
        stored = np.fromfile(part / "keys", np.int64)
        rows = np.searchsorted(keys, stored).clip(max=len(keys) - 1)
        if (wanted := keys[rows] == stored).any():
            values = np.memmap(part / "features", np.float32, "r", shape=(len(stored), width))
            features[rows[wanted]], found[rows[wanted]] = values[wanted], True

    def build(rows: np.ndarray, part: Path) -> None:
        chunks = []
        for start in range(0, len(rows), _TEXTS_PER_CALL):
            chunks.append(embedder.embed([texts[i] for i in rows[start : start + _TEXTS_PER_CALL]]).float().numpy())
            bar.update(len(chunks[-1]))
        write_chunks(part / "features", (chunk.tobytes() for chunk in chunks))
        write_chunks(part / "keys", [keys[rows].tobytes()])

    is_whole = functools.partial(_is_whole, width=width)
    for part in filter(is_whole, sorted(folder.glob("*-*[0-9]"))):
        take(part)
    # The longest come first, so that a lack of memory shows at once, and the time left is never underestimated.
    missing = np.array(sorted(np.flatnonzero(~found), key=lambda i: -len(texts[i])), dtype=np.int64)
    with progress_bar("Computing features", " texts", total=len(missing)) as bar:
        for start in range(0, len(missing), _TEXTS_PER_PART):
            rows = missing[start : start + _TEXTS_PER_PART]
            entry = folder / f"{digest(keys[rows].tolist())}-{len(rows)}"
            take(build_once(entry, len(rows) * (4 * width + 8), functools.partial(build, rows), is_whole))
    ends = np.cumsum([len(column.texts) for column in columns.values()])
    return [features[own] for own in np.split(places, ends[:-1])]
