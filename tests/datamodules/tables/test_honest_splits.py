"""Nothing that is scored gives itself away in training, and every class is scored."""

import numpy as np
import pandas as pd
import pytest

from datamodules.split import TEST, TRAIN, UNUSED, VAL
from tests.datamodules.tables.helpers import notes, opened, plots, read, served


def noise(rows=200, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, columns)).round(3)).add_prefix("x")
    return frame.assign(site=rng.choice(list("abcd"), rows), y=rng.normal(size=rows).round(3))


def stages(frame, fold=None, **options):
    data = opened(frame, **options)
    if fold is not None:
        data.use_fold(*fold)
    return data._stages


def straddling(frame, by, **options):
    """How many values of a column are in more than one stage."""
    return (pd.Series(stages(frame, **options)).groupby(frame[by].to_numpy()).nunique() > 1).sum()


COPIES = {
    "every row five times": lambda rows: pd.concat([rows] * 5),
    "a few rows twice": lambda rows: pd.concat([rows, rows[:30]]),
    "in other sites": lambda rows: pd.concat([rows, rows.assign(site="e")]),
    "of classes": lambda rows: pd.concat([rows.assign(y=rows["y"] > 0)] * 3),
    "with gaps": lambda rows: pd.concat([rows.assign(x1=rows["x1"].where(rows["x1"] > 0))] * 2),
    "under new ids": lambda rows: pd.concat([rows] * 2).assign(id=np.arange(400)),
}


@pytest.mark.parametrize("fold", [None, (1, 3, True)])
@pytest.mark.parametrize("kind", COPIES)
def test_copies_stay_on_one_side(kind, fold):
    frame = COPIES[kind](noise()).rename_axis("origin").reset_index()
    assert straddling(frame, "origin", fold=fold, ignore=["origin"]) == 0
    assert (stages(frame, ignore=["origin"]) == TEST).mean() == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("site_columns", [0, 4])
@pytest.mark.parametrize("levels", [2, 8])
def test_rows_that_repeat_by_chance_are_no_copies(site_columns, levels):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": rng.integers(40, size=1000), "a": rng.integers(2, size=1000)})
    frame = frame.assign(**{f"c{i}": rng.normal(size=40)[frame["site"]] for i in range(site_columns)})
    frame["y"] = rng.integers(levels, size=1000) + 0.5
    assert frame.duplicated().sum() > 300 and len(set(opened(frame).sample_groups())) == 1000


def test_equal_texts_stay_on_one_side_but_for_stock_phrases():
    texts = [f"Review number {i}" if i < 60 else "Fine" for i in range(100)]
    frame = pd.concat(noise(100, seed=i).assign(site=i, review=texts) for i in range(3))
    frame["typed"] = frame["review"].where(frame["site"] > 0, frame["review"].str.upper())
    assert straddling(frame, "review", text="typed", ignore=["review"]) == 1


def histories():
    """Sites that close early, start among the validation rows, and start among the test rows."""
    spans = {"early": (0, 50), "long": (0, 100), "also": (0, 100), "newer": (72, 100), "newest": (95, 100)}
    days = pd.concat(pd.DataFrame({"site": site, "day": np.arange(*span)}) for site, span in spans.items())
    return days.assign(y=np.random.default_rng(0).normal(size=len(days)), visit=days["day"] // 7).reset_index(drop=True)


@pytest.mark.parametrize("fold", [None, (0, 3, True), (2, 3)])
@pytest.mark.parametrize("options", [{"ignore": ["visit"]}, {"group": "visit"}])
def test_no_training_row_is_later_than_a_test_row(options, fold):
    frame = histories()
    frame.loc[0, "visit"] = 14  # a group that spans all the time
    found = stages(frame, fold, time="day", **options)
    assert frame["day"][np.isin(found, (TRAIN, VAL))].max() < frame["day"][found == TEST].min()


def test_a_site_that_starts_after_the_cut_off_is_held_out_as_a_new_one():
    data = opened(histories(), time="day")
    assert data.spec["domains"] == ["also", "early", "long", "newer"] and min(data.spec["counts"]) > 0
    assert data.held_out_domains() == ["newest"] and len(data.held_out("all").sample_ids("test")) == 5
    data.adopt(data.spec)
    data.use_all_for("train")
    assert data.spec["domains"][-1] == "newest" and data.spec["counts"] == [100, 50, 100, 28, 5]
    everything = opened(histories(), time="day", test_fraction=0)
    assert len(everything.spec["domains"]) == 5 and UNUSED not in everything._stages


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("No", np.arange(1, 61)),
        ("specimen", np.random.default_rng(0).permutation(60) + 1000),
        ("entry", np.arange(60) * 3 // 2),
        ("Nr.", np.arange(60) // 3),  # within each site
    ],
)
def test_a_column_that_numbers_the_rows_is_left_out_unless_it_is_named(name, numbers):
    frame = plots().assign(**{name: numbers})
    assert served(read(frame)) == served(read(plots()))
    assert read(frame, numeric=[name]).spec["input_shape"] == [6]


def test_the_visits_of_each_site_are_a_feature():
    assert read(plots().assign(visit=np.arange(60) // 3)).spec["input_shape"] == [6]


def test_a_class_with_one_row_in_each_site_validates_tests_and_is_in_every_fold():
    frame = noise(2000).assign(site=np.arange(2000) // 20, y=np.arange(2000) % 20 == 0)
    assert np.bincount(stages(frame)[frame["y"]]).tolist() == pytest.approx([70, 10, 20], abs=1)
    assert [(stages(frame, (k, 4))[frame["y"]] == TEST).sum() for k in range(4)] == [20] * 4
    assert "No validation row" not in notes(opened(frame))


def test_sites_too_small_to_validate_take_turns():
    frame = noise(400).assign(site=np.arange(400) // 4)
    assert np.bincount(stages(frame)).tolist() == [270, 30, 100]
