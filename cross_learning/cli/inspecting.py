"""inspect and prepare, which read the data as fit would."""

import json
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from cross_learning import fitting
from cross_learning.cli.messages import with_flags
from cross_learning.cli.options import Options
from cross_learning.cli.printing import describe_target, table
from cross_learning.core.factories import instantiate
from cross_learning.errors import require
from cross_learning.training.feeds import Managed
from cross_learning.training.module import DomainModule
from datamodules import RatingsDataModule
from datamodules.errors import some

_RATINGS = "{ratings:,} ratings from {range[0]:g} to {range[1]:g}, by {users:,} users of {items:,} items."


def prepare(args: Sequence[str]) -> None:
    """Fill the caches that fit or sweep would fill with the same options: images, weights and features."""
    settings = Options("prepare", args).resolve()
    model, data = fitting.make_model(settings), instantiate(settings["data"])
    data.prepare_data()
    if isinstance(model, DomainModule) and isinstance(data, Managed):
        model.build_for(data)
        alone = Trainer(
            accelerator=settings["trainer"]["accelerator"], devices=1, plugins=[LightningEnvironment()], logger=False
        )
        model.attach(data, alone.strategy.root_device)
    cache = getattr(data, "cache_dir", None)
    cached = cache and ("columns" not in (spec := getattr(model, "spec", {})) or "text" in spec)
    print(f"Ready. The cache is in {cache}" if cached else "Ready. This data needs no cache of ours.")


def inspect(args: Sequence[str]) -> None:
    """Show what a data set holds. It takes a path, --json, and fit's options for the data."""
    rest = [argument for argument in args if argument != "--json"]
    if rest and not rest[0].startswith("-"):
        rest.insert(0, "--data.root")
    section = Options("inspect", rest).resolve()["data"]
    if "skip_unreadable" in section["init_args"]:
        section["init_args"]["skip_unreadable"] = True  # so that they are listed beside the rest
    if isinstance(data := instantiate(section), RatingsDataModule):
        values, users, items = data.ratings.values, data.ratings.users, data.ratings.items
        summary: dict[str, Any] = {"ratings": len(values), "users": len(users), "items": len(items)}
        summary |= {"range": [values.min().item(), values.max().item()], "problems": data.notes()}
    else:
        require(isinstance(data, Managed), "inspect needs one of this package's datamodules. Change --data.")
        summary = data.summary()
    summary["problems"] = list(map(with_flags, summary["problems"]))
    if "--json" in args:
        print(json.dumps(summary))
        return
    if "ratings" in summary:
        print(_RATINGS.format(**summary))
    else:
        _print_domains(summary)
    for problem in summary["problems"]:
        print(f"Note: {problem}")


def _print_domains(summary: dict[str, Any]) -> None:
    rows = [[name, *counts.values()] for name, counts in summary["domains"].items()]
    print(table([["domain", "train", "val", "test"], *rows]))
    print(f"\n{describe_target(summary, 100)}")
    if columns := summary.get("columns"):
        rows = [[column["name"], column["kind"], column["missing"], _range(column)] for column in columns]
        print(f"\n{table([['feature', 'kind', 'missing', 'range'], *rows])}\n")


def _range(column: dict[str, Any]) -> str:
    if column["kind"] == "text":
        return "{0} to {2} words, median {1}".format(*column["words"])
    if column["kind"] == "category":
        return f"{column['categories']} categories: {some([name[:20] for name in column['commonest'][:3]])}"
    return " to ".join(end if isinstance(end, str) else f"{end:.7g}" for end in column["range"])
