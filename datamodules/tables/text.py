"""From a file, compressed or not, to its text."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import pyarrow as pa

from datamodules.archives import allowed_size, check_growth, open_zip
from datamodules.errors import DataError, some
from datamodules.readers import UNICODE

MAX_BYTES = 2**30
Encoding = str | Sequence[str] | None
"""A text encoding, or the ones that a file may have. By default Unicode."""


def files_in_zip(archive: zipfile.ZipFile) -> list[str]:
    """The names of an archive's files, without the hidden ones."""
    return [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]


def _only_file_in(path: Path) -> Any:
    with open_zip(path) as archive:
        if len(names := files_in_zip(archive)) != 1:
            raise DataError(f"{path} holds {len(names)} files ({some(names, 3)}). Unpack it, and give the folder.")
        return archive.open(names[0])


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(str(path), compression="zstd"),
    ".zip": _only_file_in,
}


def plain_name(path: Path) -> Path:
    """A file's name without the ending of its compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name)


def check_size(path: Path, size: int) -> None:
    """Refuse a table that holds more bytes than the limit."""
    if size > MAX_BYTES:
        raise DataError(f"{path} holds over 1 GiB, which is the limit. Load it yourself, and pass a DataFrame.")


def read_bytes(path: Path) -> bytes:
    """A file's contents, unpacked if its name says that they are compressed."""
    if not path.is_file():
        raise DataError(f"{path} is not a file. Check the path.")
    check_size(path, path.stat().st_size)
    if (unpack := COMPRESSIONS.get(path.suffix.lower())) is None:
        return path.read_bytes()
    try:
        with unpack(path) as file:
            raw = file.read(min(MAX_BYTES, allowed_size(path)) + 1)
    except PermissionError:
        raise
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be unpacked ({error}). Get it again, or correct its name.") from error
    check_growth(path, len(raw))
    check_size(path, len(raw))
    return raw


def read_text(path: Path, encoding: Encoding = None) -> str:
    """Read a text file."""
    raw = read_bytes(path)
    if isinstance(encoding, str):
        try:
            text = raw.decode(encoding)
        except (UnicodeError, LookupError) as error:
            raise DataError(f"{path} is not text in {encoding}. Correct `encoding`, or leave it out.") from error
    else:
        # Tables are no prose. Judged by how much they look like it, valid UTF-8 with a euro sign is turned down.
        among = list(encoding or UNICODE)
        match = charset_normalizer.from_bytes(
            raw, steps=1, chunk_size=1, threshold=1e9, cp_isolation=among, preemptive_behaviour=False
        ).best()
        text = "\0" if match is None else str(match)
    if "\0" in text:
        line = re.split("[\0\ufffd]", raw.decode(errors="replace"), maxsplit=1)[0].count("\n") + 1
        raise DataError(
            f"{path}, line {line}: this is not UTF-8. Save it as CSV in UTF-8, or set `encoding`, such as cp1252 for "
            "a file from Windows in a Western language."
        )
    return text.removeprefix("\ufeff").removesuffix("\x1a")
