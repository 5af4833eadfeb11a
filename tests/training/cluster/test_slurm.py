"""The shipped job scripts on a real SLURM of two nodes, which slurm.sh starts. Run them with `make slurm`."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import OFFICE_HOME, assert_same_state, image_tree, saved_state

pytestmark = pytest.mark.slurm

ROOT = Path(__file__).parents[3]
SMALL = "--data.image_size 8 --trainer.max_epochs 3 --trainer.callbacks tests.training.cluster.gate.Gate"
ON_TWO_NODES = "--nodes 2 --ntasks-per-node 1"
LAST = "checkpoints/last.ckpt"
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


def run(line):
    return subprocess.run(shlex.split(line), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def output():
    return "".join(path.read_text() for path in sorted(Path().glob("slurm-*.out")))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, run("squeue") + output()
        time.sleep(0.5)


def fields(job):
    return dict(re.findall(r"(\S+?)=(\S*)", run(f"scontrol --oneliner show job {job}").splitlines()[0]))


def ended(job):
    wait_until(lambda: fields(job)["JobState"] in ENDED and not run("squeue --noheader"))
    return fields(job)


def under_plain_ddp(text):
    """And for any images."""
    return text.replace(" --config office_home", "").replace("strategy domain_parallel", "strategy ddp")


def submit(name, resources, arguments, edit=under_plain_ddp):
    """Submit an example without its GPUs."""
    text = re.sub(r"#SBATCH --gpus.*\n", "", (ROOT / "examples" / f"{name}.sbatch").read_text())
    Path("job.sbatch").write_text(edit(text))
    return run(f"sbatch --parsable --cpus-per-task 1 {resources} job.sbatch images {arguments} {SMALL}")


def bring_the_time_limit_near(job):
    """Then SLURM itself sends the signal that the script has asked for."""
    run(f"scontrol update JobId={job} TimeLimit=2")
    wait_until(lambda: fields(job)["Restarts"] == "1" or fields(job)["JobState"] in ENDED)
    assert fields(job)["Restarts"] == "1", output()
    wait_until(lambda: fields(job)["JobState"] == "PENDING")
    run(f"scontrol update JobId={job} TimeLimit=60")


@pytest.fixture(autouse=True)
def cluster(isolated, tree):
    assert Path(os.environ["SLURM_CONF"]).parent == Path(os.environ["LOOPBACK_SLURM"])
    os.environ.update(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", PYTHONPATH=str(ROOT))
    yield
    run("scancel --partition all")
    print(output(), Path(os.environ["LOOPBACK_SLURM"], "slurmctld.log").read_text()[-3000:])


@pytest.fixture(scope="module")
def whole():
    """Holds the weights of a job that nothing stopped, once a test has asked for them."""
    return {}


def assert_as_if_never_stopped(run_folder, whole):
    if not whole:
        assert ended(submit("train", ON_TWO_NODES, "whole"))["JobState"] == "COMPLETED"
        whole.update(saved_state(f"whole/main/{LAST}"))
    assert_same_state(saved_state(f"{run_folder}/{LAST}"), whole)


def test_two_nodes_train_one_run(whole):
    job = ended(submit("train", ON_TWO_NODES, "runs"))
    assert (job["JobState"], job["NodeList"]) == ("COMPLETED", "node[1-2]")
    assert "Devices: cpu on each of 2 nodes, 2 ranks." in output() and output().count("Checkpoint:") == 1
    assert "Warning" not in output()
    whole.update(saved_state(f"runs/main/{LAST}"))


def test_the_time_limit_saves_requeues_and_finishes(whole):
    Path("hold").touch()
    job = submit("train", ON_TWO_NODES, "runs")
    wait_until(Path("held").exists)
    bring_the_time_limit_near(job)
    assert ended(job)["JobState"] == "COMPLETED"
    assert output().count("Stopped by SIGUSR1") == output().count("resumed from") == 1
    assert "Traceback" not in output() and "Could not requeue" not in output()
    assert_as_if_never_stopped("runs/main", whole)


def test_office_home_with_a_domain_on_each_of_four_ranks_is_requeued_and_ends_as_in_one_process(cli):
    image_tree(Path("office"), OFFICE_HOME, count=5)
    options = "--data.root office --data.batch_size 16 --model.network mlp --model.epsilon 1e-6 --trainer.precision 64"
    Path("hold").touch()
    job = submit("train", "--nodes 2 --ntasks-per-node 2", f"runs {options}", edit=lambda text: text)
    wait_until(Path("held").exists)
    bring_the_time_limit_near(job)
    assert ended(job)["JobState"] == "COMPLETED" and "4 ranks" in output() and "Traceback" not in output()
    assert output().count("Stopped by SIGUSR1") == output().count("resumed from") == 1
    Path("hold").unlink()
    cli(f"fit --config office_home {options} {SMALL} --name alone")
    state = saved_state(f"runs/main/{LAST}")
    assert state["_extra_state"].all()
    assert_same_state(state, saved_state(f"runs/alone/{LAST}"), tolerance=1e-9)


def test_scancel_saves_and_a_new_job_finishes(whole):
    Path("hold").touch()
    job = submit("train", ON_TWO_NODES, "runs")
    wait_until(Path("held").exists)
    run(f"scancel {job}")
    assert [ended(job)[key] for key in ("JobState", "Restarts")] == ["CANCELLED", "0"]
    assert "Stopped by SIGTERM" in output() and "Traceback" not in output()
    Path("hold").unlink()
    assert ended(submit("train", ON_TWO_NODES, "runs"))["JobState"] == "COMPLETED" and "resumed from" in output()
    assert_as_if_never_stopped("runs/main", whole)


def test_an_arrays_last_task_requeues_only_itself():
    Path("hold1").touch()
    array = submit("sweep", "--array 0-1", "out --seeds 1 --methods functional --epsilons [0.01,0.1]")
    wait_until(lambda: Path("held1").exists() and fields(f"{array}_0")["JobState"] in ENDED)
    assert fields(f"{array}_1")["JobId"] == array  # which is why its own id would requeue them all
    bring_the_time_limit_near(f"{array}_1")
    assert ended(f"{array}_1")["JobState"] == "COMPLETED"
    assert [fields(f"{array}_0")[key] for key in ("JobState", "Restarts")] == ["COMPLETED", "0"]
    summary = json.loads(Path("out/summary.json").read_text())
    assert not summary["missing"] and not summary["failed"] and Path(summary["selected"]["checkpoint"]).exists()
    assert output().count(" seed 0 ") == 4 and "Traceback" not in output()


def test_a_rank_that_fails_ends_the_job():
    Path("fail").write_text("1")
    assert ended(submit("train", ON_TWO_NODES, "runs"))["JobState"] == "FAILED"
    assert "this rank's disk" in output() and "Traceback" not in output()


def test_a_forgotten_srun_is_refused_and_one_process_needs_none():
    def forget(text):
        first = f"cross-learning prepare --data.root images {SMALL}\ncross-learning fit --name alone {SMALL} "
        first += "--data.root images\ncross-learning test --name alone --ckpt_path last\n"
        return re.sub(r"^srun \S+ ", first, under_plain_ddp(text), flags=re.MULTILINE)

    job = ended(submit("train", ON_TWO_NODES, "out", forget))
    assert (job["JobState"], job["ExitCode"]) == ("FAILED", "2:0") and "Traceback" not in output()
    assert output().splitlines()[-1].endswith("Put srun before the command.") and not Path("out/main").exists()
    assert "test/accuracy" in json.loads(Path("runs/alone/metrics.json").read_text())
