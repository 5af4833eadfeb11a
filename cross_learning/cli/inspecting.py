"""The inspect command."""

import json
from collections.abc import Sequence
from typing import Any

from cross_learning.cli.flags import with_flags
from cross_learning.cli.options import Options
from cross_learning.cli.printing import describe_target, table
from cross_learning.core.factories import instantiate
from cross_learning.errors import require
from datamodules import RatingsDataModule
from datamodules.errors import some


def inspect(args: Sequence[str]) -> None:
    """Show what a data set holds. It takes a path, --json, and fit's options for the data."""
    rest = [argument for argument in args if argument != "--json"]
    if rest and not rest[0].startswith("-"):
        rest.insert(0, "--data.root")
    section = Options("inspect", rest).settings["data"]
    if "skip_unreadable" in section["init_args"]:
        section["init_args"]["skip_unreadable"] = True  # so that they are listed beside the rest
    data = instantiate(section)
    if isinstance(data, RatingsDataModule):
        ratings = data.ratings
        summary: dict[str, Any] = {
            "ratings": len(ratings.values),
            "users": len(ratings.users),
            "items": len(ratings.items),
        }
        summary |= {"range": [ratings.values.min().item(), ratings.values.max().item()], "problems": data.notes()}
    else:
        require(hasattr(data, "summary"), f"inspect reads data in domains, and {section['class_path']} is not that.")
        summary = data.summary()
    summary["problems"] = list(map(with_flags, summary["problems"]))
    if "--json" in args:
        print(json.dumps(summary))
        return
    if "ratings" in summary:
        print(
            "{ratings:,} ratings from {range[0]:g} to {range[1]:g}, by {users:,} users of {items:,} items.".format(
                **summary
            )
        )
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
