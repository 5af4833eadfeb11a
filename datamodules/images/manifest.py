"""Images named in a CSV manifest, or in published list files, and cells with several labels such as `dog;animal`."""

import posixpath
import re
from pathlib import Path, PurePosixPath

import numpy as np

from datamodules.errors import DataError, some
from datamodules.images.files import Listing
from datamodules.names import MISSING, index_names, name_key
from datamodules.readers import TODAY, WESTERN, Reader
from datamodules.samples import STAGE_NAMES
from datamodules.tables.sources import read_table
from datamodules.tables.text import read_text

_COLUMNS = ("path", "domain", "label", "split", "group")
_LIST_NAME = re.compile(rf"(.+)[_-]({'|'.join(STAGE_NAMES)})\.txt", re.IGNORECASE)


def read_manifest(manifest: Path, root: Path, several_labels: bool, reader: Reader = TODAY) -> Listing:
    """Read a CSV with the columns path, domain, label and optionally split and group, or a folder of list files."""
    listing = _read_lists(manifest, root) if manifest.is_dir() else _read_csv(manifest, root, several_labels, reader)
    folders = {folder: _respell(root, folder) for folder in set(map(posixpath.dirname, listing.paths))}
    listing.paths = [posixpath.join(folders[folder], name) for folder, name in map(posixpath.split, listing.paths)]
    if not any((root / path).exists() for path in listing.paths):
        raise DataError(
            f"None of the images in {manifest} exist (the first is {root / listing.paths[0]}). Set root to the "
            "folder where their paths start."
        )
    return listing


def _respell(root: Path, folder: str) -> str:
    """Find a folder that the disk spells in another case, or with a space for an underscore."""
    found = Path()
    for name in PurePosixPath(folder).parts:
        if (root / found).is_dir() and not (root / found / name).exists():
            alike = [entry.name for entry in (root / found).iterdir() if name_key(entry.name) == name_key(name)]
            name = alike[0] if len(alike) == 1 else name
        found /= name
    return found.as_posix() if folder else ""


def _read_csv(manifest: Path, root: Path, several_labels: bool, reader: Reader) -> Listing:
    table = read_table(manifest, ["path", "domain", "label"], reader=reader)
    paths = [PurePosixPath(path.replace("\\", "/")).as_posix() for path in table.text("path")]
    first: dict[str, int] = {}
    for row, path in enumerate(paths):
        if first.setdefault(path, row) != row:
            raise table.error(row, f"{path!r} is already on line {table.lines[first[path]]}. Remove one of the two.")
    listing = Listing(root, paths, table.text("domain"), table.text("label", allow_empty=several_labels))
    listing.problems += table.notes
    if "split" in table:
        listing.splits = table.stages("split")
    if "group" in table:
        listing.groups = ["" if cell.casefold() in MISSING else cell for cell in table.text("group", allow_empty=True)]
    if others := [name for name in table.columns if name.casefold() not in _COLUMNS]:
        listing.problems.append(f"The manifest's columns {others} are not used; only split and group are optional.")
    return listing


def _read_lists(folder: Path, root: Path) -> Listing:
    """Read files named DOMAIN_SPLIT.txt, of lines with a path and perhaps a number. The path's folder is the class."""
    listing, splits = Listing(root, [], [], []), []
    for file in sorted(folder.iterdir()):
        if file.name.startswith(".") or not (named := _LIST_NAME.fullmatch(file.name)):
            continue
        for number, line in enumerate(read_text(file, WESTERN).splitlines(), 1):
            if text := re.sub(r"[\s,;]+[0-9]+$", "", line.strip()):
                path = PurePosixPath(text.replace("\\", "/"))
                if not path.parent.name:
                    raise DataError(f"{file}, line {number}: {text!r} has no class folder. Write class/image paths.")
                listing.paths.append(path.as_posix())
                listing.domains.append(named[1])
                listing.labels.append(path.parent.name)
                splits.append(STAGE_NAMES[named[2].casefold()])
    if not listing.paths:
        raise DataError(f"{folder} has no lists named like Art_train.txt. Give such a folder, or a CSV manifest.")
    listing.splits = splits
    return listing


def label_sets(cells: list[str], separator: str) -> tuple[list[str], np.ndarray]:
    """The labels' names, and a row of 0 and 1 for each cell."""
    found = [(row, label) for row, cell in enumerate(cells) for label in cell.split(separator) if label.strip()]
    names, columns = index_names([label.strip() for _, label in found])
    targets = np.zeros((len(cells), len(names)), dtype=np.float32)
    targets[[row for row, _ in found], columns] = 1
    return names, targets


def note_on_separators(classes: list[str]) -> list[str]:
    """A note if some classes look like lists of labels. A comma counts only beside the name of another class."""
    keys = set(map(name_key, classes))
    lists = [
        name
        for name in classes
        if re.search("[;|]", name) or ("," in name and keys.intersection(map(name_key, name.split(","))))
    ]
    if not lists:
        return []
    return [f"{some(lists, 3)} is taken as one class. If an image can have several labels, set `label_separator`."]
