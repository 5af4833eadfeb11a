"""Data served in the terms of a trained model."""

import shutil

import numpy as np
import pytest
import torch

from datamodules import DataError, DomainDataModule, DomainFolderDataModule
from tests.datamodules.helpers import csv_data, gathered
from tests.helpers import datamodule, tensors

HEADER = "site,code,size,y\n"
ROWS = [f"{'abc'[i % 3]},{['7', 'x', 'z', 'x'][i % 4]},{i * i},{['cat', 'dog'][i % 2]}\n" for i in range(60)]


@pytest.fixture
def trained():
    return csv_data(HEADER + "".join(ROWS), "trained.csv")


def test_one_row_is_served_as_the_model_numbers_it(trained):
    data = csv_data(f"{HEADER}C,7,,Dog\n")
    with pytest.raises(DataError, match="only the class 'Dog'"):
        data.summary()
    for _ in range(2):
        data.adopt(trained.spec)
        for key in ("domains", "classes", "input_shape", "columns", "input_levels"):
            assert data.spec[key] == trained.spec[key]
    assert data.spec["counts"] == [0, 0, 1] and data.spec["class_counts"] == [[0, 0], [0, 0], [0, 1]]
    (batch,) = data.train_dataloader()
    assert batch["sizes"] == [0, 0, 2] and batch["weights"].tolist() == [0.5, 0.5]
    assert batch["domains"].tolist() == [2, 2] and batch["targets"].tolist() == [1, 1]
    assert batch["inputs"][0].tolist() == pytest.approx([1, 0, 0, trained.spec["input_mean"][3]])
    assert data.summary()["domains"]["a"] == {"train": 0, "val": 0, "test": 0}


def test_a_part_of_the_training_table_keeps_its_split_and_fingerprints(trained):
    data = csv_data(HEADER + "".join(ROWS[1::3]))
    before = data.sample_ids("test")
    data.adopt(trained.spec)
    assert len(before) == 4 and torch.equal(data.sample_ids("test"), before)
    assert torch.isin(before, trained.sample_ids("test")).all()
    assert gathered(data.test_dataloader(), "domains") == [1] * 4


def test_rows_of_another_kind_stay_in_their_stage_and_are_known_to_the_model():
    rows = [f"a,{i},{i},{i}.5\n" for i in range(20)]
    trained = csv_data(HEADER + "".join(rows), "trained.csv", categorical=["code"])
    data = csv_data(HEADER + "".join(rows))
    before = sorted(gathered(data.test_dataloader(), "indices"))
    data.adopt(trained.spec)
    assert sorted(gathered(data.test_dataloader(), "indices")) == before
    known = torch.cat([trained.sample_ids(stage) for stage in ("train", "val", "test")])
    assert torch.isin(data.sample_ids("train"), known).all()


def test_new_domains_are_refused_or_come_after_the_models(trained):
    data = csv_data(f"{HEADER}A0,x,1,cat\nb,x,2,cat\n")
    with pytest.raises(DataError, match=r"no domain 'A0'.*adapt"):
        data.adopt(trained.spec)
    data.adopt(trained.spec, new_domains=True)
    assert data.spec["domains"] == ["a", "b", "c", "A0"] and data.spec["counts"] == [0, 1, 0, 1]
    data.adopt(data.spec)
    assert gathered(data.constraint_dataloader(), "domains") == [1, 3]
    assert trained.spec["domains"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}a,x,1,fish\n", "no class 'fish'"),
        (f"{HEADER}a,x,big,cat\n", "line 2: 'big' in 'size'"),
        ("site,code,size,age,y\na,x,1,2,cat\n", "'age' is new or gone"),
        ("site,code,y\na,x,cat\n", "'size' is new or gone"),
    ],
)
def test_what_the_model_cannot_take_is_named(trained, text, message):
    with pytest.raises(DataError, match=message):
        csv_data(text).adopt(trained.spec)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_whole_numbers_are_amounts_for_a_regression_model(count):
    spec = csv_data("site,x,y\na,1,1.5\na,2,2.5\nb,3,3.5\n", "trained.csv").spec
    data = csv_data("site,x,y\n" + "".join(f"b,{i},{i}\n" for i in range(count)))
    data.use_all_for("test")
    data.adopt(spec)
    assert data.spec["classes"] is None and data.spec["target_mean"] == [2.5]
    assert sorted(gathered(data.test_dataloader(), "targets")) == [[i] for i in range(count)]


