"""Time an epoch on plain loaders against a hand-written loop that takes the same steps on the same loaders."""

import argparse
import copy
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed_timing import new_trainer
from cross_learning import FunctionalCrossLearning
from cross_learning.core.networks.built_in import mlp, small_cnn
from examples.segmentation import UNet

DOMAINS = 4
Loaders = dict[str, DataLoader]


def cases(steps: int) -> Iterator[tuple[str, nn.Module, Loaders]]:
    """A name, a network and loaders of random samples."""

    def loaders(batch: int, shape: tuple[int, ...], targets: Callable[[int], Tensor]) -> Loaders:
        datasets = (TensorDataset(torch.rand(steps * batch, *shape), targets(steps * batch)) for _ in range(DOMAINS))
        return {str(t): DataLoader(dataset, batch_size=batch, shuffle=True) for t, dataset in enumerate(datasets)}

    def classes(rows: int) -> Tensor:
        return torch.arange(rows) % 10

    yield "U-Net, masks of 64 px", UNet(3), loaders(4, (3, 64, 64), lambda rows: torch.randint(2, (rows, 64, 64)))
    yield "Small CNN, 32 px", small_cnn((3, 32, 32), 10), loaders(16, (3, 32, 32), classes)
    yield "MLP, 64 numbers", mlp((64,), 10), loaders(32, (64,), classes)


def by_hand(network: nn.Module, loaders: Loaders) -> tuple[float, nn.Module]:
    """CPU seconds of the second epoch, and the central network. It computes no scores but the distances."""
    *tasks, central = networks = nn.ModuleList(copy.deepcopy(network) for _ in range(DOMAINS + 1))
    optimizer, multipliers = torch.optim.AdamW(networks.parameters(), fused=True), torch.zeros(DOMAINS)
    for _ in range(2):
        start, distances = time.process_time(), torch.zeros(DOMAINS)
        for batches in zip(*loaders.values(), strict=True):
            lagrangian: Any = 0
            for t, (x, y) in enumerate(batches):
                own, shared = tasks[t](x), central(x)
                distance = (own - shared).square().mean()
                lagrangian += cross_entropy(own, y) + cross_entropy(shared, y) + multipliers[t] * distance
                distances[t] += distance.detach()
            optimizer.zero_grad()
            lagrangian.backward()
            optimizer.step()
        multipliers = (multipliers + distances / len(loaders["0"]) - 0.01).clamp_min(0)
    return time.process_time() - start, central


class CpuClock(Callback):
    """The CPU seconds of the latest epoch."""

    def on_train_epoch_start(self, *_: Any) -> None:
        self.start = time.process_time()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.seconds = time.process_time() - self.start


def ours(network: nn.Module, loaders: Loaders) -> tuple[float, nn.Module | None]:
    """The same, with Lightning's loop and the training scores. A warm start would not be equal work."""
    as_by_hand: dict[str, Any] = {"distance": "squared", "dual_lr": 1, "weight_decay": 0.01, "scheduler": "constant"}
    model = FunctionalCrossLearning(0.01, warm_start=0, network=network, **as_by_hand)
    new_trainer(2, clock := CpuClock(), accelerator="cpu").fit(model, loaders)
    return clock.seconds, model.central


def main(args: list[str] | None = None) -> None:
    """Print a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args(args)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    print("| Network | A step by hand, ms | Ours | Median ratio (lowest to highest) |\n|---|---|---|---|")
    for name, network, loaders in cases(options.steps):
        pairs = [(by_hand(network, loaders)[0], ours(network, loaders)[0]) for _ in range(options.repeats)]
        hand, own = (1000 * statistics.median(times) / options.steps for times in zip(*pairs, strict=True))
        ratios = sorted(b / a for a, b in pairs)
        middle = statistics.median(ratios)
        print(f"| {name} | {hand:.1f} | {own:.1f} | {middle:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) |")


if __name__ == "__main__":
    main()
