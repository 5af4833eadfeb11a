"""The estimate of memory, its refusals, and checkpoints that cost no more memory or disk than they must."""

import contextlib
import errno
import io
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import cross_learning
from cross_learning import CrossLearning, UsageError
from cross_learning.core.assembly import Assembly
from cross_learning.core.sites.layer import without_sums
from cross_learning.core.task_networks.copies import Copies
from cross_learning.training import checkpoints, footprint
from cross_learning.training.callbacks import save_checkpoint
from tests.helpers import IMAGES, assert_same_state, datamodule, image_tree, saved_state, tensors, trainer

WIDE = {"class_path": "mlp", "init_args": {"hidden": [64, 64]}}
AMSGRAD = {"class_path": "torch.optim.Adam", "init_args": {"amsgrad": True}}
LAST = "runs/a/checkpoints/last.ckpt"


class Weigh(Callback):
    """Adds up the tensors that training really holds."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        states = [x for state in optimizer.state.values() for x in state.values()]
        gradients = [p.grad for p in module.parameters() if p.grad is not None]
        self.bytes = sum(x.nbytes for x in (*module.parameters(), *module.buffers(), *gradients, *states))


def with_room(monkeypatch, room):
    monkeypatch.setattr(footprint, "free_memory", lambda device: room)
    monkeypatch.setattr(footprint, "release_unused_memory", lambda: None)


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({}, "32-true"),
        ({"optimizer": "sgd", "method": "agnostic"}, "64-true"),
        ({"optimizer": AMSGRAD, "task_networks": "stacked"}, "32-true"),
        ({"optimizer": "momentum", "task_networks": "adapters"}, "32-true"),
        ({"method": "shared_trunk"}, "32-true"),
    ],
)
def test_the_estimate_is_what_training_holds_and_is_the_threshold(options, precision, monkeypatch):
    def fit():
        run = trainer(4, callbacks=[weigh], enable_checkpointing=False, precision=precision)
        run.fit(model := CrossLearning(network=WIDE, **options), datamodule(tensors()))
        return model, footprint.Plan.of(run, model.optimization)

    weigh = Weigh()
    model, plan = fit()
    assert sum(footprint.of_built(model, model.method).in_bytes(plan)) == pytest.approx(weigh.bytes, rel=0.01)
    with_room(monkeypatch, weigh.bytes)
    fit()
    with_room(monkeypatch, weigh.bytes // 2)
    with pytest.raises(UsageError, match=r"Training needs .* smaller `network`"):
        fit()


def test_copies_are_refused_before_any_is_made_and_the_remedy_fits(tree, cli, refused, monkeypatch):
    with_room(monkeypatch, 600_000)
    with monkeypatch.context() as patch:
        patch.setattr(Copies, "__init__", None)
        line = refused(f"fit {IMAGES} --model.epsilon 0.3")
    assert "needs 1.2 MB" in line and "--model.task_networks adapters" in line and "--model.backbone" in line
    assert not Path("runs").exists()
    cli(f"fit {IMAGES} --model.task_networks adapters")
    monkeypatch.setenv("CROSS_LEARNING_IGNORE_MEMORY", "1")
    cli(f"fit {IMAGES} --model.epsilon 0.3")


def test_an_accelerator_holds_the_training_and_the_host_only_the_weights(monkeypatch):
    model, spec = CrossLearning(network=WIDE), datamodule(tensors()).spec
    model.build(spec)
    weights = sum(p.nbytes for p in model.parameters())
    plan = footprint.Plan(torch.device("cuda", 1), 4, 2, ranks=1, ranks_on_device=1)

    def check(host, gpu, plan=plan):
        monkeypatch.setattr(footprint, "free_memory", lambda device: weights * (gpu if device.index else host))
        footprint.check_copies(Assembly(model.central, None, None), model.spec, model.method, None, plan)

    monkeypatch.setattr(footprint, "release_unused_memory", lambda: None)
    check(host=1, gpu=4.1)
    with pytest.raises(UsageError, match="cuda:1 has"):
        check(host=9, gpu=3.9)
    with pytest.raises(UsageError, match="cuda:1 has"):
        check(host=9, gpu=4.9, plan=replace(plan, ranks=2))
    with pytest.raises(UsageError, match=r"3 copies .* this machine or job has"):
        check(host=0.7, gpu=9)


def test_saving_holds_no_second_copy():
    wide = {"class_path": "mlp", "init_args": {"hidden": [512, 512]}}
    (run := trainer()).fit(CrossLearning("agnostic", network=wide), datamodule(tensors()))
    tracemalloc.start()
    save_checkpoint(run, best := Path("best.ckpt"), last := Path("last.ckpt"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < last.stat().st_size / 4
    assert_same_state(saved_state(best), saved_state(last))


def test_a_write_that_fails_midway_is_reported_as_the_disks_error(monkeypatch):
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 2000:
                raise OSError(errno.ENOSPC, "No space left")
            return super().write(data)

    monkeypatch.setattr(checkpoints, "replacing", lambda path, shared: contextlib.nullcontext(Small()))
    with pytest.raises(OSError, match="No space left"):
        checkpoints.write_checkpoint({"weights": torch.ones(5000)}, Path("x.ckpt"))


@pytest.mark.slow
def test_a_checkpoint_without_its_optimizer_does_all_but_resume(tree, cli, refused):
    cli(f"fit {IMAGES} --name a")
    with zipfile.ZipFile(LAST) as plain, zipfile.ZipFile("packed.ckpt", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    cli("strip --ckpt_path packed.ckpt --output small.ckpt")
    assert Path("small.ckpt").stat().st_size < 0.4 * Path(LAST).stat().st_size
    assert_same_state(cross_learning.load("small.ckpt").state_dict(), without_sums(saved_state(LAST)))
    assert cli("test --ckpt_path small.ckpt").out.split("Checkpoint")[0] in cli(f"test --ckpt_path {LAST}").out
    cli("predict --ckpt_path small.ckpt --inputs images/art --domain art")
    image_tree(Path("new"), ("sketch",), count=2)
    cli("adapt --ckpt_path small.ckpt --data.root new --epochs 1")
    cli(f"fit {IMAGES} --model.start_from small.ckpt")
    assert "no optimizer" in refused("fit --ckpt_path small.ckpt --trainer.max_epochs 3")
    cli(f"strip --ckpt_path {LAST} --output {LAST}")
    assert "finished; it has no optimizer" in cli("fit --ckpt_path last --name a").out


def test_lightnings_weights_only_checkpoint_loads_and_does_not_resume():
    (run := trainer()).fit(model := CrossLearning(), datamodule(tensors()))
    run.save_checkpoint("small.ckpt", weights_only=True)
    assert_same_state(cross_learning.load("small.ckpt").state_dict(), model.state_dict())
    with pytest.raises(UsageError, match="cannot be resumed"):
        trainer(2).fit(CrossLearning(), datamodule(tensors()), ckpt_path="small.ckpt")
