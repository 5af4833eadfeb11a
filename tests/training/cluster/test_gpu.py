"""What a first GPU job does. Each test also runs on the CPU, so that the test itself is known to work."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import cross_learning
from cross_learning.core.networks.built_in import alexnet
from cross_learning.training.optimization import OPTIMIZERS
from tests.helpers import (
    IMAGES,
    assert_same_state,
    datamodule,
    flat,
    noisy_network,
    plain,
    read_rows,
    saved_state,
    site_frame,
    tensors,
    trainer,
)
from tests.training.cluster.processes import finish, started
from tests.training.cluster.scenarios import new_model, stoppable_fit, uneven_data


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    yield request.param
    torch.use_deterministic_algorithms(False)


def on(device, precision):
    if (device, precision) == ("cpu", "16-mixed"):  # which Lightning would turn into bf16
        return {"plugins": [MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu"))]}
    return {"accelerator": device, "precision": precision}


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize(("optimizer", "held"), [("momentum", "copies"), ("adamw", "stacked"), ("adamw", "adapters")])
def test_reduced_precision_learns_as_much(device, precision, optimizer, held):
    losses = []
    for options in ({}, on(device, precision)):
        torch.manual_seed(0)
        model = cross_learning.FunctionalCrossLearning(0.5, optimizer=optimizer, lr=0.01, task_networks=held)
        (fit := trainer(6, **options)).fit(model, datamodule(tensors((100, 100, 100)), batch_size=50))
        losses.append(float(fit.callback_metrics["train/loss"]))
    assert losses[1] == pytest.approx(losses[0], abs=0.1) and losses[0] < 0.8 * np.log(3)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fp16_survives_a_first_step_that_the_default_scale_skips(device, optimizer):
    large, weights = {name: (10 * inputs, targets) for name, (inputs, targets) in tensors().items()}, []
    for steps in (1, 12):
        torch.manual_seed(0)
        model, data = cross_learning.Agnostic(**plain(optimizer=optimizer, lr=0.01)), datamodule(large)
        model.build_for(data)
        first = flat(model)
        trainer(steps, deterministic=True, **on(device, "16-mixed")).fit(model, data)  # fills empty memory with NaN
        weights.append(flat(model))
    assert torch.equal(weights[0], first) and weights[1].isfinite().all() and not torch.equal(weights[1], first)


@pytest.mark.parametrize(
    ("name", "precision"), [("functional", "16-mixed"), ("parametric", "32-true"), ("inner_adapters", "bf16-mixed")]
)
def test_a_stopped_run_ends_alike(device, name, precision):
    states = {}
    for folder, stop in (("whole", None), ("stopped", (1, 1)), ("stopped", None)):
        model = new_model(name, network=noisy_network)
        status = stoppable_fit(model, uneven_data(), folder, stop, deterministic=True, **on(device, precision))
        assert status == (128 + signal.SIGTERM if stop else 0)
        states[folder] = model.state_dict()
    assert_same_state(*states.values())


def test_a_run_goes_on_where_the_optimizer_becomes_fused(device):
    stoppable_fit(new_model("functional"), uneven_data(), "run", (1, 1), **on(device, "16-mixed"))
    assert stoppable_fit(model := new_model("functional"), uneven_data(), "run", accelerator=device) == 0
    assert model.trainer.optimizers[0].param_groups[0]["fused"] and model.position == (3, 0)


@pytest.mark.slow
def test_alexnet_has_a_deterministic_gradient(device):
    """It is that of torch's adaptive pooling, which CUDA refuses to compute in this mode."""

    def gradient(network, device):
        network.to(device).zero_grad()
        network(images.to(device)).square().sum().backward()
        return network.features[0].weight.grad.cpu().clone()

    network, images = alexnet([3, 160, 160], 2, dropout=0, he_init=True), torch.rand(2, 3, 160, 160)
    torch.use_deterministic_algorithms(True)
    first, second = gradient(network, device), gradient(network, device)
    network.avgpool = torch.nn.AdaptiveAvgPool2d(6)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, gradient(network, "cpu"), rtol=0, atol=0.02 * first.abs().max().item())  # TF32


@pytest.mark.slow
def test_two_devices_with_a_domain_each_give_the_answer_of_one(device, tree, cli):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    fit = f"fit {IMAGES} --model.network small_cnn --trainer.accelerator {device} --trainer.precision 64-true"
    fit += " --model.optimizer momentum --model.epsilon 1e-6 --model.warm_start 0"
    with started(
        (f"-m cross_learning {fit} --name two --trainer.devices 2 --trainer.strategy domain_parallel", {})
    ) as job:
        assert "Warning" not in finish(job)
    cli(f"{fit} --name one")
    assert_same_state(*(saved_state(f"runs/{name}/checkpoints/last.ckpt") for name in ("one", "two")), tolerance=1e-8)


@pytest.mark.slow
def test_a_table_is_fitted_predicted_and_exported(device, cli):
    frame = site_frame()[["site", "size", "price"]]
    frame.to_csv("sites.csv", index=False)
    data, last = "--data.root sites.csv --data.domain site --data.target price", "runs/run/checkpoints/last.ckpt"
    assert f"Devices: {device}" in cli(f"fit {data} --name run --trainer.max_epochs 3").out
    cli(f"predict --ckpt_path {last} --inputs sites.csv --output predictions.csv")
    assert "pass an open file" in cli(f"export --ckpt_path {last} --domain north --output north.pt").out
    with Path("north.pt").open("rb") as file:
        exported = torch.export.load(file).module()
    north = (frame["site"] == "north").to_numpy()
    served = exported(torch.tensor(frame[["size"]].to_numpy()[north], dtype=torch.float32))
    predicted = np.array([float(row["label"]) for row in read_rows()])[north]
    np.testing.assert_allclose(served[:, 0], predicted, rtol=1e-3)
