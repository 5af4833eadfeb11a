"""predict."""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from cross_learning import fitting
from cross_learning.cli import ranking, runs
from cross_learning.cli.messages import with_flags
from cross_learning.cli.options import Options, PlainParser, names_in
from cross_learning.core.factories import instantiate
from cross_learning.core.intervals import COVERAGE, NO_INTERVALS
from cross_learning.core.predictor import Predictor, ends_at
from cross_learning.core.spec import FROM_LOADERS
from cross_learning.errors import UsageError, require
from cross_learning.files import replacing, write_csv
from cross_learning.places import Places
from cross_learning.training.checkpoints import KEY, load, read_checkpoint
from cross_learning.training.feeds import feed_of
from cross_learning.training.module import DomainModule
from datamodules.errors import some
from datamodules.names import name_key
from datamodules.tables import read_columns
from datamodules.tables.numbers import is_number
from datamodules.unlabelled import read_inputs


def add_network_options(parser: Any) -> list[argparse.Action]:
    """The options that pick one network of a checkpoint."""
    which = parser.add_mutually_exclusive_group()
    return [
        which.add_argument("--domain", help="use this domain's network"),
        which.add_argument("--central", action="store_true", help="use the central network"),
        parser.add_argument("--model.network", dest="network", help="its import path, if it could not be stored"),
    ]


def add_quantile_options(parser: Any) -> list[argparse.Action]:
    """The options that `quantiles_of` reads."""
    return [
        parser.add_argument("--level", type=float, default=COVERAGE, help="the share of targets from lower to upper"),
        parser.add_argument("--quantiles", type=names_in, metavar="[P,...]", help="add these, such as [0.1,0.5]"),
    ]


def quantiles_of(options: argparse.Namespace, has_intervals: bool) -> dict[str, float]:
    """The probabilities of a regression's further columns, by their names."""
    given = options.quantiles or ()
    require(all(map(is_number, given)), f"--quantiles is {given}. Give numbers between 0 and 1.")
    require(
        has_intervals or (options.level == COVERAGE and not given),
        "--level and --quantiles need a regression with intervals, and in an export all domains. Leave them out.",
    )
    return ends_at(options.level) | {f"quantile/{p}": float(p) for p in given}


def open_model(options: argparse.Namespace) -> Any:
    """Load the checkpoint that the options name."""
    return load(options.ckpt_path, **({"network": options.network} if options.network else {}))


def place_of(model: DomainModule, name: str | None) -> int:
    """The index of the domain that --domain names."""
    names, place = some(model.spec.domains), Places(model.spec)[name or ""]
    require(name is not None, f"Choose a network: --domain with one of {names}, or --central.")
    require(place >= 0, f"There is no domain {name!r}. Give one of {names}, or ask for --central.")
    return place


def predict(args: Sequence[str]) -> None:
    """Write a CSV of predictions for an image, a folder of images or a table, or of each user's best items.

    With a datamodule of your own it takes fit's --data options, and predicts from its predict_dataloader.
    """
    (first := argparse.ArgumentParser(add_help=False, exit_on_error=False)).add_argument("--ckpt_path", nargs="?")
    path = first.parse_known_args(args)[0].ckpt_path
    checkpoint = read_checkpoint(path, lazily=True) if path else {KEY: {}}
    names_data = any(re.match("--data(=|$)", argument) for argument in args)
    if names_data or checkpoint[KEY].get("spec", {}).get("input_kind") == FROM_LOADERS:
        return _predict_from_loaders(args)
    add = (parser := PlainParser(predict)).add_argument
    add("--ckpt_path", type=Path, required=True)
    add("--inputs", "--data.root", type=Path, help="for ranking, by default the ratings of the fit")
    add("--output", type=Path, default=Path("predictions.csv"))
    for_files = [
        add("--decimal", choices=[".", ","], help="a table's decimal mark, where it is ambiguous"),
        add("--encoding", help="a table's text encoding, if it is not Unicode"),
    ]
    for_networks = add_network_options(group := parser.add_argument_group("for networks"))
    add = group.add_argument
    for_networks += [add("--unknown_domains", choices=["error", "central"], default="error", help="what serves them")]
    for_images = [add("--skip_unreadable", action="store_true", help="leave out damaged images")]
    for_tables = [
        add("--keep", type=names_in, metavar="[COLUMN,...]", help="copy these columns to the output"),
        *add_quantile_options(group),
        add("--missing", type=names_in, metavar="[TEXT,...]", help="further markers of a missing cell"),
        add("--day_first", type=str.lower, choices=["true", "false"], help="whether 01/02 is in February"),
    ]
    for_ranking = ranking.add_options(parser.add_argument_group("for ranking"))
    model = open_model(options := parser.parse_args(args))
    kind = model.spec.input_kind if isinstance(model, DomainModule) else "ratings"
    by_kind = {"ratings": for_ranking + for_files, "table": for_networks + for_tables + for_files}
    by_kind["image"] = for_networks + for_images
    for action in {*for_ranking, *by_kind["table"], *for_images}.difference(by_kind.get(kind or "", for_networks)):
        unused = getattr(options, action.dest) == action.default
        require(unused, f"{action.option_strings[0]} does not apply to this checkpoint. Leave it out.")
    options.day_first = options.day_first and options.day_first == "true"
    stored = checkpoint.get("datamodule_hyper_parameters", {})
    if kind == "ratings":
        rows, source = ranking.ranked_rows(model, options, stored)
    else:
        require(options.inputs, "Give --inputs: an image, a folder of images, or a table.")
        rows, source = _rows(model, options), options.inputs
    runs.check_output(options.output, source, options.ckpt_path, stored.get("root"), stored.get("manifest"))
    write_csv(options.output, rows)
    print(f"Predictions: {options.output}")


