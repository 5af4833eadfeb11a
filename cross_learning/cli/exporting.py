"""export."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cross_learning.cli.options import PlainParser
from cross_learning.cli.predicting import add_network_options, domain_named, open_model
from cross_learning.core.networks.building import example_input, map_inputs
from cross_learning.errors import UsageError, require
from cross_learning.files import replacing
from cross_learning.training.module import DomainModule

_METADATA = "cross_learning.json"
_INPUTS = {
    "image": "float32 (batch, channels, height, width) in [0, 1]: RGB, squashed to that size with a bilinear filter",
    "table": "float32 (batch, features) following columns: numbers as they are (the mean where missing), categories "
    "one-hot (in lower case, with underscores for spaces)",
}


def export(args: Sequence[str]) -> None:
    """Write one network, with its normalisation and class names, for use without this package."""
    parser = PlainParser(prog="cross-learning export", description=export.__doc__)
    parser.add_argument("--ckpt_path", type=Path, required=True)
    add_network_options(parser)
    parser.add_argument("--output", type=Path, required=True, help="FILE.pt2 for torch.export, or FILE.onnx")
    options = parser.parse_args(args)
    writer = {".pt2": _as_program, ".pt": _as_program, ".onnx": _as_onnx}.get(options.output.suffix.lower())
    if writer is None:
        raise UsageError(f"The ending of {options.output} names no format. Use .pt2 (torch.export) or .onnx.")
    model = open_model(options)
    require(isinstance(model, DomainModule), "export writes networks, and this checkpoint has none. Use predict.")
    domain = None if options.central else domain_named(model, options.domain)
    network = copy.deepcopy(model.network_for(domain)).float().eval().requires_grad_(False)
    for tensor in network.parameters():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)  # or all tasks' storage would go along
    metadata = {key: model.spec.get(key) for key in ("classes", "input_shape", "columns")} | {
        "domain": domain,
        "inputs": _INPUTS.get(model.spec.get("input_kind", ""), "float32 (batch, *input_shape), as in training"),
        "outputs": model.target.outputs_are,
        **{key: model.spec[key] for key in ("labels",) if key in model.spec},
    }
    dtype = model.spec["input_dtype"] if model.spec.get("raw_inputs") else None
    if dtype is not None:
        metadata["inputs"] = f"{dtype} (batch, *input_shape), as in training"
    contents = writer(_program(network, example_input(model.spec["input_shape"], dtype)), json.dumps(metadata))
    with replacing(options.output) as file:
        file.write(contents)
    print(f"Exported: {options.output}")


def _program(network: nn.Module, example: Any) -> Any:
    try:
        any_batch_size = map_inputs(lambda _: {0: torch.export.Dim.DYNAMIC}, example)
        return torch.export.export(network, (example,), dynamic_shapes=(any_batch_size,))
    except Exception as error:  # tracing raises whatever the network's code does
        raise UsageError(
            f"torch.export cannot trace this network ({str(error).partition(chr(10))[0]}). Remove control flow that "
            "depends on values, or use cross_learning.load."
        ) from error


def _as_program(program: Any, metadata: str) -> bytes:
    torch.export.save(program, contents := io.BytesIO(), extra_files={_METADATA: metadata})
    return contents.getvalue()


def _as_onnx(program: Any, metadata: str) -> bytes:
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise UsageError("ONNX export needs two more packages. Run: pip install onnx onnxscript") from error
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        exported = torch.onnx.export(program, input_names=["inputs"], output_names=["outputs"], verbose=False)
    assert exported is not None
    exported.model.metadata_props[_METADATA] = metadata
    return exported.model_proto.SerializeToString()
