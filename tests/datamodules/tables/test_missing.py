"""Missing values, as other programs write them."""

import numpy as np
import pytest

from datamodules import DataError
from tests.datamodules.tables.helpers import column, cycled, for_prediction, notes, plots, read, served, sizes

MARKERS = [".", "NA", "NaN", "<NA>", "NULL", r"\N", "#N/A", "n/a"]


def with_gaps(name, marker, rows=(3, 17, 40), **columns):
    frame = plots().assign(**columns)
    frame.loc[list(rows), name] = marker
    return frame


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize("name", ["depth", "kind"])
def test_a_marker_in_a_feature_is_an_empty_cell_in_training_and_at_prediction(name, marker):
    empty = read(with_gaps(name, ""))
    assert column(data := read(with_gaps(name, marker)), name)["missing"] == 3 and served(data) == served(empty)
    assert for_prediction(with_gaps(name, marker), empty.spec) == for_prediction(with_gaps(name, ""), empty.spec)


@pytest.mark.parametrize("marker", ["", *MARKERS])
@pytest.mark.parametrize(("name", "columns"), [("site", {}), ("y", {}), ("y", {"y": cycled("ill", "well")})])
def test_rows_without_a_site_or_target_are_left_out_with_a_note(name, columns, marker):
    clean = served(read(plots().assign(**columns).drop([3, 17, 40])))
    data = read(with_gaps(name, marker, **columns))
    assert served(data) == clean and "3 rows (the first is line 5) are left out" in notes(data)


def test_a_column_that_is_mostly_missing_is_still_a_number():
    found = column(read(with_gaps("depth", ".", range(15, 60))), "depth")
    assert (found["kind"], found["missing"]) == ("number", 45)


@pytest.mark.parametrize("name", ["depth", "y"])
@pytest.mark.parametrize("marker", ["-9999", "-999.0", "9999"])
def test_a_number_that_looks_like_a_marker_gets_a_note_and_can_be_declared(name, marker):
    assert f"set `missing` to [{float(marker):g}]" in notes(read(with_gaps(name, marker)))
    empty = served(read(with_gaps(name, "")))
    assert served(read(with_gaps(name, marker), missing=[int(float(marker))])) == empty


def test_declared_markers_hold_at_prediction_and_more_can_be_given():
    spec = read(with_gaps("depth", "-9999"), missing=[-9999]).spec
    empty = for_prediction(with_gaps("depth", ""), spec)
    assert for_prediction(with_gaps("depth", "-9999.0"), spec) == empty
    assert for_prediction(with_gaps("depth", "refused"), spec, missing=["refused"]) == empty


@pytest.mark.parametrize("name", ["site", "kind", "y"])
def test_the_real_value_na_gets_a_note_and_can_be_kept(name):
    frame = plots().assign(**{name: cycled("NA", "Europe", "Asia")})
    assert "'NA'" in notes(read(frame)) and "If that is a real value, set `missing`" in notes(read(frame))
    data = read(frame, missing=[])
    names = {"site": data.spec["domains"], "y": data.spec["classes"], "kind": column(data, "kind")["commonest"]}
    assert sum(sizes(data).values()) == 60 and sorted(map(str.upper, names[name])) == ["ASIA", "EUROPE", "NA"]


def test_na_beside_one_other_class_is_a_class_for_the_model_and_its_later_tables():
    frame = plots().assign(y=cycled("NA", "EU"))
    data = read(frame)
    assert data.spec["classes"] == ["EU", "NA"] and "'NA' is taken as a name" in notes(data)
    later = read(frame.assign(y=cycled("NA", "NA", "EU", "")))
    later.adopt(data.spec)
    assert sum(sizes(later).values()) == 45


def test_a_row_without_a_site_has_none_at_prediction():
    assert for_prediction(with_gaps("site", "NULL"), read(plots()).spec)[0][2:5] == ["west", "", "south"]


def test_a_target_that_is_missing_throughout_is_refused():
    with pytest.raises(DataError, match="every row has no 'y'"):
        read(plots().assign(y=np.nan))
