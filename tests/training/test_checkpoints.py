import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cross_learning
from cross_learning import FunctionalCrossLearning, UsageError
from cross_learning.core.networks.built_in import mlp
from datamodules import DomainFolderDataModule
from tests.helpers import IMAGES, QUICK, assert_same_state, datamodule, flat, image_tree, tensors, trainer, write_table

FIXTURES = Path(__file__).parents[1] / "fixtures"


def saved_from_python(model, data):
    (fit := trainer(2)).fit(model, data)
    fit.save_checkpoint("model.ckpt")
    return torch.load("model.ckpt", weights_only=True)["cross_learning"]


def test_a_checkpoint_from_python_holds_builtins_and_serves_the_command(tree, cli):
    network, optimizer = functools.partial(mlp, hidden=(5,)), torch.optim.RMSprop
    model = FunctionalCrossLearning(
        network=network, optimizer=optimizer, epsilon=np.float64(0.01), lr=np.float32(0.5) / 512
    )
    entry = saved_from_python(model, DomainFolderDataModule(Path("images"), image_size=8))
    assert entry["format"] == 2 and entry["spec"]["classes"] == ["blue_bird", "cat", "dog"]
    for loaded in (cross_learning.load("model.ckpt"), FunctionalCrossLearning.load_from_checkpoint("model.ckpt")):
        assert_same_state(loaded.state_dict(), model.state_dict())
    assert "photo" in cli("test --ckpt_path model.ckpt").out


def test_what_has_no_import_path_is_asked_for_by_name(refused):
    network = lambda shape, outputs: torch.nn.Linear(shape[0], outputs)  # noqa: E731
    saved_from_python(model := FunctionalCrossLearning(network=network), datamodule(tensors()))
    with pytest.raises(UsageError, match=r"network=\.\.\."):
        cross_learning.load("model.ckpt")
    assert_same_state(cross_learning.load("model.ckpt", network=network).state_dict(), model.state_dict())
    trainer().fit(FunctionalCrossLearning(network=network, start_from="model.ckpt"), datamodule(tensors()))
    assert "--data" in refused("test --ckpt_path model.ckpt")


def test_truncated_foreign_and_newer_files_are_refused(refused):
    whole = (FIXTURES / "format_1.ckpt").read_bytes()
    Path("cut.ckpt").write_bytes(whole[: len(whole) // 2])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save({"cross_learning": {"format": 99}}, "newer.ckpt")
    for name, message in (
        ("cut", "truncated"),
        ("foreign", "not written by"),
        ("newer", "Upgrade"),
        ("none", "no checkpoint"),
    ):
        assert message in refused(f"test --ckpt_path {name}.ckpt")


def test_a_checkpoint_of_format_1_still_scores_and_resumes(cli):
    """The fixture and its scores are never regenerated: every release must open them."""
    shutil.copy(FIXTURES / "format_1.ckpt", "old.ckpt")
    cli("test --ckpt_path old.ckpt")
    expected = json.loads((FIXTURES / "format_1_metrics.json").read_text())
    assert {name: json.loads(Path("metrics.json").read_text())[name] for name in expected} == pytest.approx(
        expected, rel=1e-3
    )
    cli("fit --ckpt_path old.ckpt")
    assert cross_learning.load("runs/version_0/checkpoints/last.ckpt").position == (4, 0)


def test_a_saved_config_of_format_1_still_trains(cli):
    cli(f"fit --config {FIXTURES / 'format_1_config.yaml'}")
    assert cross_learning.load("runs/version_0/checkpoints/last.ckpt").position == (3, 2)


def test_a_ranking_checkpoint_of_format_1_still_scores(cli):
    for name in ("format_1_ranking.ckpt", "ratings.csv"):
        shutil.copy(FIXTURES / name, name)
    cli("test --ckpt_path format_1_ranking.ckpt")
    assert json.loads(Path("metrics.json").read_text())["test/pairwise_loss"] == pytest.approx(0.24256, abs=1e-5)


def test_a_sweep_of_format_1_still_reports(cli):
    shutil.copytree(FIXTURES / "sweep_format_1", "old")
    assert "Recommended" in cli("sweep --output old --report").out
    assert json.loads(Path("old/summary.json").read_text())["missing"] == []


def test_new_domains_start_from_the_central_network(tree, cli, refused):
    cli(f"fit {IMAGES} --model.epsilon 0.3 --name old")
    image_tree(tree, ["drawing"])
    old_path = "runs/old/checkpoints/last.ckpt"
    cli(f"fit {IMAGES} --name new --model.start_from {old_path} --model.lr 1e-30")
    old, new = cross_learning.load(old_path), cross_learning.load("runs/new/checkpoints/last.ckpt")
    for domain, source in (("art", "art"), ("photo", "photo"), ("drawing", None)):
        assert torch.equal(flat(new.network_for(domain)), flat(old.network_for(source)))
    assert "another network" in refused(f"fit {IMAGES} --model.network linear --model.start_from {old_path}")
    assert "was trained on" in refused(f"fit {IMAGES} --model.start_from {old_path} --data.split_seed 1")
    assert "input_shape" in refused(f"fit {IMAGES} --model.start_from {old_path} --data.image_size 9")
    Path(old_path).unlink()
    assert "drawing" in cli("test --ckpt_path last --name new").out


def test_a_table_saved_again_with_other_digits_is_not_scored_unless_vouched_for(cli, refused):
    text = write_table(Path("t.csv")).read_text(encoding="utf-8")
    cli(f"fit {QUICK} --data.root t.csv --data.domain site --data.target grade")
    Path("t.csv").write_text(re.sub(r"(\.\d+)", r"\g<1>01", text), encoding="utf-8")
    assert "--new_data" in refused("test --ckpt_path last")
    assert "north" in cli("test --ckpt_path last --new_data").out


def test_datasets_that_were_trained_on_are_known_by_their_contents():
    domains, model = tensors((40, 40)), FunctionalCrossLearning()
    trainer().fit(model, datamodule(domains, test_fraction=0.2))
    reversed_order = datamodule({name: (x.flip(0), y.flip(0)) for name, (x, y) in domains.items()}, test_fraction=0.2)
    with pytest.raises(UsageError, match="were trained on"):
        trainer().test(model, reversed_order)
    trainer().fit(model, reversed_order)
    with pytest.raises(UsageError, match="were trained on"):
        trainer().test(model, reversed_order)


@pytest.mark.slow
def test_a_wheel_runs_a_preset_and_imports_beside_another_datamodules(tmp_path):
    project, clutter = (
        Path(__file__).parents[2],
        shutil.ignore_patterns(".*", "tests", "build", "runs", "*.egg-info"),
    )
    shutil.copytree(project, "source", ignore=clutter)
    install = "-m pip install -q --no-deps --no-index --no-build-isolation --target site ./source"
    subprocess.run([sys.executable, *install.split()], check=True)
    Path("mine/datamodules").mkdir(parents=True)
    Path("mine/datamodules/__init__.py").touch()

    def run(folder, *args):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run([sys.executable, *args], cwd=folder, env=environment, capture_output=True, text=True)

    assert (
        "Checkpoint:" in run("mine", "../site/bin/cross-learning", "fit", "--config", "digits", *QUICK.split()).stdout
    )
    hidden = run("mine", "-c", "import cross_learning.cli as cli; print(cli.__file__); cli.main(['fit'])")
    assert hidden.stdout.startswith(str(tmp_path / "site")) and "Another package named datamodules" in hidden.stderr
