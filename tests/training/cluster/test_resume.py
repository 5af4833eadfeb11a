"""Stopping and continuing in one process."""

import errno
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

import cross_learning
from cross_learning.cli import runs
from cross_learning.training.callbacks import requeueing
from datamodules import DomainDataModule
from tests.helpers import IMAGES, assert_same_state, noisy_network, picture, saved_state, tensors, trainer
from tests.training.cluster.scenarios import MODELS, new_model, noisy, stoppable_fit, uneven_data

FIT = f"fit {IMAGES} --data.batch_size 8 --model.epsilon 0.001 --name a"
LAST = "runs/a/checkpoints/last.ckpt"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_run_stopped_within_and_between_epochs_ends_bit_identical(tree, name):
    resumed, statuses = noisy(name, 1, "resumed", [(0, 0), (0, 5), (1, 3), (2, 2)])
    assert statuses == [143] * 4 + [0]
    assert_same_state(resumed, noisy(name, 1, "whole", [])[0])
    assert_same_state(*(saved_state(f"{run}/checkpoints/best.ckpt") for run in ("resumed", "whole")))


class Jittered(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + torch.randn(()) + random.random(), target


@pytest.mark.slow
def test_a_users_random_transforms_resume_exactly_with_any_number_of_workers():
    models = []
    for folder, stop, workers in (("whole", None, 0), ("resumed", (1, 1), 2), ("resumed", None, 1)):
        data = DomainDataModule(
            {name: Jittered(*pair) for name, pair in tensors().items()}, batch_size=6, num_workers=workers
        )
        models.append(new_model("exact"))
        stoppable_fit(models[-1], data, folder, stop)
    assert_same_state(models[0].state_dict(), models[2].state_dict())


def test_every_checkpoint_of_lightnings_own_callback_resumes_exactly():
    savers = [ModelCheckpoint("steps", every_n_train_steps=4, save_top_k=-1), ModelCheckpoint("epochs", save_top_k=-1)]
    trainer(3, callbacks=savers).fit(whole := new_model("exact", network=noisy_network), uneven_data())
    paths = list(Path().glob("*/*.ckpt"))
    assert len(paths) == 7
    for path in paths:
        trainer(3).fit(resumed := new_model("exact", network=noisy_network), uneven_data(), ckpt_path=path)
        assert_same_state(resumed.state_dict(), whole.state_dict())


def test_a_job_script_starts_continues_and_then_does_nothing(tree, cli, refused):
    cli(f"{FIT} --ckpt_path last --trainer.max_steps 8")
    assert cross_learning.load(LAST).position == (1, 2)
    assert "resumed from" in cli(f"{FIT} --ckpt_path last").out
    finished = Path(LAST).read_bytes()
    assert "finished" in cli(f"{FIT} --ckpt_path last").out
    assert "--ckpt_path last" in refused(FIT)
    assert Path(LAST).read_bytes() == finished
    cli(f"{FIT} --name b")
    assert_same_state(saved_state(LAST), saved_state("runs/b/checkpoints/last.ckpt"))
    assert "Say which with --name" in refused("fit --ckpt_path last")


def test_typed_options_win_and_are_printed(tree, cli):
    cli(f"{FIT} --trainer.max_steps 8")
    typed = (
        "--model.epsilon 0.5 --model.lr 0.25 --model.scheduler constant --model.optimizer momentum --data.batch_size 30"
    )
    out = cli(f"fit --ckpt_path {LAST} {typed} --trainer.max_epochs 3").out
    assert "model.epsilon: 0.001 -> 0.5" in out and "trainer.max_epochs: 2 -> 3" in out
    checkpoint = torch.load(LAST, weights_only=True)
    assert [epoch["epsilon"] for epoch in checkpoint["cross_learning"]["history"]] == [0.001, 0.5, 0.5]
    assert {(g["lr"], g["momentum"]) for g in checkpoint["optimizer_states"][0]["param_groups"]} == {(0.25, 0.9)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--model.network linear", "network is mlp"),
        ("--model Agnostic", "method cannot change"),
        ("--model.epsilon 0", "epsilon moved"),
        ("--data.split_seed 1", "cannot change its split"),
        ("--seed_everything 1", "seed is 0"),
        ("--data.image_size 9", "input_shape"),
    ],
)
def test_a_changed_network_method_or_split_is_refused(tree, cli, refused, change, message):
    cli(FIT)
    assert message in refused(f"fit --ckpt_path {LAST} --trainer.max_epochs 3 {change}")


def test_reloading_the_loaders_skips_nothing_after_a_resume():
    for folder, stop in (("whole", None), ("resumed", (0, 2)), ("resumed", None)):
        stoppable_fit(new_model("exact"), uneven_data(), folder, stop, reload_dataloaders_every_n_epochs=1)
    assert_same_state(*(saved_state(f"{run}/checkpoints/last.ckpt") for run in ("whole", "resumed")))


def test_max_time_counts_for_each_job_and_a_second_job_is_kept_out(tree, cli, refused, monkeypatch):
    cli(f"{FIT} --trainer.max_time 01:00:00:00")
    assert "Timer" not in torch.load(LAST, weights_only=True)["callbacks"]
    monkeypatch.setattr(runs, "_LOCK_SECONDS", 0)
    with runs.exclusive(Path("runs/a")), ThreadPoolExecutor() as other_job:
        line = other_job.submit(refused, f"{FIT} --ckpt_path last --trainer.max_epochs 3").result()
    assert "Another job" in line


def test_a_signal_after_the_last_check_is_passed_on():
    class Late(Callback):
        def on_train_end(self, trainer, module):
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(SystemExit) as stop, requeueing():
        trainer(callbacks=[Late(), cross_learning.RunCheckpoints()]).fit(new_model("consensus"), uneven_data())
    assert stop.value.code == 128 + signal.SIGUSR1


def test_a_full_disk_leaves_the_previous_checkpoint(tree, cli, monkeypatch):
    cli(FIT)
    before = Path(LAST).read_bytes()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in cli(f"fit --ckpt_path {LAST} --trainer.max_epochs 3", status=1).err
    assert Path(LAST).read_bytes() == before
    assert sorted(path.name for path in Path(LAST).parent.iterdir()) == ["best.ckpt", "last.ckpt"]


def test_moved_data_is_scored_and_changed_data_is_refused(tree, cli, refused):
    cli(FIT)
    scores = cli(f"test --ckpt_path {LAST}").out
    shutil.move(tree, "moved")
    assert "is not a folder" in refused(f"test --ckpt_path {LAST}")
    assert cli(f"test --ckpt_path {LAST} --data.root moved").out.endswith(scores)
    assert "were trained on" in refused(f"test --ckpt_path {LAST} --data.root moved --data.split_seed 1")
    for path in list(Path("moved").rglob("*.png")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    assert "were trained on" in refused(f"test --ckpt_path {LAST} --data.root moved")
    Path("moved/art/fish").mkdir()
    picture("fish").save("moved/art/fish/0.png")
    assert "'fish'" in refused(f"test --ckpt_path {LAST} --data.root moved")
