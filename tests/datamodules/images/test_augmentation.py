"""A user's own transform as `augment`."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torchvision import transforms as v1
from torchvision.transforms import v2

import cross_learning
from datamodules import DataError, DomainFolderDataModule
from tests.helpers import IMAGES, assert_same_state, saved_state, trainer

V2 = "torchvision.transforms.v2"
CROP = {"class_path": f"{V2}.RandomResizedCrop", "init_args": {"size": 8, "interpolation": "bicubic"}}
JITTER = {"class_path": f"{V2}.ColorJitter", "init_args": {"brightness": 0.5}}
MAYBE = {"class_path": f"{V2}.RandomApply", "init_args": {"transforms": [JITTER], "p": 0.7}}
NESTED = {"class_path": f"{V2}.Compose", "init_args": {"transforms": [CROP, f"{V2}.RandomHorizontalFlip", MAYBE]}}


def nested():
    crop = v2.RandomResizedCrop(8, interpolation=v2.InterpolationMode.BICUBIC)
    return v2.Compose([crop, v2.RandomHorizontalFlip(), v2.RandomApply([v2.ColorJitter(brightness=0.5)], p=0.7)])


def three_draws(image):
    return torch.tensor([torch.rand(()), np.random.rand(), random.random()])[:, None, None].expand(image.shape)


def images(augment, loader="train", epoch=0, **options):
    data = DomainFolderDataModule("images", image_size=8, augment=augment, batch_size=16, **options)
    batches = getattr(data, f"{loader}_dataloader")()
    batches.sampler.set_epoch(epoch)
    return torch.cat([data.on_after_batch_transfer(batch, 0)["inputs"] for batch in batches])


@pytest.mark.parametrize(
    "flip",
    [
        {"class_path": f"{V2}.RandomVerticalFlip", "init_args": {"p": 1}},
        v1.Compose([v1.RandomVerticalFlip(1), v1.ToTensor()]),
        [v2.ToPILImage(), v2.RandomVerticalFlip(1)],
        [
            f"{V2}.functional.vertical_flip",
            {"class_path": f"{V2}.ToDtype", "init_args": {"dtype": "float32", "scale": True}},
        ],
    ],
)
def test_only_training_steps_are_transformed(tree, flip):
    torch.testing.assert_close(images(flip), images(False).flip(2))
    for loader in ("constraint", "val", "test"):
        assert images(flip, loader).equal(images(False, loader))


def test_each_image_has_draws_of_its_own_that_follow_from_the_step(tree):
    before = torch.get_rng_state()
    first, second = (images(three_draws, epoch=epoch)[:, :, 0, 0] for epoch in (0, 1))
    assert torch.get_rng_state().equal(before)
    assert len(torch.cat([first, second]).unique()) == 2 * first.numel()
    torch.manual_seed(5)
    assert images(three_draws)[:, :, 0, 0].equal(first)


@pytest.mark.parametrize(
    "transform",
    [nested(), v2.AutoAugment(), v2.RandomChoice([v2.RandomRotation(20), v2.RandomErasing()]), v1.RandAugment(1)],
)
def test_an_object_is_stored_as_builtins_that_rebuild_it(tree, transform):
    stored = yaml.safe_load(yaml.safe_dump(DomainFolderDataModule(image_size=8, augment=transform).hparams["augment"]))
    assert images(stored).equal(images(transform)) and not images(stored).equal(images(False))


def test_yaml_the_command_line_and_a_resumed_run_agree(tree, cli):
    assert images(NESTED).equal(images(nested()))
    Path("a.yaml").write_text(yaml.safe_dump({"data": {"augment": NESTED}}))
    line = f"fit {IMAGES} --data.batch_size 16"
    cli(f"{line} --config a.yaml --name whole")
    typed = yaml.safe_dump(NESTED, default_flow_style=True, width=999).strip()
    cli(f"{line} --data.augment '{typed}' --name cut --trainer.max_steps 4")
    assert "Changed" not in cli("fit --ckpt_path last --name cut").out
    assert_same_state(*(saved_state(f"runs/{name}/checkpoints/last.ckpt") for name in ("whole", "cut")))
    assert yaml.safe_load(Path("runs/cut/config.yaml").read_text())["data"]["init_args"]["augment"] == NESTED


def test_typed_arguments_follow_a_typed_class_which_replaces_a_configs(tree, cli):
    Path("a.yaml").write_text(yaml.safe_dump({"data": {"augment": NESTED}}))
    typed = f"--data.augment {V2}.RandomVerticalFlip --data.augment.init_args.p 1"
    settings = yaml.safe_load(cli(f"fit {IMAGES} --config a.yaml {typed} --print_config").out)
    assert images(settings["data"]["init_args"]["augment"]).equal(images(False).flip(2))


def test_a_lambda_is_needed_again_only_to_train_on(tree, cli, refused):
    data = DomainFolderDataModule(tree, image_size=8, augment=lambda image: image.flip(1))
    (run := trainer()).fit(cross_learning.Consensus(network="linear"), data)
    run.save_checkpoint("own.ckpt")
    cli("test --ckpt_path own.ckpt")
    assert "could not store --data.augment" in refused("fit --ckpt_path own.ckpt --trainer.max_epochs 2")


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ("RandAugment", "cannot be imported"),
        ("pathlib.Path", "no transform"),
        ({"class": f"{V2}.RandAugment"}, "Give class_path"),
        ([{"class_path": f"{V2}.RandomCrop"}], "cannot make .*RandomCrop .*size"),
        (v2.RandomCrop(4), r"shape \[3, 4, 4\], and `image_size` is 8"),
        (v1.Compose([v1.ToTensor(), v1.Normalize(0.5, 0.5)]), "leave Normalize out"),
        (v2.FiveCrop(4), "returns a tuple"),
        (v2.MixUp(num_classes=3), "fails on an image"),
    ],
)
def test_a_wrong_transform_is_refused_before_any_image_is_read(augment, message):
    with pytest.raises(DataError, match=message):
        DomainFolderDataModule("nowhere", image_size=8, augment=augment)
