"""predict."""

import argparse
import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from cross_learning.cli import ranking
from cross_learning.cli.flags import with_flags
from cross_learning.cli.options import PlainParser
from cross_learning.core.intervals import NO_INTERVALS, Bounds
from cross_learning.errors import UsageError, require
from cross_learning.files import write_csv
from cross_learning.places import Places
from cross_learning.training.checkpoints import load
from cross_learning.training.module import DomainModule
from datamodules.errors import some
from datamodules.names import name_key
from datamodules.tables import read_columns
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
    place = Places(model.spec)[name or ""]
    require(place >= 0, f"There is no domain {name!r}. Give one of {some(names)}, or ask for --central.")
    return names[place]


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
    for_networks += [
        group.add_argument(
            "--unknown_domains", choices=["error", "central"], default="error", help="what serves their rows"
        ),
        group.add_argument("--keep", type=_names, metavar="[COLUMN,...]", help="copy these columns to the output"),
        group.add_argument("--missing", type=_names, metavar="[TEXT,...]", help="further markers of a missing cell"),
        group.add_argument("--day_first", type=_yes_or_no, metavar="true|false", help="whether 01/02 is in February"),
    ]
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


def _names(text: str) -> list[str]:
    """Read a or [a,b]. A name with a comma goes in double quotes."""
    listed = text.startswith("[") and text.endswith("]")
    return [name.strip() for name in next(csv.reader([text[1:-1]], skipinitialspace=True))] if listed else [text]


def _yes_or_no(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("give true or false")
    return text.lower() == "true"


def _kept_columns(model: DomainModule, options: argparse.Namespace, ours: list[str]) -> dict[str, list[str]]:
    """The columns of --keep. One that is named like a column of ours gets input/ in front."""
    if not options.keep:
        return {}
    require(model.spec.get("input_kind") == "table", "--keep copies a table's columns. Leave it out for images.")
    names = list({name_key(name): name for name in options.keep}.values())
    columns = read_columns(options.inputs, names, vars(options), model.spec)
    return {f"input/{name}" if name in ours else name: cells for name, cells in zip(names, columns, strict=True)}


def _columns(model: DomainModule, bounds: Bounds | None, predictions: Tensor, domains: Tensor) -> dict[str, list[Any]]:
    """The target's columns, and in regression the ends of the interval."""
    columns = model.target.decode(predictions)
    if model.predicts_one_number:
        ends = [end.tolist() for end in bounds(predictions, domains)] if bounds else [[None] * len(domains)] * 2
        columns |= {name: end for name, end in zip(("lower", "upper"), ends, strict=True) if name not in columns}
    return columns


@torch.no_grad()
def _rows(model: DomainModule, options: argparse.Namespace) -> Iterator[Sequence[object]]:
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu", torch.float32)
    known, unknown, bounds = model.spec["domains"], set(), model.bounds()
    ours = ["input", "domain", *_columns(model, None, torch.zeros(1, model.target.num_outputs), torch.zeros(1))]
    chunks = read_inputs(options.inputs, model.spec, vars(options))
    kept = _kept_columns(model, options, ours)
    yield [*ours, *kept]
    kept_rows = zip(*kept.values(), strict=True)
    place_of = Places(model.spec).__getitem__
    for names, stated, inputs in chunks:
        if options.central:
            places = [-1] * len(names)
        elif options.domain is None and stated is not None:
            places = list(map(place_of, stated))
            unknown |= {name for name, place in zip(stated, places, strict=True) if place < 0}
            if unknown and options.unknown_domains != "central":
                raise UsageError(
                    f"Row {names[places.index(-1)]} of the table: there is no domain {stated[places.index(-1)]!r}. "
                    f"Give one of {some(known)}, add it with adapt, or set --unknown_domains central."
                )
        elif options.unknown_domains == "central" and options.domain is not None:
            places = [place_of(options.domain)] * len(names)
        elif options.domain is None and len(known) == 1:
            places = [0] * len(names)
        else:
            places = [known.index(domain_named(model, options.domain))] * len(names)
        domains = torch.tensor(places)
        predictions = model.predict_rows(*move_data_to_device((inputs, domains), model.device)).cpu()
        columns = _columns(model, bounds, predictions, domains)
        for name, place, *cells in zip(names, places, *columns.values(), strict=True):
            rounded = (float(f"{cell:.7g}") if isinstance(cell, float) else cell for cell in cells)
            yield [name, "(central)" if place < 0 else known[place], *rounded, *next(kept_rows, ())]
    if unknown:
        print(f"Note: the central network served the unknown domains {some(sorted(unknown), 5)}.")
    if model.predicts_one_number and bounds is None:
        print(with_flags(f"Note: lower and upper are empty. {NO_INTERVALS}"))
