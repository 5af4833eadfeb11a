import multiprocessing
import os
import pickle
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from datamodules import DataError, DomainFolderDataModule
from datamodules.images import cache as image_cache
from datamodules.storage import ArrayFile, build_once
from tests.helpers import picture


def contents(root):
    return DomainFolderDataModule(root, image_size=8, cache_dir="cache", test_fraction=0).sample_ids("train").tolist()


def test_images_are_decoded_once_and_again_after_a_change(tree, monkeypatch):
    calls, decode = [], image_cache.decode_images
    monkeypatch.setattr(image_cache, "decode_images", lambda *args: calls.append(1) or decode(*args))
    first = contents(tree)
    assert contents(tree) == first and len(calls) == 1
    for path in tree.glob("art/cat/*"):
        picture(str(path)).save(path)
    assert contents(tree) != first and len(calls) == 2
    assert len([path for path in Path("cache").iterdir() if path.is_dir()]) == 1


def test_free_space_is_checked_first(tree, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(DataError, match=r"are free.*cache_dir"):
        contents(tree)


def test_a_file_that_is_damaged_after_its_check_is_named():
    Path("pixels").write_bytes(b"short")
    with pytest.raises(DataError, match="Delete that folder"):
        ArrayFile(Path("pixels"), "uint8", (100, 256))[:]


def slow_builder(folder):
    with Path("builds").open("a") as log:
        log.write("x")
    time.sleep(0.3)
    (folder / "whole").touch()


def dying_builder(folder):
    (folder / "half").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def build_in_processes(builder, count):
    context = multiprocessing.get_context("fork")
    jobs = [context.Process(target=build_once, args=(Path("cache/entry-1"), 0, builder)) for _ in range(count)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(60)
    return [job.exitcode for job in jobs]


@pytest.mark.slow
def test_jobs_that_start_together_build_once_even_after_a_builder_died():
    assert build_in_processes(dying_builder, 1) == [-signal.SIGKILL]
    assert not Path("cache/entry-1").exists()
    assert build_in_processes(slow_builder, 4) == [0] * 4
    assert Path("builds").read_text() == "x"
    assert [path.name for path in Path("cache/entry-1").iterdir()] == ["whole"]


def test_a_worker_gets_the_path_and_not_the_pixels():
    Path("array").write_bytes(bytes(range(256)) * 100)
    sent = pickle.dumps(ArrayFile(Path("array"), "uint8", (100, 256)))
    assert len(sent) < 1000 and pickle.loads(sent)[3][7] == 7
