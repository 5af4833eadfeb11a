"""The little that several ranks need beyond Lightning's DDP."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.checkpoint import CheckpointError
from torch.utils.data import DistributedSampler

from cross_learning.core import ranks
from cross_learning.core.task_networks.base import trainable
from cross_learning.errors import require

_SAME_DATA = "Give every rank the same data to divide, or its own loaders under `strategy` domain_parallel."


def check_ranks_agree(own: Mapping[str, Any], remedy: str = _SAME_DATA) -> None:
    """Refuse, on every rank, a job whose ranks describe their data differently."""
    first, *others = ranks.of_all_ranks(own)
    for rank, other in enumerate(others, 1):
        for name in {**first, **other}:
            require(
                first.get(name) == other.get(name),
                f"The ranks differ in their {name}: rank 0 has {str(first.get(name))[:200]}, and rank {rank} has "
                f"{str(other.get(name))[:200]}. {remedy}",
            )


def sampler_of(loader: Any) -> Any:
    """What chooses a loader's samples, if it has such a thing."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


def _padded_sampler(loader: Any) -> tuple[Any, int]:
    """A loader's sampler, if that repeats a sample on this rank to even out the ranks, and the samples without it."""
    if type(sampler := sampler_of(loader)) not in (DistributedSampler, DistributedSamplerWrapper):
        return None, 0
    real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    return sampler if real < sampler.num_samples else None, real


def unpad(loader: Any) -> Any:
    """Take the repeated sample out of a loader, unless that would leave it with fewer batches than other ranks'."""
    sampler, real = _padded_sampler(loader)
    if sampler is not None:
        batches, padded = len(loader), (sampler.num_samples, sampler.total_size)
        sampler.num_samples, sampler.total_size = real, len(sampler.dataset)
        if len(loader) < batches:
            sampler.num_samples, sampler.total_size = padded
    return loader


def is_padding(loader: Any, index: int) -> bool:
    """After `unpad`: whether a batch holds nothing but the repeated sample."""
    if not ranks.are_several() or _padded_sampler(loader)[0] is None:
        return False
    return (index + 1) % len(loader) == 0 and not getattr(loader.batch_sampler, "drop_last", False)


def share_from_first(tensors: Iterable[Tensor], trainer: Trainer) -> None:
    """Give every rank the values of rank 0. Under manual optimization DDP does not do this for buffers."""
    if trainer.world_size > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def averaged_ranks(module: Any) -> int:
    """How many ranks' gradients DDP averages. Ranks that hold their own domains add theirs up instead."""
    return 1 if module.owners else module.trainer.world_size


def backward(module: LightningModule, objective: Tensor) -> set[Tensor]:
    """Run the backward pass. Under DDP, return the parameters that this rank's objective does not depend on.

    DDP waits for a gradient of every parameter, so one that is unused would hang the job. Each gets a gradient of 0.
    """
    used = _parameters_behind(objective) if averaged_ranks(module) > 1 else None
    unused = [] if used is None else [parameter for parameter in trainable(module) if parameter not in used]
    try:
        module.manual_backward(objective + _zero_depending_on(unused) if unused else objective)
    except CheckpointError:
        require(not module.one_pass, "Adapters, which `epsilon` auto uses too, need gradient checkpointing off.")
        raise
    return set(unused)


def drop_unused_gradients(module: LightningModule, unused: set[Tensor]) -> None:
    """Remove the zero gradients of the parameters that no rank used, or weight decay and momentum would move them."""
    if averaged_ranks(module) > 1:
        parameters = trainable(module)
        users = torch.ones(len(parameters), device=module.device)
        for i, parameter in enumerate(parameters):
            if parameter in unused and parameter.grad is not None:
                users[i] = parameter.grad.any()  # from an earlier batch, when gradients accumulate
        dist.all_reduce(users)
        for parameter, count in zip(parameters, users.tolist(), strict=True):
            if not count:
                parameter.grad = None


def spend_first_backward(module: LightningModule) -> None:
    """Run DDP's first backward pass on zeros.

    DDP lays its gradients out anew after that pass. From three ranks on, the layout decides the order of the sums, so
    the first step after a resume would round differently from the same step of a run that never stopped.
    """
    if averaged_ranks(module) > 1:
        backward(module, torch.zeros((), device=module.device))
        module.zero_grad()


def _zero_depending_on(parameters: Iterable[Tensor]) -> Tensor | int:
    return sum(0 * parameter[(0,) * parameter.ndim] for parameter in parameters)


def _parameters_behind(objective: Tensor) -> set[Tensor]:
    nodes, waiting = set(), [objective.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}
