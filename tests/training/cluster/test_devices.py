"""Accelerators that this machine lacks: which are chosen, and whether every tensor follows the model to them."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import timm.layers
import torch
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cross_learning import Agnostic, UsageError, memory
from cross_learning.cli import devices
from cross_learning.cli.devices import describe_devices
from cross_learning.cli.options import Options
from cross_learning.cli.sweeping import _trainers
from cross_learning.core import Step
from cross_learning.core.networks.built_in import alexnet
from cross_learning.sweep.plan import parse_shard
from cross_learning.training import batch_norm, callbacks
from cross_learning.training.evaluation import Scoreboard
from cross_learning.training.optimization import Optimization
from tests.helpers import datamodule, noisy_network, tensors, trainer
from tests.training.cluster.scenarios import new_model, uneven_data

BATCH_SHELL = {"SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = BATCH_SHELL | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS_PER_NODE": "2"}
SRUN |= {"SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


@pytest.fixture
def four_gpus(monkeypatch):
    for package in ("fabric", "pytorch"):
        monkeypatch.setattr(f"lightning.{package}.accelerators.cuda.num_cuda_devices", lambda: 4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


def devices_of(line=""):
    (options := Options("fit", line.split())).resolve()
    return describe_devices(options.make_trainer())


@pytest.mark.parametrize(
    ("line", "environment", "expected"),
    [
        ("", {}, "cuda:0, 1 rank. 4 GPUs are visible"),
        ("--trainer.devices auto", {}, "cuda:0,1,2,3, 4 ranks."),
        ("--trainer.strategy ddp", {}, "cuda:0,1,2,3, 4 ranks."),
        ("", SRUN, "cuda:0,1 on each of 2 nodes, 4 ranks."),
        ("", BATCH_SHELL, "cuda:0, 1 rank.\nNote: this is one process, in a SLURM job of 4 tasks."),
        ("--trainer.accelerator cpu", {"SLURM_GPUS_ON_NODE": "4"}, "cpu, 1 rank.\nWarning: SLURM gave this node 4"),
    ],
)
def test_several_gpus_are_used_when_asked_for_or_launched(four_gpus, line, environment, expected):
    os.environ.update(environment)
    assert devices_of(line).startswith(f"Devices: {expected}")


def test_local_shards_take_the_gpus_in_turn(four_gpus):
    (options := Options("sweep", [])).resolve()
    assert [_trainers(options, parse_shard(f"{i}/8"))().device_ids for i in (1, 6)] == [[1], [2]]


def test_float64_stays_off_mps(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    assert devices_of("--model LowRankStructuredPrediction").startswith("Devices: cpu")
    monkeypatch.setattr("datamodules.base.move_data_to_device", lambda batch, device: batch)
    batch = {"inputs": {"x": torch.ones(2, dtype=torch.float64)}, "targets": torch.arange(2)}
    moved = datamodule(tensors()).transfer_batch_to_device(batch, torch.device("mps"), 0)
    assert (moved["inputs"]["x"].dtype, moved["targets"].dtype) == (torch.float32, torch.int64)


def test_a_batch_shell_runs_one_process_and_refuses_more(refused):
    trainer().fit(model := new_model("functional"), datamodule(tensors()))
    os.environ.update(BATCH_SHELL)
    assert "Put srun before" in refused("fit --trainer.accelerator cpu --trainer.devices 4")
    assert model.adapt(datamodule({"new": tensors(seed=1)["d0"]}), epochs=1) == ["new"]


def test_an_array_task_requeues_itself_alone(monkeypatch):
    os.environ.update(SLURM_JOB_ID="7", SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="3")
    monkeypatch.setattr(subprocess, "run", run := mock.Mock())
    callbacks._requeue()
    assert run.call_args.args == (["scontrol", "requeue", "7_3"],)


def test_a_failing_rank_ends_those_it_started_and_skips_the_shutdown(monkeypatch):
    job = trainer(devices=2, strategy="ddp")
    job.strategy.launcher.procs = [other := subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)]
    with other:
        with pytest.raises(OSError), devices.ending_ranks(job):
            raise OSError
        assert other.wait(60) < 0
    monkeypatch.setattr(os, "_exit", leave := mock.Mock())
    devices.exit_if_rank(1)
    monkeypatch.setattr(devices, "dist", mock.Mock(get_world_size=lambda: 2))
    devices.exit_if_rank(2)
    assert leave.call_args_list == [mock.call(2)]


def test_few_rows_for_batch_norm_get_a_warning(recwarn):
    model, data = Agnostic(network=noisy_network), datamodule(tensors((64, 64)), batch_size=16)
    trainer().fit(model, data)
    assert not [warning for warning in recwarn if "BatchNorm" in str(warning.message)]
    with pytest.warns(UserWarning, match="about 2 rows of the smallest domain on each of 4 ranks"):
        model.trainer = SimpleNamespace(world_size=4, num_training_batches=8)
        batch_norm.warn_of_few_rows(model, model.trainer)
    with pytest.warns(UserWarning, match="about 4 rows"):
        trainer().fit(Agnostic(network=noisy_network), datamodule(tensors((64, 64)), batch_size=8))


def test_sync_batchnorm_is_refused_where_it_would_drop_an_activation():
    model = nn.Sequential(nn.BatchNorm2d(2))
    model.owners = None
    run = trainer(devices=2, strategy="ddp", plugins=[TorchSyncBatchNorm()])
    batch_norm.check_conversion(model, run)
    model.append(timm.layers.BatchNormAct2d(2))
    with pytest.raises(UsageError, match="BatchNormAct2d"):
        batch_norm.check_conversion(model, run)


class OneDevice(TorchDispatchMode):
    """Refuses an operation on tensors of two devices, as CUDA does. The meta device alone lets many of them pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        checked = (args[0], *args[2:]) if name in ("index", "index_put", "index_put_") else (args, kwargs)
        devices = {x.device for x in tree_leaves(checked) if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) < 2 or name == "copy_", func
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("functional", "parametric", "consensus", "shared_trunk", "adapters", "label_sets")),
        ("functional", {"task_networks": "stacked", "class_weights": "balanced"}),
        ("functional", {"target": "domain_classes", "task_networks": "adapters", "network": "table"}),
    ],
)
def test_a_step_keeps_every_tensor_on_the_models_device(name, options, monkeypatch):
    monkeypatch.setattr(torch, "autocast", mock.MagicMock())  # which does not know the meta device
    model, data, meta = new_model(name, **options), uneven_data(name), torch.device("meta")
    model.build_for(data)
    model.pooled = False
    model.to(meta).method.start()
    batch = data.on_after_batch_transfer(data.transfer_batch_to_device(next(iter(data.train_dataloader())), meta, 0), 0)
    with OneDevice():
        model.method.objective(step := Step.of(model, batch)).backward()
        model.method.after_step(step)
        Scoreboard(model, model.target.metrics[:2]).add(step)
        with pytest.raises(AssertionError):
            step.loss.index_add(0, torch.arange(1), step.loss[:1])


