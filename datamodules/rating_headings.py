"""The names and headings that ratings files usually have."""

import re
from collections.abc import Sequence
from pathlib import Path

from datamodules.names import name_key

DEFAULTS = ("user", "item", "rating")
_USUAL = {
    "user": r"(user|customer|reviewer|visitor|u)[-_]?(id)?",
    "item": r"(item|movie|product|book|anime|business|artist|song|track|i)[-_]?(id)?|isbn|asin",
    "rating": r"(book-)?rating|score|stars|overall",
    "time": r"timestamp|time|date|datetime|rated_at|created_at|unixreviewtime",
    "title": r"(movie_)?title",
}


def usual_heading(role: str, headings: Sequence[str]) -> str | None:
    """The heading that is the role's name, or else the only one that usually stands for it."""
    found = [heading for heading in headings if re.fullmatch(_USUAL[role], name_key(heading))]
    return next((heading for heading in found if name_key(heading) == role), found[0] if len(found) == 1 else None)


def look_like_ratings(row: Sequence[str]) -> bool:
    """Whether a row is the header of ratings or clicks, or the first row of one without a header."""
    if all(usual_heading(role, row) for role in DEFAULTS[:2]):
        return True
    return bool(re.fullmatch(r"[0-9]+(::|,)[0-9]+\1[0-9.]+(\1[0-9]+)?", ",".join(row)))


def named_like_ratings(root: object) -> bool:
    """Whether a path is, or is a folder that holds, a file with the name of a well-known set's ratings."""
    if not isinstance(root, str | Path):
        return False
    files = Path(root).iterdir() if Path(root).is_dir() else [Path(root)]
    return any(re.fullmatch(r"u\.data|ratings\..+|jester.*", file.name.lower()) for file in files)
