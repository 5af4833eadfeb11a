"""The strategy domain_parallel: each rank holds only its own domains, and only what they share is all-reduced."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer

from cross_learning.core.batch_statistics import pooling
from cross_learning.core.ranks import sum_over_ranks
from cross_learning.core.step import Step
from cross_learning.errors import require
from cross_learning.training import batch_norm
from cross_learning.training.checkpoints import read_checkpoint
from cross_learning.training.lightning_internals import share_all_but


class DomainParallel(DDPStrategy):
    """DDP's processes without its wrapper. A rank's objective is that of its domains, so shared gradients add up."""

    lightning_module: Any

    def model_to_device(self) -> None:
        require(hasattr(self.lightning_module, "owners"), "This model has no domains to deal. Leave `strategy` out.")
        super().model_to_device()
        self._private = self.lightning_module.private_names()
        share_all_but(self.lightning_module, self._private)

    def configure_ddp(self) -> None:
        model = self.lightning_module
        self._owners = {weight: self._private.get(name) for name, weight in model.named_parameters()}
        self.shared_norms = batch_norm.shared_layers(model) if model.owners else []

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        shared = [weight for weight, owner in self._owners.items() if owner is None]
        users = torch.tensor([int(weight.grad is not None) for weight in shared], device=self.root_device)
        if used := [weight for weight, count in zip(shared, sum_over_ranks(users).tolist(), strict=True) if count]:
            gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in used]
            dist.all_reduce(flat := torch.cat([gradient.flatten() for gradient in gradients]))
            for weight, gradient, total in zip(used, gradients, flat.split([w.numel() for w in used]), strict=True):
                weight.grad = gradient.copy_(total.view_as(gradient))
        if getattr(self.precision_plugin, "scaler", None) is not None:  # an overflow must skip the step on all ranks
            gradients = [weight.grad for weight in _weights_of(optimizer) if weight.grad is not None]
            gradients[0].add_(sum_over_ranks(0 * torch.stack([gradient.sum() for gradient in gradients]).sum()))
        return super().optimizer_step(optimizer, *args, **kwargs)

    def _gathered(self, entries: dict[Any, Any], owners: Mapping[Any, int | None]) -> dict[Any, Any]:
        """Bring the other ranks' entries into rank 0's host memory. They pass through its device one at a time."""
        for key, owner in owners.items():
            if owner and self.is_global_zero:
                dist.recv_object_list(received := [None], owner)
                entries.update({} if received[0] is None else {key: received[0]})
            elif owner and owner == self.global_rank:
                dist.send_object_list([move_data_to_device(entries.get(key), "cpu")], 0)
        return entries

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._gathered(super().lightning_module_state_dict(), self._private)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        stored: dict[str, Any] = super().optimizer_state(optimizer)
        owners = dict(enumerate(map(self._owners.get, _weights_of(optimizer))))
        return stored | {"state": self._gathered(stored["state"], owners)}

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if weights_only is not False and Path(checkpoint_path).is_file():
            return read_checkpoint(checkpoint_path, lazily=True)  # so that a rank reads only its share
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (stored,), owners = checkpoint["optimizer_states"], [*map(self._owners.get, _weights_of(self.optimizers[0]))]
        own = {i: copy.deepcopy(state) for i, state in stored["state"].items() if owners[i] in (None, self.global_rank)}
        super().load_optimizer_state_dict({"optimizer_states": [stored | {"state": own}]})


StrategyRegistry.register("domain_parallel", DomainParallel, "Each rank holds only its own domains", override=True)


def deals_domains(trainer: Trainer) -> bool:
    """Whether the trainer's ranks each hold their own domains."""
    return isinstance(trainer.strategy, DomainParallel) and trainer.world_size > 1


@contextlib.contextmanager
def shared_statistics(trainer: Trainer, step: Step) -> Iterator[None]:
    """Have the BatchNorm layers that such ranks share see the rows of all domains, as they do in one process."""
    norms = getattr(trainer.strategy, "shared_norms", [])
    if norms and sum_over_ranks(step.domains.new_tensor(len(step.pieces))) == trainer.world_size:
        with pooling(norms, step.indices is None or step.counts.any()):  # a sampler's padding stands for no rows
            yield
        return
    yield  # domains of different shapes take a pass each, so the ranks cannot keep in step
    for kept in (kept for norm in norms for kept in norm.buffers() if kept.is_floating_point()):
        kept.copy_(sum_over_ranks(kept) / trainer.world_size)


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order by which its state is numbered."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]
