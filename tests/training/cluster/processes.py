"""Start real processes on the loopback address."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

TIMEOUT = 300


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def started(*jobs, cwd=None):
    """Start `python ARGS` with further environment for each (args, environment), and leave nothing running."""
    common = {"PYTHONPATH": Path(__file__).parents[3], "OMP_NUM_THREADS": 1, "MASTER_ADDR": "127.0.0.1"}
    common |= {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONFAULTHANDLER": 1}
    processes = [
        subprocess.Popen(
            [sys.executable, *shlex.split(args)],
            env=os.environ | {name: str(value) for name, value in (common | environment).items()},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        for args, environment in jobs
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def finish(processes, status=0):
    """Wait for the processes, check their status, and return their output."""
    try:
        output = "".join(process.communicate(timeout=TIMEOUT)[0] for process in processes)
    except subprocess.TimeoutExpired:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGABRT)  # on which each prints its stack
        pytest.fail("The job hung.\n" + "".join(process.communicate(timeout=TIMEOUT)[0] for process in processes))
    assert [process.returncode for process in processes] == [status] * len(processes), output
    return output


def run_on_ranks(module, ranks, folder):
    """Run a module of this folder on each rank, in the environment that torchrun would give it."""
    common = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
    environments = [common | {"RANK": r, "LOCAL_RANK": r, "XDG_CACHE_HOME": folder} for r in range(ranks)]
    with started(*((f"-m {__package__}.{module} {ranks}", each) for each in environments), cwd=folder) as processes:
        finish(processes)


def wait_for(path, processes):
    deadline = time.monotonic() + TIMEOUT
    while not Path(path).exists():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes), finish(processes)
        time.sleep(0.01)
