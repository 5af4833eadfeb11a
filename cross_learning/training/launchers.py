"""What started this process: torchrun, srun, or only a shell."""

import os
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from cross_learning.errors import require
from cross_learning.training.lightning_internals import forks_ranks


class Launch(NamedTuple):
    """The processes that a launcher started."""

    launcher: str
    ranks: int
    nodes: int


def launch() -> Launch | None:
    """How this process was started, if by torchrun or srun."""
    if TorchElasticEnvironment.detect():
        ranks = int(os.environ["WORLD_SIZE"])
        return Launch("torchrun", ranks, ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    if SLURMEnvironment.detect() and "SLURM_STEP_NUM_TASKS" in os.environ:
        return Launch("SLURM", int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))
    return None


def in_batch_shell() -> bool:
    """Whether a job's script started this process without srun. Lightning would take it for one of the job's tasks."""
    return launch() is None and SLURMEnvironment.detect()


def outside_srun(plugins: Any = None) -> list[Any]:
    """A Trainer's plugins, with one more that keeps it from reading the job's tasks if it is none of them."""
    plugins = plugins if isinstance(plugins, list) else [] if plugins is None else [plugins]
    if in_batch_shell() and not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        return [*plugins, LightningEnvironment()]
    return plugins


def check_world(trainer: Trainer) -> None:
    """Refuse a job whose launcher started another number of processes than the trainer expects."""
    require(
        not forks_ranks(trainer),
        "Forked or spawned ranks cannot hand their networks back. Use the strategy ddp from a script, or one device.",
    )
    expected = trainer.num_devices * trainer.num_nodes
    if (started := launch()) is not None:
        require(
            started.ranks == expected,
            f"{started.launcher} started {started.ranks} task(s) for {trainer.num_devices} device(s) on "
            f"{trainer.num_nodes} node(s). Start one task per device, and set `devices` and `num_nodes` to match.",
        )
    else:
        require(
            expected == 1 or not in_batch_shell(),
            f"This needs {expected} ranks, and the SLURM job started only this process. Put srun before the command.",
        )
