"""demo: four ordinary runs of the preset `demo`, side by side."""

import contextlib
import io
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from cross_learning.cli import runs, scoring, training
from cross_learning.cli.config_files import read_config
from cross_learning.cli.options import PlainParser
from cross_learning.cli.printing import table
from cross_learning.errors import require
from cross_learning.presets import presets
from cross_learning.training.checkpoints import KEY, read_checkpoint

_OURS = "cross-learning"
_OTHERS = {
    "consensus": "one network for all domains",
    "agnostic": "a separate network for each domain",
    "fine-tuning": "consensus, and then a copy that trains on each domain alone",
}
Scores = Mapping[str, Mapping[str, float]]


def demo(args: Sequence[str]) -> None:
    """Train cross-learning, both extremes and fine-tuning on a built-in example, and compare their test scores."""
    preset = read_config(config := str(presets()["demo"]))
    parser = PlainParser(demo)
    parser.add_argument("--epsilon", type=float, help="by default the data sets it")
    parser.add_argument("--seed", type=int, default=0, help="of the split and the first weights")
    parser.add_argument("--trainer.default_root_dir", dest="runs", type=Path, default=Path("runs"))
    options = parser.parse_args(args)
    given, epsilon = options.epsilon, options.epsilon or "auto"
    require(given is None or 0 < given < math.inf, f"--epsilon is {given}. Give a positive number.")
    require(0 <= options.seed < 2**32, f"--seed is {options.seed}. Give a whole number from 0 to {2**32 - 1}.")
    data, folder = preset["data"]["init_args"], runs.new_run(options.runs / "demo")
    print(
        f"The domains are handwritten digits, turned by {', '.join(map(str, data['angles']))} degrees.\n"
        f"Each has {data['train_per_class']} training images of each digit, and the networks are small MLPs.\n"
    )
    shared = ["--config", config, "--seed_everything", str(options.seed), "--data.split_seed", str(options.seed)]
    scores = {}
    for name, meaning in _OTHERS.items():
        print(f"Training {name}: {meaning}", flush=True)
        (rate,) = preset["sweep"]["lrs"][method := name.replace("-", "_")]
        scores[name] = _run(folder / name, [*shared, "--model.method", method, "--model.lr", str(rate)])
    print(f"Training {_OURS} (epsilon {epsilon}): each domain is kept near a central network", flush=True)
    scores[_OURS] = _run(folder / _OURS, [*shared, "--model.epsilon", str(epsilon)])
    stored = read_checkpoint(folder / _OURS / "checkpoints" / "last.ckpt")[KEY]
    domains, tested = stored["spec"]["domains"], len(stored["split"]["test"])
    print(f"\nTest accuracy in percent, and cross-learning's multipliers:\n\n{_table(scores, domains)}\n")
    print(f"{_on_constraints(scores[_OURS], domains)}\n{_on_accuracy(scores, tested)}\n\n{_where_next(folder)}")


def _run(folder: Path, options: list[str]) -> dict[str, float]:
    run = ["--trainer.default_root_dir", str(folder.parent), "--name", folder.name, "--trainer.accelerator", "cpu"]
    with contextlib.redirect_stdout(io.StringIO()):
        training.fit([*run, *options])
        scoring.test([*run, "--ckpt_path", "last"])
    return json.loads((folder / "metrics.json").read_bytes())


def _table(scores: Scores, domains: list[str]) -> str:
    def accuracies(ending: str) -> list[str]:
        return [f"{100 * own[f'test/accuracy{ending}']:.1f}" for own in scores.values()]

    rows = [[name, *accuracies(f"/{name}"), f"{scores[_OURS][f'multiplier/{name}']:.3f}"] for name in domains]
    return table([["domain", *scores, "multiplier"], *rows, ["mean", *accuracies("_mean"), ""]])


def _on_constraints(ours: Mapping[str, float], domains: list[str]) -> str:
    multipliers = {name: ours[f"multiplier/{name}"] for name in domains}
    if not (active := sum(value > 0 for value in multipliers.values())):
        return "Every multiplier is 0: no constraint binds at the end, so the domains depart as far as they like."
    largest = max(domains, key=multipliers.__getitem__)
    return (
        f"{active} of {len(domains)} multipliers are above 0: the constraint is holding those domains near the central "
        f"network.\n{largest} has the largest, so it is held hardest."
    )


def _on_accuracy(scores: Scores, tested: int) -> str:
    ours = scores[_OURS]["test/accuracy_mean"]
    leads = {name: 100 * (ours - scores[name]["test/accuracy_mean"]) for name in _OTHERS}
    *said, last = (f"{abs(lead):.1f} points {'below' if lead < 0 else 'above'} {name}" for name, lead in leads.items())
    error = 100 * math.sqrt(ours * (1 - ours) / tested)
    return (
        f"Cross-learning is {', '.join(said)} and {last}.\nThis is one seed, and on {tested} test images an accuracy "
        f"has a standard error of {error:.1f} points."
    )


def _where_next(folder: Path) -> str:
    steps = {
        f"tensorboard --logdir {shlex.quote(str(folder))}": "multipliers and distances by epoch",
        "cross-learning demo --epsilon 0.1": "a fixed bound; --seed 1 draws other images",
        "cross-learning fit --data.root YOUR_DATA": "a domain/class/image tree, or a table (README.md)",
        "docs/method.md": "the method, and how to read the multipliers",
        "docs/results.md": "other seeds, and real data",
    }
    width = max(map(len, steps))
    lines = (f"  {step:{width}}  {meaning}" for step, meaning in steps.items())
    return "\n".join(["Next (after make run, first: source .venv/bin/activate)", *lines])
