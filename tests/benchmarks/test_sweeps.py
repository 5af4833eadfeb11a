"""The sweep's benchmark scripts, at a size that measures nothing."""

import json
from pathlib import Path

import pytest

from benchmarks import sweep_speed, sweep_verdicts
from tests.helpers import QUICK, site_frame
from tests.sweep.helpers import no_figures  # noqa: F401


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_verdicts(capsys):
    site_frame(60).drop(columns="grade").rename(columns={"site": "task", "price": "target"}).to_csv(
        "t.csv", index=False
    )
    sweep_verdicts.main(f". work --sets t --splits 1 --seeds 1 --folds 2 --methods consensus {QUICK}".split())
    now = capsys.readouterr().out.splitlines()[2].split(" | ")[2]
    selected = json.loads(Path("work/t_0/summary.json").read_text())["selected"]
    assert float(now) == pytest.approx(selected["test_loss"], abs=1e-4)


def test_speed_notices_a_score_that_differs_or_is_missing():
    released = {"a": {"loss": 1.0, "accuracy": 0.5}, "b": {"loss": 2.0}}
    assert sweep_speed.differences(released, {"a": {"loss": 1.0, "accuracy": 0.75}}) == [0, 0.25, float("inf")]
