"""Office-Home, from "Deep Hashing Network for Unsupervised Domain Adaptation" (Venkateswara et al., 2017)."""

import hashlib
import http.client
import logging
import socket
import sys
from pathlib import Path
from typing import Any

import torch

from datamodules.archives import unpack
from datamodules.errors import DataError, some
from datamodules.images.files import Listing
from datamodules.images.module import DomainFolderDataModule
from datamodules.locks import locked

_HOME = "https://www.hemanthdv.org/officeHomeDataset.html"
_ARCHIVE = "OfficeHomeDataset_10072016.zip"
_URL = (
    "https://drive.usercontent.google.com/download?id=0B81rNlvomiwed0V1YUxQdC1uOTg"
    "&resourcekey=0-2SNWq0CDAuWOBRRBL7ZZsw&export=download&confirm=t"
)
_DOMAINS = {"art": "Art", "clipart": "Clipart", "product": "Product", "realworld": "Real World"}
_IMAGES = 15_588


class OfficeHomeDataModule(DomainFolderDataModule):
    """Office-Home: 15,588 images of 65 classes in the domains Art, Clipart, Product and Real World.

    Args:
        root: The unpacked folder, the official zip, or a folder that holds the zip or is to receive it.
        image_size: Side of the square to which every image is resized.
        download: Fetch the zip (1.1 GB) into `root` if the data is not there.
        url: Where to fetch it.
        md5: The checksum that the download must have.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        image_size: int = 224,
        download: bool = False,
        url: str = _URL,
        md5: str = "b1c14819770c4448fd5b6d931031c91c",
        **kwargs: Any,
    ) -> None:
        super().__init__(root=root, image_size=image_size, **kwargs)
        self.download, self.url, self.md5 = download, url, md5

    def _folder(self) -> Path:
        if self.root is None or self.root.is_file():
            return super()._folder()
        unpacked, archive = self.root / Path(_ARCHIVE).stem, self.root / _ARCHIVE
        if unpacked.is_dir():
            return unpacked
        if any(self.root.glob("[Cc]lip[Aa]rt")) or any(self.root.glob("*/[Cc]lip[Aa]rt")):
            return self.root
        if not archive.exists():
            if not self.download:
                raise DataError(f"Office-Home is not in {self.root}. Get it from {_HOME}, or set `download` to true.")
            logging.getLogger(__name__).warning(
                "Office-Home is for non-commercial research and education only. Its terms are at %s", _HOME
            )
            _download(self.url, archive, self.md5)
        return unpack(archive, self.cache_dir)

    def _list(self) -> Listing:
        listing = super()._list()
        found = {name: "".join(filter(str.isalpha, name)).casefold() for name in dict.fromkeys(listing.domains)}
        if sorted(found.values()) != list(_DOMAINS):
            raise DataError(
                f"{self.root} has the domains {some(list(found))}, not Office-Home's four. Check the path, or use "
                "DomainFolderDataModule."
            )
        listing.domains = [_DOMAINS[found[name]] for name in listing.domains]
        if len(listing.paths) != _IMAGES:
            listing.problems.append(f"Office-Home has {_IMAGES:,} images, and this copy has {len(listing.paths):,}.")
        return listing


def _download(url: str, target: Path, md5: str) -> None:
    """Fetch a file unless another job just did. It appears only when whole and with the right checksum."""
    partial, usual_timeout = target.with_name(f".{target.name}.unchecked"), socket.getdefaulttimeout()
    remedy = "Download it in a browser and give its path as root, or set url to a mirror."
    try:
        socket.setdefaulttimeout(60)  # torch sets none, and would wait for ever on a stalled server
        with locked(target.with_name(f".{target.name}.lock")):
            if target not in target.parent.iterdir():  # NFS may remember that it did not exist
                torch.hub.download_url_to_file(url, str(partial), progress=sys.stderr.isatty())
                with partial.open("rb") as file:
                    found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
                if found != md5.lower():
                    partial.unlink()
                    raise ValueError(f"the file has the MD5 {found}, not {md5}")
                partial.rename(target)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(f"Cannot download {url} to {target} ({error}). {remedy}") from error
    finally:
        socket.setdefaulttimeout(usual_timeout)
