"""Trace a module, and write it in either format."""

import copy
import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cross_learning.core.networks.building import map_inputs
from cross_learning.errors import UsageError
from cross_learning.files import replacing

METADATA = "cross_learning.json"
_MOST_INLINE_BYTES = 1.9e9  # a protobuf holds 2 GiB, and the graph needs some of that


def trace(network: nn.Module, *examples: Any) -> Any:
    """A float32 copy of a module as a program for any batch size. It keeps no stack trace, which would name paths."""
    network = copy.deepcopy(network).float().eval().requires_grad_(False)
    for tensor in network.parameters():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)  # or all tasks' storage would go along
    try:
        any_batch_size = tuple(map_inputs(lambda _: {0: torch.export.Dim.DYNAMIC}, example) for example in examples)
        program = torch.export.export(network, examples, dynamic_shapes=any_batch_size)
    except Exception as error:  # tracing raises whatever the network's code does
        raise UsageError(
            f"torch.export cannot trace this network ({str(error).partition(chr(10))[0]}). Remove control flow that "
            "depends on values, or use cross_learning.load."
        ) from error
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program


def write(
    program: Any, path: Path, about: dict[str, Any], names: Any = (None, None), wrap: Callable | None = None
) -> list[Path]:
    """Write the format that the path's ending names, and return the files. Large ONNX weights get one of their own.

    For ONNX, `names` are those of the inputs and of the outputs, and `wrap` changes the ModelProto and adds to `about`.
    """
    if path.suffix.lower() != ".onnx":
        with replacing(path) as file:
            torch.export.save(program, file, extra_files={METADATA: json.dumps(about)})
        return [path]
    from onnxscript import ir

    from cross_learning.export.graph import OPSET

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        options: Any = {"input_names": names[0], "output_names": names[1], "opset_version": OPSET if wrap else None}
        model: Any = torch.onnx.export(program, verbose=False, **options).model  # type: ignore[union-attr]
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
    large = sum(value.const_value.nbytes for value in model.graph.initializers.values()) > _MOST_INLINE_BYTES
    weights = path.with_name(f"{path.name}.data")
    with replacing(path) as file, tempfile.TemporaryDirectory(dir=path.parent) as folder:
        if large:
            ir.external_data.unload_from_model(model, folder, weights.name, size_threshold_bytes=256)
        proto = ir.to_proto(model)
        proto.metadata_props.add(key=METADATA, value=json.dumps(about | (wrap(proto) if wrap else {})))
        file.write(proto.SerializeToString())
        if large:
            Path(folder, weights.name).replace(weights)
    return [path, *[weights] * large]
