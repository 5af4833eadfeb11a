"""Trace a module, and write it in either format."""

import copy
import io
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from cross_learning.core.networks.building import map_inputs
from cross_learning.errors import UsageError

METADATA = "cross_learning.json"


def trace(network: nn.Module, *examples: Any) -> Any:
    """A float32 copy of a module as a program for any batch size."""
    network = copy.deepcopy(network).float().eval().requires_grad_(False)
    for tensor in network.parameters():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)  # or all tasks' storage would go along
    try:
        any_batch_size = tuple(map_inputs(lambda _: {0: torch.export.Dim.DYNAMIC}, example) for example in examples)
        return torch.export.export(network, examples, dynamic_shapes=any_batch_size)
    except Exception as error:  # tracing raises whatever the network's code does
        raise UsageError(
            f"torch.export cannot trace this network ({str(error).partition(chr(10))[0]}). Remove control flow that "
            "depends on values, or use cross_learning.load."
        ) from error


def program_bytes(program: Any, metadata: str) -> bytes:
    """The contents of a .pt2 file."""
    torch.export.save(program, contents := io.BytesIO(), extra_files={METADATA: metadata})
    return contents.getvalue()


def require_onnx() -> None:
    """Name the packages that ONNX export needs, if they are missing."""
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise UsageError("ONNX export needs two more packages. Run: pip install onnx onnxscript") from error


def to_onnx(program: Any, inputs: Sequence[str], outputs: Sequence[str], opset: int | None = None) -> Any:
    """A program as an ONNX ModelProto."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        exported = torch.onnx.export(
            program, input_names=inputs, output_names=outputs, opset_version=opset, verbose=False
        )
    assert exported is not None
    return exported.model_proto


def onnx_bytes(model: Any, metadata: str) -> bytes:
    """The contents of an .onnx file."""
    model.metadata_props.add(key=METADATA, value=metadata)
    return model.SerializeToString()
