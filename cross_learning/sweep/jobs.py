"""Further processes on this machine. Each is the same command, and takes whichever of the sweep's runs are free."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

_VARIABLE = "CROSS_LEARNING_SWEEP_JOB"


@dataclass(frozen=True)
class Job:
    """One of the `count` processes of one start of a sweep. The user's own has the index 0, and reports."""

    index: int
    count: int
    start: str


def as_helper() -> Job | None:
    """This process's job, if a sweep has started it. It then saves and stops when that sweep ends, even by a kill."""
    if (given := os.environ.pop(_VARIABLE, None)) is None:
        return None

    def stop_with_the_first() -> None:
        os.read(0, 1)  # a pipe that only its end ever closes
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_the_first, daemon=True).start()
    index, count, start = given.split()
    return Job(int(index), int(count), start)


@contextlib.contextmanager
def helped(job: Job, args: Sequence[str]) -> Iterator[None]:
    """Have the other jobs run beside the first, and divide torch's threads among them all.

    The first job does every run that no other finishes, so the loss of one costs only time.
    """
    if job.index or job.count == 1:
        yield
        return
    threads = torch.get_num_threads()
    share, helpers = max(threads // job.count, 1), []
    shared = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(share))
    shared["PYTHONPATH"] = os.pathsep.join(sys.path)  # in this order, so that all import the same code
    try:
        torch.set_num_threads(share)
        for index in range(1, job.count):
            environment = os.environ | shared | {_VARIABLE: f"{index} {job.count} {job.start}"}
            command = [sys.executable, "-P", "-m", "cross_learning", "sweep", *args]
            helpers.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
        yield
        if lost := [helper.returncode for helper in helpers if helper.poll()]:
            print(f"Note: {len(lost)} job(s) ended early, with status {lost}. If memory ran out, lower --jobs.")
    finally:
        torch.set_num_threads(threads)
        for helper in helpers:
            helper.terminate()
        for helper in helpers:
            helper.communicate()
