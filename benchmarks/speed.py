"""Time training, caching and start-up against their references, side by side. See docs/speed.md."""

import argparse
import logging
import multiprocessing
import os
import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import ConcatDataset, DataLoader

from benchmarks.speed_data import CLASSES, make_tree, photographs
from benchmarks.speed_references import BATCH, EPSILON, bare_epoch, image_folder, script_epoch
from cross_learning import Agnostic, Consensus, FunctionalCrossLearning, ParametricCrossLearning
from cross_learning.networks.built_in import NETWORKS
from datamodules import DomainFolderDataModule, SyntheticRegressionDataModule

Timer = Callable[[], float]
Row = tuple[str, float, float]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CORES = os.cpu_count() or 1
WHOLE = {"test_fraction": 0, "val_fraction": 0}
BOTH_NETWORKS = {"epsilon": EPSILON, "warm_start": 0}  # a warm start's epochs train only one: not equal work


def now() -> float:
    """The time, once the device has caught up."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> Timer:
    """Seconds that a call takes."""

    def timer() -> float:
        start = now()
        work()
        return now() - start

    return timer


class EpochClock(Callback):
    """Notes when each epoch starts and ends."""

    def on_train_epoch_start(self, *_: Any) -> None:
        self.start = now()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.seconds = now() - self.start


def new_trainer(epochs: int, *callbacks: Callback, **options: Any) -> Trainer:
    """A Trainer that writes nothing, like the references."""
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(max_epochs=epochs, devices=1, callbacks=list(callbacks), **off, **options)


def our_epoch(model: Any, data: Any, epochs: int = 2) -> Timer:
    """Seconds of a fit's last epoch. The first also allocates the optimizer's state."""

    def timer() -> float:
        new_trainer(epochs, clock := EpochClock()).fit(model, data)
        return clock.seconds

    return timer


class Benchmark:
    """Each case yields rows of a description and two measurements."""

    def __init__(self, photos: Path, work: Path, repeats: int, scale: float) -> None:
        self.photos, self.work, self.repeats, self.scale = photos, work, repeats, scale

    def medians(self, *timers: Timer) -> list[float]:
        """Take turns, so that a change in the machine's load hits all alike."""
        rounds = [[timer() for timer in timers] for _ in range(self.repeats)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def tree(self, count: int, domains: int = 4, side: int | None = None) -> Path:
        """A tree of the photographs."""
        count = max(int(count * self.scale), 2 * domains)
        root = self.work / f"tree_{count}_{domains}_{side}"
        return root if root.exists() else make_tree(root, photographs(self.photos, side, side and 16), count, domains)

    def data(self, root: Path, size: int, **options: Any) -> DomainFolderDataModule:
        """Our reader of a tree."""
        return DomainFolderDataModule(root, image_size=size, cache_dir=self.work / "cache", **WHOLE | options)

    def against_the_script(self, name: str, size: int, count: int) -> Iterator[Row]:
        """Epochs with running and with exact distances, ours and the script's."""
        root, network = self.tree(count), NETWORKS[name]((3, size, size), CLASSES)

        def script(exact: bool, workers: int) -> Timer:
            (timer := timed(script_epoch(root, size, network, exact, workers, DEVICE)))()
            return timer

        workers = min(sorted({0, 1, max(CORES // 4, 1), min(CORES // 2, 8)}), key=lambda n: script(False, n)())
        ours = (
            our_epoch(
                FunctionalCrossLearning(network=name, constraint_evaluation=how, **BOTH_NETWORKS), self.data(root, size)
            )
            for how in ("running", "exact")
        )
        running, exact, their_running, their_exact = self.medians(*ours, script(False, workers), script(True, workers))
        title = f"{name} at {size} px, script with {workers} worker(s) per domain"
        yield f"{title}: its separate pass / our running distances", their_exact, running
        yield f"{title}: its separate pass / ours", their_exact, exact
        yield f"{title}: its running distances / ours", their_running, running

    def small_cnn(self) -> Iterator[Row]:
        yield from self.against_the_script("small_cnn", 64, 512)

    def alexnet(self) -> Iterator[Row]:
        yield from self.against_the_script("alexnet", 224, 96)

    def overhead(self) -> Iterator[Row]:
        root = self.tree(512)
        (bare := timed(bare_epoch(root, 64, NETWORKS["small_cnn"]((3, 64, 64), CLASSES), DEVICE)))()
        models = (FunctionalCrossLearning(**BOTH_NETWORKS), Consensus(), ParametricCrossLearning(0.1), Agnostic())
        loop, functional, pooled, parametric, agnostic = self.medians(
            bare, *(our_epoch(m, self.data(root, 64)) for m in models)
        )
        yield "functional / a bare loop", functional, loop
        yield "functional / one pooled network, 4 domains", functional, pooled
        yield "parametric / agnostic", parametric, agnostic
        data = self.data(self.tree(512, 16), 64, batch_size=4 * BATCH)
        yield (
            "functional / one pooled network, 16 domains",
            *self.medians(our_epoch(FunctionalCrossLearning(**BOTH_NETWORKS), data), our_epoch(Consensus(), data)),
        )

    def many_tasks(self) -> Iterator[Row]:
        total = max(int(16384 * self.scale), 256)
        sets = (SyntheticRegressionDataModule(tasks, total // tasks, 32, batch_size=256, **WHOLE) for tasks in (64, 4))
        yield (
            "64 MLP tasks / 4",
            *self.medians(*(our_epoch(FunctionalCrossLearning(**BOTH_NETWORKS), data) for data in sets)),
        )

    def cache(self) -> Iterator[Row]:
        for title, root in (("photographs", self.tree(1024)), ("3,000 px JPEGs", self.tree(64, side=3000))):
            folders = ConcatDataset([image_folder(folder, 224) for folder in root.iterdir()])

            def build(root: Path = root) -> float:
                shutil.rmtree(self.work / "cache", ignore_errors=True)
                return timed(lambda: self.data(root, 224).spec)()

            loaders = [DataLoader(folders, 8, num_workers=workers) for workers in (0, CORES)]
            ours, *passes = self.medians(
                build, *(timed(lambda loader=loader: sum(1 for _ in loader)) for loader in loaders)
            )
            yield f"one ImageFolder pass / building the cache, {title} to 224 px", min(passes), ours

    def growth(self) -> Iterator[Row]:
        small, large = self.tree(15_588, side=64), self.tree(150_000, side=64)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            results = []
            for root, size in ((small, 64), (small, 128), (large, 64)):
                data = self.data(root, size, batch_size=128)
                self.data(root, size).summary()
                results.append(pool.apply(_second_run, (data,)))
        (start, per_image, memory), (_, _, more_pixels), (_, many_per_image, many_memory) = results
        yield "microseconds per image, 150,000 images / 15,588", many_per_image, per_image
        yield "private MB, 150,000 images / 15,588", many_memory, memory
        yield "private MB, 128 px / 64 px", more_pixels, memory
        yield "seconds from the imports to the first step on 15,588 cached images / 2", start, 2


def _pooled_pixels(input_shape: tuple[int, ...], num_outputs: int) -> torch.nn.Module:
    """So small that the data's cost shows."""
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten(), torch.nn.Linear(48, num_outputs))


def _second_run(data: Any) -> tuple[float, float, float]:
    """In a new process: seconds to the first step, microseconds per image, and megabytes of private memory."""
    quieten()
    start, model = now(), FunctionalCrossLearning(network=_pooled_pixels, **BOTH_NETWORKS)
    new_trainer(1, clock := EpochClock()).fit(model, data)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return clock.start - start, 1e6 * clock.seconds / sum(data.spec["counts"]), int(status["RssAnon"].split()[0]) / 1024


def quieten() -> None:
    """Leave only the table."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def main(args: list[str] | None = None) -> None:
    """Print a Markdown table."""
    cases = ["small_cnn", "alexnet", "overhead", "many_tasks", "cache", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with JPEG files of about 70 KB")
    parser.add_argument("work", type=Path, help="a folder for generated trees and caches (4 GB)")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every number of images; raise it on a GPU")
    options = parser.parse_args(args)
    quieten()
    benchmark = Benchmark(options.photos, options.work, options.repeats, options.scale)
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__}, {hardware}\n\n| A / B | A | B | Ratio |\n|---|---|---|---|")
    for case in options.cases:
        for title, first, second in getattr(benchmark, case)():
            print(f"| {title} | {first:.3g} | {second:.3g} | {first / second:.2f} |", flush=True)


if __name__ == "__main__":
    main()
