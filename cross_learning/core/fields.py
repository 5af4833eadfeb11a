"""Find the inputs and the targets in a plain loader's batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Key = int | str
TARGET_KEYS = ("targets", "target", "labels", "label", "y", "masks", "mask")
_INPUT_KEYS = ("inputs", "input", "images", "image", "x", "pixel_values")


class Fields(NamedTuple):
    """The keys or positions of a batch's entries. With `names`, the network gets a dict of its inputs under those."""

    inputs: Sequence[Key]
    names: Sequence[str]
    target: Key | None

    def read(self, batch: Any) -> tuple[Any, Any]:
        """The inputs and the targets, which are None if the batch has none."""
        entries = _entries(batch)
        if not all(key in entries for key in self.inputs):  # a loader of another form than the training loaders
            return next(readings(batch, self.names)).read(batch)
        values = [entries[key] for key in self.inputs]
        if len(values) == 1 < len(self.names):  # as in ((tokens, lengths), targets)
            values = values[0]
        return dict(zip(self.names, values, strict=True)) if self.names else values[0], entries.get(self.target)


def _entries(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    return dict(enumerate(batch if isinstance(batch, tuple | list) else [batch]))


def readings(batch: Any, arguments: Sequence[str]) -> Iterator[Fields]:
    """The ways to read a batch for a network whose `forward` has these arguments, the likeliest first."""
    entries = _entries(batch)
    keys = [key for key, value in entries.items() if not _is_text(value)] or list(entries)
    if isinstance(batch, Mapping):
        yield from _by_name(keys, arguments)
        return
    for count in range(max(min(len(keys) - 1, len(arguments)), 1), 0, -1):
        yield Fields(keys[:count], arguments[:count] if count > 1 else [], keys[count] if count < len(keys) else None)
    if isinstance(first := entries[keys[0]], tuple | list) and 1 < len(first) <= len(arguments):
        yield Fields(keys[:1], arguments[: len(first)], keys[1] if len(keys) > 1 else None)


def _is_text(value: Any) -> bool:
    """Paths and names, which a batch often carries along."""
    return isinstance(value, tuple | list) and all(isinstance(item, str) for item in value)


def _by_name(keys: list[str], arguments: Sequence[str]) -> Iterator[Fields]:
    spare = [key for key in keys if key not in arguments]
    usual = [key for key in TARGET_KEYS if key in (spare if key.startswith("mask") else keys)]
    by_elimination = spare[-1:] if len(keys) == 2 or len(spare) == 1 < len(keys) else []
    target = next(iter(usual + by_elimination), None)
    rest = [key for key in keys if key != target]
    if named := [key for key in rest if key in arguments]:
        yield Fields(named, [] if named == list(arguments[:1]) else named, target)
    for key in [key for key in rest if key in _INPUT_KEYS or len(rest) == 1][:1]:
        yield Fields([key], [], target)
    yield Fields(rest, rest, target)
