"""Run the paper's comparison on Office-Home or another domain/class/image tree. It continues where it stopped."""

import argparse
from pathlib import Path

from benchmarks.paper.choices import settle
from benchmarks.paper.comparison import compare
from benchmarks.paper.report import report, report_training
from benchmarks.paper.runs import Runner


def main(args: list[str] | None = None) -> None:
    """Print the tables of docs/results.md, and draw its figure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the tree, or a zip of it")
    parser.add_argument("work", type=Path, help="receives results.jsonl and paper.svg")
    parser.add_argument("--choices", action="store_true", help="do the short runs on validation images instead")
    parser.add_argument("--only", nargs="+", metavar="SETTING", help="such as agnostic 'functional 0.12'")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on one GPU or one core each")
    parser.add_argument("--network", help="in place of the paper's AlexNet")
    parser.add_argument("--image_size", type=int, help="in place of the paper's 224")
    parser.add_argument("--epochs", type=int, help="for every run, in place of its own number")
    options = parser.parse_args(args)
    options.work.mkdir(parents=True, exist_ok=True)
    model = {"network": options.network} if options.network else {}
    data = {"image_size": options.image_size} if options.image_size else {}
    runner = Runner(options.data, options.work / "results.jsonl", options.jobs, model, data, options.epochs)
    if options.choices:
        print("Chosen:", settle(runner))
    else:
        results = compare(runner, options.seeds, options.only)
        report(results, options.work / "paper.svg")
        report_training(results)


if __name__ == "__main__":
    main()
