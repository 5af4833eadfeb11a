"""Samples with any number of labels, from Datasets, tables and manifests."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from datamodules import DataError, DomainDataModule, DomainFolderDataModule
from tests.datamodules.helpers import csv_data, gathered

NAN = float("nan")
VECTORS = [[1, 0], [0, 0], [1, 1]]


def by_row(data):
    data.use_all_for("train")
    (batch,) = data.constraint_dataloader()
    assert batch["targets"].dtype == torch.float32
    return batch["targets"][batch["indices"].argsort()].numpy()


def datasets(targets, **options):
    return DomainDataModule({"a": TensorDataset(torch.randn(len(targets), 3), targets)}, **options)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_integer_vectors_are_label_sets(dtype):
    data = datasets(torch.tensor(VECTORS, dtype=dtype))
    assert by_row(data).tolist() == VECTORS
    assert data.spec == {
        "reading": {"version": 3},
        "domains": ["a"],
        "classes": None,
        "labels": ["0", "1"],
        "counts": [3],
        "input_shape": [3],
    }


def test_named_labels_may_be_unknown():
    data = datasets(torch.tensor([[1, NAN], [0, 0]]), labels=["dog", "wet"])
    np.testing.assert_array_equal(by_row(data), [[1, NAN], [0, 0]])
    assert data.summary()["labels"] == ["dog", "wet"] and data.summary()["classes"] == []
    assert "No training sample has the label 'wet'." in data.summary()["problems"]


def test_float_vectors_stay_regression_with_a_note():
    data = datasets(torch.tensor(VECTORS).float())
    with pytest.warns(UserWarning, match="labels"):
        assert "labels" not in data.spec and len(data.spec["target_mean"]) == 2
    assert "labels" in data.summary()["problems"][0]


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ([[1, 2]], {}, "these targets are vectors"),
        ([[1, 2]], {"labels": ["a", "b"]}, "2 values of 0, 1"),
        ([[1, 0]], {"labels": ["a", "b", "c"]}, "3 values"),
        ([[1, 0]], {"labels": ["a", "a"]}, "distinct"),
        ([[1, 0]], {"labels": ["a", "b"], "classes": ["a", "b"]}, "Both classes and labels"),
        ([[1, NAN]], {}, "give labels"),
    ],
)
def test_faulty_label_sets_are_refused(targets, options, message):
    with pytest.raises(DataError, match=message):
        datasets(torch.tensor(targets), **options).summary()


def test_a_list_of_columns_is_a_label_set():
    data = csv_data("site,x,Wet,dog\na,1,Yes,0\na,2,,TRUE\na,3,no,1.0\na,4,false,NA\n", target=["Wet", "dog"])
    np.testing.assert_array_equal(by_row(data), [[1, 0], [NAN, 1], [0, 1], [0, NAN]])
    assert data.spec["labels"] == ["Wet", "dog"] and data.spec["input_shape"] == [1]
    assert data.spec["classes"] is None and "target_mean" not in data.spec


def test_a_cell_that_is_no_answer_is_refused():
    with pytest.raises(DataError, match="line 3: '2' in 'q'"):
        csv_data("site,x,p,q\na,1,1,0\na,2,0,2\n", target=["p", "q"]).summary()


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_label_is_split_in_the_stated_shares_in_any_order_of_labels(seed):
    text = "site,x,common,rare\n" + "".join(f"a,{i},{i % 2},{int(i < 5)}\n" for i in range(100))
    data, other = (csv_data(text, target=names, split_seed=seed) for names in (["common", "rare"], ["rare", "common"]))
    tested = np.array(gathered(data.test_dataloader(), "targets"))
    assert len(tested) == 20 and tested[:, 1].sum() == 1
    assert torch.equal(data.sample_ids("test"), other.sample_ids("test"))


def test_a_models_labels_are_matched_by_name_and_unknown_where_the_table_lacks_them():
    spec = csv_data("site,x,p,q,r\na,1,1,0,1\n", "trained.csv", target=["p", "q", "r"]).spec
    data = csv_data("site,x,R,p\na,1,1,0\n", target=["R", "p"])
    data.adopt(spec)
    np.testing.assert_array_equal(by_row(data), [[0, NAN, 1]])
    with pytest.raises(DataError, match="no label 's'"):
        csv_data("site,x,s\na,1,1\n", target=["s"]).adopt(spec)


def manifest(tree, *cells, **options):
    rows = "".join(f"art/cat/{i}.png,art,{cell}\n" for i, cell in enumerate(cells))
    Path("list.csv").write_text(f"path,domain,label\n{rows}")
    return DomainFolderDataModule(tree, "list.csv", 8, **options)


def test_a_manifest_lists_labels_with_a_separator(tree):
    data = manifest(tree, "dog; animal", "Animal;", "", "animal;cat", label_separator=";")
    assert by_row(data).tolist() == [[1, 0, 1], [1, 0, 0], [0, 0, 0], [1, 1, 0]]
    assert data.spec["labels"] == ["animal", "cat", "dog"] and data.spec["classes"] is None
    few = manifest(tree, "dog", label_separator=";")
    few.adopt(data.spec)
    assert by_row(few).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(("cell", "noted"), [("dog;animal", True), ('"dog, cat"', True), ('"tench, Tinca"', False)])
def test_without_a_separator_a_list_of_labels_gets_a_note(tree, cell, noted):
    summary = manifest(tree, cell, "cat").summary()
    assert len(summary["classes"]) == 2
    assert any("label_separator" in note for note in summary["problems"]) == noted
