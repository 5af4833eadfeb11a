"""Which devices a command takes, and how it ends all ranks when one fails. They would wait for half an hour."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.plugins.environments import LSFEnvironment, MPIEnvironment

from cross_learning.training.launchers import in_batch_shell, launch, outside_srun


def chosen_devices(trainer: dict[str, Any], all_devices: bool, float64: bool) -> dict[str, Any]:
    """What replaces `auto` among a Trainer's options: one device for each launched process, and one if there is none.

    Lightning would take every GPU and divide each batch among them, which changes what BatchNorm learns.

    Args:
        all_devices: The user has asked for Lightning's choice.
        float64: The model computes in float64, which Apple's MPS cannot.
    """
    chosen: dict[str, Any] = {"plugins": outside_srun(trainer["plugins"])}
    float64 = float64 or str(trainer["precision"]).startswith("64")
    if trainer["accelerator"] == "auto" and float64 and MPSAccelerator.is_available():
        chosen["accelerator"] = "cpu"
    if trainer["devices"] != "auto" or all_devices:
        return chosen
    if (started := launch()) is not None:
        nodes = started.nodes if trainer["num_nodes"] == 1 else trainer["num_nodes"]
        return chosen | {"devices": max(started.ranks // nodes, 1), "num_nodes": nodes}
    asked = trainer["num_nodes"] > 1 or trainer["strategy"] != "auto"
    launched = "LOCAL_RANK" in os.environ or LSFEnvironment.detect() or MPIEnvironment.detect()
    return chosen if asked or launched else chosen | {"devices": 1}


def describe_devices(trainer: Trainer) -> str:
    """The devices and ranks in use, and any that the user may have expected to be."""
    device, ranks = trainer.strategy.root_device, trainer.num_devices * trainer.num_nodes
    name = device.type
    if device.type == "cuda":
        name = f"cuda:{','.join(map(str, trainer.device_ids))}"
    nodes = f" on each of {trainer.num_nodes} nodes" if trainer.num_nodes > 1 else ""
    lines = [f"Devices: {name}{nodes}, {ranks} rank{'s' * (ranks > 1)}."]
    if device.type == "cpu" and (allotted := os.environ.get("SLURM_GPUS_ON_NODE", "0")) != "0":
        lines.append(
            f"Warning: SLURM gave this node {allotted} GPU(s), and none is used. Check --trainer.accelerator, the "
            "driver, and that torch is a CUDA build."
        )
    if ranks == 1 and in_batch_shell() and (tasks := int(os.environ["SLURM_NTASKS"])) > 1:
        lines.append(f"Note: this is one process, in a SLURM job of {tasks} tasks. Put srun before it to use them all.")
    elif device.type == "cuda" and (visible := torch.cuda.device_count()) > trainer.num_devices:
        lines[0] += f" {visible} GPUs are visible; --trainer.devices chooses among them."
    return "\n".join(lines)


@contextlib.contextmanager
def ending_ranks(trainer: Trainer) -> Iterator[Trainer]:
    """On a failure, end the ranks that this process has started. Lightning does that only when one of those fails."""
    try:
        yield trainer
    except Exception:
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        raise


def exit_if_rank(status: int, unreported: Exception | None = None) -> None:
    """As one of several ranks, exit without shutting the process group down, which under NCCL waits for the others."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        if unreported is not None:
            traceback.print_exception(unreported)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
