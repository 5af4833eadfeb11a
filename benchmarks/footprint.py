"""The estimate of training's memory beside the measured peak, and what saving adds. Linux only. See docs/results.md."""

import argparse
import io
import logging
import multiprocessing
import re
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from torch.utils.data import TensorDataset

from benchmarks.speed_timing import new_trainer
from cross_learning import CrossLearning
from cross_learning.training import footprint
from cross_learning.training.callbacks import save_checkpoint
from cross_learning.training.lightning_internals import checkpoint_of
from datamodules import DomainDataModule

CASES = {
    "copies, AdamW": {},
    "copies, SGD": {"optimizer": "sgd"},
    "parametric, AdamW": {"method": "parametric"},
    "adapters, AdamW": {"task_networks": "adapters"},
}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def restart_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def measure(case: str, network: str, domains: int, size: int) -> list[float]:
    """In bytes: the estimate, the peak above the imports, the checkpoint, and what each way of saving it adds."""

    def fit(network: str, domains: int) -> tuple[CrossLearning, Trainer]:
        sets = {f"d{t}": TensorDataset(torch.rand(4, 3, size, size), torch.arange(4) % 2) for t in range(domains)}
        model, trainer = CrossLearning(network=network, **CASES[case]), new_trainer(2, accelerator="cpu")
        trainer.fit(model, DomainDataModule(sets, test_fraction=0, val_fraction=0))
        return model, trainer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    import torchvision  # noqa: F401 - this and a first small fit load the code, which is no part of the estimate

    fit("small_cnn", 2)
    start = restart_peak()
    model, trainer = fit(network, domains)
    figures = [sum(footprint.of_built(model, model.method).in_bytes(footprint.Plan.of(trainer, model.optimization)))]
    figures.append(resident("VmHWM") - start)
    with tempfile.TemporaryDirectory() as folder:
        start = restart_peak()
        save_checkpoint(trainer, path := Path(folder) / "last.ckpt")
        figures += [path.stat().st_size, resident("VmHWM") - start]
    start = restart_peak()
    torch.save(checkpoint_of(trainer), io.BytesIO())
    return [*figures, resident("VmHWM") - start]


def main(args: list[str] | None = None) -> None:
    """Print a Markdown table, in MB. Each case has a process of its own."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--network", default="torchvision.models.resnet18")
    parser.add_argument("--domains", type=int, default=16)
    parser.add_argument("--image_size", type=int, default=32)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    options = parser.parse_args(args)
    print("| Case | Estimate | Peak | Checkpoint | Saving adds | Saving through a buffer adds |\n" + "|---" * 6 + "|")
    for case in options.cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(measure, case, options.network, options.domains, options.image_size).result()
        print(f"| {case} | {' | '.join(f'{figure / 1e6:,.0f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
