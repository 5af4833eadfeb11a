"""The many-sites benchmark's protocol and peers, on tables too small to measure anything."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.sites import calibration, new_sites, published, speed, table
from benchmarks.sites.__main__ import jobs, main, parse
from benchmarks.sites.case import Case
from benchmarks.sites.files import read_results
from benchmarks.sites.peers import PEERS, Peer
from benchmarks.sites.ratios import ratio
from benchmarks.sites.sets import Source
from benchmarks.sites.splits import cut_and_split


def source(sites=5, size=40, classes=0, **more):
    rng = np.random.default_rng(0)
    site, x = np.repeat(np.arange(sites), size), rng.normal(size=sites * size)
    y = x + 2 * (site % 2) + 0.3 * rng.normal(size=len(x))
    rows = pd.DataFrame({"task": [f"s{i}" for i in site], "x": x, "kind": rng.choice([*"abc"], len(x))})
    rows.loc[3, "x"] = np.nan
    rows["target"] = [f"c{i}" for i in pd.qcut(y, classes, labels=False)] if classes else y
    return Source(rows, bool(classes), **more)


def days(sites=5, size=40):
    return source(sites, size, time=pd.Series(np.arange(sites * size) % size // 3))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data" / "extra").mkdir(parents=True)
    source().rows.to_csv(tmp_path / "data" / "school.csv", index=False)
    source(classes=2).rows.to_csv(tmp_path / "data" / "landmine.csv", index=False)
    source(100, 2).rows.to_csv(tmp_path / "data" / "wages.csv", index=False)
    folds = pd.DataFrame({"test_fold": np.random.default_rng(0).integers(1, 6, 200)})
    folds.to_csv(tmp_path / "data" / "extra" / "wages.csv", index=False)
    return tmp_path / "data"


def test_tiny_sites_all_train_and_give_their_share():
    case = table.make_case(source(1000, 3), 101)
    assert case.side("train")["task"].nunique() == 1000
    shares = case.rows["split"].value_counts(normalize=True)
    assert shares[["train", "val", "test"]].tolist() == pytest.approx([0.64, 0.16, 0.2], abs=0.02)
    assert case.labels(case.side("train")).var() == pytest.approx(1)


def test_classes_are_stratified():
    rows = table.make_case(source(classes=3), 101).rows
    trains = (rows["split"] == "train").groupby([rows["task"], rows["target"]])
    assert ((trains.sum() - 0.64 * trains.size()).abs() < 1).all()


def test_later_days_test_and_no_day_is_divided():
    whole = days()
    rows = cut_and_split(whole, whole.rows, np.random.default_rng(0), limit=150).assign(day=whole.time)
    assert len(rows) == 150
    assert rows.groupby(["task", "day"])["split"].nunique().max() == 1
    assert rows["split"].map({"train": 0, "val": 1, "test": 2}).groupby(rows["task"]).is_monotonic_increasing.all()


def test_a_cut_can_keep_sites_whole():
    whole = source(30, 7, whole_sites=True)
    rows = cut_and_split(whole, whole.rows, np.random.default_rng(0), limit=100)
    assert rows.groupby("task").size().tolist() == [7] * 14


def test_the_given_folds_test(data):
    folds = pd.read_csv(data / "extra" / "wages.csv")["test_fold"]
    case = published.make_case(data, "wages", 2)
    assert case.side("test").index.tolist() == folds.index[folds == 2].tolist()
    assert set(case.side("val")["task"]) <= set(case.side("train")["task"])
    off_by_three = case.labels(case.side("test")) + 3 / case.scale
    assert published.measures(case, off_by_three) == pytest.approx({"mse": 9, "rmse": 3, "site_rmse": 3})


def test_new_sites_give_their_earliest_rows_and_are_scored_on_later_days():
    whole = days(10)
    old, cases = new_sites.make_cases(whole, 101, (0, 5, 20))
    scored = cases[0].side("test")
    assert scored["task"].nunique() == 2 and not set(scored["task"]) & set(old.rows["task"])
    assert whole.time[scored.index].min() == 7
    for count, case in cases.items():
        given = case.side("train").drop(old.side("train").index)
        assert sorted(given.index % 40) == sorted([*range(count)] * 2)
        assert case.side("test").equals(scored) and case.side("val").equals(old.side("val"))
        assert case.scale == old.scale


def test_generated_sites_are_uneven_and_all_train():
    case = speed.generate(500, 100, 0)
    sizes = case.rows.groupby("task").size()
    assert len(case.rows) == 500 and case.side("train")["task"].nunique() == 100 and sizes.max() > 20 * sizes.min()


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("name", table.RIVALS)
@pytest.mark.slow
def test_peers_use_the_site_and_serve_unknown_ones(name, classes):
    case = table.make_case(source(4, classes=classes), 101)
    predict, _, tried = PEERS[name].tune(case, seconds=0)
    rows = case.side("test")
    known, unknown = (case.losses(rows, predict(own)).mean() for own in (rows, rows.assign(task="new")))
    assert tried == 1 and known < unknown < np.inf
    assert np.isfinite(predict(rows.assign(kind="new"))).all()


def test_validation_alone_chooses_the_setting():
    case = Case(pd.DataFrame({"task": "a", "target": [0.0, 1.0, 2.0], "split": ["train", "val", "test"]}))
    peer = Peer(lambda case, value: lambda rows: np.full(len(rows), value), [{"value": v} for v in (0, 1, 2)])
    assert peer.tune(case, 60)[1:] == replace(peer, timed=False).tune(case, 0)[1:] == ({"value": 1}, 3)


def test_a_row_tested_in_every_split_counts_once():
    losses = np.random.default_rng(0).exponential(size=(2, 100))
    pair = tuple({"test_rows": list(range(100)), "test_losses": own} for own in losses)
    once = ratio("set", [pair])
    assert once.interval[0] < once.value == pytest.approx(losses[0].mean() / losses[1].mean())
    assert ratio("set", [pair] * 3).interval == pytest.approx(once.interval)
    assert ratio("set", [(pair[0], pair[0])]).interval == pytest.approx((1, 1))


def test_calibration_scores():
    labels, sure = np.tile([0, 0, 0, 1], 10), np.tile([0.5, 0.5], (40, 1))
    assert calibration.calibration_of(sure, labels) == pytest.approx({"ece": 0.25, "brier": 0.5})
    assert calibration.calibration_of(np.tile([0.75, 0.2, 0.05], (40, 1)), labels)["ece"] == pytest.approx(0)


def test_shards_divide_the_work():
    first, second, both = (set(jobs(parse(["data", "work", "--shard", text]))) for text in ("1/2", "2/2", "1/1"))
    assert first | second == both and not first & second


@pytest.mark.slow
def test_a_run_resumes_and_reports_what_exists(data, tmp_path, capsys):
    work = tmp_path / "work"
    args = [str(data), str(work), "--sets", "school", "landmine", "--seconds", "0", "--methods", "linear"]
    main([*args, "lightgbm_3", "--only", "run"])
    assert not capsys.readouterr().out
    for path in work.glob("results/*/school-*-linear.json"):  # a stand-in for ours
        path.with_stem(f"{path.stem}-copy").write_text(json.dumps(json.loads(path.read_text()) | {"method": "ours"}))
    main(args)
    output = capsys.readouterr()
    assert not output.err
    assert "| school | linear, linear, linear | 1.000 [1.000, 1.000] |" in output.out
    assert "AUC, mean over fields" in output.out and "New sites with 20 rows" in output.out
    sides = pd.read_csv(work / "cases" / "table" / "school-101.csv")["split"]
    assert read_results(work, "table")["school"][101]["linear"]["test_rows"] == sides.index[sides == "test"].tolist()

    source(6).rows.to_csv(data / "school.csv", index=False)
    (work / "results" / "table" / "school-101-linear.json").unlink()
    with pytest.raises(SystemExit, match="table school 101 linear"):
        main(args)
    assert "holds other rows" in capsys.readouterr().err
