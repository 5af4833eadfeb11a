"""What every reader tells the user: errors, notes and progress."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm


class DataError(ValueError):
    """Data or a data option cannot be used. The message names the cause and the remedy."""


class Aside(str):
    """A reader's note that changes no result, so that it need be no warning."""


def some(names: Sequence[object], limit: int = 8) -> str:
    """List the first few names, for a message."""
    shown = ", ".join(repr(str(name)) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def at_least(options: Mapping[str, int | None], **bounds: int) -> None:
    """Refuse an option that is set to less than its bound."""
    for name, bound in bounds.items():
        if (value := options[name]) is not None and value < bound:
            raise DataError(f"{name} is {value}. Give {bound} or more.")


def progress_bar(description: str, unit: str, **options: Any) -> tqdm:
    """A bar that appears after a second, is cleared at the end, and stays short in a log file."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(desc=description, unit=unit, delay=1, mininterval=interval, maxinterval=60, leave=False, **options)
