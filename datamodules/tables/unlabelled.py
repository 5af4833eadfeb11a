"""Read a table's rows for prediction."""

import contextlib
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from datamodules.errors import progress_bar
from datamodules.readers import LATEST, reader_numbered, version_in
from datamodules.samples import Chunks
from datamodules.tables.columns import completed, encode_in_chunks
from datamodules.tables.describing import notes_on_foreign_columns, notes_on_unseen, notes_on_wild_cells
from datamodules.tables.features import read_feature
from datamodules.tables.header import NoHeader
from datamodules.tables.rules import Rules, as_texts
from datamodules.tables.sources import Source, read_table
from datamodules.tables.spellings import read_names
from datamodules.tables.table import Table
from datamodules.tables.texts import TextRows, read_texts

_ROWS_PER_CHUNK = 1024
_ROWS_WITH_TEXT = 64  # which may go through a transformer all at once


def _open(source: Source, names: Sequence[str], options: dict[str, Any], spec: dict[str, Any]) -> Table:
    domain, reader = spec.get("domain_column"), reader_numbered(version_in(spec) if spec else LATEST)
    with contextlib.suppress(NoHeader):  # the domain may be a DataFrame's index, which is read only if asked for
        if domain and hasattr(source, "index") and not isinstance(source, str):
            return read_table(source, [*names, domain])
    return read_table(source, names, options.get("encoding"), domain, reader)


def read_rows(source: Source, spec: dict[str, Any], options: dict[str, Any]) -> Chunks:
    """Read every row, encoded as the training rows were. Domains come in the model's spelling, and "" where missing.

    Notes are logged. For callers that hide the log, the option `warn` turns the gravest into warnings. The option
    `embeddings` is a function from the text columns to their features, which then stand in for the text.
    """
    encoding, domain = completed(spec["columns"]), spec["domain_column"]
    table = _open(source, [*(column["heading"] for column in encoding), *spec.get("text", ())], options, spec)
    missing = tuple(as_texts(options["missing"])) if options.get("missing") else None
    rules = Rules(missing=missing, decimal=options.get("decimal"), day_first=options.get("day_first"), row_by_row=True)
    table.rules, table.usual_decimal = rules.for_model(spec), spec["decimal"]
    features = {column["name"]: read_feature(table, column["name"], column["kind"], column) for column in encoding}
    texts, domains = read_texts(table, spec.get("text", ())), None
    if domain in table:
        found = read_names(table, domain, "name", spec["domains"])
        shown = [key and name for key, name in zip(found.keys, found.shown, strict=True)]
        domains = np.array(shown, object)[found.codes]
    for note in (*table.notes, *notes_on_wild_cells(table, features, encoding), *notes_on_unseen(features, encoding)):
        logging.getLogger(__name__).warning("%s", note)
    for note in notes_on_foreign_columns(features, encoding) if options.get("warn") else ():
        warnings.warn(note, stacklevel=5)
    size = _ROWS_WITH_TEXT if texts else _ROWS_PER_CHUNK
    text = TextRows(np.empty(0), texts, options["embeddings"](texts) if "embeddings" in options else None)
    with progress_bar("Reading texts", " rows", total=len(table), disable=not texts or "warn" in options) as bar:
        for i, values in enumerate(encode_in_chunks(features, encoding, len(table), size)):
            rows = slice(i * size, i * size + len(values))
            numbers = torch.from_numpy(values)
            inputs: Any = {"features": numbers} | text.text_of(rows) if texts else numbers
            stated = None if domains is None else domains[rows].tolist()
            yield [str(row + 1) for row in range(rows.start, rows.stop)], stated, inputs
            bar.update(len(values))


def read_columns(
    source: Source, names: Sequence[str], options: dict[str, Any], spec: dict[str, Any] | None = None
) -> list[list[str]]:
    """The cells of the named columns as they were typed, in the row order of `read_inputs`.

    With the model's `spec`, the header is found by its features too, and a file or sheet per domain is read as such.
    """
    features = [*(column["name"] for column in spec["columns"]), *spec.get("text", ())] if spec else []
    table = _open(source, [*names, *features], options, spec or {})
    return [table.text(name, allow_empty=True) for name in names]
