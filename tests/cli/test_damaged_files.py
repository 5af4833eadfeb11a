"""Every file that a run, a sweep or a cache stores is emptied, and cut at a random place.

The work is then redone, or one line names the file. No other file is lost.
"""

import errno
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.summary.writer.record_writer import RecordWriter

from cross_learning import Consensus, files
from datamodules import DomainFolderDataModule
from tests.helpers import IMAGES, assert_same_state, image_tree, read_rows, saved_state
from tests.sweep.helpers import no_figures  # noqa: F401

pytestmark = pytest.mark.slow

ONE_EPOCH = f"{IMAGES} --trainer.max_epochs 1"
SWEEP = f"sweep {ONE_EPOCH} --seeds 1 --methods consensus"
LAST = "runs/run/checkpoints/last.ckpt"


def contents(folder):
    return {path: path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()}


def damaged(folder, within=""):
    """Damage one file of each name in turn, each time in a folder that is whole again. Yield it and the others."""
    whole, rng = contents(folder), random.Random(0)
    kinds = {path.name.partition(".out.")[0]: path for path in whole if whole[path] and within in str(path)}
    kinds |= {path.name: path for path in whole if whole[path] and path.parent == Path(folder)}
    shutil.copytree(folder, "whole")
    for path in dict.fromkeys(kinds.values()):
        for size in (0, rng.randrange(1, len(whole[path]) - 1)):
            shutil.rmtree(folder)
            shutil.copytree("whole", folder)
            path.write_bytes(whole[path][:size])
            yield path, {other: held for other, held in whole.items() if other != path}


def changed(earlier):
    return {path for path, held in earlier.items() if not path.exists() or path.read_bytes() != held}


def test_a_runs_files(tree, cli, refused):
    cli(f"fit {ONE_EPOCH} --name run")
    metrics, seen = Path("runs/run/metrics.json"), set()
    for path, others in damaged("runs/run"):
        seen.add(path.name.partition(".")[0])
        if path.suffix == ".ckpt":
            assert str(path) in refused(f"fit --name run --ckpt_path {path.stem}")
        elif path.name == "config.yaml":
            assert str(path) in refused(f"fit --config {path}")
        else:
            out = cli(f"test --ckpt_path {LAST}").out
            assert "test/accuracy" in json.loads(metrics.read_text())
            assert (f"{metrics} (it was damaged" in out) == (path == metrics)
        assert changed(others) <= {metrics}
    assert seen >= {"last", "best", "config", "metrics", "events"}


@pytest.mark.usefixtures("no_figures")
def test_a_sweeps_files(tree, cli, refused):
    def results():
        return [row | {"seconds": ""} for row in read_rows("sweep/results.csv")]

    cli(SWEEP)
    expected, seen = results(), set()
    weights = saved_state(winner := next(Path("sweep").rglob("last.ckpt")))
    for path, others in damaged("sweep", within=str(winner.parents[1])):
        seen.add(path.name.partition(".")[0])
        if path.name == "sweep.json":
            assert f"{path} is damaged. Delete it" in refused(SWEEP)
            path.unlink()
        redone = path.name in ("result.json", "test.npz", "last.ckpt")
        assert cli(SWEEP).out.count(" seed 0 ") == redone
        assert results() == expected and "</html>" in Path("sweep/report.html").read_text()
        assert_same_state(saved_state(winner), weights)
        rewritten = {other for other in changed(others) if other.parent != Path("sweep")}
        assert all(redone and winner.parents[1] in other.parents and other.exists() for other in rewritten)
    assert seen >= {"sweep", "results", "summary", "report", "result", "test", "last", "events"}


def test_a_caches_files(no_downloads):
    def served():
        data = DomainFolderDataModule("images.zip", image_size=32, cache_dir="cache")
        model.attach(data, torch.device("cpu"))
        return next(iter(data.test_dataloader()))["inputs"].clone()

    shutil.make_archive("images", "zip", image_tree(Path("images"), classes=("cat", "dog"), count=3))
    model = Consensus(backbone="timm/test_resnet")
    model.build_for(DomainFolderDataModule("images.zip", image_size=32, cache_dir="cache"))
    expected, seen = served(), set()
    whole, rng = contents("cache"), random.Random(0)
    for name in {path.name: path for path in whole if whole[path]}:
        for share in (0, rng.random()):
            path = sorted(Path("cache").rglob(name))[0]
            path.write_bytes((held := path.read_bytes())[: int(share * len(held))])
            assert torch.equal(served(), expected)
            assert sorted(contents("cache").values()) == sorted(whole.values())
        seen.add(name)
    assert seen >= {"pixels", "contents", "failures.json", "features", "0.png"}


def test_a_folder_that_cannot_be_written_gives_the_scores_or_one_line(tree, cli, monkeypatch):
    def failing(number):
        def write(*args, **options):
            raise OSError(number, "it failed")

        return write

    cli(f"fit {ONE_EPOCH} --name run")
    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", failing(errno.EROFS))
        out = cli(f"test --ckpt_path {LAST}").out
    assert "test accuracy" in out and "read-only" in out
    monkeypatch.setattr("threading.excepthook", lambda crash: print("Traceback"))
    monkeypatch.setattr(RecordWriter, "write", failing(errno.ENOSPC))
    stopped = cli(f"fit {ONE_EPOCH} --name full", status=1)
    assert len(stopped.err.splitlines()) == 1 and "runs/full/events" in stopped.err and "Traceback" not in stopped.out
