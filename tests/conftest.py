import os
import shlex
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator

from cross_learning.cli import main
from tests.helpers import image_tree

torch.set_num_threads(1)


def pytest_configure(config):
    """Tests compare with figures from a CPU, so only `pytest -m gpu` sees an accelerator."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        MPSAccelerator.is_available = staticmethod(lambda: False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `make gpu`")
    if item.get_closest_marker("slurm") and "LOOPBACK_SLURM" not in os.environ:
        pytest.skip("needs the cluster of `make slurm`")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test has its own directory, cache and seed, and leaves the environment as it was."""
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ.update(XDG_CACHE_HOME=str(tmp_path / "xdg"), OMP_NUM_THREADS="1")
    for name in [name for name in os.environ if name.startswith("SLURM_") and name != "SLURM_CONF"]:
        del os.environ[name]
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def cli(capsys):
    """Run a command line in this process, and check its exit status."""

    def run(line, status=0):
        capsys.readouterr()
        try:
            main(shlex.split(line))
            code = 0
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def refused(cli):
    """Run a command line that must fail with one line, and return the line."""

    def run(line):
        lines = cli(line, status=2).err.splitlines()
        assert len(lines) == 1, lines
        return lines[0]

    return run


@pytest.fixture
def tree(tmp_path):
    return image_tree(tmp_path / "images")


@pytest.fixture
def no_downloads(monkeypatch):
    """Pretrained networks get fixed random weights in place of a download."""
    from cross_learning.core.networks import pretrained

    def offline(load):
        def build(model, num_outputs, download, example):
            torch.manual_seed(download)
            return load(model, num_outputs, False, example)

        return build

    for name in ("_from_timm", "_from_torchvision"):
        monkeypatch.setattr(pretrained, name, offline(getattr(pretrained, name)))
