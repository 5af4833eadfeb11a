"""A model trains on what it was given: no digit, name, file or date is lost on the way."""

from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest

from cross_learning.estimators.frames import as_frame, heading_of
from cross_learning.export import raw_columns
from cross_learning.export.graph import ML_OPSET, OPSET, Graph, declared
from cross_learning.files import write_csv
from datamodules import DataError, RatingsDataModule
from datamodules.tables import dates
from datamodules.unlabelled import read_inputs
from tests.datamodules.helpers import gathered
from tests.datamodules.tables.helpers import column, cycled, for_prediction, opened, plots, read, served, sizes


def typed(rows=60):
    return plots(rows).astype({"width": float, "depth": float, "y": float})


def standardised(frame, spec):
    ((_, _, inputs),) = read_inputs(frame, spec, {})
    return (inputs.numpy() - spec["input_mean"]) / spec["input_std"]


def folder(**files):
    Path("sites").mkdir()
    for name, text in files.items():
        Path(f"sites/{name}.csv").write_text(text)
    return "sites"


@pytest.mark.parametrize("offset", [1e6, 1e9, 1e12])
def test_an_offset_takes_no_digits_from_features_or_targets(offset):
    near = typed().assign(part="train")
    far = near.assign(depth=near["depth"] + offset, y=near["y"] + offset)
    plain, data = (opened(frame, split="part", val_fraction=0, test_fraction=0) for frame in (near, far))
    np.testing.assert_allclose(standardised(far, data.spec), standardised(near, plain.spec), atol=1e-3)
    assert sorted(y for (y,) in gathered(data.constraint_dataloader(), "targets")) == sorted(far["y"])


def test_times_keep_their_seconds():
    frame = typed()[["site", "y"]].assign(at=pd.date_range("2024-03-01", periods=60, freq="s"))
    steps = np.diff(standardised(frame, opened(frame).spec)[:, 0])
    np.testing.assert_allclose(steps, steps.mean(), rtol=1e-3)


@pytest.mark.parametrize("far", [(5e3, 1e4), (-1e5, -2e5)])
def test_far_values_that_several_rows_share_are_real(far):
    frame = plots(600)
    frame.loc[:11, "depth"] = cycled(*map(str, far), rows=12)
    assert [row[0] for row in for_prediction(frame, read(frame).spec)[1][:2]] == list(far)


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%d.0", "%Y%m%d%H%M%S"])
def test_dates_in_digits_alone_are_dates(form):
    days = pd.date_range("2009-11-05", periods=60)
    assert served(read(plots().assign(day=days.strftime(form)))) == served(read(plots().assign(day=days)))


@pytest.mark.parametrize("form", ["%m/%d/%y", "%d-%b-%y"])
def test_years_of_two_digits_are_in_the_past(form):
    born = pd.date_range("1940-01-15", "1999-12-15", periods=60).normalize()
    short, full = plots().assign(born=born.strftime(form)), plots().assign(born=born)
    assert served(read(short)) == served(read(full))
    assert for_prediction(short[:3], read(full).spec, day_first=False) == for_prediction(full[:3], read(full).spec)


def test_years_of_two_digits_that_run_past_today_are_asked_about_and_follow_a_model(monkeypatch):
    monkeypatch.setattr(dates, "_today", lambda: 20_000.0)  # October 2024
    days = pd.date_range("2022-01-15", periods=60, freq="25D")
    short, full = plots().assign(due=days.strftime("%d.%m.%y")), plots().assign(due=days)
    with pytest.raises(DataError, match="either century"):
        read(short)
    spec = read(short[:30]).spec
    assert for_prediction(short, spec) == for_prediction(full, spec)


@pytest.mark.parametrize(("zone", "as_text"), [("Europe/Berlin", False), ("Asia/Tokyo", True), ("UTC", False)])
def test_times_without_a_zone_are_in_that_of_training(zone, as_text):
    clock = pd.Series(pd.date_range("2024-01-01 05:00", periods=60, freq="100h"))
    naive, zoned = typed().assign(at=clock), typed().assign(at=clock.dt.tz_localize(zone))
    spec = (read if as_text else opened)(zoned).spec
    for same in (naive, zoned.assign(at=zoned["at"].dt.tz_convert("America/Lima"))):
        np.testing.assert_allclose(standardised(same, spec), standardised(zoned, spec), atol=1e-4)
    spec = opened(naive).spec
    np.testing.assert_allclose(standardised(zoned, spec), standardised(naive, spec), atol=1e-4)


def test_a_time_without_a_zone_is_refused_where_training_had_several():
    spec = read(plots().assign(at=cycled("2024-01-01 10:00+01:00", "2024-07-01 10:00+02:00"))).spec
    with pytest.raises(DataError, match="no time zone"):
        for_prediction(plots().assign(at="2024-03-01 10:00"), spec)


