"""The error that every reader raises."""

from collections.abc import Mapping, Sequence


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
