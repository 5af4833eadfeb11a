import re
from pathlib import Path

import numpy as np
import pytest
import torch

from datamodules import DataError, TableDataModule
from datamodules.tables.sources import read_table
from datamodules.unlabelled import read_inputs
from tests.datamodules.helpers import csv_data, gathered
from tests.helpers import write_table


def table(path="t.csv", **options):
    return TableDataModule(path, **{"domain": "site", "target": "price", "ignore": ["grade"]} | options)


def served(path="t.csv", **options):
    data = table(path, **options)
    loaders = (data.train_dataloader(), data.test_dataloader())
    columns = [column | {"heading": None} for column in data.spec["columns"]]
    return data.spec | {"decimal": None, "columns": columns}, [
        [batch[key].tolist() for key in ("inputs", "targets")] for loader in loaders for batch in loader
    ]


def reordered(text):
    header, *rows = text.splitlines()
    return "\n".join(",".join(line.split(",")[::-1]) for line in [header, *rows[::-1]])


MESSES = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "quoted decimal commas": lambda text: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', text).encode(),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,,\n").encode(),
    "a title": lambda text: f"Prices by site, 2024\n\nsep=,\n{text}".encode(),
    "padding and blank columns": lambda text: text.replace(",", " , ").replace("\n", ",,\n").encode(),
    "upper-case headings": lambda text: text.replace("site,size,colour", "SITE,Size,Colour").encode(),
    "a row index": lambda text: "".join(f"{i or ''},{line}" for i, line in enumerate(text.splitlines(True))).encode(),
    "other row and column order": lambda text: reordered(text).encode(),
}


@pytest.mark.parametrize("mess", MESSES)
def test_a_messy_table_gives_the_clean_result(mess):
    Path("messy.csv").write_bytes(MESSES[mess](write_table(Path("t.csv")).read_text(encoding="utf-8")))
    assert served("messy.csv") == served()


def test_scaling_and_categories_come_from_the_training_rows_alone():
    rows = "".join(f"a,{i**3},k{i},{i}.5\n" for i in range(20))
    Path("t.csv").write_text(f"site,size,kind,price\n{rows}")
    data = table(ignore=[])
    train, test = (next(iter(loader))["inputs"] for loader in (data.constraint_dataloader(), data.test_dataloader()))
    kind, size = data.spec["columns"]
    assert len(kind["categories"]) == len(train) == 14 and not test[:, :-1].any()
    assert (size["mean"], size["std"]) == pytest.approx((train[:, -1].numpy().mean(), train[:, -1].numpy().std()))


def test_missing_numbers_get_the_training_mean():
    Path("t.csv").write_text("site,size,price\na,1,1.5\na,3,2.5\na,NA,3.5\na,,4.5\n")
    data = table(ignore=[], test_fraction=0)
    assert sorted(next(iter(data.train_dataloader()))["inputs"][:, 0].tolist()) == [1, 2, 2, 3]
    assert "missing in 2 rows" in data.summary()["problems"][0]


def test_the_task_follows_the_target():
    write_table(Path("t.csv"))
    assert table().spec["classes"] is None
    assert table(target="grade", ignore=["price"]).spec["classes"] == ["high", "low"]
    Path("t.csv").write_text("site,size,price\na,1,10\na,2,2.0\na,3,2\na,4,1\n")
    assert table(ignore=[], task="classification").spec["classes"] == ["1", "2", "10"]


def test_the_target_is_no_feature_even_when_called_categorical():
    write_table(Path("t.csv"))
    columns = table(target="grade", ignore=["price"], categorical=["grade"]).spec["columns"]
    assert [column["name"] for column in columns] == ["colour", "size"]


def test_new_rows_settle_an_ambiguous_number_as_the_training_table_did():
    Path("t.csv").write_text("site\tsize\tprice\na\t1.234,5\t1,5\na\t7\t2,5\n")
    Path("new.csv").write_text("size\n9.100\n")
    ((_, _, inputs),) = read_inputs(Path("new.csv"), table(ignore=[]).spec, {})
    assert inputs.item() == 9100