def _add_loader_options(parser: Any) -> None:
    runs.add_options(parser)
    parser.add_argument("--output", type=str | None, help="FILE.csv, or FILE.pt for each domain's batches of outputs.")


def _predict_from_loaders(args: Sequence[str]) -> None:
    options = Options("predict", args, _add_loader_options)
    checkpoint = runs.open_checkpoint(options, runs.locate(options)[0])[0]
    model, data = fitting.restore(options.settings, checkpoint), instantiate(options.settings["data"])
    plain = isinstance(model, DomainModule) and feed_of(data) is None
    require(plain, "Here --data takes a datamodule of plain loaders. Give files as --inputs.")
    dense = model.spec.get("dense")
    trainer = options.make_trainer(enable_progress_bar=False, enable_checkpointing=False)
    output = Path(options.settings["output"] or f"predictions.{'pt' if dense else 'csv'}")
    require(output.suffix == ".pt" or not dense, "Dense predictions fit no table. Give an --output that ends in .pt.")
    require(trainer.world_size == 1, "predict takes one device. Set `devices` 1.")
    runs.check_output(output, options.settings["ckpt_path"], options.settings["data"]["init_args"].get("root"))
    found: Any = trainer.predict(model, datamodule=data)
    names = ["(central)" if name is None else str(name) for name in trainer.predict_dataloaders or ()]
    batches = dict(zip(names, found if names[1:] else [found], strict=True))
    if output.suffix == ".pt":
        with replacing(output) as file:
            torch.save(batches, file)
    else:
        rows = [(name, model.target.as_rows(batch).cpu()) for name in names for batch in batches[name]]
        places, predictor = Places(model.spec), Predictor(model)
        domains = [name for name, batch in rows for _ in batch]
        outputs = torch.cat([batch for _, batch in rows]).double()
        columns = predictor.decode(outputs, torch.tensor([places[name] for name in domains]))
        numbers = [row + 1 for name in names for row in range(domains.count(name))]
        write_csv(output, [["input", "domain", *columns], *zip(numbers, domains, *columns.values(), strict=True)])
    print(f"Predictions: {output}")


def _places(model: DomainModule, options: argparse.Namespace, places: Places, names: list, stated: Any) -> list[int]:
    """The network that serves each of some rows, whose own domains may be `stated`."""
    known = model.spec.domains
    if options.central:
        return [-1] * len(names)
    if options.domain is not None and options.unknown_domains == "central":
        return [places[options.domain]] * len(names)
    if options.domain is not None or stated is None:
        return [0 if options.domain is None and len(known) == 1 else place_of(model, options.domain)] * len(names)
    if -1 in (found := [places[name] for name in stated]) and options.unknown_domains != "central":
        raise UsageError(
            f"Row {names[found.index(-1)]} of the table: there is no domain {stated[found.index(-1)]!r}. "
            f"Give one of {some(known)}, add it with adapt, or set --unknown_domains central."
        )
    return found


def _rows(model: DomainModule, options: argparse.Namespace) -> Iterator[Sequence[object]]:
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu", torch.float32)
    predictor, served = (
        Predictor(model, quantiles_of(options, bool(model.bounds()))),
        [*model.spec.domains, "(central)"],
    )
    unknown = set[str]()
    by_name = Places(model.spec)
    example = model.rescale(model.tensor([[0.0] * model.target.num_outputs])).cpu()
    digits = ".9g" if example.dtype == torch.float32 else ""  # all that the model computes
    ours = ["input", "domain", *predictor.decode(example.double(), torch.tensor([0]))]
    chunks = read_inputs(options.inputs, model.spec, vars(options))
    keep = list({name_key(name): name for name in options.keep or ()}.values())
    kept_rows = zip(*read_columns(options.inputs, keep, vars(options), model.spec) if keep else (), strict=True)
    yield [*ours, *(f"input/{name}" if name in ours else name for name in keep)]
    for names, stated, inputs in chunks:
        places = _places(model, options, by_name, names, stated)
        given = [options.domain] * len(names) if options.domain or options.central else stated or []
        unknown |= {name for name, place in zip(given, places, strict=False) if place < 0 and name is not None}
        for name, place, *cells in zip(names, places, *predictor(inputs, torch.tensor(places)).values(), strict=True):
            rounded = (float(format(cell, digits)) if isinstance(cell, float) else cell for cell in cells)
            yield [name, served[place], *rounded, *next(kept_rows, ())]
    if unknown:
        print(f"Note: the central network served the unknown domains {some(sorted(unknown), 5)}.")
    if predictor.has_ends and predictor.bounds is None:
        print(with_flags(f"Note: lower and upper are empty. {NO_INTERVALS}"))
