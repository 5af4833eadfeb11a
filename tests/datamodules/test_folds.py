"""Folds within the training and validation samples, and training on both."""

import numpy as np
import pandas as pd
import pytest

from datamodules import DataError, TableDataModule


@pytest.fixture
def frame():
    rng, rows = np.random.default_rng(0), 300
    columns = {"site": np.arange(rows) % 3, "x": rng.normal(size=rows), "y": rng.choice(["a", "b"], rows, p=[0.8, 0.2])}
    return pd.DataFrame(columns | {"person": rng.integers(40, size=rows), "day": rng.integers(60, size=rows)})


def rows_of(frame, fold=None, **options):
    """Each stage's rows, as the loaders serve them."""
    data = TableDataModule(frame, "site", "y", **options)
    if fold is not None:
        data.use_fold(*fold)
    loaders = (data.constraint_dataloader(), data.val_dataloader(), data.test_dataloader())
    served = ([i for batch in loader for i in batch["indices"][batch["weights"] > 0].tolist()] for loader in loaders)
    return [frame.iloc[rows] for rows in served]


@pytest.mark.parametrize("options", [{}, {"group": "person"}])
def test_folds_divide_the_training_and_validation_rows_evenly(frame, options):
    train, val, _ = rows_of(frame, **options)
    pool, folds = sorted([*train.index, *val.index]), [rows_of(frame, (k, 4), **options) for k in range(4)]
    assert sorted(i for _, _, held in folds for i in held.index) == pool
    for rest, none, held in folds:
        assert sorted([*rest.index, *held.index]) == pool and none.empty
        assert set(rest["person"]).isdisjoint(held["person"]) == bool(options)
    sizes = pd.concat([held.groupby(["site", "y"]).size() for _, _, held in folds], axis=1)
    assert (sizes.max(axis=1) - sizes.min(axis=1)).max() <= (7 if options else 1)  # a person has 7.5 rows on average


def test_a_fold_in_time_trains_only_on_its_past(frame):
    test, seen = rows_of(frame, time="day")[2], []
    for fold in range(4):
        stages = [*rows_of(frame, (fold, 4, True), time="day"), test]
        days = [rows.groupby("site")["day"] for rows in stages]
        assert all((days[i].max() < days[i + 1].min()).all() for i in range(3))
        seen += list(stages[2].index)
    assert len(set(seen)) == len(seen) == pytest.approx(120, abs=15)


@pytest.mark.parametrize("options", [{}, {"group": "person"}, {"time": "day"}])
def test_a_site_of_one_row_trains_in_every_fold(frame, options):
    frame.loc[0, ["site", "person", "day"]] = 9, 99, 0
    assert all(0 in rows_of(frame, (k, 3), **options)[0].index for k in range(3))


def test_more_folds_than_groups_are_refused(frame):
    with pytest.raises(DataError, match="too few samples, groups or times for 40 folds"):
        rows_of(frame, (0, 40), group="person")


def test_training_on_validation_rows_leaves_the_test_rows(frame):
    frame["part"] = np.resize(["train", "train", "val", "train", "test"], len(frame))
    train, val, test = rows_of(frame, split="part", train_on_val=True)
    assert set(test["part"]) == {"test"} and val.empty and (len(train), len(test)) == (240, 60)
