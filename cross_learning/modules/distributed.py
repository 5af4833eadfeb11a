"""The little that several ranks need beyond Lightning's DDP."""

import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from torch import Tensor

from cross_learning.errors import require
from cross_learning.networks.tasks import trainable


def check_world(trainer: Trainer) -> None:
    """Refuse a job whose launcher started another number of processes than the trainer expects."""
    require(
        getattr(trainer.strategy, "_start_method", "popen") == "popen",
        "Forked or spawned ranks cannot hand their networks back. Use the strategy ddp from a script, or one device.",
    )
    expected = trainer.num_devices * trainer.num_nodes
    if TorchElasticEnvironment.detect():
        launcher, started = "torchrun", int(os.environ["WORLD_SIZE"])
    elif SLURMEnvironment.detect():
        launcher, started = "SLURM", int(os.environ["SLURM_NTASKS"])
    else:
        return
    require(
        started == expected,
        f"{launcher} started {started} task(s) for {trainer.num_devices} device(s) on {trainer.num_nodes} node(s). "
        "Start one task per device, and set --trainer.devices and --trainer.num_nodes to match.",
    )


def share_from_first(tensors: Iterable[Tensor], trainer: Trainer) -> None:
    """Give every rank the values of rank 0. Under manual optimization DDP does not do this for buffers."""
    if trainer.world_size > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def gather(tensor: Tensor, trainer: Trainer) -> Tensor:
    """Stack every rank's tensor."""
    if trainer.world_size == 1:
        return tensor[None].clone()
    parts = [torch.empty_like(tensor) for _ in range(trainer.world_size)]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def touching(objective: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """Give further parameters a gradient of 0, since DDP waits for every one."""
    for parameter in parameters:
        objective = objective + 0 * parameter[(0,) * parameter.ndim]
    return objective


def settle_buckets(module: LightningModule) -> None:
    """Spend DDP's first backward pass on nothing.

    DDP lays its gradients out anew after that pass. From three ranks on, the layout decides the order of the sums, so
    the first step after a resume would round differently from the same step of a run that never stopped.
    """
    if module.trainer.world_size > 1:
        module.manual_backward(touching(torch.zeros((), device=module.device), trainable(module)))
        module.zero_grad()
