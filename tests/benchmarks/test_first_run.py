"""The scripts behind the first run's figures and those of memory, at a size that measures nothing."""

import sys

import pytest

from benchmarks import first_run, footprint
from tests.benchmarks.test_scripts import means, rows

pytestmark = pytest.mark.slow


def test_first_run(capsys, monkeypatch):
    for name in ("ANGLES", "NETWORKS", "LRS"):
        monkeypatch.setattr(first_run, name, getattr(first_run, name)[:1])
    first_run.main(["screen", "--seeds", "1", "--epochs", "2"])
    _, screened = rows(capsys)
    *others, ours = (float(cell.split()[0]) for cell in screened[2:6])
    assert float(screened[6]) == pytest.approx(ours - max(others), abs=0.16)
    first_run.main(["confirm", "--seeds", "2", "--epochs", "2"])
    accuracies, leads = means(table := rows(capsys), 2), means(table, 3)
    assert len(leads) == 4 and min(accuracies.values()) > 15  # chance is 10
    assert leads == pytest.approx({name: accuracies["auto"] - accuracies[name] for name in leads}, abs=0.16)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_footprint():
    estimate, _, checkpoint, *_ = footprint.measure("copies, AdamW", "mlp", domains=2, size=8)
    assert checkpoint == pytest.approx(0.75 * estimate, rel=0.05)
