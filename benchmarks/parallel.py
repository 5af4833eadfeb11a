"""Compare domain_parallel with plain DDP on CPU ranks, with a ResNet-18 for each domain. It needs Linux."""

import argparse
import gc
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from benchmarks.speed_timing import as_the_command
from cross_learning import FunctionalCrossLearning
from datamodules import DomainDataModule

CLASSES, ROWS_PER_DOMAIN = 10, 8
MEASURES = ("MB of weights and optimizer state", "MB sent in a step", "seconds an epoch", "CPU seconds an epoch")


def counters() -> torch.Tensor:
    """The megabytes that this process has written, which is to its sockets alone, and the two clocks."""
    written = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"]
    return torch.tensor([int(written) / 1e6, time.perf_counter(), time.process_time()], dtype=torch.float64)


class Meter(Callback):
    """Takes the `MEASURES` in every epoch."""

    def __init__(self) -> None:
        self.epochs: list[list[float]] = []

    def on_train_epoch_start(self, *_: Any) -> None:
        self._start = counters()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        sent, *seconds = (counters() - self._start).tolist()
        states = [tensor for state in trainer.optimizers[0].state.values() for tensor in state.values()]
        held = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers(), *states))
        self.epochs.append([held / 1e6, sent / trainer.num_training_batches, *seconds])


def measure(strategy: str, options: argparse.Namespace) -> tuple[list[float], bool]:
    """The worst rank's medians over the epochs after the first, and whether this is rank 0."""
    torch.manual_seed(0)
    rows, side = ROWS_PER_DOMAIN * options.steps, options.image_size
    domains = {
        f"domain_{t}": TensorDataset(torch.rand(rows, 3, side, side), (torch.arange(rows) + t * rows) % CLASSES)
        for t in range(options.domains)
    }
    data = DomainDataModule(domains, batch_size=ROWS_PER_DOMAIN * options.domains, test_fraction=0, val_fraction=0)
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    job = {"accelerator": "cpu", "devices": options.ranks, "strategy": strategy, "max_epochs": 1 + options.epochs}
    trainer = Trainer(callbacks=[meter := Meter()], **job, **off)
    trainer.fit(FunctionalCrossLearning(warm_start=0, network=resnet18(num_classes=CLASSES)), data)
    medians = torch.tensor([statistics.median(values) for values in zip(*meter.epochs[1:], strict=True)])
    return trainer.strategy.reduce(medians, reduce_op="max").tolist(), trainer.is_global_zero


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("domains", 16), ("ranks", 2), ("image_size", 32), ("steps", 2), ("epochs", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    as_the_command()
    torch.set_num_threads(1)
    dealt, prints = measure("domain_parallel", options)
    gc.collect()
    plain, _ = measure("ddp", options)
    if prints:
        print("| On a rank | ddp | domain_parallel | Ratio |\n|---|---|---|---|")
        for title, before, after in zip(MEASURES, plain, dealt, strict=True):
            print(f"| {title} | {before:,.1f} | {after:,.1f} | {after / before:.2f} |")


if __name__ == "__main__":
    main()
