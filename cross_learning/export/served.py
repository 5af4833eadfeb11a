"""The ONNX file for all domains: the traced predictor, between nodes that read names and nodes that give answers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, compose, helper

from cross_learning.core.predictor import ENDS
from cross_learning.export import raw_columns
from cross_learning.export.graph import ML_OPSET, PREFIX, Graph, declared
from cross_learning.places import Places
from datamodules.tables.columns import completed

_CENTRAL = "(central)"
TAKES = {
    "number": "float64 (rows), NaN where missing",
    "category": "text (rows), empty where missing",
    "date": "text (rows) such as 2024-03-01 or 2024-03-01T12:30:00Z, in UTC; empty where missing",
}


def serve(proto: Any, names: list[str], spec: Mapping[str, Any], serves_unknown: bool) -> dict[str, Any]:
    """Wrap the ModelProto of a `Predictor`, whose outputs have these names. Return what the metadata must say."""
    graph, shape, is_table = Graph(), spec["input_shape"], spec.get("input_kind") == "table"
    inner = compose.add_prefix_graph(proto.graph, f"{PREFIX}network/")
    if is_table:
        columns, domain = completed(spec["columns"]), spec["domain_column"]
        features, places = raw_columns.encode(graph, spec)
        graph.rename(features, inner.input[0].name)
        inputs = [declared(c["heading"], "DOUBLE" if c["kind"] == "number" else "STRING", "rows") for c in columns]
        about: dict[str, Any] = {"inputs": {column["heading"]: TAKES[column["kind"]] for column in columns}}
    else:
        keys = list(shape) if isinstance(shape, Mapping) else ["inputs"]
        domain, about = _unused("domain", keys), {}
        places = raw_columns.places_of(graph, {domain: Places(spec)})[domain]
        inputs = [helper.make_value_info(key, given.type) for key, given in zip(keys, inner.input, strict=False)]
        for key, given in zip(keys, inner.input, strict=False):
            graph.rename(key, given.name)
    inputs.append(declared(domain, "STRING", "rows"))
    graph.rename(places, inner.input[-1].name)
    graph.nodes += inner.node

    usable = graph("Or", graph("GreaterOrEqual", places, 0), serves_unknown)
    if is_table:  # an unreadable date or an infinite number, which a clamp in the network would hide
        finite = graph("Less", graph("Abs", graph("ReduceSum", features, [1], keepdims=0)), np.float32("inf"))
        usable = graph("And", usable, finite)
    outputs, taken = [], [given.name for given in inputs]
    for name, output in zip(names, inner.output, strict=True):  # a row that is not usable gets NaN, or an empty label
        kind = TensorProto.DataType.Name(output.type.tensor_type.elem_type)
        rest = [size.dim_value for size in output.type.tensor_type.shape.dim[1:]]
        rows = graph("Reshape", usable, [-1, *[1] * len(rest)])
        if name == "label" and kind == "INT64" and spec.get("classes"):
            value, kind = graph("Gather", [*spec["classes"], ""], graph("Where", rows, output.name, -1)), "STRING"
        else:
            blank = graph("CastLike", np.nan if kind in ("FLOAT", "DOUBLE") else 0, output.name)
            value, name = graph("Where", rows, output.name, blank), "value" if name == "label" else name
        graph.rename(value, name := _unused(name, taken))
        outputs.append(declared(name, kind, "rows", *rest))
    graph.rename(
        graph("Gather", [*spec["domains"], _CENTRAL * serves_unknown], places), by := _unused("served_by", taken)
    )
    place = (
        len(names)
        if "outputs" not in names
        else 1 + sum(name in ENDS or name.startswith("quantile/") for name in names)
    )
    outputs.insert(place, declared(by, "STRING", "rows"))  # the columns of a user's target come last

    proto.graph.CopyFrom(helper.make_graph(graph.nodes, "cross_learning", inputs, outputs, inner.initializer))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", ML_OPSET))
    return about | {"domain_input": domain, "outputs": [output.name for output in outputs]}


def _unused(name: str, taken: list[str]) -> str:
    """An output cannot share its name with an input."""
    while name in taken:
        name += "_"
    return name
