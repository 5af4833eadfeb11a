"""Cluster file systems: no flock, and look-ups that are out of date."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from filelock import Timeout

from datamodules import locks
from datamodules.storage import build_once

fcntl = pytest.importorskip("fcntl")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    def flock(*args):
        raise OSError(request.param, "no flock")

    monkeypatch.setattr(fcntl, "flock", flock)


def test_without_flock_a_holder_keeps_others_out(no_flock):
    with locks.locked(Path("lock")), pytest.raises(Timeout), locks.locked(Path("lock"), 0):
        pass


@pytest.mark.parametrize("kept", [1, 0.5, 0])
def test_without_flock_a_killed_jobs_lock_runs_out(no_flock, monkeypatch, kept):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.2)
    with locks.locked(Path("lock")):
        marker = Path("lock.lease").read_bytes()
    Path("lock.lease").write_bytes(left := marker[: int(kept * len(marker))])
    os.utime("lock.lease", (0, 0))
    with locks.locked(Path("lock"), 30):
        assert Path("lock.lease").read_bytes() != left


def test_a_waiter_whose_look_up_is_out_of_date_does_not_build_again(monkeypatch):
    entry = build_once(Path("cache/entry-1"), 0, lambda folder: (folder / "first").touch())
    with monkeypatch.context() as patch:
        patch.setattr(Path, "is_dir", lambda path, is_dir=Path.is_dir: path != entry and is_dir(path))
        build_once(entry, 0, lambda folder: pytest.fail("built again"))


def test_an_entry_that_another_node_made_meanwhile_is_kept():
    def build(folder):
        (folder / "theirs").touch()
        shutil.copytree(folder, "cache/entry-1")
        (folder / "theirs").rename(folder / "ours")

    assert [path.name for path in build_once(Path("cache/entry-1"), 0, build).iterdir()] == ["theirs"]
