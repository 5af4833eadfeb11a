"""The command under each launcher, and under signals."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import IMAGES, OFFICE_HOME, assert_same_state, image_tree, saved_state
from tests.training.cluster.processes import finish, free_port, started, wait_for

FIT = f"fit {IMAGES} --trainer.precision 64-true --model.epsilon 0.001 --data.batch_size 9 --data.cache_dir cache"
JOB = f"-m cross_learning {FIT} --trainer.strategy ddp --name job --ckpt_path last"
LAST = "runs/job/checkpoints/last.ckpt"


def slurm(rank, **more):
    variables = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 4321}
    variables |= {"JOB_NAME": "fit", "STEP_NUM_TASKS": 2}
    return {f"SLURM_{name}": value for name, value in variables.items()} | more


def launch(launcher):
    if launcher == "lightning":
        return [(f"{JOB} --trainer.devices 2", {})]
    if launcher == "slurm":
        return [(f"{JOB} --trainer.devices 2", slurm(rank)) for rank in (0, 1)]
    agent = f"-m torch.distributed.run --nnodes 2 --master-port {free_port()}"
    agent += " --master-addr 127.0.0.1 --local-addr 127.0.0.1"
    return [(f"{agent} --node-rank {node} {JOB} --trainer.devices 1 --trainer.num_nodes 2", {}) for node in (0, 1)]


@pytest.mark.parametrize("launcher", ["lightning", "torchrun", "slurm"])
@pytest.mark.slow
def test_each_launcher_gives_the_answer_of_one_process(tree, cli, launcher):
    with started(*launch(launcher)) as processes:
        output = finish(processes)
    assert output.count("Checkpoint:") == 1 and "Warning" not in output
    assert [path.name for path in Path("runs").iterdir()] == ["job"]
    assert len([path for path in Path("cache").iterdir() if path.is_dir()]) == 1
    cli(f"{FIT} --name alone")
    assert_same_state(saved_state(LAST), saved_state("runs/alone/checkpoints/last.ckpt"), tolerance=1e-9)


@pytest.mark.parametrize(("tasks", "devices"), [(1, 2), (2, 1), (4, 2)])
def test_a_mismatch_of_tasks_and_devices_is_refused(tree, refused, tasks, devices):
    os.environ.update({name: str(value) for name, value in slurm(0).items()})
    os.environ.update(SLURM_NTASKS=str(tasks), SLURM_NTASKS_PER_NODE=str(tasks))
    assert f"SLURM started {tasks} task(s) for {devices} device(s)" in refused(f"{FIT} --trainer.devices {devices}")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.slow
def test_sigterm_saves_and_exits_143(tree, send):
    with started((f"{JOB} --trainer.devices 2 --trainer.max_epochs 100000 --data.num_workers 1", {})) as processes:
        wait_for(LAST, processes)
        send(processes[0].pid, signal.SIGTERM)
        output = finish(processes, 143)
    assert "Stopped by SIGTERM" in output and "Traceback" not in output
    assert saved_state(LAST)["central_trained"]


@pytest.mark.slow
def test_the_requeue_signal_saves_and_requeues_once(tree, tmp_path):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("scontrol").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    jobs = [(f"{JOB} --trainer.devices 2 --trainer.max_epochs 100000", slurm(rank, PATH=path)) for rank in (0, 1)]
    with started(*jobs) as processes:
        wait_for(LAST, processes)
        for process in processes:
            process.send_signal(signal.SIGUSR1)
        finish(processes, 128 + signal.SIGUSR1)
    assert Path("requeued").read_text() == "requeue 4321\n"
    assert not list(Path().rglob("hpc_ckpt*"))


@pytest.mark.parametrize(
    "script", sorted((Path(__file__).parents[3] / "examples").glob("*.sbatch")), ids=lambda p: p.name
)
@pytest.mark.slow
def test_the_job_scripts_run(tmp_path, script):
    """srun is replaced by a script that runs its command in one small process."""
    image_tree(Path("images"), OFFICE_HOME, count=4)
    small = f"{IMAGES} --trainer.devices 1 --trainer.num_nodes 1 --trainer.strategy auto --trainer.precision 32-true"
    extra = "--methods consensus --seeds 1" if "sweep" in script.name else ""
    drop = 'while [ "$1" != cross-learning ]; do shift; done'
    Path("srun").write_text(f'#!/bin/sh\n{drop}\nshift\nexec "$PYTHON" -m cross_learning "$@" {small} {extra}\n')
    Path("srun").chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHON": sys.executable,
        **dict.fromkeys(
            ("SLURM_NNODES", "SLURM_NTASKS_PER_NODE", "SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT"), "1"
        ),
    }
    subprocess.run(["bash", script, "images", "out put"], env=os.environ | environment, check=True)
    assert list(Path("out put").rglob("last.ckpt"))
