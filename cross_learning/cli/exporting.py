"""export."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cross_learning.cli.options import PlainParser
from cross_learning.cli.predicting import add_network_options, domain_named, open_model
from cross_learning.core.networks.building import example_input
from cross_learning.errors import require
from cross_learning.export import programs
from cross_learning.export.all_domains import AllDomains
from cross_learning.files import replacing
from cross_learning.training.module import DomainModule

_INPUTS = {
    "image": "float32 (batch, channels, height, width) in [0, 1]: RGB, squashed to that size with a bilinear filter",
    "table": "float32 (batch, features) following columns: numbers as they are (the mean where missing), categories "
    "one-hot (in lower case, with underscores for spaces)",
}


def export(args: Sequence[str]) -> None:
    """Write a model for use without this package: all its domains and the central network, or the one named."""
    parser = PlainParser(prog="cross-learning export", description=export.__doc__)
    parser.add_argument("--ckpt_path", type=Path, required=True)
    add_network_options(parser)
    parser.add_argument("--output", type=Path, required=True, help="FILE.pt2 for torch.export, or FILE.onnx")
    options = parser.parse_args(args)
    ending = options.output.suffix.lower()
    require(
        ending in (".pt2", ".pt", ".onnx"),
        f"The ending of {options.output} names no format. Use .pt2 (torch.export) or .onnx.",
    )
    require(
        options.output.resolve() != options.ckpt_path.resolve(),
        f"--output would overwrite {options.output}. Give another file.",
    )
    if as_onnx := ending == ".onnx":
        programs.require_onnx()
    model = open_model(options)
    require(isinstance(model, DomainModule), "export writes networks, and this checkpoint has none. Use predict.")
    require(
        not model.tokenizer,
        "This model reads text, and neither format can hold its tokenizer. Use predict, or cross_learning.load.",
    )
    if options.central or options.domain is not None:
        contents = _one_network(model, None if options.central else domain_named(model, options.domain), as_onnx)
    else:
        contents = _all_domains(model, as_onnx)
    with replacing(options.output) as file:
        file.write(contents)
    if options.output.suffix != ".pt2" and not as_onnx:
        print("Note: torch.export.load warns about a name that does not end in .pt2. Rename it, or pass an open file.")
    print(f"Exported: {options.output}")


def _described(model: DomainModule, domain: str | None) -> tuple[dict[str, Any], Any]:
    """The metadata, and an example of the inputs."""
    metadata = {key: model.spec.get(key) for key in ("classes", "input_shape", "columns")} | {
        "domain": domain,
        "inputs": _INPUTS.get(model.spec.get("input_kind", ""), "float32 (batch, *input_shape), as in training"),
        "outputs": model.target.outputs_are,
        **{key: model.spec[key] for key in ("labels",) if key in model.spec},
    }
    dtype = model.spec["input_dtype"] if model.spec.get("raw_inputs") else None
    if dtype is not None:
        metadata["inputs"] = f"{dtype} (batch, *input_shape), as in training"
    return metadata, example_input(model.spec["input_shape"], dtype)


def _one_network(model: DomainModule, domain: str | None, as_onnx: bool) -> bytes:
    metadata, example = _described(model, domain)
    program = programs.trace(model.network_for(domain), example)
    if as_onnx:
        return programs.onnx_bytes(programs.to_onnx(program, ["inputs"], ["outputs"]), json.dumps(metadata))
    return programs.program_bytes(program, json.dumps(metadata))


def _all_domains(model: DomainModule, as_onnx: bool) -> bytes:
    metadata, example = _described(model, None)
    network = AllDomains(model)
    program = programs.trace(network, example, torch.tensor([0, -1]))
    metadata |= {"domains": model.spec["domains"], "unknown_domains": "central" if network.serves_unknown else "NaN"}
    if not network.serves_unknown:
        print("Note: this model has no trained central network, so the rows of unknown domains get NaN.")
    if as_onnx:
        from cross_learning.export.served import served  # which needs onnx

        proto, about = served(model, program, network.serves_unknown)
        return programs.onnx_bytes(proto, json.dumps(metadata | about))
    metadata["domain_input"] = "the second: int64 (batch), each row's place in domains, or -1 for an unknown one"
    if network.bounds is not None:
        metadata["outputs"] += ", then the lower and the upper ends of the 90% intervals"
    return programs.program_bytes(program, json.dumps(metadata))
