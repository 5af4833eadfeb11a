"""Train with the defaults on whole image sets, from a tight epsilon to a loose one. See docs/results.md."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from cross_learning.cli import main as command


def main(args: list[str] | None = None) -> None:
    """Print a Markdown table. Finished runs are not repeated, and further options go to every fit."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("work", type=Path, help="receives the runs")
    parser.add_argument("--roots", type=Path, nargs="+", required=True, help="domain/class/image trees")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.01, 0.12, 1])
    options, extra = parser.parse_known_args(args)
    print("| Data | Epsilon | Test accuracy | Largest training distance | Largest multiplier |\n|---|---|---|---|---|")
    for root in options.roots:
        for epsilon in options.epsilons:
            name = f"{root.name}_{epsilon:g}"
            run = ["--trainer.default_root_dir", str(options.work), "--name", name, "--ckpt_path", "last"]
            data = ["--data.root", str(root), "--data.image_size", "32"]
            with contextlib.redirect_stdout(sys.stderr):
                command(["fit", *run, *data, "--model.epsilon", str(epsilon), *extra])
                command(["test", *run])
            metrics = json.loads((options.work / name / "metrics.json").read_text())
            distance, multiplier = (
                max(value for key, value in metrics.items() if key.startswith(tag))
                for tag in ("train/distance/", "multiplier/")
            )
            accuracy = 100 * metrics["test/accuracy_mean"]
            print(f"| {root.name} | {epsilon:g} | {accuracy:.1f} | {distance:.3f} | {multiplier:.2f} |", flush=True)


if __name__ == "__main__":
    main()
