"""Time training, caching and start-up against their references, side by side. See docs/results.md."""

import argparse
import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader

from benchmarks.speed_data import make_tree, photographs
from benchmarks.speed_references import BATCH, EPSILON, bare_epoch, image_folder, script_seconds
from benchmarks.speed_timing import (
    DEVICE,
    EpochClock,
    EpochProfile,
    Timer,
    as_the_command,
    new_trainer,
    now,
    our_epoch,
    timed,
)
from cross_learning import Agnostic, Consensus, FunctionalCrossLearning, ParametricCrossLearning
from datamodules import DomainFolderDataModule, SyntheticRegressionDataModule

Row = tuple[str, float, float | None]
CORES = os.cpu_count() or 1
WHOLE = {"test_fraction": 0, "val_fraction": 0}
SPAWN = multiprocessing.get_context("spawn")
functional = partial(FunctionalCrossLearning, EPSILON, warm_start=0)  # a warm start would not be equal work


class Benchmark:
    """Each case yields rows of a description, a measurement, and the one to compare it with, if any."""

    def __init__(self, photos: Path, work: Path, repeats: int, scale: float) -> None:
        self.photos, self.work, self.repeats, self.scale = photos, work, repeats, scale

    def medians(self, *timers: Callable[[], Any]) -> list[Any]:
        """Take turns, so that a change in the machine's load hits all alike."""
        rounds = [[timer() for timer in timers] for _ in range(self.repeats)]
        return np.median(rounds, axis=0).tolist()

    def tree(self, count: int, domains: int = 4, side: int | None = None) -> Path:
        """A tree of the photographs."""
        count = max(int(count * self.scale), 2 * domains)
        root = self.work / f"tree_{count}_{domains}_{side}"
        return root if root.exists() else make_tree(root, photographs(self.photos, side, side and 16), count, domains)

    def data(self, root: Path, size: int, **options: Any) -> DomainFolderDataModule:
        """Our reader of a tree."""
        return DomainFolderDataModule(root, image_size=size, cache_dir=self.work / "cache", **WHOLE | options)

    def against_the_script(self, name: str, size: int, root: Path, **variants: Timer) -> Iterator[Row]:
        """Epochs with running and with exact distances, ours and the script's, and any variants of ours."""
        # The script gets a process as Python starts it: with the usual allocator and way of starting workers.
        with ProcessPoolExecutor(1, SPAWN, multiprocessing.set_start_method, (None, True)) as process:

            def script(workers: int, exact: bool) -> Timer:
                return lambda: process.submit(script_seconds, root, name, size, workers, exact).result()

            choices = sorted({0, 1, max(CORES // 4, 1), min(CORES // 2, 8)})
            workers = min(choices, key=lambda count: self.medians(script(count, False))[0])
            ours = (
                our_epoch(partial(functional, network=name, constraint_evaluation=how), self.data(root, size))
                for how in ("running", "exact")
            )
            their_running, their_exact, running, exact, *others = self.medians(
                script(workers, False), script(workers, True), *ours, *variants.values()
            )
        title = f"{name} at {size} px, script with {workers} worker(s) per domain"
        yield f"{title}: its separate pass / our running distances", their_exact, running
        yield f"{title}: its separate pass / ours", their_exact, exact
        yield f"{title}: its running distances / ours", their_running, running
        for variant, seconds in zip(variants, others, strict=True):
            yield f"{title}: its separate pass / our running distances with {variant}", their_exact, seconds

    def small_cnn(self) -> Iterator[Row]:
        data = self.data(root := self.tree(512), 64)
        warm_start = our_epoch(partial(functional, warm_start=0.5), data, skip=0)
        bf16 = our_epoch(functional, data, precision="bf16-mixed")
        adapters = our_epoch(partial(functional, task_networks="adapters"), self.data(root, 64))
        yield from self.against_the_script("small_cnn", 64, root, warm_start=warm_start, bf16=bf16, adapters=adapters)
        if DEVICE == "cpu":
            new_trainer(2, profile := EpochProfile()).fit(functional(), data)
            convolutions = sum(seconds for operator, seconds in profile.seconds.items() if "conv" in operator)
            yield "profile of our epoch: convolutions / all operators", convolutions, sum(profile.seconds.values())

    def alexnet(self) -> Iterator[Row]:
        yield from self.against_the_script("alexnet", 224, self.tree(128))

    def overhead(self) -> Iterator[Row]:
        root = self.tree(512)
        (bare := timed(bare_epoch(root, "small_cnn", 64)))()
        models = (functional, Consensus, partial(ParametricCrossLearning, 0.1), Agnostic)
        loop, ours, pooled, parametric, agnostic = self.medians(
            bare, *(our_epoch(model, self.data(root, 64)) for model in models)
        )
        yield "functional / a bare loop", ours, loop
        yield "functional / one pooled network, 4 domains", ours, pooled
        yield "parametric / agnostic", parametric, agnostic
        for batch_size in (BATCH, 4 * BATCH):
            data = self.data(self.tree(512, 16), 64, batch_size=batch_size)
            times = self.medians(our_epoch(functional, data), our_epoch(Consensus, data))
            yield f"functional / one pooled network, 16 domains, batch {batch_size}", *times

    def many_tasks(self) -> Iterator[Row]:
        total = max(int(16384 * self.scale), 256)
        sets = (SyntheticRegressionDataModule(tasks, total // tasks, 32, batch_size=256, **WHOLE) for tasks in (64, 4))
        yield "64 MLP tasks / 4", *self.medians(*(our_epoch(functional, data) for data in sets))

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
        sets = [(small, 64, 128), (small, 128, 32), (large, 64, 128)]  # equal pixels per batch
        for root, size, _ in sets:
            self.data(root, size).summary()
        with SPAWN.Pool(1, maxtasksperchild=1) as pool:
            unread = (self.data(root, size, batch_size=rows) for root, size, rows in sets)
            results = self.medians(*(partial(pool.apply, _second_run, (data,)) for data in unread))
        (start, per_image, memory), (_, _, more_pixels), (_, many_per_image, many_memory) = results
        yield "microseconds per image, 150,000 images / 15,588", many_per_image, per_image
        yield "private MB, 150,000 images / 15,588", many_memory, memory
        yield "private MB, 128 px / 64 px", more_pixels, memory
        yield "seconds from the imports to the first step on 15,588 cached images", start, None


def _pooled_pixels(input_shape: tuple[int, ...], num_outputs: int) -> torch.nn.Module:
    """So small that the data's cost shows."""
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten(), torch.nn.Linear(48, num_outputs))


def _second_run(data: Any) -> tuple[float, float, float]:
    """In a new process: seconds to the first step, microseconds per image, and megabytes of private memory."""
    as_the_command()
    start, model = now(), functional(network=_pooled_pixels)
    new_trainer(1, clock := EpochClock()).fit(model, data)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    per_image = 1e6 * clock.seconds[0] / sum(data.spec["counts"])
    return clock.start - start, per_image, int(status["RssAnon"].split()[0]) / 1024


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
    as_the_command()
    benchmark = Benchmark(options.photos, options.work, options.repeats, options.scale)
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__}, {hardware}\n\n| A / B | A | B | Ratio |\n|---|---|---|---|")
    for case in options.cases:
        for title, first, second in getattr(benchmark, case)():
            compared = "|" if second is None else f"{second:.3g} | {first / second:.2f}"
            print(f"| {title} | {first:.3g} | {compared} |", flush=True)


if __name__ == "__main__":
    main()
