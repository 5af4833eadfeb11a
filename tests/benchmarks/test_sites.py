"""The table benchmark's protocol and peers, on tables too small to measure anything."""

import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.sites import published, sets, speed, table
from benchmarks.sites.__main__ import jobs, main, parse
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job
from benchmarks.sites.peers import PEERS, Peer
from benchmarks.sites.ratios import ratio
from benchmarks.sites.sets import Source
from benchmarks.sites.splits import cut_and_split


def source(sites=5, size=40, kind="numbers", **more):
    rng = np.random.default_rng(0)
    site, x = np.repeat(np.arange(sites), size), rng.normal(size=sites * size)
    y = x + 2 * (site % 2) + 0.3 * rng.normal(size=len(x))
    rows = pd.DataFrame({"task": [f"s{i}" for i in site], "x": x, "kind": rng.choice([*"abc"], len(x)), "target": y})
    if kind == "classes":
        rows["target"] = [f"c{i}" for i in pd.qcut(y, 3, labels=False)]
    elif kind == "counts":
        rows["exposure"] = rng.uniform(1, 20, len(x))
        rows["target"] = rng.poisson(rows["exposure"] * np.exp(y / 2))
    return Source(rows, kind, **more)


def test_no_held_back_set_was_developed_on():
    assert (len(set(sets.DEVELOPMENT)), len(set(sets.NAMES))) == (20, 30)


def test_at_most_4000_rows_train_and_tiny_sites_stay_whole():
    rows = table.make_case(source(4000, 3), 101).rows
    assert len(rows) == 5000 and 3900 < (rows["split"] == "train").sum() <= 4000 and rows["task"].nunique() == 1667


def test_later_days_test_and_no_day_is_divided():
    whole = source(time=pd.Series(np.arange(200) % 40 // 3))
    rows = cut_and_split(whole, np.random.default_rng(0)).assign(day=whole.time)
    assert rows.groupby(["task", "day"])["split"].nunique().max() == 1
    assert (rows["split"] == "test").groupby(rows["task"]).is_monotonic_increasing.all()


def test_the_given_folds_test(tmp_path):
    (tmp_path / "extra").mkdir()
    source().rows.to_csv(tmp_path / "wages.csv", index=False)
    pd.DataFrame({"test_fold": np.arange(200) % 5 + 1}).to_csv(tmp_path / "extra" / "wages.csv", index=False)
    case = published.make_case(Job(tmp_path, tmp_path, "published", "wages", 2, "ours"))
    assert case.side("test").index.tolist() == list(range(1, 200, 5))


def test_generated_sites_are_uneven_and_all_train():
    sizes = speed.generate(500, 100, 0).side("train").groupby("task").size()
    assert (sizes.sum(), len(sizes)) == (500, 100) and sizes.max() > 20 * sizes.min()


@pytest.mark.parametrize("kind", ["numbers", "classes", "counts"])
@pytest.mark.parametrize("name", table.RIVALS)
@pytest.mark.slow
def test_peers_use_the_site_and_the_exposure(name, kind):
    case = table.make_case(source(4, kind=kind), 101)
    predict, rows = Peer(PEERS[name].model, PEERS[name].settings[:1]).fit(case), case.side("test")
    known, unknown = (case.losses(rows, predict(own)).mean() for own in (rows, rows.assign(task="new")))
    assert known < unknown < np.inf
    if kind == "counts":
        assert predict(rows).sum() == pytest.approx(rows["target"].sum(), rel=0.25)


def test_a_peer_is_tuned_without_the_test_rows_and_refitted_on_all_others():
    case, fits = Case(pd.DataFrame({"task": "a", "target": [1.0] * 10 + [2.0], "split": ["train"] * 10 + ["test"]})), []

    def model(case, train, stop, value):
        fits.append((len(train), value))
        return lambda rows: np.full(len(rows), value), 7

    Peer(model, [{"value": value} for value in (0, 1, 2)]).fit(case)
    assert fits == [(8, 0), (8, 1), (8, 2), (10, 1)]


def test_a_row_tested_in_every_split_counts_once():
    losses = np.random.default_rng(0).exponential(size=(2, 100))
    pair = tuple({"test_rows": list(range(100)), "test_losses": own} for own in losses)
    once = ratio("set", [pair])
    assert once.interval[0] < once.value == pytest.approx(losses[0].mean() / losses[1].mean())
    assert ratio("set", [pair] * 3).interval == pytest.approx(once.interval)


def test_shards_divide_the_work():
    first, second, both = (set(jobs(parse(["data", "work", "--shard", text]))) for text in ("1/2", "2/2", "1/1"))
    assert first | second == both and not first & second


@pytest.mark.slow
def test_a_run_resumes_and_reports_the_ratio_of_the_errors(tmp_path, capsys):
    source(size=20).rows.to_csv(tmp_path / "school.csv", index=False)
    args = [str(tmp_path), str(tmp_path), "--sets", "school", "--parts", "table", "--methods", "ours", "lightgbm"]
    main([*args, "--only", "run", "--shard", "1/2"])
    capsys.readouterr()
    main([*args, "--shard", "1/2"])
    ours, peer = (json.loads((tmp_path / f"results/table/school-101-{m}.json").read_text()) for m in args[-2:])
    output = capsys.readouterr()
    assert not output.err and f"| school | {ours['test'] / peer['test']:.3f} [" in output.out
