"""Find the images in a domain/class/image tree, and pass over what operating systems leave there."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.errors import DataError, some
from datamodules.samples import STAGE_NAMES

EXTENSIONS = frozenset(["jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm"])
_UNSUPPORTED = frozenset(["heic", "heif", "avif", "svg", "dcm", "dng", "cr2", "nef", "psd"])
_CLUTTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"})
Names = tuple[str, ...]  # a path, as the names of its folders and its file


@dataclass
class Listing:
    """Images with their domain and class names. Paths are relative to `root`, or absolute."""

    root: Path
    paths: list[str]
    domains: list[str]
    labels: list[str]
    splits: list[int] | None = None
    groups: list[str] | None = None
    problems: list[str] = field(default_factory=list)


def _walk(folder: str, parts: Names, above: frozenset[str], unsupported: list[str]) -> Iterator[Names]:
    if (real := os.path.realpath(folder)) in above:
        return  # a link back to a folder that is being walked
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise DataError(f"Cannot list {folder} ({error.strerror}). Check its permissions.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        extension = entry.name.rpartition(".")[2].lower()
        if entry.is_dir():
            yield from _walk(entry.path, (*parts, entry.name), above | {real}, unsupported)
        elif extension in EXTENSIONS:
            yield (*parts, entry.name)
        elif extension in _UNSUPPORTED:
            unsupported.append(entry.path)
        elif entry.is_symlink() and not Path(entry.path).exists() and "." not in entry.name:
            raise DataError(f"{entry.path} is a link to a folder that is not there. Mend or remove it.")


def find_images(root: Path) -> tuple[list[Names], list[str]]:
    """Return the sorted paths of all images below a folder, and any problems."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Check the path.")
    unsupported: list[str] = []
    found = sorted(_walk(str(root), (), frozenset(), unsupported))
    problems = [f"Left out for their format (convert them to JPEG or PNG): {some(unsupported, 3)}."] * bool(unsupported)
    if not found:
        raise DataError(" ".join([f"There are no images under {root}.", *(problems or ["Check the path."])]))
    return found, problems


def _wrapper(paths: list[Names], level: int, depth: int) -> str | None:
    """The only folder at `level` that could hold a tree `depth` names deep, if it holds such trees one level down."""
    inside = [path for path in paths if len(path) >= level + depth]
    folders = {path[level] for path in inside}
    deeper = sum(len(path) > level + depth for path in inside)
    return folders.pop() if len(folders) == 1 and 2 * deeper > len(inside) else None


def list_tree(root: Path) -> Listing:
    """List a tree. Folders that only wrap the domains, or a domain's classes, are looked through."""
    found, problems = find_images(root)
    level, inside = 0, found
    while (wrapper := _wrapper(inside, level, 3)) is not None:
        level, inside = level + 1, [path for path in inside if path[level : level + 1] == (wrapper,)]
    by_domain: dict[str, list[Names]] = {}
    for path in inside:
        if len(path) >= level + 3:
            by_domain.setdefault(path[level], []).append(path)
    stray = ["/".join(path) for path in sorted(set(found).difference(*by_domain.values()))]
    if 2 * len(stray) > len(found):
        raise DataError(
            f"{root} is not laid out as domain/class/image (it has {stray[0]!r}). Give the folder that holds the "
            "domain folders, or list the images in a manifest."
        )
    if stray:
        problems.append(f"Left out for lying outside a class folder: {some(stray, 3)}.")
    listing = Listing(root, [], [], [], problems=problems)
    for domain, paths in by_domain.items():
        label_level = level + 1 + (_wrapper(paths, level + 1, 2) is not None)
        folders = {domain.casefold(), *(path[label_level].casefold() for path in paths)}
        if folders & STAGE_NAMES.keys() and all(len(path) > label_level + 2 for path in paths):
            raise DataError(f"{root} has folders such as train or test in its tree. State that split in a manifest.")
        for path in paths:
            if len(path) > label_level + 1:
                listing.paths.append("/".join(path))
                listing.domains.append(domain)
                listing.labels.append(path[label_level])
            else:
                problems.append(f"Left out for lying outside a class folder: {'/'.join(path)!r}.")
    return listing
