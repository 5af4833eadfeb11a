"""The benchmark scripts report the right figures, on tiny data."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

from benchmarks import gpu, loaders, ranking, ranking_catalogue, reading, sharing, speed, top_n
from cross_learning import LowRankStructuredPrediction
from datamodules import RatingsDataModule
from tests.helpers import QUICK, flat, image_tree, picture, trainer
from tests.training.cluster.processes import finish, started

pytestmark = pytest.mark.slow


def rows(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]


def means(table, column=1):
    """The figure before each row's ±, by the row's title."""
    return {row[0]: float(row[column].split()[0]) for row in table if len(row) > column and "±" in row[column]}


def test_sharing_reports_the_runs_that_validate_best(tmp_path, capsys):
    image_tree(tmp_path / "data" / "office31", count=8)
    options = "--sets office31 --presets scratch --seeds 1 --methods consensus agnostic functional"
    sharing.main(f"data work {options} --data.image_size 8 {QUICK}".split())
    found, summary = means(rows(capsys)), json.loads(Path("work/office31_scratch/summary.json").read_text())
    extremes = {method: 100 * summary[method]["test_accuracy_mean"] for method in ("consensus", "agnostic")}
    assert {method: found[method] for method in extremes} == pytest.approx(extremes, abs=0.051)
    lead = found["functional"] - max(extremes.values())
    assert found["functional minus the better extreme"] == pytest.approx(lead, abs=0.11)


def test_speed(tmp_path, capsys):
    picture("x").save("x.jpg")
    cases = "small_cnn overhead many_tasks"
    speed.main(f". work --repeats 1 --scale 0.01 --cases {cases}".split())
    first, second, ratio = np.array([row[1:] for row in rows(capsys)[1:]], dtype=float).T
    assert len(ratio) >= 12 and (second > 0).all()
    np.testing.assert_allclose(ratio, first / second, rtol=0.02, atol=0.01)


def test_the_gpu_command_needs_a_gpu_and_prints_its_table_after_failed_tests_too(capsys, monkeypatch):
    with pytest.raises(SystemExit, match="no CUDA device"):
        gpu.main([])
    monkeypatch.setattr(gpu, "DEVICE", "cuda")
    monkeypatch.setattr(gpu, "run_tests", lambda: 1)
    with pytest.raises(SystemExit, match="tests failed"):
        gpu.main(["--repeats", "1", "--scale", "0.01", "--cases", "many_tasks"])
    assert rows(capsys)[1][0] == "64 MLP tasks / 4"


def test_reading(tmp_path):
    reading.write_table(tmp_path / "t.csv", 500, 4)
    assert (tmp_path / "t.csv").read_text().count(",") == 501 * 19
    assert all(reading.measure(reader, tmp_path / "t.csv")[1] > 0 for reader in ("pandas", "TableDataModule"))


def test_ranking(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.ranking_peers.PAIRS", 10_000)
    rng = np.random.default_rng(0)
    ratings = (rng.normal(size=(60, 1)) * rng.normal(size=8) + 0.3 * rng.normal(size=8)).round(2)
    lines = (f"{user},{item},{rating}\n" for (user, item), rating in np.ndenumerate(ratings))
    (tmp_path / "ratings.csv").write_text("user,item,rating\n" + "".join(lines))
    ranking.main(["work", "--sushi", "ratings.csv", "--seeds", "1"])
    losses = {row[0]: float(row[1].split()[0]) for row in rows(capsys)[2:] if row[1:]}
    assert len(losses) == 15 and losses["trace norm"] < losses["popularity"] < 0.5
    for method in ("RankNet", "ListNet", "RankBoost", "AdaRank", "Coordinate Ascent"):
        assert losses[method] < 0.7 * losses["popularity"]


def test_top_n(capsys):
    ranking_catalogue.generate(users=60, items=40, ratings=900).to_csv("clicks.csv", index=False)
    top_n.main(["work", "--lastfm", "clicks.csv", "--seeds", "1"])
    found, model = means(rows(capsys)), LowRankStructuredPrediction(objective="top_n")  # NDCG's table is the last
    (run := trainer()).fit(model, data := RatingsDataModule("clicks.csv"))
    (own,) = run.test(model, data, verbose=False)
    assert found["trace norm"] == pytest.approx(own["test/ndcg_at_10"], abs=0.001)
    assert next(iter(found.values())) == pytest.approx(own["test/ndcg_at_10_popularity"], abs=0.001)


def test_ease_is_the_published_formula():
    known = (np.random.default_rng(0).random((12, 20)) < 0.3) * 1.0
    inverse = np.linalg.inv(known.T @ known + 0.05 * known.sum() * np.eye(20))
    scores = top_n.EASE(csr_array(known), 0).fit(0, 0.05)(csr_array(known))
    np.testing.assert_allclose(scores[known == 0], (known @ (-inverse / inverse.diagonal()))[known == 0], atol=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "domain_parallel"])
def test_a_killed_job_loses_nothing(strategy):
    with started((f"-m benchmarks.kills work --kills 1 --strategy {strategy}", {})) as processes:
        assert "nothing lost, and the result is bit-identical" in finish(processes)


def test_two_domains_on_two_ranks_hold_two_networks_of_three_and_send_one():
    with started(("-m benchmarks.parallel --domains 2 --steps 1 --epochs 1", {})) as processes:
        table = [line.strip("| ").split(" | ") for line in finish(processes).splitlines() if line.startswith("| MB")]
    assert [float(row[3]) for row in table] == pytest.approx([2 / 3, 1 / 3], abs=0.01)


def test_the_hand_written_loop_does_the_work_that_ours_does():
    _, network, data = list(loaders.cases(steps=1))[-1]
    expected, found = (flat(train(network, data)[1]) for train in (loaders.by_hand, loaders.ours))
    assert found == pytest.approx(expected, abs=1e-4) and found != pytest.approx(flat(network), abs=1e-4)
