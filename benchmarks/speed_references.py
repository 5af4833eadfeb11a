"""What the product is timed against: a researcher's script, and a bare loop over preloaded tensors."""

import copy
import functools
import math
from collections.abc import Callable
from pathlib import Path

import cooper
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.speed_data import CLASSES
from benchmarks.speed_timing import DEVICE, timed
from cross_learning.core.distances import logits
from cross_learning.core.networks.built_in import NETWORKS

BATCH = 32
EPSILON = 0.12


def image_folder(folder: Path, size: int) -> datasets.ImageFolder:
    """The usual way to read a class/image tree."""
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return datasets.ImageFolder(
        folder, transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor(), normalize])
    )


def script_seconds(root: Path, name: str, size: int, workers: int, exact: bool) -> float:
    """Time one more epoch of the script."""
    return timed(functools.partial(_script(root, name, size, workers), exact))()


@functools.lru_cache(maxsize=1)
def _script(root: Path, name: str, size: int, workers: int) -> Callable[[bool], None]:
    """ImageFolder and a loader per domain, Cooper's multipliers, and one pass per network and domain."""
    network = NETWORKS[name]((3, size, size), CLASSES)
    folders = [image_folder(folder, size) for folder in sorted(root.iterdir())]
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": DEVICE != "cpu"}
    loaders = [DataLoader(folder, BATCH // len(folders), shuffle=True, **options) for folder in folders]
    networks = nn.ModuleList(copy.deepcopy(network) for _ in range(len(folders) + 1)).to(DEVICE)
    *tasks, central = networks
    multiplier = cooper.multipliers.DenseMultiplier(num_constraints=len(tasks), device=DEVICE)
    multiplier.set_constraint_type(cooper.ConstraintType.INEQUALITY)
    primal, dual = torch.optim.AdamW(networks.parameters()), torch.optim.SGD(multiplier.parameters(), 1, maximize=True)

    def one_pass(training: bool) -> Tensor:
        networks.train(training)
        total = torch.zeros(len(tasks), device=DEVICE)
        for batches in zip(*loaders, strict=True):
            with torch.set_grad_enabled(training):
                batches = [(x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)) for x, y in batches]
                outputs = [(task(x), central(x), y) for task, (x, y) in zip(tasks, batches, strict=True)]
                distances = torch.stack([logits(f, g).mean() for f, g, _ in outputs])
            if training:
                penalty = multiplier().detach() @ (distances - EPSILON)
                primal.zero_grad()
                (sum(cross_entropy(f, y) for f, _, y in outputs) + penalty).backward()
                primal.step()
            total += distances.detach()
        return total / len(loaders[0])

    def epoch(exact: bool) -> None:
        distances = one_pass(training=True)
        violations = (one_pass(training=False) if exact else distances) - EPSILON
        dual.zero_grad()
        (multiplier() @ violations).backward()
        dual.step()
        multiplier.post_step_()

    epoch(False)  # starts the workers and allocates the optimizer's state
    return epoch


def bare_epoch(root: Path, name: str, size: int) -> Callable[[], None]:
    """The same arithmetic as the product's, with nothing around it."""
    network, layout = NETWORKS[name]((3, size, size), CLASSES), torch.channels_last
    domains = [
        next(iter(DataLoader(data := image_folder(folder, size), len(data)))) for folder in sorted(root.iterdir())
    ]
    inputs, targets = (torch.cat(parts).to(DEVICE) for parts in zip(*domains, strict=True))
    inputs, count, share = inputs.contiguous(memory_format=layout), len(domains[0][1]), BATCH // len(domains)
    networks = nn.ModuleList(copy.deepcopy(network) for _ in range(len(domains) + 1)).to(DEVICE, memory_format=layout)
    *tasks, central = networks
    optimizer, multipliers = (
        torch.optim.AdamW(networks.parameters(), fused=True),
        torch.zeros(len(tasks), device=DEVICE),
    )

    def epoch() -> None:
        total = torch.zeros_like(multipliers)
        order = torch.stack([t * count + torch.randperm(count, device=DEVICE) for t in range(len(tasks))])
        for rows in order.split(share, dim=1):
            x, y = inputs[rows.flatten()].contiguous(memory_format=layout), targets[rows.flatten()]
            outputs = torch.cat([task(own) for task, own in zip(tasks, x.chunk(len(tasks)), strict=True)])
            distances = logits(outputs, centre := central(x)).view(len(tasks), -1).mean(1)
            optimizer.zero_grad()
            (len(tasks) * (cross_entropy(outputs, y) + cross_entropy(centre, y)) + multipliers @ distances).backward()
            optimizer.step()
            total += distances.detach()
        multipliers.add_(total / math.ceil(count / share) - EPSILON).clamp_(min=0)

    return epoch
