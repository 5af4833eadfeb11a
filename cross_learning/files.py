"""Atomic writes: if the process is killed or the disk is full, the earlier file stays intact."""

import codecs
import contextlib
import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,'\u2019 \u00a0\u202f]*([eE][-+]?\d+)?%?\s*")


@contextlib.contextmanager
def replacing(path: Path, shared: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete and on the disk.

    Where several processes may write `path` at once, it is `shared`, and each gets its own temporary file. Otherwise
    the name is fixed, so that what a killed writer left is overwritten.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex() if shared else 0}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text."""
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write rows in UTF-8. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    with replacing(path) as file:
        text = codecs.getwriter("utf-8")(file, "backslashreplace")
        csv.writer(text).writerows([_escape_formula(cell) for cell in row] for row in rows)


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    return f"'{cell}" if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@")) else cell
