"""Download a zip file, and unpack it safely."""

import hashlib
import http.client
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from datamodules.errors import DataError
from datamodules.progress import progress_bar
from datamodules.storage import build_once, digest, write_chunks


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


def download(url: str, target: Path, md5: str) -> None:
    """Fetch a file unless it is there. It appears only when whole and with the right checksum."""
    partial, checksum = target.with_name(f"{target.name}.partial"), hashlib.md5(usedforsecurity=False)

    def chunks(response: http.client.HTTPResponse) -> Iterator[bytes]:
        total = int(response.headers.get("Content-Length") or 0) or None
        with progress_bar(target.name, "B", total=total, unit_scale=True) as progress:
            while chunk := response.read(2**20):
                checksum.update(chunk)
                progress.update(len(chunk))
                yield chunk

    remedy = "Download it in a browser and give its path as root, or set url to a mirror."
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if target.exists():
                return
            try:
                with urllib.request.urlopen(url, timeout=60) as response:
                    write_chunks(partial, chunks(response))
                if checksum.hexdigest() != md5.lower():
                    raise DataError(f"{url} gave a file with MD5 {checksum.hexdigest()}, not {md5}. {remedy}")
                partial.rename(target)
            finally:
                partial.unlink(missing_ok=True)
    except DataError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(f"Cannot download {url} to {target} ({error}). {remedy}") from error
