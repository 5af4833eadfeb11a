"""Find the images in a domain/class/image tree, and pass over what operating systems leave there."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from datamodules.errors import DataError, some
from datamodules.names import name_key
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
    subfolders: dict[str, dict[str, set[str]]] = {}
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
                inner = subfolders.setdefault(domain, {}).setdefault(name_key(path[label_level]), set())
                inner.update(map(name_key, path[label_level + 1 : -1][-1:]))
            else:
                problems.append(f"Left out for lying outside a class folder: {'/'.join(path)!r}.")
    problems += _check_height(root, subfolders)
    return listing


def _mostly_shared(groups: list[set[str]]) -> bool:
    """Whether most of the names in the groups are in another group too."""
    counts = Counter(name for group in groups for name in group)
    return 2 * sum(count for count in counts.values() if count > 1) > counts.total()


def _check_height(root: Path, subfolders: dict[str, dict[str, set[str]]]) -> list[str]:
    """Refuse a root that holds whole data sets, or note that it may. `subfolders` are those of each domain's classes.

    Class names are the ones that repeat. They should repeat from one top folder to the next; in a root that is too
    high they repeat one level further down.
    """
    like_data_sets = [
        name
        for name, classes in subfolders.items()
        if 2 * sum(len(inner) > 1 for inner in classes.values()) > len(classes) and _mostly_shared([*classes.values()])
    ]
    if len(like_data_sets) > 1 and not _mostly_shared([set(classes) for classes in subfolders.values()]):
        raise DataError(
            f"{root} is too high: {some(like_data_sets, 3)} each look like a whole data set of domain/class/image. "
            "Set root to one of them. If they are domains after all, list the images in a manifest."
        )
    if not like_data_sets:
        return []
    return [
        f"The class folders of {some(like_data_sets, 3)} hold folders with the same names, which are pooled. If those "
        "are the classes, root is too high."
    ]
