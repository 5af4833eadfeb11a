"""Open and unpack a zip file safely."""

import os
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from datamodules.errors import DataError
from datamodules.storage import build_once, digest, has_sizes

MAX_GROWTH = 200
MAX_ENTRIES = 2_000_000
MAX_DEPTH = 32
_ALWAYS_ALLOWED = 2**26  # a small file may compress very well, and does no harm
_TRAILER_BYTES = 2**16 + 128  # the longest comment, and the records before it


def allowed_size(archive: Path) -> int:
    """How many bytes a compressed file may unpack to."""
    return max(MAX_GROWTH * archive.stat().st_size, _ALWAYS_ALLOWED)


def check_growth(archive: Path, unpacked: int) -> None:
    """Refuse a compressed file that grows past the limit."""
    if unpacked > allowed_size(archive):
        raise DataError(
            f"{archive} unpacks to over {MAX_GROWTH} times its size, which is the limit. If you trust it, unpack it "
            "yourself."
        )


def _stated_entries(archive: Path) -> int:
    """The count in a zip64 trailer, or 0. zipfile tells it only after listing every entry, which takes long."""
    with archive.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TRAILER_BYTES, 0))
        trailer = file.read()
    record = trailer[: trailer.rfind(b"PK\5\6")][-76:]  # the 56 bytes of the zip64 record, and 20 that locate it
    return int.from_bytes(record[32:40], "little") if record.startswith(b"PK\6\6") else 0


def open_zip(archive: Path) -> zipfile.ZipFile:
    """Open a zip file that is within the limits."""
    if _stated_entries(archive) > MAX_ENTRIES:
        raise DataError(f"{archive} has over {MAX_ENTRIES:,} entries, which is the limit. Unpack it yourself.")
    contents = zipfile.ZipFile(archive)
    try:
        check_growth(archive, sum(member.file_size for member in contents.infolist()))
    except DataError:
        contents.close()
        raise
    return contents


def unpack(archive: Path, cache_dir: Path) -> Path:
    """Unpack a zip file into the cache, once, and return the folder."""
    status = archive.stat()
    entry = cache_dir / f"zip_{digest(str(archive))}-{digest((status.st_size, status.st_mtime_ns))}"
    try:
        with open_zip(archive) as contents:
            for name in contents.namelist():
                path = PureWindowsPath(name)  # which takes both kinds of slash
                if path.anchor or ".." in path.parts:
                    raise DataError(f"{archive} has the entry {name!r}, which leaves its folder. Get a clean copy.")
                if len(path.parts) > MAX_DEPTH:
                    raise DataError(f"{archive} nests over {MAX_DEPTH} folders deep, which is the limit. Flatten it.")
            sizes = {member.filename: member.file_size for member in contents.infolist() if not member.is_dir()}
            return build_once(entry, sum(sizes.values()), contents.extractall, lambda folder: has_sizes(folder, sizes))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{archive} is not a readable zip file ({error}). Give a whole zip or a folder.") from error
