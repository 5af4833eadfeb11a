"""Folds, the refit, shared warm starts and jobs, through the command."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cross_learning import load
from cross_learning.cli.options import Options
from cross_learning.cli.sweeping import _trainers
from cross_learning.sweep import jobs, runner
from cross_learning.sweep.plan import Candidate, Fold, parse_shard
from cross_learning.sweep.store import Store
from cross_learning.training.module import DomainModule
from datamodules import TableDataModule
from tests.helpers import QUICK, read_rows, site_frame
from tests.sweep.helpers import no_figures  # noqa: F401
from tests.training.cluster.test_devices import four_gpus  # noqa: F401

TABLE = "--data.root t.csv --data.domain site --data.target price --data.ignore [grade]"
SWEEP = f"sweep {QUICK} {TABLE} --seeds 1 --methods consensus --trainer.logger false"


@pytest.fixture(autouse=True)
def table(tmp_path):
    site_frame(90).to_csv(tmp_path / "t.csv", index=False)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("cross_learning.cli.sweeping.write_report", lambda outcome: None)
    monkeypatch.setattr("cross_learning.cli.sweeping.store_baselines", lambda *args: None)


def results(folder):
    files = Path(folder).glob("runs/*/result.json")
    return {file.parent.name: json.loads(file.read_text()) | {"seconds": 0} for file in files}


@pytest.mark.usefixtures("no_figures")
def test_a_small_table_is_cross_validated_and_the_winner_refitted(cli, refused):
    out = cli(f"{SWEEP} --refit --model.metric rmse").out
    summary = json.loads(Path("sweep/summary.json").read_text())
    (store := Store(Path("sweep"))).load()
    folds = [store.rows(Candidate("agnostic", None, 0.001), Fold(k), "val") for k in range(5)]
    held, test = (
        np.concatenate([rows["indices"] for rows in folds]),
        store.rows(store.plan.candidates()[0], 0)["indices"],
    )
    assert sorted([*held, *test]) == list(range(90))
    squared = np.concatenate([rows["squared"] for rows in folds])
    assert summary["agnostic"]["cv_rmse"] == pytest.approx(np.sqrt(squared.mean()))
    assert len(read_rows("sweep/results.csv")) == 2 and len(read_rows("sweep/folds.csv")) == 10

    checkpoint, data = summary["selected"]["checkpoint"], TableDataModule("t.csv", "site", "price", ignore=["grade"])
    assert torch.equal(load(checkpoint).seen.trained_on, torch.cat([*map(data.sample_ids, ("train", "val"))]).sort()[0])
    cli(f"test --ckpt_path {checkpoint}")
    scores = json.loads((Path(checkpoint).parents[1] / "metrics.json").read_text())
    assert scores["test/rmse"] == pytest.approx(summary["refit"]["test_rmse"]) and "Refitted" in out
    assert "folds was 5 and is 3" in refused(f"{SWEEP} --model.metric rmse --folds 3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--folds 1", "Give 2 or more"),
        ("--folds 500", "too few samples"),
        ("--jobs 0", "Give 1 or more"),
        ("--refit --data.val_fraction 0", "needs a winner"),
        ("--refit --report", "trains nothing"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(refused, options, message):
    assert message in refused(f"{SWEEP} {options}") and not Path("sweep").exists()


def test_a_shared_warm_start_is_trained_once_and_changes_nothing(cli, monkeypatch, no_report):
    line = f"sweep {QUICK} {TABLE} --seeds 1 --folds 0 --methods [fine_tuning,functional] --epsilons [0.001,0.1]"
    line += " --model.network tests.helpers.noisy_network --trainer.max_epochs 4"
    epochs = []
    monkeypatch.setattr(DomainModule, "on_train_epoch_start", lambda model: epochs.append(model.current_epoch))
    cli(f"{line} --output shared")
    assert np.bincount(epochs).tolist() == [3, 3, 5, 5] and not Path("shared/warm_starts").exists()
    monkeypatch.setattr(runner, "shared_file", lambda *args: None)
    cli(f"{line} --output alone")
    assert results("shared") == results("alone") and len(results("alone")) == 5

    def curves(folder):
        events = EventAccumulator(f"{folder}/runs/functional_eps0.1_lr0.001_seed0").Reload()
        return [[(e.step, e.value) for e in events.Scalars(tag)] for tag in ("train/loss", "val/loss", "epsilon")]

    assert curves("shared") == curves("alone")


def with_a_helper(cli, monkeypatch, line):
    """Run a sweep in two jobs, of which the first starts only when the second has done all it can."""
    started, popen, first = [], subprocess.Popen, runner.Runner.run_before_grid

    def after_the_helper(*args, **options):
        assert started[0].wait(300) == 0
        first(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(jobs.subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
        patch.setattr(runner.Runner, "run_before_grid", after_the_helper)
        return cli(f"{line} --jobs 2 --output two").out


@pytest.mark.slow
def test_another_job_gives_the_same_results(cli, monkeypatch, no_report):
    line = f"{SWEEP} --folds 0 --methods fine_tuning"
    out = with_a_helper(cli, monkeypatch, line)
    assert "Devices: cpu, 2 jobs" in out and "seed 0" not in out and jobs._VARIABLE not in os.environ
    cli(f"{line} --output one")
    assert results("two") == results("one") and len(results("one")) == 3


@pytest.mark.parametrize(("line", "expected"), [("", [0, 1, 2, 3, 0]), ("--trainer.devices [1,3]", [1, 3, 1, 3, 1])])
def test_jobs_take_the_gpus_in_turn(four_gpus, line, expected):  # noqa: F811
    (options := Options("sweep", line.split())).resolve()
    assert [_trainers(options, parse_shard("0/1"), job, 5)().device_ids[0] for job in range(5)] == expected


@pytest.mark.gpu
def test_jobs_share_a_gpu(cli, monkeypatch):
    line = f"sweep {TABLE} --trainer.max_epochs 4 --seeds 1 --folds 2 --methods [fine_tuning,functional] --refit"
    line += " --epsilons [0.1] --trainer.accelerator gpu --trainer.devices [0]"
    out = with_a_helper(cli, monkeypatch, line)
    assert "Devices: cuda:0, 2 jobs" in out and "Refitted" in out and "linear model" in out
    monkeypatch.setattr(runner, "shared_file", lambda *args: None)
    cli(f"{line} --output one")
    losses = ({run: own["metrics"].get("val/loss", 0) for run, own in results(f).items()} for f in ("two", "one"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)
