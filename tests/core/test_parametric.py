import copy

import cvxpy as cp
import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from cross_learning import ParametricCrossLearning
from cross_learning.core.methods import projection
from tests.helpers import datamodule, flat, noisy_network, plain, tensors, trainer


def nearest_feasible(tasks, centre, epsilon):
    x, g = cp.Variable(tasks.shape), cp.Variable(len(centre))
    balls = [cp.norm(x[t] - g) <= bound for t, bound in enumerate(epsilon) if np.isfinite(bound)]
    cp.Problem(cp.Minimize(cp.sum_squares(x - tasks) + cp.sum_squares(g - centre)), balls).solve(cp.CLARABEL)
    return np.r_[x.value.ravel(), g.value]


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_the_projection_agrees_with_cvxpy(seed, checked, monkeypatch):
    if not checked:  # as on an accelerator
        monkeypatch.setattr(projection, "_TOLERANCE", -1)
        monkeypatch.setattr(projection, "_ITERATIONS", projection._ITERATIONS_UNCHECKED)
    rng = np.random.default_rng(seed)
    count, size = rng.integers(1, 12), rng.integers(2, 9)
    tasks, centre = rng.normal(size=(count, size)) + rng.normal(size=size), rng.normal(size=size)
    epsilon = rng.choice([0.01, 0.5, 2, 4, np.inf], count)
    moves, shift = projection.project(torch.tensor(tasks - centre), torch.tensor(epsilon))
    found = np.r_[(tasks + moves.numpy()).ravel(), centre + shift.numpy()]
    np.testing.assert_allclose(found, nearest_feasible(tasks, centre, epsilon), atol=3e-4)


def test_a_feasible_point_does_not_move():
    for offsets in (torch.zeros(3, 5), torch.randn(3, 5)):
        moves, shift = projection.project(offsets, torch.full((3,), 9.0, dtype=torch.float64))
        assert not moves.any() and not shift.any()


def small_convolution(input_shape, num_outputs):
    return torch.nn.Sequential(torch.nn.Conv2d(2, num_outputs, 2), torch.nn.Flatten())


def test_training_is_a_gradient_step_and_then_the_projection():
    domains = {name: (x.view(-1, 2, 2, 2), y) for name, (x, y) in tensors(features=8).items()}
    model = ParametricCrossLearning(**plain(epsilon=0.01, network=small_convolution))
    model.build((data := datamodule(domains)).spec)
    start, stepped = copy.deepcopy(model.central), []
    for x, y in domains.values():
        gradients = torch.autograd.grad(cross_entropy(start(x), y), list(start.parameters()))
        stepped.append(flat(start) - 0.1 * torch.cat([gradient.flatten() for gradient in gradients]))
    trainer().fit(model, data)
    expected = nearest_feasible(np.stack(stepped), flat(start).numpy(), [0.01] * 3)
    np.testing.assert_allclose(flat(model.tasks, model.central), expected, atol=2e-5)


def test_the_central_network_gets_the_pooled_statistics():
    domains = {name: (x + 3 * t, y) for t, (name, (x, y)) in enumerate(tensors().items())}
    model = ParametricCrossLearning(**plain(epsilon=0.05, network=noisy_network))
    trainer(3).fit(model, datamodule(domains))
    hidden = model.central[:2](torch.cat([x for x, _ in domains.values()]))
    torch.testing.assert_close(model.central[2].running_mean, hidden.mean(0))
    torch.testing.assert_close(model.central[2].running_var, hidden.var(0))
