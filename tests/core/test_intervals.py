"""The intervals on simulated errors, whose distribution is known."""

import numpy as np
import pytest
import torch

from cross_learning.core.intervals import Bounds, calibrate

NAMES = [str(i) for i in range(40)]
COUNTS = [2, 100] * 20
LEVELS = np.tile([-3.0, -3, 3, 3], 10)


def rows_with(noise, rng, count):
    """`noise` gives each row's error from its domain, its prediction and a normal draw."""
    domains, predictions = rng.integers(40, size=count), rng.uniform(0, 10, count)
    targets = predictions + noise(domains, predictions, rng.normal(size=count))
    columns = {"targets": targets, "predictions": predictions, "central": predictions - LEVELS[domains]}
    return {key: torch.tensor(values)[:, None] for key, values in columns.items()} | {"domains": torch.tensor(domains)}


def inside(intervals, rows, key="predictions"):
    domains = rows["domains"] if key == "predictions" else torch.full_like(rows["domains"], -1)
    lower, upper = Bounds(intervals, NAMES, COUNTS)(rows[key], domains)
    return ((lower <= rows["targets"][:, 0]) & (rows["targets"][:, 0] <= upper)).double()


@pytest.mark.parametrize(
    ("noise", "part"),
    [
        (lambda domains, predictions, z: z * (1 + 2 * (domains < 20)), lambda rows: rows["domains"] < 20),
        (lambda domains, predictions, z: z * np.exp(predictions / 5), lambda rows: rows["predictions"][:, 0] > 5),
        (lambda domains, predictions, z: z * (2 - domains % 2), lambda rows: rows["domains"] % 2 == 0),
        (lambda domains, predictions, z: z**3, lambda rows: rows["domains"] < 20),
    ],
    ids=["noisy domains", "errors that grow", "small domains", "heavy tails"],
)
def test_each_part_of_the_rows_is_covered(noise, part):
    rng = np.random.default_rng(0)
    intervals, rows = calibrate(rows_with(noise, rng, 3000), NAMES, COUNTS, True), rows_with(noise, rng, 20_000)
    covered = inside(intervals, rows)
    for share in (covered[part(rows)].mean(), covered[~part(rows)].mean(), inside(intervals, rows, "central").mean()):
        assert 0.87 < share < 0.93
    assert intervals.central_width > intervals.width_of("new", 2) > intervals.width_of("new", 50)


def test_few_rows_cover_on_average_and_too_few_give_no_intervals():
    def draw(count):
        return rows_with(lambda domains, predictions, z: z, rng, count)

    rng = np.random.default_rng(0)
    assert (
        0.9 < np.mean([inside(calibrate(draw(25), NAMES, COUNTS, True), draw(200)).mean() for _ in range(100)]) < 0.97
    )
    assert calibrate(draw(8), NAMES, COUNTS, True) is None and calibrate({}, NAMES, COUNTS, True) is None


def test_only_drift_widens_a_split_that_was_not_drawn():
    def after(time):
        return rows_with(lambda domains, predictions, z: z + time * drift[domains], rng, 2000)

    rng = np.random.default_rng(0)
    drift = rng.normal(size=40)
    steady = after(0)
    assert calibrate(steady, NAMES, COUNTS, False) == calibrate(steady, NAMES, COUNTS, True)
    as_drawn, in_time = (inside(calibrate(after(1), NAMES, COUNTS, drawn), after(2)).mean() for drawn in (True, False))
    assert as_drawn < 0.8 and 0.87 < in_time < 0.95


def test_an_exact_fit_has_no_width():
    rows = rows_with(lambda domains, predictions, z: 0 * z, np.random.default_rng(0), 50)
    assert max(calibrate(rows, NAMES, COUNTS, False).widths.values()) < 1e-9
