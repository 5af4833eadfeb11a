"""Reduced precision, and devices."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch.utils._python_dispatch import TorchDispatchMode

from cross_learning import Agnostic, FunctionalCrossLearning, ParametricCrossLearning, UsageError
from datamodules import DomainFolderDataModule
from tests.helpers import ALGORITHM_1, datamodule, flat, plain, tensors, trainer


def fp16():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))]}


def fit(kind, epochs, trainer_options, **options):
    torch.manual_seed(0)
    model = kind(**plain(**options))
    trainer(epochs, **trainer_options).fit(model, datamodule(tensors((200, 100, 9)), batch_size=16))
    return model


@pytest.mark.parametrize("evaluation", ["running", "exact"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16"])
def test_mixed_precision_keeps_the_multipliers(precision, evaluation):
    options = {"epsilon": 0.01, "constraint_evaluation": evaluation, "lr": 0.03, "dual_lr": 1, **ALGORITHM_1}
    reduced = fit(FunctionalCrossLearning, 4, fp16() if precision == "fp16" else {"precision": precision}, **options)
    full = fit(FunctionalCrossLearning, 4, {}, **options)
    assert full.multipliers.min() > 0.05 and not np.array_equal(reduced.multipliers, full.multipliers)
    np.testing.assert_allclose(reduced.multipliers, full.multipliers, rtol=0.02)


def test_small_dual_steps_reach_a_large_multiplier_in_pure_bf16():
    model = FunctionalCrossLearning(**plain(epsilon=0.02, lr=1e-30, dual_lr=1))
    model.build((data := datamodule(tensors())).spec)
    model.multipliers[:] = 10
    trainer(precision="bf16-true").fit(model, data)
    assert model.state_dict()["_extra_state"].tolist() == pytest.approx([9.98] * 3, abs=1e-9)


def test_clipping_sees_unscaled_gradients_under_fp16():
    torch.testing.assert_close(
        *(flat(fit(Agnostic, 1, options, clip=0.5)) for options in (fp16(), {})), atol=2e-3, rtol=0
    )


def test_the_projection_holds_under_mixed_precision():
    model = fit(ParametricCrossLearning, 1, {"precision": "bf16-mixed"}, epsilon=0.05)
    assert model.measure_distances(None).max() == pytest.approx(0.05, rel=1e-4)


class ReadsOfValues(TorchDispatchMode, Callback):
    """Counts the operations that would wait for an accelerator, in all steps but an epoch's last."""

    found = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.found += any(name in str(func) for name in ("_local_scalar_dense", "nonzero", "unique", "masked_select"))
        return func(*args, **kwargs or {})

    def on_train_batch_start(self, trainer, module, batch, index):
        if index + 1 < trainer.num_training_batches:
            self.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index + 1 < trainer.num_training_batches:
            self.__exit__(None, None, None)


def test_a_step_reads_no_value_back():
    reads = ReadsOfValues()
    fit(FunctionalCrossLearning, 2, {"callbacks": [reads], "enable_checkpointing": False}, clip=1.0)
    assert reads.found == 0
    with reads:
        torch.ones(1).item()
    assert reads.found == 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("kind", [FunctionalCrossLearning, ParametricCrossLearning])
def test_a_gpu_agrees_with_the_cpu(kind, precision):
    cpu, gpu = (
        fit(kind, 3, options, epsilon=0.02) for options in ({}, {"accelerator": "cuda", "precision": precision})
    )
    torch.testing.assert_close(flat(gpu), flat(cpu), atol=1e-4 if precision == "32-true" else 0.05, rtol=0)


@pytest.mark.gpu
def test_streamed_and_resident_images_train_alike_on_a_gpu(tree, monkeypatch):
    results = []
    for room in (0, 1e9):
        monkeypatch.setattr("datamodules.loaders.room_on", lambda device, room=room: room)
        torch.manual_seed(0)
        model = FunctionalCrossLearning(network="mlp")
        trainer(2, accelerator="cuda").fit(model, DomainFolderDataModule(tree, image_size=8, augment=True))
        results.append(flat(model))
    torch.testing.assert_close(*results)


def test_pure_bf16_is_refused_for_raw_numbers():
    with pytest.raises(UsageError, match="bf16-mixed"):
        trainer(precision="bf16-true").fit(Agnostic(), datamodule(tensors(classes=0)))
