"""What a model knows of its data. It travels in the checkpoint."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from cross_learning.core.factories import to_builtins
from cross_learning.errors import require

T = TypeVar("T")
FROM_LOADERS = "loaders"


class Entry(Generic[T]):
    """An entry of a spec as a typed attribute, with the value that it has where the spec lacks it."""

    def __init__(self, default: T) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, spec: Mapping[str, Any], owner: type) -> T:
        return self.default if (value := spec.get(self.name)) is None else value

    def __set__(self, spec: dict[str, Any], value: T) -> None:
        spec[self.name] = value


class DataSpec(dict[str, Any]):
    """What all kinds of data have. It is also the dict that a datamodule gives, with any further entries of its own."""

    domains = Entry[list[str]]([])
    counts = Entry[list[int]]([])
    """Each domain's training samples."""

    input_kind = Entry("")
    input_shape = Entry[Any](None)
    """Of one input, or a dict of shapes."""
    input_dtype = Entry[Any](None)
    input_mean = Entry([0.0])
    input_std = Entry([1.0])
    raw_inputs = Entry(False)
    """Whether the network takes the inputs as they are: not normalised, and with integers left as integers."""
    text = Entry[list[str]]([])
    """The columns that hold text."""

    classes = Entry[list[str]]([])
    class_counts = Entry[list[list[int]]]([])
    labels = Entry[list[str]]([])
    target_mean = Entry([0.0])
    target_std = Entry([1.0])
    counted = Entry(False)
    """Whether the targets are counts."""

    epsilon_by_domain = Entry[dict[str, float]]({})
    """The bounds of the domains that the model had before others were added."""

    @staticmethod
    def of(entries: Mapping[str, Any]) -> "DataSpec":
        """A copy of a datamodule's or a checkpoint's spec, as the class for its kind of data."""
        for key in ("domains", "counts", "input_shape"):
            require(key in entries, f"The datamodule's spec lacks {key!r}. See the batch contract in docs/python.md.")
        kinds = {"table": TableSpec, FROM_LOADERS: LoaderSpec}
        return kinds.get(entries.get("input_kind", ""), DataSpec)(to_builtins(entries))

    @property
    def in_real_units(self) -> bool:
        """Whether the model is given numbers that it has yet to scale."""
        return self.input_kind == "table" or "target_mean" in self


class TableSpec(DataSpec):
    """Of a table."""

    columns = Entry[list[dict[str, Any]]]([])
    """How each feature is read and encoded."""
    domain_column = Entry[Any](None)
    input_levels = Entry[list[int]]([])
    """How many different values each input has."""


class LoaderSpec(DataSpec):
    """Of plain loaders, as their first batches showed it. Shapes are those of one row of one such batch."""

    fields = Entry[dict[str, Any]]({})
    """Where a batch holds its inputs and its targets."""
    numbered = Entry(False)
    """Whether the loaders' keys were integers, which are then the domains' names and not their indices."""
    unsized = Entry(False)
    """Whether some Dataset has no length, so that `counts` say nothing."""
    target_kind = Entry("")
    """A built-in target's name, or "" if only the user's loss can relate the outputs to the targets."""
    target_shape = Entry[list[int]]([])
    target_dtype = Entry("float32")
    output_shape = Entry[list[int]]([])
    num_outputs = Entry(1)
    """For each row or, with dense targets, for each element."""
    dense = Entry(False)
    """Whether a row has a target for each of its elements, such as pixels or tokens."""
    channel_axis = Entry(1)
    """Where dense outputs have an element's several values: 1 or -1."""
    ignore_index = Entry[int | None](None)

    @property
    def in_real_units(self) -> bool:
        return False
