"""Cache entries that are built once, under a lock, and appear whole or not at all."""

import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.locks import locked


def default_cache_dir() -> Path:
    """The cache's place when `cache_dir` is not given."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cross-learning"


def digest(value: object) -> str:
    """A short name for a value made of builtins."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def build_once(
    entry: Path, size: int, build: Callable[[Path], None], is_whole: Callable[[Path], bool] = lambda entry: True
) -> Path:
    """Have `build` fill a folder of about `size` bytes, unless it exists and `is_whole`.

    Ranks and jobs that start together wait for one builder. The lock of a builder that dies is freed, and the next one
    clears what it left. An entry named `FAMILY-VERSION` replaces the other versions of its family.
    """
    if entry.is_dir() and is_whole(entry):
        return entry
    family = entry.name.rpartition("-")[0]
    partial = entry.with_name(f"{family}.partial")
    try:
        with locked(entry.with_name(f"{family}.lock")):
            # NFS remembers that the look-up above failed, and forgets it when the folder is listed.
            if entry in entry.parent.iterdir() and is_whole(entry):
                return entry
            shutil.rmtree(partial, ignore_errors=True)
            if size > (free := shutil.disk_usage(entry.parent).free):
                raise DataError(
                    f"The cache needs {size / 1e6:,.0f} MB in {entry.parent}, and {free / 1e6:,.0f} MB are free. "
                    "Make room, or set cache_dir to a larger disk."
                )
            partial.mkdir()
            try:
                build(partial)
                _put_in_place(partial, entry, is_whole)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            for old in set(entry.parent.glob(f"{family}-*")) - {entry}:
                shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise DataError(
            f"Cannot write the cache in {entry.parent} ({error.strerror or error}). Set cache_dir to a writable "
            "folder with room."
        ) from error
    return entry


def _put_in_place(built: Path, entry: Path, is_whole: Callable[[Path], bool]) -> None:
    """Replace a damaged entry, and keep a whole one that another node made unseen, since it may be in use."""
    try:
        built.rename(entry)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if not is_whole(entry):
            shutil.rmtree(entry)
            built.rename(entry)


def has_sizes(folder: Path, sizes: Mapping[str, int]) -> bool:
    """Whether none of these files in a folder is missing or cut short."""
    try:
        return all((folder / name).stat().st_size >= size for name, size in sizes.items())
    except OSError:
        return False


def write_chunks(path: Path, chunks: Iterable[bytes]) -> None:
    """Write a file through to the disk. Unlike a writable memory map, this reports a full disk as an error."""
    with path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


class ArrayFile:
    """A raw array on disk, or some `rows` of it, memory-mapped. It is pickled as its path, not its contents."""

    def __init__(self, path: Path, dtype: type, shape: tuple[int, ...], rows: np.ndarray | None = None) -> None:
        self.nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if not path.is_file() or path.stat().st_size != self.nbytes:
            raise DataError(f"The cache entry {path.parent} is damaged. Delete that folder and it will be rebuilt.")
        self.path, self.shape = path, shape if rows is None else (len(rows), *shape[1:])
        self._array: np.ndarray = np.asarray(np.memmap(path, dtype, "r", shape=shape))
        self._rows = rows

    def only(self, rows: np.ndarray) -> "ArrayFile":
        """The same file with all other rows left out."""
        return ArrayFile(self.path, self._array.dtype.type, self._array.shape, rows)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self._array[rows if self._rows is None else self._rows[rows]]

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayFile, (self.path, self._array.dtype.type, self._array.shape, self._rows)
