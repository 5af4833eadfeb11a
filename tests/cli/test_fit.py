"""fit, validate, test, inspect and prepare, as a user types them."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cross_learning
from cross_learning.core.networks.pretrained import FrozenBackbone
from datamodules import DomainFolderDataModule
from tests.helpers import IMAGES, QUICK, assert_same_state, image_tree, saved_state, trainer, write_table

LAST = "runs/version_0/checkpoints/last.ckpt"


def metrics(run="runs/version_0"):
    return json.loads(Path(run, "metrics.json").read_text())


def test_the_built_in_example_learns_quietly(cli):
    with warnings.catch_warnings(record=True, action="default") as caught:
        fit, test = cli(f"fit {QUICK} --trainer.max_epochs 6"), cli(f"test --ckpt_path {LAST}")
    assert not fit.err + test.err and not [str(warning.message) for warning in caught]
    assert fit.out.endswith(f"Checkpoint: {LAST}\n") and "rotated_30" in test.out
    assert metrics()["test/accuracy_mean"] > 0.8
    before = metrics()["val/accuracy"]
    cli("validate --ckpt_path best")
    assert metrics()["val/accuracy"] >= before and "test/central/accuracy" in metrics()


def test_tensorboard_gets_curves_by_epoch_overlays_and_options(tree, cli):
    cli(f"fit {IMAGES} --model.epsilon 0.3 --trainer.max_epochs 4")
    cli(f"test --ckpt_path {LAST}")
    events = EventAccumulator("runs/version_0").Reload()
    for tag in ("multiplier/art", "distance/photo", "epsilon", "train/loss", "val/accuracy/art", "val/accuracy_worst"):
        assert [event.step for event in events.Scalars(tag)] == [0, 1, 2, 3]
    assert [event.step for event in events.Scalars("test/accuracy_mean")] == [3]
    assert b"^multiplier/" in events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    assert b"data.image_size" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


@pytest.mark.parametrize(
    ("options", "epsilon"),
    [
        ("", "auto"),
        ("--config pretrained", "auto"),
        ("--model.lr 0.1 --model.network alexnet", "auto"),
        ("--model.warm_start 0.2", 0.3),
        ("--model.task_networks adapters", 0.3),
        ("--model FunctionalCrossLearning", 0.3),
        ("--config office_home", 0.12),
    ],
)
def test_images_get_auto_unless_the_options_are_another_methods(tree, cli, options, epsilon):
    config = yaml.safe_load(cli(f"fit --data.root images {options} --print_config").out)
    assert config["model"]["init_args"]["epsilon"] == epsilon


def test_tensorboard_shows_the_epsilon_that_auto_sets_for_each_domain(tree, cli):
    cli(f"fit {IMAGES} --trainer.max_epochs 5")
    events, model = EventAccumulator("runs/version_0").Reload(), cross_learning.load(LAST)
    assert [event.step for event in events.Scalars("epsilon/art")] == [1, 3, 4]
    assert events.Scalars("epsilon/art")[1].value == pytest.approx(model.history[3]["epsilon/art"])
    assert [event.value for event in events.Scalars("multiplier/photo")][4] == pytest.approx(model.multipliers[1])


def test_a_saved_config_repeats_the_run_from_anywhere(tree, cli, monkeypatch):
    cli(f"fit {IMAGES} --model.epsilon '{{art: 0.01, photo: inf}}' --data.augment true")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("fit --config ../runs/version_0/config.yaml")
    assert_same_state(saved_state(LAST), saved_state(f"../{LAST}"))


def test_typed_options_win_over_a_config_wherever_it_stands(tree, cli):
    Path("a.yaml").write_text("model: {epsilon: inf, lr: 1e-2}\ndata: {root: images}\ntrainer:", encoding="utf-16")
    settings = yaml.safe_load(cli("fit --model.lr 0.5 --config a.yaml --print_config").out)
    assert settings["data"]["class_path"] == "datamodules.DomainFolderDataModule"
    assert (settings["model"]["init_args"]["lr"], settings["model"]["init_args"]["epsilon"]) == (0.5, float("inf"))


@pytest.mark.slow
def test_the_office_home_preset_takes_alexnet_steps_at_224_px(tmp_path, cli):
    image_tree(tmp_path / "home", ("Art", "Clipart", "Product", "Real_World"), ("Alarm_Clock", "Bed"), 3)
    summary = json.loads(cli("inspect --config office_home --data.root home --json").out)
    assert summary["domains"]["Real World"] == {"train": 5, "val": 0, "test": 1}
    limits = "--data.batch_size 8 --trainer.max_steps 2 --trainer.enable_checkpointing false --trainer.accelerator cpu"
    cli(f"fit --config office_home --data.root home {limits}")
    settings = yaml.safe_load(Path("runs/version_0/config.yaml").read_text())
    stated = {"optimizer": "sgd", "lr": 0.003, "dual_lr": 10, "epsilon": 0.12, "warm_start": 0}
    assert settings["model"]["init_args"]["network"]["class_path"] == "alexnet"
    assert stated.items() <= settings["model"]["init_args"].items()
    assert settings["data"]["init_args"]["image_size"] == 224


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Use one of fit"),
        ("fit --data.root nowhere", "nowhere is not a folder"),
        ("fit --config nope", "The presets are"),
        ("fit --config office_home", "--data.root"),
        ("fit --model.epsilom 1", "Did you mean epsilon?"),
        ("fit --model.epsilon much", "model.epsilon cannot be much. Give a number"),
        ("fit --model.weighting class", "'domain', 'sample'"),
        ("fit --model Pooled", "Consensus"),
        ("fit --data.image_size 8", "DomainFolderDataModule has"),
        ("fit --trainer.epochs 3", "Did you mean m"),
        ("fit --trainer.gradient_clip_val 1", "--model.clip"),
        ("fit --model.network resnet", "small_cnn"),
        ("fit --model.optimizer lion", "adamw"),
        ("fit --model.network '{class_path: mlp, init_args: {hiden: [3]}}'", "hiden"),
        ("fit --model.optimizer '{class_path: nope.Lion, init_args: {beta: 1}}'", "No module named 'nope'"),
        ("fit --model.distance torch.nn.functional.mse_loss", "one value per row"),
        ("fit --trainer.val_check_interval 999", "An epoch has 41 steps"),
        ("fit --trainer.devices 2 --trainer.accelerator cpu --trainer.strategy ddp_fork", "strategy ddp"),
        ("sweep --trainer.max_time 00:00:01:00", "unequal training"),
        ("fit --config twice.yaml", "line 2: the key 'model' is repeated"),
        ("fit --config tabs.yaml", "line 2"),
        ("test", "--ckpt_path"),
        ("test --ckpt_path tabs.yaml", "not a checkpoint"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(refused, line, message):
    Path("twice.yaml").write_text("model: {lr: 1}\nmodel: {epsilon: 1}\n")
    Path("tabs.yaml").write_text("model:\n\tlr: 1\n")
    assert message in refused(line)
    assert not Path("runs").exists()


def test_built_in_networks_take_arguments_and_numbered_names_are_names(cli):
    network = "--model.network '{class_path: mlp, init_args: {hidden: [3]}}'"
    cli(f"fit {QUICK} {network} --model.class_weights '{{0: 1, 7: 5}}'")
    assert cross_learning.load(LAST).central[1].out_features == 3
    assert "Changed" not in cli(f"test --ckpt_path {LAST}").out
    assert "class_path: mlp" in cli("fit --config runs/version_0/config.yaml --print_config").out


def test_a_run_that_stops_within_its_warm_start_says_so(cli):
    line = f"fit {QUICK} --model.epsilon 0.3 --trainer.max_epochs 10 --trainer.max_steps 50"
    assert "within the warm start" in cli(line).out


def test_inspect_lists_unreadable_images(tree, cli):
    (tree / "art" / "cat" / "broken.jpg").touch()
    summary = json.loads(cli("inspect images --json").out)
    assert summary["classes"] == ["blue_bird", "cat", "dog"] and "broken.jpg" in summary["problems"][0]
    assert summary["domains"]["art"] == {"train": 22, "val": 2, "test": 6}


def test_a_table_trains_by_its_ending_and_is_tested_with_the_stored_encoding(cli):
    write_table(Path("t.csv"))
    cli(
        f"fit {QUICK} --data.root t.csv --data.domain site --data.target price --data.ignore [grade] --model.metric mae"
    )
    cli(f"test --ckpt_path {LAST}")
    before = metrics()["test/rmse"]
    Path("runs/version_0/metrics.json").unlink()
    cli(f"test --ckpt_path {LAST} --data.train_per_class 2")  # which alone would give other means and categories
    assert metrics()["test/rmse"] == before


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "torchvision/resnet18"])
@pytest.mark.slow
def test_cached_features_are_computed_once_and_train_as_the_backbone_does(tree, cli, no_downloads, monkeypatch, name):
    options = f"{IMAGES} --data.image_size 32 --model.backbone {name}"
    cli(f"prepare {options}")
    with monkeypatch.context() as patch:
        rows, forward = [], FrozenBackbone.forward
        patch.setattr(FrozenBackbone, "forward", lambda self, images: rows.append(len(images)) or forward(self, images))
        cli(f"fit {options}")
        cli(f"test --ckpt_path {LAST}")
        assert sum(rows) < 10  # only to learn the features' width
    monkeypatch.delattr(DomainFolderDataModule, "use_encoder")
    cli(f"fit {options}")
    assert_same_state(saved_state(LAST), saved_state(LAST.replace("_0", "_1")), tolerance=1e-3)
    cli("test --ckpt_path last --name version_1")
    assert metrics()["test/loss"] == pytest.approx(metrics("runs/version_1")["test/loss"], rel=1e-2)


def test_a_pretrained_network_brings_its_own_normalisation(tree, no_downloads):
    model = cross_learning.Consensus(network="timm/test_vit.r160_in1k")
    trainer(limit_train_batches=1).fit(model, DomainFolderDataModule(tree, image_size=160))
    assert model.normalize(torch.ones(1, 3, 1, 1)).flatten().tolist() == [1, 1, 1]  # its mean and std are all 0.5


def test_auto_takes_the_users_rate_and_not_a_presets(cli):
    for more, lr in (("", 0.001), ("--model.lr 0.1", 0.1)):
        config = yaml.safe_load(cli(f"fit --config regression --model.epsilon auto {more} --print_config").out)
        assert config["model"]["init_args"]["lr"] == lr
