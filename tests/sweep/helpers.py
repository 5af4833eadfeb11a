import pytest


@pytest.fixture
def no_figures(monkeypatch):
    """For tests that write many reports. Drawing takes longer than their runs."""
    for name in ("methods_side_by_side", "score_against_epsilon", "multipliers_by_epoch"):
        monkeypatch.setattr(f"cross_learning.sweep.figures.{name}", lambda *args: "")
    monkeypatch.setattr("cross_learning.sweep.differences.how_domains_differ", lambda outcome: "")
