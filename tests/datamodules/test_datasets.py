import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from datamodules import DataError, DomainDataModule, RotatedDigitsDataModule
from tests.datamodules.helpers import gathered
from tests.helpers import image_tree, tensors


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


def test_integer_inputs_keep_their_dtype():
    data = DomainDataModule({"a": [(torch.tensor([2**40 + i, 1]), i % 2) for i in range(4)]}, test_fraction=0)
    assert data.spec["input_dtype"] == "int64" and data.spec["input_shape"] == [2]
    assert sorted(gathered(data.train_dataloader(), "inputs")) == [[2**40 + i, 1] for i in range(4)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_dict_inputs_stay_dicts_and_move_to_the_device(workers):
    items = [({"ids": torch.full((3,), i), "age": i / 2, "mask": torch.ones(3).bool()}, i % 2) for i in range(4)]
    data = DomainDataModule({"a": items}, test_fraction=0, num_workers=workers)
    assert data.spec["input_shape"] == {"ids": [3], "age": [], "mask": [3]}
    assert data.spec["input_dtype"] == {"ids": "int64", "age": "float32", "mask": "bool"}
    (batch,) = data.train_dataloader()
    assert torch.equal(batch["inputs"]["ids"][:, 0], batch["indices"])
    assert torch.equal(batch["inputs"]["age"], batch["indices"] / 2)
    moved = data.on_after_batch_transfer(data.transfer_batch_to_device(batch, torch.device("meta"), 0), 0)
    assert all(part.is_meta for part in moved["inputs"].values()) and moved["sizes"] == [4]


def test_dict_inputs_must_have_the_same_keys():
    with pytest.raises(DataError, match=r"\[1\] has shape {'b'"):
        DomainDataModule({"a": [({"a": 1}, 0), ({"b": 1}, 1)]}).summary()


@pytest.fixture
def folder(tmp_path):
    def make(domain, *classes, **options):
        return ImageFolder(image_tree(tmp_path, [domain], classes, 6) / domain, ToTensor(), **options)

    return make


@pytest.mark.parametrize("wrap", [lambda own: own, lambda own: Subset(ConcatDataset([own]), range(12))])
def test_datasets_with_other_classes_are_aligned_by_name(folder, wrap):
    domains = {"a": wrap(folder("a", "dog", "horse")), "b": wrap(folder("b", "guitar", "horse"))}
    data = DomainDataModule(domains, test_fraction=0, val_fraction=0)
    assert data.spec["classes"] == ["dog", "guitar", "horse"]
    assert data.spec["class_counts"] == [[6, 0, 6], [0, 6, 6]]
    ordered = DomainDataModule(domains, classes=["horse", "dog", "guitar"], test_fraction=0, val_fraction=0)
    assert ordered.spec["class_counts"] == [[6, 6, 0], [6, 0, 6]]


def test_a_users_own_numbering_is_respected(folder):
    first, options = folder("a", "dog", "horse"), {"test_fraction": 0, "val_fraction": 0}
    shifted = folder("b", "guitar", "piano", target_transform=lambda target: target + 2)
    assert DomainDataModule({"a": first, "b": shifted}, **options).spec["class_counts"] == [[6, 6, 0, 0], [0, 0, 6, 6]]
    renamed = DomainDataModule({"a": first, "c": folder("c", "hund", "pferd")}, classes=["x", "y"], **options)
    assert renamed.spec["class_counts"] == [[6, 6], [6, 6]]


@pytest.mark.parametrize("classes", [("Zebra", "ant", "bee"), ("0", "1", "10", "2")])
def test_equal_classes_are_named_and_nothing_else_changes(folder, classes):
    domains = {name: folder(name, *classes) for name in "ab"}
    named, bare = DomainDataModule(domains), DomainDataModule({name: list(own) for name, own in domains.items()})
    assert named.spec["classes"] == list(classes)
    assert all(torch.equal(named.sample_ids(stage), bare.sample_ids(stage)) for stage in ("val", "test"))
    named.adopt(bare.spec)
    assert named.spec == bare.spec
    assert gathered(named.train_dataloader(), "targets") == gathered(bare.train_dataloader(), "targets")


def test_folders_named_by_numbers_are_matched_by_name(folder):
    data = DomainDataModule({"a": folder("b", "1", "2")}, test_fraction=0, val_fraction=0)
    data.adopt(DomainDataModule({"a": folder("a", "0", "1", "2")}).spec)
    assert data.spec["class_counts"] == [[0, 6, 6]]


class Redrawn:
    """Draws a class at each reading, and gives it as the input too."""

    def __init__(self, classes, as_target=lambda number: number):
        self.classes, self.as_target = classes, as_target

    def __len__(self):
        return 30

    def __getitem__(self, index):
        number = int(torch.randint(len(self.classes), ()))
        return torch.tensor([float(ord(self.classes[number]))]), self.as_target(number)


def test_an_items_input_and_class_are_drawn_together_in_any_numbering():
    data = DomainDataModule({"a": Redrawn(["x", "z"]), "b": Redrawn(["z", "y"])}, test_fraction=0)
    for classes in (["x", "y", "z"], ["z", "w", "x", "y"]):
        data.adopt({"domains": ["a", "b"], "classes": classes})
        for batch in (*data.train_dataloader(), *data.val_dataloader()):
            assert [classes[target] for target in batch["targets"]] == [chr(int(x)) for x in batch["inputs"]]


def test_an_items_input_and_numbers_or_labels_are_drawn_together():
    numbers = DomainDataModule({"a": Redrawn("ab", lambda number: 97.0 + number)})
    assert all(torch.equal(batch["inputs"], batch["targets"]) for batch in numbers.train_dataloader())
    labels = DomainDataModule({"a": Redrawn("ab", lambda number: [1 - number, number])}, labels=["a", "b"])
    labels.adopt({"domains": ["a"], "labels": ["b", "c", "a"]})
    (batch,) = labels.train_dataloader()
    assert torch.equal(batch["targets"][:, 0], batch["inputs"][:, 0] - 97) and batch["targets"][:, 1].isnan().all()
