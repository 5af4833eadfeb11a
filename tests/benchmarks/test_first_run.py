"""The scripts behind the first run's figures and those of memory, at a size that measures nothing."""

import sys

import pytest

from benchmarks import first_run, footprint

pytestmark = pytest.mark.slow


def test_first_run(capsys, monkeypatch):
    for name in ("ANGLES", "PER_CLASS", "EPSILONS", "LRS"):
        monkeypatch.setattr(first_run, name, getattr(first_run, name)[:1])
    first_run.main(["screen", "--seeds", "1", "--epochs", "2"])
    first_run.main(["confirm", "--seeds", "2", "--epochs", "2"])
    firsts = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert firsts[1] == "| (0, 15, 30, 45)" and firsts[3:] == [
        "| cross-learning",
        "| consensus",
        "| agnostic",
        "| fine-tuning",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_footprint():
    estimate, _, checkpoint, *_ = footprint.measure("copies, AdamW", "mlp", domains=2, size=8)
    assert checkpoint == pytest.approx(0.75 * estimate, rel=0.05)
