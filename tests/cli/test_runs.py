"""No command replaces the work of another, hands on a path, or passes over an option."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from cross_learning.cli import runs
from tests.helpers import QUICK, site_frame

TABLE = f"{QUICK} --data.root t.csv --data.domain site --data.target price --data.ignore grade"
LAST, METRICS = "runs/a/checkpoints/last.ckpt", Path("runs/a/metrics.json")


@pytest.fixture
def run(cli):
    site_frame(60).to_csv("t.csv", index=False)
    site_frame(30, seed=1).to_csv("other.csv", index=False)
    site_frame(9, ["east"], seed=2).to_csv("east.csv", index=False)
    cli(f"fit {TABLE} --name a")


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and "lock" not in file.name}


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        (f"fit {TABLE} --seed_everything 1", 2, "already holds a run"),
        (f"fit {TABLE} --ckpt_path last", 0, "is finished"),
        (f"adapt --ckpt_path {LAST} --data.root east.csv", 2, "already holds a run"),
    ],
)
def test_a_run_that_ends_while_another_job_waits_is_kept(run, cli, monkeypatch, line, status, said):
    @contextlib.contextmanager
    def after_the_other_job(path, seconds):
        shutil.copytree("runs/a", path.parent, dirs_exist_ok=True)
        yield

    monkeypatch.setattr(runs, "locked", after_the_other_job)
    assert said in "".join(vars(cli(f"{line} --name b", status)).values())
    assert sorted(contents("runs/b").values()) == sorted(contents("runs/a").values())


def test_nothing_writes_over_a_run(run, cli, refused):
    cli(f"fit {TABLE} --name b --trainer.enable_checkpointing false")
    before = contents(".")
    for line in (
        f"fit {TABLE} --name b",
        f"sweep {TABLE} --output runs/a",
        f"strip --ckpt_path runs/a/checkpoints/best.ckpt --output {LAST}",
        f"predict --ckpt_path {LAST} --inputs other.csv --output t.csv",
        f"predict --ckpt_path {LAST} --inputs other.csv --output {METRICS}",
    ):
        assert "Give another" in refused(line).replace("give", "Give")
    assert contents(".") == before


def test_only_the_runs_own_samples_give_its_scores(run, cli):
    def scored(flags):
        file = Path(cli(f"test --ckpt_path {LAST} {flags}").out.split("Metrics: ")[1].strip())
        return file, json.loads(file.read_text())["test/rmse"]

    own = scored("")
    shutil.copy("t.csv", "moved.csv")
    assert scored("--data.root moved.csv") == own and own[0] == METRICS
    before = contents("runs/a")
    others = [scored("--data.root other.csv --new_data"), scored("--data.root east.csv")]
    others.append(scored("--trainer.limit_test_batches 1"))
    shutil.copy("other.csv", "t.csv")
    others.append(scored("--new_data"))
    assert before.items() <= contents("runs/a").items() and len({file for file, _ in others}) == 4
    assert others[0][1] == others[3][1] != own[1]


def test_a_stripped_checkpoint_holds_no_path(run, cli, tmp_path):
    paths = f"--model.start_from {tmp_path / LAST} --trainer.default_root_dir {tmp_path} --data.cache_dir {tmp_path}"
    saver = f"--trainer.callbacks ModelCheckpoint --trainer.callbacks.dirpath {tmp_path / 'more'}"
    cli(f"fit {TABLE} {paths} {saver} --name b")
    cli("strip --ckpt_path b/checkpoints/last.ckpt --output m.ckpt")
    assert re.findall(f".{{0,80}}{tmp_path.name}", repr(torch.load("m.ckpt", weights_only=True))) == []
    whole, stripped = (cli(f"test --ckpt_path {path}").out for path in ("b/checkpoints/last.ckpt", "m.ckpt"))
    assert whole[whole.index("domain ") : whole.index("Checkpoint")] in stripped


def test_an_option_without_an_effect_is_refused(run, refused):
    for line, flag in (
        (f"fit {TABLE} --new_data", "--new_data"),
        (f"test --ckpt_path {LAST} --checkpoint_minutes 1", "--checkpoint_minutes"),
        (f"test --ckpt_path {LAST} --name b", "--name"),
        (f"adapt --ckpt_path {LAST} --data.root east.csv --model.lr 1", "--model.lr"),
        (f"adapt --ckpt_path {LAST} --data.root east.csv --trainer.max_epochs 1", "--trainer.max_epochs"),
        (f"predict --ckpt_path {LAST} --inputs t.csv --skip_unreadable", "--skip_unreadable"),
        (f"sweep {TABLE} --model.epsilon 0.1", "--epsilons"),
    ):
        assert flag in refused(line)
