"""What the networks, their gradients and the optimizer need of memory, and the refusal of what cannot fit.

A step's activations come on top, so a run that is refused could never have trained, and one that is not may still fail.
"""

import contextlib
import copy
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from cross_learning.core.assembly import Assembly
from cross_learning.core.factories import resolve
from cross_learning.core.methods.base import Method
from cross_learning.core.methods.parametric import Parametric
from cross_learning.core.model import DomainNetworks
from cross_learning.core.spec import DataSpec
from cross_learning.core.task_networks import TASK_NETWORKS
from cross_learning.core.task_networks.base import trainable
from cross_learning.core.task_networks.copies import Copies
from cross_learning.errors import UsageError
from cross_learning.memory import free_memory, release_unused_memory
from cross_learning.training.optimization import Optimization
from cross_learning.training.parallel import deals_domains

_HOST = torch.device("cpu")
_BYTES_PER_NUMBER = {"64-true": 8, "bf16-true": 2, "16-true": 2}
_WORTH_SAYING = 10**8
_OVERRIDE = "CROSS_LEARNING_IGNORE_MEMORY"


@dataclass(frozen=True)
class Plan:
    """Where and how the networks will be trained."""

    device: torch.device
    bytes_per_number: int
    optimizer_states: float  # per trained number
    ranks: int  # that hold the same networks
    ranks_on_device: int

    @classmethod
    def of(cls, trainer: Trainer, optimization: Optimization) -> Self:
        """Read it off a trainer."""
        device, size = trainer.strategy.root_device, _BYTES_PER_NUMBER.get(trainer.precision, 4)
        sharing = trainer.num_devices if device.type == "cpu" else 1
        ranks = 1 if deals_domains(trainer) else trainer.num_devices * trainer.num_nodes
        return cls(device, size, _optimizer_states(optimization, trainer), ranks, sharing)


def _optimizer_states(optimization: Optimization, trainer: Trainer) -> float:
    """One step on a small matrix shows how many numbers an optimizer keeps for each that it trains."""
    network = nn.ParameterList([torch.ones(64, 64)])
    (weight := network[0]).grad = torch.ones(64, 64)
    # An optimizer that cannot take this step may still train the real networks, or will say why not when it gets them.
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
        optimizer = copy.copy(optimization).make_optimizer([network], trainer, 1e-3)
        optimizer.step()
        return round(_numbers(x for x in optimizer.state[weight].values() if isinstance(x, Tensor)) / 64**2, 1)
    return 0


@dataclass(frozen=True)
class Footprint:
    """Counts of numbers."""

    weights: int
    trained: int  # the weights that get gradients and an optimizer's state
    projected: int = 0  # those of which a projection holds two more copies

    def in_bytes(self, plan: Plan) -> tuple[int, int]:
        """The weights on one rank, and what training adds to them. DDP keeps a second copy of the gradients."""
        added = self.trained * (1 + plan.optimizer_states + (plan.ranks > 1)) + 2 * self.projected
        return self.weights * plan.bytes_per_number, int(added * plan.bytes_per_number)


