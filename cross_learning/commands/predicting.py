"""predict."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from cross_learning.commands.options import PlainParser
from cross_learning.commands.ranking import is_ranking, rank
from cross_learning.errors import UsageError, require
from cross_learning.files import write_csv
from cross_learning.modules.base import DomainModule
from cross_learning.modules.stored import load
from datamodules.names import name_key
from datamodules.unlabelled import Chunks, read_inputs


def add_network_options(parser: PlainParser) -> None:
    """The options that pick one network of a checkpoint."""
    parser.add_argument("--ckpt_path", type=Path, required=True)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--domain", help="use this domain's network")
    which.add_argument("--central", action="store_true", help="use the central network")
    parser.add_argument("--model.network", dest="network", help="its import path, if the checkpoint could not store it")


def open_model(options: argparse.Namespace) -> Any:
    """Load the checkpoint that the options name."""
    return load(options.ckpt_path, **({"network": options.network} if options.network else {}))


def domain_named(model: DomainModule, name: str | None) -> str:
    """The model's spelling of a domain's name."""
    names = model.spec["domains"]
    require(name is not None, f"Choose a network: --domain with one of {names}, or --central.")
    alike = [own for own in names if own == name] or [own for own in names if name_key(own) == name_key(name or "")]
    require(len(alike) == 1, f"There is no domain {name!r}. Give one of {names}, or ask for --central.")
    return alike[0]


def predict(args: Sequence[str]) -> None:
    """Write a CSV of predictions for an image, a folder of images, or a table."""
    if is_ranking(args):
        rank(args)
        return
    parser = PlainParser(prog="cross-learning predict", description=predict.__doc__)
    add_network_options(parser)
    parser.add_argument("--inputs", type=Path, required=True, help="a table's rows go to their own domain by default")
    parser.add_argument("--output", type=Path, default=Path("predictions.csv"))
    parser.add_argument("--skip_unreadable", action="store_true", help="leave out images that cannot be decoded")
    parser.add_argument("--decimal", choices=[".", ","], help="a table's decimal mark, where it is ambiguous")
    parser.add_argument("--encoding", help="a table's text encoding, if it is neither Unicode nor Windows-1252")
    options = parser.parse_args(args)
    require(
        options.output.resolve() not in (options.inputs.resolve(), options.ckpt_path.resolve()),
        f"--output would overwrite {options.output}. Give another file.",
    )
    model = open_model(options)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu", torch.float32)
    rows = _rows(model, read_inputs(options.inputs, model.spec, vars(options)), options)
    write_csv(options.output, rows)
    print(f"Predictions: {options.output}")


@torch.no_grad()
def _rows(model: DomainModule, chunks: Chunks, options: argparse.Namespace) -> Iterator[Sequence[object]]:
    classes = model.spec.get("classes")
    yield ["input", "domain", "label", "probability"]
    for names, stated, inputs in chunks:
        if options.central:
            domains: list[str | None] = [None] * len(names)
        elif options.domain is None and stated is not None:
            domains = [_stated_domain(model, name, row) for row, name in zip(names, stated, strict=True)]
        else:
            domains = [domain_named(model, options.domain)] * len(names)
        results: dict[int, Sequence[object]] = {}
        for domain in dict.fromkeys(domains):
            own = [i for i, other in enumerate(domains) if other == domain]
            outputs = model(inputs[own].to(model.device), domain).cpu()
            for i, output in zip(own, outputs.softmax(-1) if classes else outputs, strict=True):
                value = float(f"{output.max():.7g}")
                results[i] = (classes[int(output.argmax())], value) if classes else (value, None)
        yield from ([name, domains[i] or "(central)", *results[i]] for i, name in enumerate(names))


def _stated_domain(model: DomainModule, name: str, row: str) -> str:
    try:
        return name if name in model.spec["domains"] else domain_named(model, name)
    except UsageError as error:
        raise UsageError(f"Row {row} of the table: {error}") from error
