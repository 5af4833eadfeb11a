"""Unpack a zip file safely."""

import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from datamodules.errors import DataError
from datamodules.storage import build_once, digest


def unpack(archive: Path, cache_dir: Path) -> Path:
    """Unpack a zip file into the cache, once, and return the folder."""
    status = archive.stat()
    entry = cache_dir / f"zip_{digest(str(archive))}-{digest((status.st_size, status.st_mtime_ns))}"
    if entry.is_dir():
        return entry
    try:
        with zipfile.ZipFile(archive) as contents:
            for name in contents.namelist():
                path = PureWindowsPath(name)  # which takes both kinds of slash
                if path.anchor or ".." in path.parts:
                    raise DataError(f"{archive} has the entry {name!r}, which leaves its folder. Get a clean copy.")
            return build_once(entry, sum(member.file_size for member in contents.infolist()), contents.extractall)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{archive} is not a readable zip file ({error}). Give a whole zip or a folder.") from error
