"""The ONNX file for all domains: the traced networks, between nodes that read names and nodes that give answers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import compose, helper

from cross_learning.core.model import DomainNetworks
from cross_learning.core.targets import Classes, LabelSets
from cross_learning.export import raw_columns
from cross_learning.export.graph import ML_OPSET, OPSET, PREFIX, Graph, declared
from cross_learning.export.programs import to_onnx
from cross_learning.places import Places
from datamodules.tables.columns import completed

_NETWORK = f"{PREFIX}network/"
_DOMAINS = f"{PREFIX}domains"
_CENTRAL = "(central)"
_TAKES = {
    "number": "float64 (rows), NaN where missing",
    "category": "text (rows), empty where missing",
    "date": "text (rows) such as 2024-03-01 or 2024-03-01 12:30:00, in UTC; empty where missing",
}
Answers = dict[str, tuple[str, str, list[Any]]]
"""By name, each output's value, its type, and its shape after the rows."""


def served(model: DomainNetworks, program: Any, serves_unknown: bool) -> tuple[Any, dict[str, Any]]:
    """The ModelProto for a program of `AllDomains`, and what its metadata must say of the inputs and outputs."""
    spec, graph, shape = model.spec, Graph(), model.spec["input_shape"]
    is_table, keys = spec.get("input_kind") == "table", list(shape) if isinstance(shape, Mapping) else ["inputs"]
    ends = [] if model.intervals is None else ["lower", "upper"]
    proto = to_onnx(program, [*keys, _DOMAINS], [PREFIX + name for name in ("outputs", *ends)], OPSET)
    inner = compose.add_prefix_graph(proto.graph, _NETWORK)
    if is_table:
        columns, domain = completed(spec["columns"]), spec["domain_column"]
        features, places = raw_columns.encode(graph, spec)
        graph.rename(features, inner.input[0].name)
        inputs = [declared(c["heading"], "DOUBLE" if c["kind"] == "number" else "STRING", "rows") for c in columns]
        about: dict[str, Any] = {"inputs": {column["heading"]: _TAKES[column["kind"]] for column in columns}}
    else:
        domain, about = _unused("domain", keys), {}
        places = raw_columns.places_of(graph, {domain: Places(spec)})[domain]
        inputs = [helper.make_value_info(key, given.type) for key, given in zip(keys, inner.input, strict=False)]
        for key, given in zip(keys, inner.input, strict=False):
            graph.rename(key, given.name)
    inputs.append(declared(domain, "STRING", "rows"))
    graph.rename(places, inner.input[-1].name)
    graph.nodes += inner.node

    outputs, *bounds = (output.name for output in inner.output)
    answers: Answers = {"outputs": (outputs, "FLOAT", [model.target.num_outputs])}
    usable = graph("Or", graph("GreaterOrEqual", places, 0), serves_unknown)
    if is_table:  # an unreadable date or an infinite number, which a clamp in the network would hide
        finite = graph("Less", graph("Abs", graph("ReduceSum", features, [1], keepdims=0)), np.float32("inf"))
        usable = graph("And", usable, finite)
        answers = _table_answers(graph, model, outputs, usable) or answers
    for name, end in zip(ends, bounds, strict=True):
        answers[name] = (graph("Where", usable, end, np.float32("nan")), "FLOAT", [])
    answers["served_by"] = (graph("Gather", [*spec["domains"], _CENTRAL * serves_unknown], places), "STRING", [])
    names = {name: _unused(name, [given.name for given in inputs]) for name in answers}
    for name, (value, _, _) in answers.items():
        graph.rename(value, names[name])

    declarations = [declared(names[name], kind, "rows", *rest) for name, (_, kind, rest) in answers.items()]
    proto.graph.CopyFrom(helper.make_graph(graph.nodes, "cross_learning", inputs, declarations, inner.initializer))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", ML_OPSET))
    return proto, about | {"domain_input": domain, "outputs": list(names.values())}


def _table_answers(graph: Graph, model: DomainNetworks, outputs: str, usable: str) -> Answers:
    """What `predict` writes. A row that is not usable gets NaN and an empty label."""
    outputs = graph("Where", graph("Unsqueeze", usable, [1]), outputs, np.float32("nan"))
    width = [model.target.num_outputs]
    if isinstance(model.target, Classes):
        best = graph("Where", usable, graph("ArgMax", outputs, axis=1, keepdims=0), -1)
        probabilities = graph("Where", graph("Unsqueeze", usable, [1]), graph("Softmax", outputs), np.float32("nan"))
        label = graph("Gather", [*model.target.classes, ""], best)
        return {"label": (label, "STRING", []), "probabilities": (probabilities, "FLOAT", width)}
    if isinstance(model.target, LabelSets):
        return {"probabilities": (graph("Sigmoid", outputs), "FLOAT", width)}
    if model.predicts_one_number:
        return {"value": (graph("Squeeze", outputs, [1]), "FLOAT", [])}
    return {}


def _unused(name: str, taken: list[str]) -> str:
    """An output cannot share its name with an input."""
    while name in taken:
        name += "_"
    return name