def test_rows_of_a_group_stay_together():
    rows = "".join(f"a,{i % 10},{i % 10},{i}.5\n" for i in range(50))
    Path("t.csv").write_text(f"site,person,size,price\n{rows}")
    data = table(ignore=[], group="person")
    train, test = (next(iter(loader))["inputs"] for loader in (data.constraint_dataloader(), data.test_dataloader()))
    assert len(test) == 10 and not torch.isin(test, train).any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("site,size,cost\na,1,1.5\n", "no header row with the column 'price'"),
        ("site,size,price\n", "no rows"),
        ("site,size,price\na,1,1.5\na,2\n", "line 3: 2 cells under 3"),
        ('site,size,price\na,1,"1.5\na,2,2.5\n', "line 2: a quote"),
        ("site,size,price\na,1,1.5\na,2,2.5\na,two,3.5\n", "line 4: 'two' in 'size'"),
        ("site,size,price\na,5%,1.5\na,6%,2.5\n", "line 2: '5%'"),
        ("site;size;price\na;1.234;100\na;2.345;200\n", "Set `decimal`"),
        ("site,size,size,price\na,1,1,1.5\n", "repeats the heading"),
        ("site,size,price\na,1,1\na,2,2\na,3,3\n", "Set `task`"),
        ("site,size,price\na,1,1.5\nTotal,1,1.5\n", "totals"),
        ("site,id,price\n" + "".join(f"a,p{i},1.5\n" for i in range(30)), "like an identifier"),
        ("PK\x03\x04\0\0", "Save it as CSV"),
    ],
)
def test_a_faulty_or_ambiguous_table_is_refused(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        table(ignore=[]).summary()


def test_a_stated_decimal_mark_settles_it():
    Path("t.csv").write_text("site;size;price\na;1.234;1\na;2.346;2\n")
    means = [table(ignore=[], decimal=mark).spec["input_mean"] for mark in ".,"]
    np.testing.assert_allclose(means, [[1.79], [1790]])


def test_names_that_differ_only_in_punctuation_are_pointed_out():
    Path("t.csv").write_text("site,kind,price\nSt. Ann,low,1.5\nSt Ann,low.,2.5\nSt Ann,high,3.5\n")
    first, second, *_ = table(ignore=[]).summary()["problems"]
    assert "'St. Ann'" in first and "'low.'" in second


def with_split(stage, heading=",part"):
    return f"site,x,y{heading}\n" + "".join(f"a,{i * i},{i}.5{stage(i)}\n" for i in range(25))


def test_a_column_states_the_split_and_is_no_feature_and_no_part_of_the_fingerprints():
    data = csv_data(with_split(lambda i: ",Test" if i < 5 else ",train"), split="part")
    assert sorted(gathered(data.test_dataloader(), "inputs")) == [[0], [1], [4], [9], [16]]
    assert data.summary()["domains"] == {"a": {"train": 18, "val": 2, "test": 5}}
    plain = csv_data(with_split(lambda i: "", ""), "plain.csv")
    for each in (data, plain):
        each.use_all_for("test")
    assert torch.equal(data.sample_ids("test"), plain.sample_ids("test"))


@pytest.mark.parametrize(("cell", "message"), [("holdout", "line 5: the split 'holdout'"), ("", "line 5: .* empty")])
def test_a_faulty_split_column_is_refused(cell, message):
    with pytest.raises(DataError, match=message):
        csv_data(with_split(lambda i: f",{cell}" if i == 3 else ",train"), split="part").summary()


def test_levels_are_counted_in_the_training_rows():
    rows = "".join(f"a,{'pq'[i % 2]},{2 * i},{i}.5,train\n" for i in range(33))
    data = csv_data(f"site,kind,x,y,part\n{rows}a,p,,1,train\na,p,999,1,test\n", split="part", val_fraction=0)
    assert data.spec["input_levels"] == [2, 2, 34]  # a missing value is one more


@pytest.mark.parametrize(("levels", "kept"), [(1000, 1000), (1001, 255)])
def test_of_very_many_categories_the_commonest_are_kept(levels, kept):
    codes = [*range(levels), 900, 900]
    rows = "".join(f"a,{code},{i}.5\n" for i, code in enumerate(codes))
    data = csv_data(f"site,code,y\n{rows}", categorical=["code"], test_fraction=0, val_fraction=0)
    categories = data.spec["columns"][0]["categories"]
    assert len(categories) == kept and "900" in categories
    inputs = np.array(gathered(data.constraint_dataloader(), "inputs"))
    assert inputs.sum() == kept + 2 and inputs[:, categories.index("900")].sum() == 3
    assert any("255 commonest" in note for note in data.summary()["problems"]) == (kept < levels)


@pytest.mark.parametrize(
    ("cells", "other", "expected"),
    [
        (["1.5", "-.25", "+3.", "1E-2", "NA", "-"], "1", [1.5, -0.25, 3, 0.01, np.nan, np.nan]),
        (["1.234", "12"], "0,5", [1234, 12]),
        (["1.234", "12"], "0.5", [1.234, 12]),
        (["1.234.567", "1"], "1", [1234567, 1]),
    ],
)
def test_plain_numbers_and_those_that_only_look_so(cells, other, expected):
    Path("t.csv").write_text("x;z\n" + "".join(f"{cell};{other}\n" for cell in cells))
    np.testing.assert_array_equal(read_table("t.csv", ["x"]).numbers("x", allow_missing=True), expected)


@pytest.mark.parametrize("cell", ["1_000", "inf", "1-2", "1e999"])
def test_what_only_python_takes_for_a_number_is_refused(cell):
    Path("t.csv").write_text(f"x,z\n1.5,a\n{cell},b\n")
    with pytest.raises(DataError, match="line 3"):
        read_table("t.csv", ["x"]).numbers("x")


def test_notes_stay_few_with_many_domains():
    rows = "".join(f"s{mark}{i},{i % 7},{'pq'[i % 2]}\n" for i in range(200) for mark in ("", "-"))
    problems = csv_data(f"site,x,y\n{rows}").summary()["problems"]
    assert len(problems) == 3 and "199 more pairs" in problems[0] and "400 domains" in problems[1]


def test_an_empty_split_column_leaves_the_split_to_be_drawn_with_a_note():
    summary = csv_data(with_split(lambda i: ","), split="part").summary()
    assert summary["domains"]["a"]["test"] == 5 and "'part' is empty" in summary["problems"][0]