@pytest.mark.parametrize("name", ["site", "kind", "y"])
@pytest.mark.parametrize(
    ("source", "names"),
    [
        (read, ("APAC", "EU", "NA")),
        (read, ("Cl", "K", "Na")),
        (opened, ("north", "null", "?")),
        (read, ("AA", "Aa", "aa")),
    ],
)
def test_names_are_neither_missing_nor_merged(name, source, names):
    frame = typed(90).assign(**{name: np.repeat(names, 30)})
    spec = (data := source(frame)).spec
    found = {"site": spec["domains"], "y": spec["classes"], "kind": spec["columns"][1]["spellings"]}[name]
    assert set(found) == set(names) and sum(sizes(data).values()) == 90
    ((_, domains, inputs),) = read_inputs(frame, spec, {})
    assert domains == list(frame["site"]) and len(inputs[:, 1:4].unique(dim=0)) == 3
    later = source(frame[-40:])
    later.adopt(spec)
    assert np.isin(later._samples.contents, data._samples.contents).all()


def test_spellings_that_belong_to_different_sites_are_one_name():
    frame = plots()
    loud = frame.assign(kind=frame["kind"].where(frame["site"] != "west", frame["kind"].str.upper()))
    assert served(read(loud)) == served(read(frame))


@pytest.mark.parametrize("name", ["kind", "y"])
@pytest.mark.parametrize("other", [("1", "0"), ("1.0", "0.0"), ("yes", "no")])
def test_true_typed_in_two_ways_is_one_value(name, other):
    mixed = plots().assign(**{name: [*cycled("True", "False", rows=20), *cycled(*other, rows=40)]})
    assert served(read(mixed)) == served(read(plots().assign(**{name: cycled("True", "False")})))


def test_a_second_grouping_and_a_scale_with_words_are_categories():
    data = read(plots().assign(family=[f"f{i % 45}" for i in range(60)], rung=cycled("1", "1", "2", "3", "APPR")))
    assert (column(data, "family")["categories"], column(data, "rung")["categories"]) == (45, 4)


def test_letters_are_no_truths():
    assert read(plots().assign(y=cycled("F", "N", "T"))).spec["classes"] == ["F", "N", "T"]


def test_the_exported_nodes_encode_as_the_reader_does():
    frame = typed(90).assign(kind=np.repeat(["AA", "Aa", "NA"], 30), depth=np.sin(np.arange(90)) + 1e10)
    at = pd.Series(pd.date_range("2024-03-01", periods=90, freq="min", tz="Asia/Tokyo"))
    spec, graph = opened(frame.assign(at=at)).spec, Graph()
    graph.rename(raw_columns.encode(graph, spec)[0], "out")
    feed = {
        name: frame[name].to_numpy(float if name in ("width", "depth") else object) for name in frame if name != "y"
    }
    feed["at"] = np.array([*at.dt.tz_convert("UTC").dt.strftime("%FT%TZ")[:-1], "2024-03-01 01:29"], object)
    inputs = [declared(name, "STRING" if cells.dtype == object else "DOUBLE", "rows") for name, cells in feed.items()]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "columns", inputs, [declared("out", "FLOAT", "rows", "inputs")]),
        opset_imports=[onnx.helper.make_opsetid("", OPSET), onnx.helper.make_opsetid("ai.onnx.ml", ML_OPSET)],
        ir_version=10,
    )
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    found = (found - spec["input_mean"]) / spec["input_std"]
    np.testing.assert_allclose(found[:-1], standardised(frame.assign(at=at), spec)[:-1], atol=1e-4)
    assert np.isnan(found[-1, 0])  # a time without a zone would be Tokyo's


def test_classes_that_are_numbers_go_by_value():
    labels = ["-2", "-1", "0.25", "0.5", "10"]
    assert read(plots().assign(y=cycled(*labels)), task="classification").spec["classes"] == labels


IDS = [None, *(2**60 + i % 3 for i in range(59))]


@pytest.mark.parametrize(
    "ids",
    [
        pd.Series(IDS, dtype=object),
        pd.Series(pd.Categorical(IDS)),
        pd.Series([None, *map(Decimal, IDS[1:])]),
        pd.Series(IDS, dtype="Int64"),
    ],
)
def test_large_ids_stay_apart(ids):
    frame = typed().assign(site=ids)
    arrow = pa.Table.from_pandas(frame).replace_schema_metadata()
    pa.parquet.write_table(arrow, "t.parquet")
    for source in (as_frame(frame)[0], as_frame(arrow)[0], arrow, "t.parquet"):
        assert opened(source).spec["domains"] == [str(2**60 + i) for i in range(3)]


