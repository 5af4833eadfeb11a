"""export and strip, which write a model to be handed on."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cross_learning.cli import runs
from cross_learning.cli.options import PlainParser
from cross_learning.cli.predicting import add_network_options, add_quantile_options, open_model, place_of, quantiles_of
from cross_learning.core.networks.building import example_input
from cross_learning.core.sites.layer import without_sums
from cross_learning.errors import require
from cross_learning.export import programs
from cross_learning.export.all_domains import Served
from cross_learning.settings import without_paths
from cross_learning.training.checkpoints import KEY, read_checkpoint, without_optimizer, write_checkpoint
from cross_learning.training.footprint import amount
from cross_learning.training.module import DomainModule
from datamodules.errors import some

_INPUTS = {
    "image": "float32 (batch, channels, height, width) in [0, 1]: RGB, squashed to that size with a bilinear filter",
    "table": "float32 (batch, features) following columns: numbers less any offset (the mean where missing), "
    "categories one-hot (in lower case, with underscores for spaces), a group as its category's number from 1 or else "
    "0, and an exposure as its logarithm",
}


def strip(args: Sequence[str]) -> None:
    """Write a checkpoint to hand on: without its optimizer, its sums of each site's rows and this machine's paths."""
    (parser := PlainParser(strip)).add_argument("--ckpt_path", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="FILE.ckpt, or the checkpoint itself")
    source, output = (options := parser.parse_args(args)).ckpt_path, options.output
    require(output.suffix == ".ckpt", f"--output is {output}. Give a name that ends in .ckpt.")
    checkpoint, before = read_checkpoint(source, lazily=True), source.stat()
    require("position" in checkpoint[KEY], "A ranking model has no optimizer to leave out. Use it as it is.")
    with runs.exclusive(runs.run_of(output), needed=output.parent.name == "checkpoints"):
        if output.resolve() != source.resolve():
            runs.check_output(output)
        require(source.stat().st_mtime_ns == before.st_mtime_ns, f"{source} has just been written anew. Repeat this.")
        checkpoint["state_dict"] = without_sums(checkpoint["state_dict"])
        write_checkpoint(without_paths(without_optimizer(checkpoint)), output)
    print(f"Checkpoint: {output} ({amount(output.stat().st_size)}, from {amount(before.st_size)})")


def export(args: Sequence[str]) -> None:
    """Write a model for use without this package: all its domains and the central network, or the one named."""
    (parser := PlainParser(export)).add_argument("--ckpt_path", type=Path, required=True)
    add_network_options(parser)
    add_quantile_options(parser)
    parser.add_argument("--output", type=Path, required=True, help="FILE.pt2 for torch.export, or FILE.onnx")
    output = (options := parser.parse_args(args)).output
    as_onnx = (ending := output.suffix.lower()) == ".onnx"
    require(as_onnx or ending in (".pt2", ".pt"), f"The ending of {output} names no format. Use .pt2 or .onnx.")
    require(not as_onnx or importlib.util.find_spec("onnxscript"), "ONNX needs more: pip install onnx onnxscript")
    runs.check_output(output, options.ckpt_path)
    model = open_model(options)
    require(isinstance(model, DomainModule), "export writes networks, and this checkpoint has none. Use predict.")
    require(not model.tokenizer, "Neither format can hold this model's tokenizer. Use predict, or cross_learning.load.")
    spec, place = model.spec, -1 if options.domain is None else place_of(model, options.domain)
    one = options.central or options.domain is not None
    require(spec.input_shape is not None, "This model's inputs are no tensors of one shape. Use cross_learning.load.")
    require(
        one or not spec.get("dense"), "Dense outputs are exported one network at a time. Give --domain or --central."
    )
    quantiles = quantiles_of(options, not one and bool(model.bounds()))
    dtype = spec.input_dtype if spec.raw_inputs else None
    takes = _INPUTS.get(spec.input_kind, f"{dtype or 'float32'} (batch, *input_shape), as in training")
    about = {key: spec.get(key) for key in ("classes", "input_shape", "columns", *["labels"] * ("labels" in spec))}
    about |= {"domain": None if place < 0 else spec.domains[place], "inputs": takes}
    about["outputs"], example = model.target.outputs_are, example_input(spec.input_shape, dtype)
    if one:
        program = programs.trace(model.network_for(about["domain"]), example)
        files = programs.write(program, output, about, (["inputs"], ["outputs"]))
    else:
        files = _all_domains(model, Served(model, quantiles), example, output, about)
    if output.suffix != ".pt2" and not as_onnx:
        print("Note: torch.export.load warns about a name that does not end in .pt2. Rename it, or pass an open file.")
    print(f"Exported: {' with its weights in '.join(map(str, files))}")


def _all_domains(model: DomainModule, served: Served, example: Any, output: Path, about: dict[str, Any]) -> list[Path]:
    spec, as_onnx, examples = model.spec, output.suffix.lower() == ".onnx", (example, torch.tensor([0, -1]))
    network = served.network
    about |= {"domains": spec.domains, "unknown_domains": "central" if network.serves_unknown else "NaN"}
    about |= {"quantiles": dict(served.predictor.quantiles)} if served.predictor.bounds else {}
    if not network.serves_unknown:
        print("Note: this model has no trained central network, so the rows of unknown domains get NaN.")
    if as_onnx and spec.input_kind == "table":
        served.decode(*examples)
    if not served.decodes and not type(model.target).decode.__module__.startswith("cross_learning."):
        print("Note: the file gives the outputs before the target's `decode`, which the caller must apply.")
    program = programs.trace(served, *examples)
    if not as_onnx:
        about["domain_input"] = "the second: int64 (batch), each row's place in domains, or -1 for an unknown one"
        about["outputs"] += ", then each of quantiles" * (len(served.names) > 1)
        return programs.write(program, output, about)
    from cross_learning.export.served import TAKES, serve  # which needs onnx

    if dates := [
        column.get("heading", column["name"]) for column in about["columns"] or () if column["kind"] == "date"
    ]:
        print(f"Note: the file takes the dates of {some(dates)} as {TAKES['date']}. Any other form gives NaN.")
        print("Where training's times had a zone, the Z is needed.")
    return programs.write(program, output, about, wrap=lambda p: serve(p, served.names, spec, network.serves_unknown))