def test_a_step_count_that_was_stored_unfused_moves_to_the_device():
    optimization, network = Optimization("adamw", 0.1, 0, "constant", None, 1), nn.Linear(1, 1, device="meta")
    optimizer = optimization.make_optimizer([network], trainer(), 1e-3)
    optimizer.state[network.weight]["step"] = torch.tensor(3.0)
    optimization.start_schedule(
        SimpleNamespace(optimizers=[optimizer], lr_scheduler_configs=[], max_epochs=1, max_steps=-1), 0, 1
    )
    assert optimizer.state[network.weight]["step"].is_meta


def test_alexnet_pools_as_torch_does_without_its_adaptive_kernel():
    with torch.device("meta"):
        pool = alexnet((3, 96, 96), 2).avgpool
    assert not isinstance(pool, nn.AdaptiveAvgPool2d)
    for sides in ((1, 1), (2, 5), (7, 13)):
        images = torch.randn(2, 3, *sides)
        torch.testing.assert_close(pool(images), nn.AdaptiveAvgPool2d(6)(images))


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("own", "limit", "stat"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max", "anon 300"),
        ("4:memory:/slurm/job/step", "memory/slurm/job/memory.limit_in_bytes", "total_rss 300"),
    ],
)
def test_the_memory_guard_finds_a_jobs_nested_limit(tmp_path, monkeypatch, own, limit, stat):
    (tmp_path / limit).parent.mkdir(parents=True)
    (tmp_path / limit).write_text("1000\n")
    (tmp_path / limit).with_name("memory.stat").write_text(stat)
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.free_memory(torch.device("cpu")) == 700