def test_numbers_of_any_type_are_numbers():
    cells = [Decimal("1.5"), 0, 2.5, Fraction(1, 4), np.float32(3), None] * 10
    found = column(opened(typed().assign(fee=pd.Series(cells, dtype=object))), "fee")
    assert (found["kind"], found["range"], found["missing"]) == ("number", [0, 3], 10)


@pytest.mark.parametrize("X", [pd.DataFrame([[1, 2]], columns=[2020, 2019]), pa.table({"2020": [1], "2019": [2]})])
def test_columns_with_names_of_any_type_keep_them(X):
    frame, named = as_frame(X, 2019)
    assert named and frame[heading_of(2019, list(frame), "domain")].tolist() == [2]


def test_each_file_of_a_folder_settles_its_decimal_mark_or_is_refused():
    root = folder(berlin="x;y\n1,234;1\n2,345;2\n", boston="x,y\n1.25,1\n3.5,2\n")
    with pytest.raises(DataError, match=r"berlin.csv, line 2: .*Set `decimal`"):
        opened(root).summary()
    assert column(opened(root, decimal=","), "x")["range"] == [1.234, 3.5]


def test_each_file_of_a_folder_settles_its_order_of_dates_or_is_refused():
    root = folder(leeds="x,y\n13/01/2024,1\n01/02/2024,2\n", boston="x,y\n01/14/2024,1\n01/03/2024,2\n")
    assert column(opened(root), "x")["range"] == ["2024-01-03", "2024-02-01"]
    Path("sites/york.csv").write_text("x,y\n01/04/2024,1\n")
    with pytest.raises(DataError, match=r"york.csv, line 2: .*Set `day_first`"):
        opened(root).summary()
    assert column(opened(root, day_first=True), "x")["range"] == ["2024-01-03", "2024-04-01"]


def test_no_table_of_a_folder_is_passed_over():
    names = ["NA", "_other", "licensed", "readmes"]
    root = folder(**dict.fromkeys(names, "x,y\n1,1\n2,2\n"))
    Path("sites/README.txt").write_text("One file for each site.")
    assert sorted(opened(root).spec["domains"]) == names
    Path("sites/older").mkdir()
    Path("sites/older/west.csv").write_text("x,y\n1,1\n")
    with pytest.raises(DataError, match="has tables in 'older'"):
        opened(root).summary()


@pytest.mark.parametrize("by", [["kind"], ["site", "kind"], ["kind", "site"]])
def test_partitions_are_columns(by):
    frame = typed().assign(site=cycled("007", "a/b c", "x=y"))
    frame.loc[:4, "kind"] = None
    frame.to_parquet("parts", partition_cols=by)
    assert served(opened("parts")) == served(opened(frame))
    with pytest.raises(DataError, match="no header row with the column 'clinic'"):
        opened("parts", domain="clinic").summary()


@pytest.mark.parametrize(("name", "log"), [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json")])
def test_a_folder_with_a_log_is_refused_by_name(name, log):
    typed().to_parquet("t", partition_cols=["kind"])
    Path("t", log).parent.mkdir()
    Path("t", log).write_text("{}")
    with pytest.raises(DataError, match=name):
        opened("t").summary()


def test_a_merged_cell_belongs_to_all_its_rows():
    typed().set_index(["site", "kind", "width"]).sort_index().to_excel("t.xlsx", startrow=1, startcol=1)
    assert served(opened("t.xlsx")) == served(read(plots()))


def test_a_stray_byte_is_refused_with_its_line():
    Path("t.csv").write_bytes("user,item,rating\nZoë,a,1\n".encode() + b"Ren\xe9,b,2\n")
    for data in (opened("t.csv", domain="user", target="rating"), RatingsDataModule("t.csv")):
        with pytest.raises(DataError, match="line 3: this is not UTF-8"):
            data.notes()


def test_movielens_ids_with_a_point_are_whole():
    Path("u.data").write_text("1.0\t7.0\t5.0\t9.0\n")
    assert RatingsDataModule("u.data").ratings.items == ["7"]


def test_numbers_are_written_as_typed_and_formulas_as_text():
    numbers, formulas = ["+4412", "-1e-5", "-3,5", "-1 234.5", "-5%"], ["=1", "-1+2", "+A1", "@x", "-1e5*A1"]
    write_csv(Path("t.csv"), [[cell] for cell in ["cell", *numbers, *formulas]])
    assert pd.read_csv("t.csv", dtype=str)["cell"].tolist() == [*numbers, *(f"'{cell}" for cell in formulas)]
