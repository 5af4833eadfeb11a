"""Messy image trees give what a clean one gives."""

import os
import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from datamodules import DataError, DomainFolderDataModule
from datamodules.images.augmentation import shift_and_flip
from datamodules.images.decoding import decode_image
from tests.helpers import image_tree, picture


def served(root, **options):
    """The names, and every batch of every stage."""
    data = DomainFolderDataModule(root, image_size=12, **options)
    loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    batches = [data.on_after_batch_transfer(batch, 0) for loader in loaders for batch in loader]
    return data.spec, [[batch[key].tolist() for key in ("inputs", "targets", "domains")] for batch in batches]


def clutter(root):
    for name in (".DS_Store", "art/cat/._1.png", "art/cat/Thumbs.db", "art/list.txt", "ImageInfo.csv"):
        (root / name).write_bytes(b"junk")
    for name in ("__MACOSX/art/cat", "art/.ipynb_checkpoints", "art/cat/.ipynb_checkpoints", "image_list"):
        (root / name).mkdir(parents=True)
        (root / name / ("art.txt" if name == "image_list" else "1.png")).write_bytes(b"junk")


def other_formats(root):
    for i, extension in enumerate(("PNG", "webp", "bmp", "TIFF")):
        path = root / "art" / "cat" / f"{i}.png"
        image = Image.open(path).copy()
        path.unlink()
        image.save(path.with_suffix(f".{extension}"), lossless=True)


def respelt(root):
    (root / "art" / "blue_bird").rename(root / "art" / "blue bird")


def linked(root):
    for path in (root / "art" / "dog", root / "photo" / "cat" / "3.png"):
        path.symlink_to(path.rename(root.parent / path.name))
    (root / "art" / "cat" / "loop").symlink_to(root)


def wrapped(root):
    root.rename(root.with_name("inner"))
    root.mkdir()
    root.with_name("inner").rename(root / "My Data é")


def wrapped_beside_a_picture(root):
    wrapped(root)
    (root / "docs").mkdir()
    picture("overview").save(root / "docs" / "overview.png")


def wrapped_classes(root):
    (root / "art").rename(root / "images")
    (root / "art").mkdir()
    (root / "images").rename(root / "art" / "images")


def read_only(root):
    for path in [root, *root.rglob("*")]:
        path.chmod(0o555)


def zipped(root):
    return shutil.make_archive(str(root), "zip", root.parent, root.name)


@pytest.mark.parametrize(
    "mess",
    [clutter, other_formats, respelt, linked, wrapped, wrapped_beside_a_picture, wrapped_classes, read_only, zipped],
)
def test_a_messy_tree_gives_the_clean_result(tree, tmp_path, mess):
    copy = shutil.copytree(tree, tmp_path / "elsewhere" / "copy")
    root = mess(copy) or copy
    before = sorted(os.walk(copy))
    assert served(root) == served(tree)
    assert sorted(os.walk(copy)) == before


def test_a_class_in_another_case_is_the_same_class(tree):
    clean = served(tree)
    (tree / "art" / "cat").rename(tree / "art" / "CAT")
    spec, batches = served(tree)
    assert batches == clean[1] and [name.lower() for name in spec["classes"]] == clean[0]["classes"]


def test_odd_names_a_missing_class_and_a_class_of_one(tree):
    shutil.rmtree(tree / "art" / "dog")
    (tree / "photo").rename(tree / "plant.1 é")
    (tree / "art" / "猫 x").mkdir()
    picture("one").save(tree / "art" / "猫 x" / "my photo ü.png")
    data = DomainFolderDataModule(tree, image_size=8)
    assert data.spec["domains"] == ["art", "plant.1 é"]
    assert data.spec["classes"] == ["blue_bird", "cat", "dog", "猫 x"]
    assert data.spec["class_counts"][0][2:] == [0, 1]
    assert "'art' has no training sample of 'dog'." in data.summary()["problems"]


def decoded(path):
    image = decode_image(path, 12)
    assert image.failure is None
    return np.frombuffer(image.pixels, np.uint8).reshape(12, 12, 3)


