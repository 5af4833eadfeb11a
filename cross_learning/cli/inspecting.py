"""The inspect command."""

import json
from collections.abc import Sequence

from cross_learning.cli.options import Options
from cross_learning.cli.printing import describe_target, table
from cross_learning.core.factories import instantiate
from cross_learning.errors import require


def inspect(args: Sequence[str]) -> None:
    """Show what a data set holds. It takes a path, --json, and fit's options for the data."""
    rest = [argument for argument in args if argument != "--json"]
    if rest and not rest[0].startswith("-"):
        rest.insert(0, "--data.root")
    section = Options("inspect", rest).settings["data"]
    if "skip_unreadable" in section["init_args"]:
        section["init_args"]["skip_unreadable"] = True  # so that they are listed beside the rest
    data = instantiate(section)
    require(hasattr(data, "summary"), f"inspect reads data in domains, and {section['class_path']} is not that.")
    summary = data.summary()
    if "--json" in args:
        print(json.dumps(summary))
        return
    rows = [[name, *counts.values()] for name, counts in summary["domains"].items()]
    print(table([["domain", "train", "val", "test"], *rows]))
    print(f"\n{describe_target(summary, 100)}")
    if columns := data.spec.get("columns"):
        kinds = (
            f"{c['name']} ({len(c['categories'])} categories)" if "categories" in c else c["name"] for c in columns
        )
        print(f"Features: {', '.join(kinds)}")
    for problem in summary["problems"]:
        print(f"Note: {problem}")
