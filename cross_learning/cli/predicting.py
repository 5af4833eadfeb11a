"""predict."""

import argparse
import functools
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
    place = _Places(names)[name or ""]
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
        )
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


@torch.no_grad()
def _rows(model: DomainModule, options: argparse.Namespace) -> Iterator[Sequence[object]]:
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu", torch.float32)
    yield ["input", "domain", *model.target.decode(torch.zeros(1, model.target.num_outputs))]
    known, unknown = model.spec["domains"], set()
    place_of = _Places(known).__getitem__
    for names, stated, inputs in read_inputs(options.inputs, model.spec, vars(options)):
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
        else:
            places = [known.index(domain_named(model, options.domain))] * len(names)
        predictions = model.predict_rows(inputs.to(model.device), torch.tensor(places, device=model.device)).cpu()
        for name, place, *cells in zip(names, places, *model.target.decode(predictions).values(), strict=True):
            rounded = (float(f"{cell:.7g}") if isinstance(cell, float) else cell for cell in cells)
            yield [name, "(central)" if place < 0 else known[place], *rounded]
    if unknown:
        print(f"Note: the central network served the unknown domains {some(sorted(unknown), 5)}.")


class _Places(dict[str, int]):
    """Each domain's index, under any spelling that fits only it. An unknown name gives -1."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__({name: place for place, name in enumerate(names)})
        self._names = names

    @functools.cached_property
    def _by_key(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, key in enumerate(map(name_key, self._names)):
            places[key] = -1 if key in places else place
        return places

    def __missing__(self, name: str) -> int:
        return self._by_key.get(name_key(name), -1)