def test_every_colour_mode_gives_its_rgb_pixels():
    colour = picture("x")
    grey, palette = colour.convert("L"), colour.quantize(16)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    cases = [(grey, "png", grey), (deep, "png", grey), (deep, "tif", grey), (palette, "png", palette)]
    for image, extension, expected in [*cases, (colour.convert("CMYK"), "tif", colour)]:
        image.save(f"x.{extension}")
        np.testing.assert_array_equal(decoded(f"x.{extension}"), expected.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_becomes_white(mode):
    Image.new(mode, (12, 12), 0).save("x.png", **({"transparency": 0} if mode == "P" else {}))
    assert (decoded("x.png") == 255).all()


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    picture("x").rotate(90).save("x.png", exif=exif)
    np.testing.assert_array_equal(decoded("x.png"), picture("x"))


def test_a_jpeg_decoded_at_reduced_scale_is_close_to_a_full_decode():
    picture("x").resize((800, 600), Image.Resampling.BICUBIC).save("x.jpg", quality=95)
    full = np.asarray(Image.open("x.jpg").resize((12, 12), Image.Resampling.BILINEAR), dtype=int)
    assert np.abs(decoded("x.jpg") - full).max() <= 3


def test_all_unreadable_images_are_listed_at_once_or_skipped(tree):
    clean = served(tree)
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0)
    whole = (tree / "art" / "cat" / "0.png").read_bytes()
    bad = {
        "art/cat/text.jpg": b"hello",
        "art/dog/cut.png": whole[:-60],
        "photo/dog/empty.png": b"",
        "photo/cat/huge.png": whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:],
    }
    for name, contents in bad.items():
        (tree / name).write_bytes(contents)
    with pytest.raises(DataError, match="skip_unreadable") as error:
        served(tree)
    assert all(name in str(error.value) for name in bad) and "100 megapixels" in str(error.value)
    assert served(tree, skip_unreadable=True) == clean


@pytest.mark.parametrize("name", ["../out.png", "/out.png", "a\\..\\..\\out.png"])
def test_an_archive_that_leaves_its_folder_is_refused(name):
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr(name, "x")
    with pytest.raises(DataError, match="leaves its folder"):
        served("bad.zip")


def test_other_layouts_are_refused(tree, tmp_path):
    with pytest.raises(DataError, match="domain/class/image"):
        served(tree / "art")
    for stage in ("train", "val"):
        shutil.copytree(tree, tmp_path / "by_stage" / stage)
        shutil.copytree(tree / "art", tmp_path / "by_domain" / "art" / stage)
        shutil.copytree(tree / "photo", tmp_path / "by_domain" / "photo" / stage)
    for root in ("by_stage", "by_domain"):
        with pytest.raises(DataError, match="manifest"):
            served(root)


def test_augmentation_only_shifts_and_mirrors():
    image = torch.arange(16 * 16).view(1, 16, 16, 1)
    outputs = shift_and_flip(image.expand(300, -1, -1, -1), (0,))[..., 0].numpy()
    padded = np.pad(image[0, ..., 0], 2, "edge")
    crops = [padded[y : y + 16, x : x + 16] for y in range(5) for x in range(5)]
    allowed = {crop[:, ::direction].tobytes() for crop in crops for direction in (1, -1)}
    found = {output.tobytes() for output in outputs}
    assert found <= allowed and len(found) > 45


def test_only_training_batches_are_augmented(tree):
    (_, plain), (_, augmented) = served(tree), served(tree, augment=True)
    assert plain[0] != augmented[0] and plain[-1] == augmented[-1]


def test_inputs_kept_on_the_device_give_the_same_batches(tree, monkeypatch):
    streamed = served(tree, augment=True)
    monkeypatch.setattr("datamodules.loaders.room_on", lambda device: 1e9)
    assert "inputs" not in next(iter(DomainFolderDataModule(tree).train_dataloader()))
    assert served(tree, augment=True) == streamed


@pytest.mark.parametrize("other_domains", [("amazon", "webcam"), ("amazon", "photo", "webcam")])
def test_a_root_that_holds_two_data_sets_is_too_high(tmp_path, other_domains):
    image_tree(tmp_path / "all" / "pets", count=2)
    image_tree(tmp_path / "all" / "office", other_domains, ("desk", "pen"), 2)
    with pytest.raises(DataError, match="too high: 'office', 'pets'"):
        served("all")


@pytest.mark.parametrize(
    ("classes", "inner"),
    [
        ({"art": ("cat", "dog"), "photo": ("cat", "dog", "fox")}, lambda label: ("day", "night")),
        ({"art": ("cat", "dog"), "photo": ("eel", "fox")}, lambda label: (f"{label}_1", f"{label}_2")),
        ({"art": ("cat", "dog"), "photo": ("eel", "fox")}, lambda label: ("images",)),
    ],
)
def test_class_folders_may_have_folders_inside(tmp_path, classes, inner):
    for domain, labels in classes.items():
        for label in labels:
            image_tree(tmp_path / "all" / domain, [label], inner(label), 2)
    spec = served("all")[0]
    assert spec["domains"] == ["art", "photo"] and spec["classes"] == sorted({*classes["art"], *classes["photo"]})
