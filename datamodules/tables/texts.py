"""Columns of free text: how they are read, and how they are served beside the other features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datamodules.tables.table import Distinct, Table

Texts = Mapping[str, Distinct]
"""By heading."""
_MOST_BYTES = 2**17  # of one text, which is some 30,000 tokens
_PROSE_WORDS, _PROSE_CHARACTERS = 4, 12


def read_texts(table: Table, names: Sequence[str]) -> dict[str, Distinct]:
    """Read text columns as they were typed, but for the kind of line break. A missing cell is an empty text."""
    found = {}
    for name in names:
        heading, (texts, codes) = table.heading(name), table.distinct(name)
        found[heading] = Distinct([text.replace("\r\n", "\n").replace("\r", "\n") for text in texts], codes)
        if "" in texts:
            count = int((codes == texts.index("")).sum())
            table.notes.append(f"{heading!r} is empty in {count:,} of the rows, which are read as an empty text.")
    return found


def looks_like_prose(texts: Sequence[str]) -> bool:
    """Whether a column's different cells are mostly several words, or a long run of a script that has no spaces."""
    sample = texts[:: max(1, len(texts) // 1000)]
    long = (
        len(text.split()) >= _PROSE_WORDS or sum(character >= "\u0e00" for character in text) >= _PROSE_CHARACTERS
        for text in sample
    )
    return 2 * sum(long) > len(sample)


def describe_text(heading: str, column: Distinct) -> dict[str, Any]:
    """What `inspect` shows."""
    words = np.array([len(text.split()) for text in column.texts])[column.codes]
    found = {"name": heading, "kind": "text", "missing": int((words == 0).sum())}
    return found | {"words": [int(words.min()), int(np.median(words)), int(words.max())]}


class TextRows:
    """Gives some rows' "features", and their "text": UTF-8 of shape (rows, columns, bytes), padded with zeros.

    With `embeddings`, an array for each column's different texts, it gives "embeddings" in place of the text.
    """

    def __init__(self, features: np.ndarray, texts: Texts, embeddings: Sequence[np.ndarray] | None = None) -> None:
        self.features, self.columns, self.embeddings = features, list(texts.values()), embeddings

    def __getitem__(self, rows: np.ndarray) -> dict[str, torch.Tensor]:
        return {"features": torch.from_numpy(self.features[rows])} | self.text_of(rows)

    def text_of(self, rows: np.ndarray | slice) -> dict[str, torch.Tensor]:
        """All but the features."""
        if self.embeddings is not None:
            parts = [own[column.codes[rows]] for own, column in zip(self.embeddings, self.columns, strict=True)]
            return {"embeddings": torch.from_numpy(np.stack(parts, 1))}
        cells = np.array([[c.texts[i].encode()[:_MOST_BYTES] for i in c.codes[rows]] for c in self.columns], bytes)
        return {"text": torch.from_numpy(np.ascontiguousarray(cells.T)[..., None].view(np.uint8))}
