"""Loader workers in trouble."""

import multiprocessing
import os
import sys
import time
from multiprocessing import active_children

import pytest
import torch

from datamodules import workers
from tests.helpers import datamodule, tensors


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.skipif(sys.version_info >= (3, 11, 10), reason="this Python does not hang in fork")
@pytest.mark.slow
def test_a_worker_that_hangs_inside_fork_is_replaced(monkeypatch):
    fork, children = os.fork, []

    def first_child_hangs():
        child = fork()
        if not child and not children:
            time.sleep(60)
            os._exit(1)
        children.append(child)
        return child

    monkeypatch.setattr(workers, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(os, "fork", first_child_hangs)
    served, expected = (
        torch.cat(
            [batch["inputs"] for batch in datamodule(tensors((20, 20)), num_workers=count).constraint_dataloader()]
        )
        for count in (1, 0)
    )
    assert torch.equal(served, expected)
    assert len(children) > 1
    assert not {child.pid for child in active_children()} & set(children)
    with pytest.raises(ProcessLookupError):
        os.kill(children[0], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="the signal's sender is known only on Linux")
def test_a_worker_under_forkserver_obeys_its_rank():
    """The worker's code runs by its path, since importing its package would take seconds."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    code = "import runpy, time; runpy.run_path(path)['outlive_stop_signals'](0); pipe.send(1); time.sleep(600)"
    worker = context.Process(target=exec, args=(code, {"path": workers.__file__, "pipe": theirs}))
    worker.start()
    try:
        assert ours.poll(120)
        worker.terminate()
        worker.join(60)
        assert worker.exitcode == 0
    finally:
        worker.kill()
