"""YAML and zip files past their limits are refused before they are built or unpacked, and so are stray names."""

import gzip
import struct
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from cross_learning import UsageError
from cross_learning.cli.config_files import read_config
from cross_learning.cli.runs import named_run
from cross_learning.training.checkpoints import read_checkpoint
from datamodules import DataError, DomainFolderDataModule, TableDataModule, archives

ALIASES = "[&a0 [x, x], " + ", ".join(f"&a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(12)) + "]"
MERGES = "[&a0 {x: 1}, " + ", ".join(f"&a{i + 1} {{<<: [{', '.join([f'*a{i}'] * 9)}]}}" for i in range(12)) + "]"
VALUES = {"aliases": ALIASES, "merges": MERGES, "cycle": "&a {network: *a}", "deep": "[" * 5000 + "]" * 5000}


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


@pytest.mark.parametrize("name", [*VALUES, "long"])
def test_a_config_past_a_limit(name, little_memory):
    Path("bad.yaml").write_text(f"model: {VALUES.get(name, 'x' * 2**20)}")
    with pytest.raises(UsageError, match=r"bad\.yaml .* past the limit"):
        read_config("bad.yaml")


def test_a_config_within_the_limits_may_have_aliases_and_many_domains():
    Path("good.yaml").write_text(f"a: &a {dict.fromkeys(range(2000), 1)}\nb: *a\nc: {'[' * 31}{']' * 31}")
    assert len(read_config("good.yaml")["b"]) == 2000


@pytest.mark.parametrize(
    "line", [f"--model.network '{ALIASES}'", f"--trainer.callbacks '{ALIASES}'", "--trainer bad.yaml", "-c text.yaml"]
)
def test_yaml_is_limited_wherever_the_command_reads_it(line, refused):
    Path("bad.yaml").write_text(f"callbacks: {ALIASES}")
    Path("text.yaml").write_text(f"trainer:\n  callbacks: '{ALIASES}'")
    assert "past the limit" in refused(f"fit {line}")


def zipped(name, member, contents=b""):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, contents)
    return name


@pytest.mark.parametrize("name", ["images.zip", "table.zip", "table.xlsx", "table.csv.gz", "last.ckpt"])
def test_a_file_that_grows_a_thousandfold(name, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED", 2**16)
    zipped(name, "a/b/c.png" if name == "images.zip" else "table.csv", bytes(2**21))
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(bytes(2**21)))
    with pytest.raises((DataError, UsageError), match=f"{name} unpacks to over 200 times"):
        if name == "last.ckpt":
            read_checkpoint(name)
        elif name == "images.zip":
            DomainFolderDataModule(name, cache_dir="cache").summary()
        else:
            TableDataModule(name, "site", "y").summary()
    assert not Path("cache").exists()


def test_a_zip_that_nests_too_deep_or_has_too_many_entries(monkeypatch):
    with pytest.raises(DataError, match="over 32 folders"):
        archives.unpack(Path(zipped("deep.zip", "a/" * 32 + "b.png")), Path("cache"))
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 0)  # so that it writes the trailer of a large file
    held = Path(zipped("many.zip", "a.png")).read_bytes()
    assert archives.unpack(Path("many.zip"), Path("cache")).is_dir()
    Path("many.zip").write_bytes(held.replace(struct.pack("<QQ", 1, 1), struct.pack("<QQ", *[2_000_001] * 2)))
    with pytest.raises(DataError, match="over 2,000,000 entries"):
        archives.unpack(Path("many.zip"), Path("cache"))


@pytest.mark.parametrize("name", ["../up", "", " ", ".", "a/../..", "/elsewhere"])
def test_a_runs_name_stays_within_the_runs(name):
    assert named_run(Path("runs"), "group/first") == Path("runs/group/first")
    with pytest.raises(UsageError, match="no folder within runs"):
        named_run(Path("runs"), name)


def test_the_command_checks_the_name_before_it_writes(refused):
    assert "--name '../up'" in refused("fit --name ../up") and not list(Path().iterdir())
