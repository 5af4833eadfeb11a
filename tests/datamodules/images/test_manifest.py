from pathlib import Path

import pytest

from datamodules import DataError, DomainFolderDataModule
from datamodules.samples import fingerprints
from tests.datamodules.images.test_images import served


def manifest(tree, extra="", cells=lambda path: "", spell=str):
    rows = [
        f"{spell(path.relative_to(tree))},{path.parts[-3]},{path.parts[-2]}{cells(path)}\n"
        for path in sorted(tree.rglob("*.png"), reverse=True)
    ]
    Path("list.csv").write_text(f"Path,Domain,Label{extra}\n{''.join(rows)}")
    return "list.csv"


def ids(paths):
    return sorted(fingerprints(path.read_bytes() for path in paths))


def test_a_manifest_of_a_tree_gives_the_tree(tree):
    assert served(tree, manifest=manifest(tree)) == served(tree)
    assert served(tree, manifest=manifest(tree, spell=lambda path: f".\\{path}".replace("/", "\\"))) == served(tree)
    assert served(None, manifest=manifest(tree, spell=lambda path: f"images/{path}")) == served(tree)


def test_a_stated_split_is_kept_and_validation_comes_from_training(tree):
    file = manifest(tree, ",split", lambda path: ",Test" if path.stem < "3" else ",train")
    data = DomainFolderDataModule(tree, manifest=file)
    assert data.sample_ids("test").tolist() == ids(tree.rglob("[012].png"))
    assert data.summary()["domains"]["art"] == {"train": 19, "val": 2, "test": 9}


def test_a_group_stays_on_one_side(tree):
    data = DomainFolderDataModule(tree, manifest=manifest(tree, ",group", lambda path: f",patient {path.stem}"))
    tested = set(data.sample_ids("test").tolist())
    assert sorted(len(tested & set(ids(tree.rglob(f"{i}.png")))) for i in range(10)) == [0] * 8 + [6] * 2


def test_list_files_give_their_split_and_their_numbers_are_ignored(tree):
    Path("lists").mkdir()
    (tree / "photo").rename(tree / "Real World")
    for domain in ("art", "Real World"):
        for stage, digits in (("train", "[0-5]"), ("val", "[67]"), ("test", "[89]")):
            paths = (str(path.relative_to(tree)).replace(" ", "_") for path in (tree / domain).rglob(f"{digits}.png"))
            Path(f"lists/{domain.replace(' ', '_')}_{stage}.txt").write_text("".join(f"{path} 0\r\n" for path in paths))
    data = DomainFolderDataModule(tree, manifest="lists")
    assert data.sample_ids("val").tolist() == ids(tree.rglob("[67].png"))
    assert data.spec["class_counts"] == [[6, 6, 6]] * 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("art/cat/0.png,art,cat,holdout", "line 2: the split 'holdout'"),
        ("art/cat/0.png,art,cat,test\nart/cat/1.png,art,cat,", "line 3: the split is empty"),
        ("art/cat/0.png,art,cat,test\nart/cat/0.png,art,dog,train", "line 3: .* already on line 2"),
        ("art/cat/0.png,art,,test", "line 2: 'label' is empty"),
        ("nowhere/0.png,art,cat,test", "Set root"),
    ],
)
def test_a_faulty_manifest_is_refused(tree, rows, message):
    Path("list.csv").write_text(f"path,domain,label,split\n{rows}\n")
    with pytest.raises(DataError, match=message):
        served(tree, manifest="list.csv")
