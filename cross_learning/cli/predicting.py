"""predict."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from cross_learning.cli import ranking
from cross_learning.cli.options import PlainParser
from cross_learning.errors import UsageError, require
from cross_learning.files import write_csv
from cross_learning.training.checkpoints import load
from cross_learning.training.module import DomainModule
from datamodules.errors import some
from datamodules.names import name_key
from datamodules.unlabelled import read_inputs


def add_network_options(parser: Any) -> list[argparse.Action]:
    """The options that pick one network of a checkpoint."""
    which = parser.add_mutually_exclusive_group()
    return [
        which.add_argument("--domain", help="use this domain's network"),
        which.add_argument("--central", action="store_true", help="use the central network"),
        parser.add_argument("--model.network", dest="network", help="its import path, if it could not be stored"),
    ]


def open_model(options: argparse.Namespace) -> Any:
    """Load the checkpoint that the options name."""
    return load(options.ckpt_path, **({"network": options.network} if options.network else {}))


def domain_named(model: DomainModule, name: str | None) -> str:
    """The model's spelling of a domain's name."""
    names = model.spec["domains"]
    require(name is not None, f"Choose a network: --domain with one of {some(names)}, or --central.")
    alike = [own for own in names if own == name] or [own for own in names if name_key(own) == name_key(name or "")]
    require(len(alike) == 1, f"There is no domain {name!r}. Give one of {some(names)}, or ask for --central.")
    return alike[0]


def predict(args: Sequence[str]) -> None:
    """Write a CSV of predictions for an image, a folder of images or a table, or of each user's best items."""
    parser = PlainParser(prog="cross-learning predict", description=predict.__doc__)
    parser.add_argument("--ckpt_path", type=Path, required=True)
    parser.add_argument("--inputs", "--data.root", type=Path, help="for ranking, by default the ratings of the fit")
    parser.add_argument("--output", type=Path, default=Path("predictions.csv"))
    parser.add_argument("--decimal", choices=[".", ","], help="a table's decimal mark, where it is ambiguous")
    parser.add_argument("--encoding", help="a table's text encoding, if it is neither Unicode nor Windows-1252")
    group = parser.add_argument_group("for networks")
    for_networks = add_network_options(group)
    for_networks += [group.add_argument("--skip_unreadable", action="store_true", help="leave out damaged images")]
    for_ranking = ranking.add_options(parser.add_argument_group("for ranking"))
    options = parser.parse_args(args)
    model = open_model(options)
    ranks = not isinstance(model, DomainModule)
    for action in for_networks if ranks else for_ranking:
        unused = getattr(options, action.dest) == action.default
        require(unused, f"{action.option_strings[0]} does not apply to this checkpoint. Leave it out.")
    rows, sources = ranking.ranked_rows(model, options) if ranks else (_rows(model, options), [options.inputs])
    require(all(sources), "Give --inputs: an image, a folder of images, or a table.")
    require(
        options.output.resolve() not in [path.resolve() for path in (*sources, options.ckpt_path)],
        f"--output would overwrite {options.output}. Give another file.",
    )
    write_csv(options.output, rows)
    print(f"Predictions: {options.output}")


@torch.no_grad()
def _rows(model: DomainModule, options: argparse.Namespace) -> Iterator[Sequence[object]]:
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu", torch.float32)
    yield ["input", "domain", *model.target.decode(torch.zeros(1, model.target.num_outputs))]
    for names, stated, inputs in read_inputs(options.inputs, model.spec, vars(options)):
        if options.central:
            domains: list[str | None] = [None] * len(names)
        elif options.domain is None and stated is not None:
            domains = [_stated_domain(model, name, row) for row, name in zip(names, stated, strict=True)]
        else:
            domains = [domain_named(model, options.domain)] * len(names)
        predictions = torch.empty(len(names), model.target.num_outputs)
        for domain in dict.fromkeys(domains):
            own = [i for i, other in enumerate(domains) if other == domain]
            predictions[own] = model(inputs[own].to(model.device), domain).cpu()
        for name, domain, *cells in zip(names, domains, *model.target.decode(predictions).values(), strict=True):
            yield [name, domain or "(central)", *(float(f"{c:.7g}") if isinstance(c, float) else c for c in cells)]


def _stated_domain(model: DomainModule, name: str, row: str) -> str:
    try:
        return name if name in model.spec["domains"] else domain_named(model, name)
    except UsageError as error:
        raise UsageError(f"Row {row} of the table: {error}") from error
