"""A progress bar for tables that take more than a moment to read."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm import tqdm

MANY_CELLS = 5_000_000
Step = TypeVar("Step")


def progress(steps: Collection[Step], doing: str, cells: int) -> Iterable[Step]:
    """The steps, with a bar on the error stream if they cover many cells."""
    if cells < MANY_CELLS:
        return steps
    return tqdm(steps, doing, leave=False, mininterval=1, bar_format="{l_bar}{bar}| {elapsed}<{remaining}")
