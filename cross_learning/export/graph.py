"""Write ONNX nodes as calls."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

OPSET, ML_OPSET = 20, 2  # the first with StringSplit, and the first whose LabelEncoder takes lists of keys
PREFIX = "cross_learning/"
"""Before every inner name, so that none equals the name of a user's column."""


class Graph:
    """Collects nodes. A value is known by its name; a number or an array in its place becomes a constant."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[Any] = []
        self._numbers = numbers or itertools.count()

    def name(self) -> str:
        """A name that no value has yet."""
        return f"{PREFIX}{next(self._numbers)}"

    def inner(self) -> "Graph":
        """For the body of a loop, which sees this graph's values."""
        return Graph(self._numbers)

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs."""
        given = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(
            helper.make_node(operator, given, outputs := [self.name() for _ in range(count)], **attributes)
        )
        return outputs

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def constant(self, value: Any) -> str:
        """Whole numbers become int64, other numbers double, and text a string tensor."""
        array = np.asarray(value)
        array = array.astype({"U": object, "i": np.int64}.get(array.dtype.kind, array.dtype))
        return self("Constant", value=numpy_helper.from_array(array))

    def look_up(self, texts: str, places: Mapping[str, int], default: int = -1) -> str:
        """Each text's number, from a hash table."""
        places = places or {"": default}
        table = {"keys_strings": list(places), "values_int64s": list(places.values()), "default_int64": default}
        return self("LabelEncoder", texts, domain="ai.onnx.ml", **table)

    def among(self, texts: str, wanted: Sequence[str]) -> str:
        """Whether each text is one of those wanted."""
        return self("GreaterOrEqual", self.look_up(texts, dict.fromkeys(wanted, 0)), 0)

    def rename(self, value: str, name: str) -> None:
        """Make a value available under a given name."""
        self.nodes.append(helper.make_node("Identity", [value], [name]))


def declared(name: str, kind: str, *shape: int | str) -> Any:
    """An input or output. `kind` is a name of TensorProto's, such as STRING."""
    return helper.make_tensor_value_info(name, getattr(TensorProto, kind), list(shape))