@pytest.mark.parametrize(("classes", "cell", "index"), [(("1", "2", "3"), "3.0", 2), (("01", "a", "b"), "01", 0)])
def test_numbered_classes_are_read_as_the_models(classes, cell, index):
    rows = "".join(f"a,1,{name}\n" for name in classes)
    data = csv_data(f"site,x,y\na,1,{cell}\n")
    data.adopt(csv_data(f"site,x,y\n{rows}", "trained.csv", task="classification").spec)
    assert gathered(data.constraint_dataloader(), "targets") == [index]


def test_the_models_decimal_mark_settles_a_new_table():
    data = csv_data("site\tx\ty\na\t9.100\t1\n")
    data.adopt(csv_data("site\tx\ty\na\t1,5\t1,5\na\t2\t2\na\t3\t3\n", "trained.csv").spec)
    assert gathered(data.constraint_dataloader(), "inputs") == [[9100]]


def test_a_domain_with_only_test_rows_can_be_scored_but_not_fitted(trained):
    data = csv_data("site,code,size,y,part\na,x,1,cat,train\na,x,2,dog,train\nb,x,3,cat,test\n", split="part")
    with pytest.raises(DataError, match="No training samples are left in the domain 'b'"):
        data.summary()
    data.adopt(trained.spec)
    assert gathered(data.test_dataloader(), "domains") == [1]


def test_a_table_to_score_need_not_have_the_columns_that_are_no_features(trained):
    data = csv_data(f"{HEADER}a,x,1,cat\n", split="part", group="person", ignore=["id"])
    data.adopt(trained.spec)
    data.use_all_for("test")
    assert gathered(data.test_dataloader(), "targets") == [0]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("stage", ["train", "test"])
def test_all_samples_go_to_one_stage_before_or_after_adoption(trained, stage, first):
    data = csv_data(HEADER + "".join(ROWS), train_per_class=2)
    assert data.spec["counts"] == [4] * 3
    steps = [lambda: data.use_all_for(stage), lambda: data.adopt(trained.spec)]
    for step in steps if first else reversed(steps):
        step()
    assert len(data.sample_ids(stage)) == 60 and data.val_dataloader() == []
    assert data.spec["counts"] == [20 * (stage == "train")] * 3 and data.spec["columns"] == trained.spec["columns"]
    with pytest.raises(DataError, match="use_all_for"):
        data.test_dataloader() if stage == "train" else data.train_dataloader()


def test_without_a_model_the_encoding_follows_the_new_training_rows(trained):
    assert trained.spec["input_mean"][3] != pytest.approx(59 * 119 / 6)
    trained.use_all_for("train")
    assert trained.spec["input_mean"][3] == pytest.approx(59 * 119 / 6)


def test_images_of_one_class_and_domain(tree):
    spec = DomainFolderDataModule(tree, image_size=8).spec
    for folder in ("art", "photo/cat", "photo/blue_bird"):
        shutil.rmtree(tree / folder)
    data = DomainFolderDataModule(tree, image_size=8)
    data.adopt(spec)
    assert gathered(data.test_dataloader(), "targets") == [2, 2]
    assert gathered(data.test_dataloader(), "domains") == [1, 1]


def test_datasets_in_another_order_are_served_in_the_models():
    domains = tensors()
    original, data = datamodule(domains), datamodule(dict(reversed(domains.items())))
    data.adopt(original.spec)
    assert data.spec == original.spec
    for key in ("inputs", "targets", "domains"):
        assert gathered(data.train_dataloader(), key) == gathered(original.train_dataloader(), key)


def test_domains_that_differ_only_in_case_stay_apart():
    items = [(torch.zeros(1), 0), (torch.ones(1), 1)]
    data = DomainDataModule({"A": items})
    data.adopt(DomainDataModule({"A": items, "a": items}).spec)
    assert data.spec["counts"] == [2, 0]


def test_targets_of_another_kind_or_width_are_refused():
    numbers = datamodule(tensors(classes=0))
    with pytest.raises(DataError, match="predicts classes, and the targets of this data are numbers"):
        numbers.adopt(datamodule(tensors()).spec)
    with pytest.raises(DataError, match="predicts 2 numbers per sample, and this data has 1"):
        numbers.adopt(numbers.spec | {"target_mean": np.zeros(2).tolist()})
