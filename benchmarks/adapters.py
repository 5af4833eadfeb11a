"""What adapters cost beside one pooled network, and how accurate the small CNN is with them. See docs/results.md."""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import seed_everything

from benchmarks.speed_data import invent_photographs, make_tree, photographs
from benchmarks.speed_timing import DEVICE, EpochClock, as_the_command, new_trainer
from cross_learning import Consensus, FunctionalCrossLearning
from cross_learning.sweep.intervals import over_seeds
from datamodules import DomainFolderDataModule

NETWORKS = {"timm/resnet18.a1_in1k": (128, 2), "hf/facebook/dinov2-small": (112, 6)}  # pixels; layers in the last block
IMAGES, BATCH, EPOCHS, DOMAINS = 100, 25, 4, (4, 50)


def _peak_megabytes() -> float:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _measure(network: str, size: int, root: Path, held: Any) -> tuple[float, ...]:
    """In a new process: an epoch's seconds, the peak memory with and without what came before, and the file's size."""
    as_the_command()
    options = {"test_fraction": 0, "val_fraction": 0, "batch_size": BATCH, "cache_dir": root.parent / "cache"}
    data = DomainFolderDataModule(root, image_size=size, **options)
    data.summary()
    model = (
        FunctionalCrossLearning(network=network, task_networks=held, warm_start=0)
        if held
        else Consensus(network=network)
    )
    before, trainer = _peak_megabytes(), new_trainer(EPOCHS, clock := EpochClock())
    trainer.fit(model, data)
    trainer.save_checkpoint(file := root.parent / "last.ckpt")
    peak = _peak_megabytes()
    return statistics.median(clock.seconds[1:]), peak, peak - before, file.stat().st_size / 1e6


def costs(work: Path, networks: dict[str, tuple[int, int]]) -> None:
    """The pooled network runs first and last, on four domains: with fifty, its batches would have to be larger."""
    files = photographs(invent_photographs(work / "photos"), 256)
    trees = {count: make_tree(work / f"tree_{count}", files, IMAGES, count) for count in DOMAINS}
    print(
        "| Network | Held as | Domains | Epoch | Peak memory | Peak less imports | Checkpoint |"
        + "\n"
        + "|---" * 7
        + "|"
    )
    for network, (size, last_block) in networks.items():
        kinds = {"head": {}, "last block": {"layers": last_block}, "all": {"layers": "all"}}
        cases = [(name, count, options) for name, options in kinds.items() for count in DOMAINS]
        cases.append(("all, frozen", DOMAINS[1], {"layers": "all", "shared": "frozen"}))
        runs = [(trees[count], {"class_path": "adapters", "init_args": options}) for _, count, options in cases]
        runs = [(trees[DOMAINS[0]], None), *runs, (trees[DOMAINS[0]], "copies"), (trees[DOMAINS[0]], None)]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            first, *results, last = np.array([pool.apply(_measure, (network, size, *run)) for run in runs])
        pooled = (first + last) / 2
        sizes = " | ".join(f"{value:,.0f} MB" for value in pooled[1:])
        print(f"| {network}, {size} px | one pooled network | | {first[0]:.2f} and {last[0]:.2f} s | {sizes} |")
        for (name, count, _), result in zip([*cases, ("copies", DOMAINS[0], None)], results, strict=True):
            print(f"| | {name} | {count} | {' | '.join(f'{ratio:.2f}' for ratio in result / pooled)} |", flush=True)


def accuracy(root: Path, seeds: int, epochs: int) -> None:
    """The small CNN at 64 px with five images per class and domain. Nothing is tuned."""
    as_the_command()
    models = {
        "one pooled network": Consensus,
        "copies": FunctionalCrossLearning,
        "adapters in the head": lambda: FunctionalCrossLearning(task_networks="adapters"),
    }
    scores = np.zeros((len(models), seeds))
    for seed in range(seeds):
        data = DomainFolderDataModule(root, augment=True, train_per_class=5, val_fraction=0, draw=seed)
        for place, make in enumerate(models.values()):
            seed_everything(seed, verbose=False)
            (trainer := new_trainer(epochs)).fit(model := make(), data)
            scores[place, seed] = 100 * trainer.test(model, data, verbose=False)[0]["test/accuracy_mean"]
    rows = dict(zip(models, scores, strict=True))
    rows |= {"adapters minus pooled": scores[2] - scores[0], "adapters minus copies": scores[2] - scores[1]}
    for name, values in rows.items():
        print(f"| {name} | {values.mean():.1f} ± {over_seeds(values):.1f} |")


def main(args: list[str] | None = None) -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", type=Path, metavar="TREE", help="score the small CNN on these images instead")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args(args)
    if options.accuracy:
        accuracy(options.accuracy, options.seeds, options.epochs)
    else:
        with tempfile.TemporaryDirectory() as work:
            costs(Path(work), NETWORKS)


if __name__ == "__main__":
    main()
