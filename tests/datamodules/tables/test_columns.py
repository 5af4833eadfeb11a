"""Columns that are no plain features: codes, indices, splits, dates, and cells that are wild."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from datamodules import DataError
from datamodules.tables.wild import ordinary_range
from tests.datamodules.helpers import gathered
from tests.datamodules.tables.helpers import column, cycled, for_prediction, notes, opened, plots, read, served

DAYS = pd.date_range("2021-12-20", periods=60, freq="9D")


@pytest.mark.parametrize(("name", "cells"), [("zip", ("94110", "10001")), ("ward", ("007", "012", "130"))])
def test_codes_are_categories_unless_called_numeric(name, cells):
    frame = plots().assign(**{name: cycled(*cells)})
    assert column(read(frame), name)["categories"] == len(cells) and "looks like codes" in notes(read(frame))
    assert column(read(frame, numeric=[name]), name)["kind"] == "number"


@pytest.mark.parametrize("name", ["Unnamed: 0", "index", "patient_id", "...1"])
def test_an_index_with_gaps_is_left_out_with_a_note(name):
    clean = served(read(plots()))
    data = read(plots().assign(**{name: np.arange(60) ** 2}))
    assert served(data) == clean and "only identifies the rows" in notes(data)


def test_a_column_of_train_and_test_is_left_out_and_the_note_names_split():
    clean = served(read(plots()))
    data = read(plots().assign(fold=cycled("train", "train", "train", "Test")))
    assert served(data) == clean and "set `split`" in notes(data)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT00:00:00Z"])
def test_a_date_means_the_same_in_any_form(form):
    usual, other = (plots().assign(day=DAYS.strftime(each)) for each in ("%Y-%m-%d", form))
    clean = read(usual)
    assert column(clean, "day")["range"] == ["2021-12-20", "2023-06-04"] and "read as dates" in notes(clean)
    assert served(read(other)) == served(clean)
    assert for_prediction(other, clean.spec) == for_prediction(usual, clean.spec)


def test_a_date_becomes_its_time_and_its_place_in_the_week():
    data = read(plots()[["site", "y"]].assign(day=DAYS))
    monday, next_monday, tuesday = for_prediction(
        pd.DataFrame({"day": ["2022-01-03", "2022-01-10", "2022-01-04"]}), data.spec
    )[1]
    assert next_monday[0] - monday[0] == pytest.approx(7 * (tuesday[0] - monday[0]), rel=1e-2) and tuesday > monday
    assert next_monday[1:] == pytest.approx(monday[1:], abs=1e-5) and tuesday[1:] != pytest.approx(monday[1:], abs=0.1)


def test_an_ambiguous_date_is_asked_about():
    frame = plots().assign(day=cycled("01/02/2024", "03/04/2024"))
    with pytest.raises(DataError, match=r"line 2: .*Set `day_first`"):
        read(frame)
    assert column(read(frame, day_first=True), "day")["range"] == ["2024-02-01", "2024-04-03"]
    assert column(read(frame, day_first=False), "day")["range"] == ["2024-01-02", "2024-03-04"]


def test_an_impossible_date_is_refused_with_its_line():
    with pytest.raises(DataError, match="line 5: '2024-02-31'"):
        read(plots().assign(day=cycled("2024-01-01", "2024-01-02", "2024-01-03", "2024-02-31")))


@pytest.mark.parametrize("times", [DAYS.strftime("%d/%m/%Y"), np.arange(60) * 1.5])
def test_with_time_the_latest_rows_test_and_those_before_validate(times):
    frame = plots().assign(when=times, y=np.arange(60) + 0.5)
    data = read(frame.sample(frac=1, random_state=0), time="when", test_fraction=0.2, val_fraction=0.1)
    loaders = (data.constraint_dataloader(), data.val_dataloader(), data.test_dataloader())
    train, val, test = (sorted(int(y) for (y,) in gathered(loader, "targets")) for loader in loaders)
    assert (train, val, test) == ([*range(43)], [*range(43, 48)], [*range(48, 60)])


@pytest.mark.parametrize("wild", ["99999", "1e12", "-5e6"])
def test_a_wild_cell_gets_a_note_and_hardly_moves_the_scaling(wild):
    frame = plots(600).assign(part="train")
    clean = read(frame, split="part").spec
    frame.loc[8, "depth"] = wild
    data = read(frame, split="part")
    assert "on line 10" in notes(data)
    np.testing.assert_allclose(data.spec["input_std"], clean["input_std"], rtol=0.03)
    assert 1 <= for_prediction(frame, data.spec)[1][8][0] <= 9
    assert for_prediction(frame, read(frame, split="part", clip_wild=False).spec)[1][8][0] == pytest.approx(float(wild))


def test_a_long_column_has_the_same_ordinary_range():
    values = np.random.default_rng(0).normal(size=20_000)
    for column_values in (values, np.append(values, 1e4)):
        assert ordinary_range(column_values) == (values.min(), values.max(), True)


def test_a_long_tail_is_not_wild():
    assert not notes(read(plots(600).assign(depth=np.random.default_rng(0).lognormal(0, 2, 600).round(4))))


def test_a_target_that_no_training_would_survive_is_refused_with_its_line():
    frame = plots()
    frame.loc[8, "y"] = "1e30"
    with pytest.raises(DataError, match="line 10: the target is 1e30"):
        read(frame)
    assert "1 row (line 10) is left out" in notes(read(frame, missing=[1e30]))


def test_one_long_cell_is_not_paid_for_in_every_row():
    def allocated(frame):
        tracemalloc.start()
        assert read(frame).spec
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    frame = plots(3000)
    long = frame.assign(kind=["x" * 5000, *frame["kind"][1:]])
    assert allocated(long) < 2 * allocated(frame)  # cells of one width would take 60 MB


def test_months_of_a_data_frame_are_dates():
    data = opened(plots()[["site", "y"]].assign(month=pd.period_range("2020-01", periods=60, freq="M")))
    assert column(data, "month")["range"] == ["2020-01-01", "2024-12-01"]


def test_a_split_that_groups_and_times_have_upset_gets_a_note():
    frame = plots().assign(year=np.arange(60) // 15, person=np.arange(60) // 3 % 10)
    assert "Only 50% of the rows train" in notes(read(frame, time="year", group="person", val_fraction=0))
    assert "of the rows train" not in notes(read(frame, time="year", val_fraction=0))


def test_a_class_that_validation_lacks_gets_a_note():
    assert "No validation row has the class 'rare'" in notes(read(plots().assign(y=["rare"] + ["usual"] * 59)))
