"""Limits on YAML, which aliases can make endless and nesting can make too deep for any parser."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jsonargparse
import yaml

from cross_learning.errors import UsageError

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32
PARSER_MODE = "limited_yaml"
_PARSERS = (getattr(yaml, "CSafeLoader", yaml.SafeLoader), yaml.SafeLoader)  # the fast one rejects some valid YAML


def past_limit(source: object, what: str) -> UsageError:
    """The error for YAML that is too large or too deep."""
    return UsageError(f"{source} {what}, which is past the limit for options. Give only the options to change.")


def check_yaml(text: str, source: object) -> None:
    """Refuse YAML that is past a limit once its aliases are written out. This builds nothing, and stops at the limit.

    Errors of syntax are left to whoever loads the text.
    """
    if len(text) > MAX_BYTES:
        raise past_limit(source, "holds over 1 MiB")
    for parser in _PARSERS:
        with contextlib.suppress(yaml.YAMLError, UnicodeError):
            return _check_events(yaml.parse(text, parser), source)


def _check_events(events: Iterable[yaml.Event], source: object) -> None:
    values = size = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # the values, the size and the levels that each stands for
    nested: list[list[Any]] = []  # each open collection's anchor, the values and size before it, and its levels
    for event in events:
        added = (0, 0, 0)
        if isinstance(event, yaml.ScalarEvent):
            added = anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            added = anchors.get(event.anchor, added)
        elif isinstance(event, yaml.CollectionStartEvent):
            nested.append([event.anchor, values, size, 0])
            added, anchors[event.anchor] = (1, 0, 0), (0, 0, MAX_DEPTH)  # an alias within itself is endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, size_before, levels = nested.pop()
            added, anchors[anchor] = (0, 0, levels + 1), (values - values_before, size - size_before, levels + 1)
        values, size = values + added[0], size + added[1]
        if nested:
            nested[-1][3] = max(nested[-1][3], added[2])
        if len(nested) + added[2] > MAX_DEPTH:
            raise past_limit(source, f"nests over {MAX_DEPTH} levels deep")
        if values > MAX_VALUES or size > MAX_BYTES:
            raise past_limit(source, f"holds over {MAX_VALUES:,} values or 1 MiB with its aliases written out")


def _load(text: str) -> Any:
    check_yaml(text, "The value")
    return jsonargparse.get_loader("yaml")(text)


# jsonargparse reads typed values as YAML, and also texts within a config and the files that they name.
jsonargparse.set_loader(PARSER_MODE, _load, (yaml.YAMLError,))
