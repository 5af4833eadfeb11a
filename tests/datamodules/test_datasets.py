import pytest
import torch
from torch.utils.data import TensorDataset

from datamodules import DataError, DomainDataModule, RotatedDigitsDataModule
from tests.helpers import tensors


def test_given_test_sets_are_used_whole():
    train, test = ({name: TensorDataset(*pair) for name, pair in tensors(seed=seed).items()} for seed in (0, 1))
    data = DomainDataModule(train, test={"d1": test["d1"]}, val_fraction=0, classes=["x", "y", "z"])
    assert [list(counts.values()) for counts in data.summary()["domains"].values()] == [
        [12, 0, 0],
        [7, 0, 7],
        [5, 0, 0],
    ]
    assert sorted(next(iter(data.test_dataloader()))["inputs"].tolist()) == sorted(test["d1"].tensors[0].tolist())


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([(torch.zeros(2), 0), (torch.zeros(3), 1)], r"\[1\] has shape"),
        ([(torch.zeros(2), "cat")], "not an .input, target. pair"),
        ([(torch.zeros(2), -1), (torch.zeros(2), 1)], "Renumber"),
        ([(torch.zeros(2), float("nan"))], "NaN"),
    ],
)
def test_unusable_items_are_refused(items, message):
    with pytest.raises(DataError, match=message):
        DomainDataModule({"a": items}).summary()


def test_each_digit_is_in_one_domain():
    counts = RotatedDigitsDataModule().summary()["domains"]
    assert [sum(stages.values()) for stages in counts.values()] == [450, 449, 449, 449]
