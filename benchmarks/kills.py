"""Kill a two-rank job at random moments, and check that nothing is lost. See docs/clusters.md."""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from cross_learning.training.checkpoints import KEY, read_checkpoint

FIT = """
    fit --trainer.accelerator cpu --trainer.devices 2 --trainer.enable_progress_bar false
    --model.epsilon 0.02 --model.warm_start 0.05 --checkpoint_minutes 0 --ckpt_path last
"""
NETWORK = "{class_path: mlp, init_args: {dropout: 0.2}}"


def start(work: Path, name: str, epochs: int, strategy: str) -> subprocess.Popen[bytes]:
    """The job saves after every step, so that many kills land in a write."""
    options = ["--model.network", NETWORK, "--trainer.max_epochs", str(epochs), "--trainer.default_root_dir", str(work)]
    command = [sys.executable, "-m", "cross_learning", *FIT.split(), *options, "--name", name]
    command += ["--trainer.strategy", strategy]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, start_new_session=True)


def main(args: list[str] | None = None) -> None:
    """Exit with an error at the first loss."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--strategy", choices=("ddp", "domain_parallel"), default="ddp")
    options = parser.parse_args(args)
    options.work.mkdir(parents=True)
    last, epochs = options.work / "killed" / "checkpoints" / "last.ckpt", options.kills + 1
    rng, position, in_a_write = random.Random(0), (0, 0), 0

    def stamp() -> int:
        return last.stat().st_mtime_ns if last.exists() else 0

    for kill in range(options.kills):
        before, job = stamp(), start(options.work, "killed", epochs, options.strategy)
        while stamp() == before:
            if job.poll() is not None:
                raise SystemExit(f"The job ended with {job.returncode} before kill {kill}.")
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.4))
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
        in_a_write += any(last.parent.glob(".*.partial"))
        reached = [read_checkpoint(file)[KEY]["position"] for file in last.parent.glob("*.ckpt")]
        if read_checkpoint(last)[KEY]["position"] <= position:
            raise SystemExit(f"Kill {kill} lost progress: {position} before it, {reached} after.")
        position = read_checkpoint(last)[KEY]["position"]
        print(f"kill {kill + 1}: epoch {position[0]}, step {position[1]}", flush=True)
    for name in ("killed", "whole"):
        if start(options.work, name, epochs, options.strategy).wait():
            raise SystemExit(f"The {name} job failed.")
    killed, whole = (read_checkpoint(options.work / name / "checkpoints" / "last.ckpt") for name in ("killed", "whole"))
    torch.testing.assert_close(killed["state_dict"], whole["state_dict"], rtol=0, atol=0)
    print(f"{options.kills} kills, {in_a_write} in a write: nothing lost, and the result is bit-identical.")


if __name__ == "__main__":
    main()