def _numbers(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _tensors(*networks: nn.Module | None) -> list[Tensor]:
    return [x for network in networks if network is not None for x in (*network.parameters(), *network.buffers())]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def of_built(model: DomainNetworks, method: Method) -> Footprint:
    """The footprint of networks that exist. One that never gets a gradient costs only its weights."""
    idle, projected = model.fixed_networks(), 0
    if isinstance(model.tasks, Copies):
        idle = [*idle, *itertools.compress(model.tasks.networks, (not count for count in model.spec.counts))]
    if isinstance(method, Parametric) and model.tasks is not None and model.central is not None:
        idle, projected = [*idle, model.central], _numbers(trainable(model.tasks))
    trained = set(trainable(model)).difference(*map(trainable, idle))
    return Footprint(_numbers(_tensors(model)), _numbers(trained), projected)


def check_built(model: DomainNetworks, method: Method, plan: Plan) -> None:
    """Refuse networks that exist, if training them cannot fit."""
    there = [x for x in _tensors(model) if x.device == plan.device]
    there += [x.grad for x in there if x.is_leaf and x.grad is not None]
    remedies = _remedies(method, model.backbone, model.tasks is not None and model.tasks.whole_copies, model.owners)
    _check_training(of_built(model, method), plan, _bytes(there), remedies)


def check_copies(
    made: Assembly, spec: DataSpec, method: Method, option: Any, plan: Plan | None, own: list[int] | None = None
) -> None:
    """Refuse a copy for each domain, or for a rank's `own`, before any is made. With no plan, only weights must fit."""
    built_in: Any = TASK_NETWORKS
    kind = option if isinstance(option, nn.Module) else resolve(option or "copies", "task_networks", built_in)
    if not getattr(getattr(kind, "func", kind), "whole_copies", False):
        return
    counts = [spec.counts[t] for t in own] if own else spec.counts
    central, each = method.has_central, _numbers(trainable(made.network))
    remedies = _remedies(method, made.backbone, copies=True, dealt=own)
    if plan is not None:
        projects = central and isinstance(method, Parametric)
        footprint = Footprint(
            (len(counts) + central) * _numbers(_tensors(made.network)) + _numbers(_tensors(made.backbone)),
            (sum(map(bool, counts)) + (central and not projects and 0 not in spec.counts)) * each,
            projects * len(counts) * each,
        )
        there = _bytes(x for x in _tensors(made.network, made.backbone) if x.device == plan.device)
        _check_training(footprint, plan, there, remedies)
    copies = len(counts) * _bytes(_tensors(made.network))  # they are made on the host, wherever they will train
    if (room := _too_little_room(copies, 0, _HOST)) is not None:
        raise _refusal(f"{len(counts):,} copies of the network need {amount(copies)}", room, _HOST, remedies)


def _check_training(footprint: Footprint, plan: Plan, there: int, remedies: list[str]) -> None:
    weights, added = footprint.in_bytes(plan)
    added *= plan.ranks_on_device  # the other ranks' weights may be in memory already, and are not counted
    if (room := _too_little_room(weights + added, there, plan.device)) is None:
        return
    if weights + plan.ranks_on_device * footprint.in_bytes(replace(plan, optimizer_states=0))[1] < room:
        remedies = [*remedies, "set `optimizer` sgd, which keeps no state"]
    ranks = f" of {plan.ranks_on_device} ranks" * (plan.ranks_on_device > 1)
    parts = f"{amount(weights)} for the networks, {amount(added)} for the gradients and optimizer{ranks}"
    raise _refusal(f"Training needs {amount(weights + added)} ({parts})", room, plan.device, remedies)


def _too_little_room(needed: int, there: int, device: torch.device) -> int | None:
    """The room on a device, if it is less than is needed. `there` is the part of the need that is already allocated."""
    if os.environ.get(_OVERRIDE) or (free := free_memory(device)) is None or needed <= there + free:
        return None
    release_unused_memory()
    room = there + (free_memory(device) or 0)
    return room if room < needed else None


def _remedies(method: Method, backbone: nn.Module | None, copies: bool, dealt: object) -> list[str]:
    suits = method.has_central and not isinstance(method, Parametric)
    other = "" if suits else " and the functional method with a finite `epsilon`"
    remedies = [f"share one network among the domains, by `task_networks` adapters{other}"] if copies else []
    if copies and method.splits_by_domain:
        remedies.append("use more `devices`" if dealt else "deal the domains to devices, by `strategy` domain_parallel")
    return remedies if backbone else [*remedies, "freeze a pretrained network as `backbone`"]


def _refusal(need: str, room: int, device: torch.device, remedies: list[str]) -> UsageError:
    ways = "; ".join([*remedies, "or give a smaller `network`"]).removeprefix("or ")
    place = "this machine or job" if device == _HOST else device
    return UsageError(f"{need}, and {place} has {amount(room)} free. {ways[0].upper()}{ways[1:]}.")


def describe(model: Any, trainer: Trainer) -> str:
    """The estimate as a line, unless it is too small to matter."""
    needed = sum(of_built(model, model.method).in_bytes(Plan.of(trainer, model.optimization)))
    each = " on each rank" * (trainer.world_size > 1)
    line = f"Memory: {amount(needed)}{each} for the networks, gradients and optimizer, plus a step's activations."
    return line if needed >= _WORTH_SAYING else ""


def amount(size: float) -> str:
    """A number of bytes, for a message."""
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"
