"""The algorithm against arithmetic by hand, Cooper, cvxpy, and plain training."""

import copy
import math

import cooper
import cvxpy as cp
import numpy as np
import pytest
import torch
from scipy import spatial, special
from torch import nn
from torch.nn.functional import cross_entropy

from cross_learning import Agnostic, Consensus, FineTuning, FunctionalCrossLearning, ParametricCrossLearning
from cross_learning.core.distances import DISTANCES
from tests.helpers import ALGORITHM_1, datamodule, flat, plain, tensors, trainer

DOUBLE = {"precision": "64-true"}


def built(model, data):
    model.build(data.spec)
    return model.double()


def through_origin(input_shape, num_outputs):
    return nn.Linear(1, 1, bias=False)


def test_a_step_by_hand():
    """f(x) = w x on the points (1, 1) and (-1, -1); w = 3, g = 1, lambda = 1/2, and the squared distance."""
    points = torch.tensor([1.0, -1.0])
    data = datamodule({"a": (points[:, None], points)})
    options = plain(network=through_origin, epsilon=1, dual_lr=2, constraint_evaluation="exact")
    model = built(FunctionalCrossLearning(**options, **ALGORITHM_1), data)
    task, central = model.tasks.network(0), model.central
    nn.init.constant_(task.weight, 3)
    nn.init.constant_(central.weight, 1)
    model.multipliers[:] = 0.5
    trainer(**DOUBLE).fit(model, data)
    assert task.weight.item() == pytest.approx(2.4)  # 3 - 0.1 * (2 * (3 - 1) + 0.5 * 2 * (3 - 1))
    assert central.weight.item() == pytest.approx(1.2)  # 1 - 0.1 * 0.5 * 2 * (1 - 3)
    assert model.multipliers[0] == pytest.approx(1.38)  # 0.5 + 2 * ((2.4 - 1.2)**2 - 1)


def test_distances_agree_with_scipy():
    a, b = torch.randn(2, 5, 4, dtype=torch.float64)
    p, q = special.softmax(a.numpy(), 1), special.softmax(b.numpy(), 1)
    expected = {
        "l1": map(spatial.distance.cityblock, p, q),
        "l2": map(spatial.distance.euclidean, p, q),
        "l2_squared": map(spatial.distance.sqeuclidean, p, q),
        "kl": (special.rel_entr(p, q) + special.rel_entr(q, p)).sum(1) / 2,
        "logits": np.log(p / q).var(1),
        "squared": map(spatial.distance.sqeuclidean, a.numpy() / 2, b.numpy() / 2),
        "absolute": map(spatial.distance.cityblock, a.numpy() / 4, b.numpy() / 4),
    }
    for name, distance in DISTANCES.items():
        np.testing.assert_allclose(distance(a, b), list(expected[name]))


class CooperProblem(cooper.ConstrainedMinimizationProblem):
    def __init__(self, networks, domains, epsilon):
        super().__init__()
        (*self.tasks, self.central), self.domains, self.epsilon = networks, domains, epsilon
        self.multiplier = cooper.multipliers.DenseMultiplier(num_constraints=len(domains), dtype=torch.float64)
        self.closeness = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=self.multiplier)

    def compute_cmp_state(self):
        pairs = [
            (task(x.double()), self.central(x.double()), y)
            for task, (x, y) in zip(self.tasks, self.domains, strict=True)
        ]
        distances = torch.stack([(f.softmax(1) - g.softmax(1)).abs().sum(1).mean() for f, g, _ in pairs])
        state = cooper.ConstraintState(violation=distances - self.epsilon)
        return cooper.CMPState(
            sum(cross_entropy(f, y) for f, _, y in pairs), observed_constraints={self.closeness: state}
        )


@pytest.mark.parametrize(
    ("evaluation", "scheme"),
    [("exact", cooper.optim.AlternatingPrimalDualOptimizer), ("running", cooper.optim.SimultaneousOptimizer)],
)
def test_weights_and_multipliers_follow_cooper(evaluation, scheme):
    domains, epsilon = tensors((16, 8, 4)), [0.05, 0.1, 1.9]
    data = datamodule(domains)
    options = plain(network="mlp", epsilon=epsilon, distance="l1", dual_lr=0.7, constraint_evaluation=evaluation)
    model = built(FunctionalCrossLearning(**options, **ALGORITHM_1), data)
    networks = nn.ModuleList(copy.deepcopy(model.central) for _ in range(4))
    problem = CooperProblem(networks, list(domains.values()), torch.tensor(epsilon, dtype=torch.float64))
    optimizer = scheme(
        problem,
        torch.optim.SGD(networks.parameters(), 0.1),
        torch.optim.SGD(problem.dual_parameters(), 0.7, maximize=True),
    )
    trainer(25, **DOUBLE).fit(model, data)
    for epoch in model.history:
        optimizer.roll()
        assert [epoch[f"multiplier/{name}"] for name in domains] == pytest.approx(problem.multiplier.weight.tolist())
    assert model.multipliers[:2].min() > 0.1 and model.multipliers[2] == 0
    torch.testing.assert_close(flat(model.tasks, model.central), flat(networks))


@pytest.mark.parametrize("dual_lr", [1, None])
def test_convergence_to_the_primal_and_dual_optimum(dual_lr):
    domains, epsilon = tensors((32, 16, 8), classes=0, features=2, seed=1), [0.05, 0.08, 5.0]
    data = datamodule(domains)
    (mean,), (std,) = data.spec["target_mean"], data.spec["target_std"]
    weights = cp.Variable((4, 3))
    loss, constraints = 0, []
    for t, (x, y) in enumerate(domains.values()):
        x = np.c_[x, np.ones(len(x))]
        loss += cp.sum_squares(x @ weights[t] - (y.numpy() - mean) / std) / len(x)
        constraints.append(cp.sum_squares(x @ (weights[t] - weights[3])) / len(x) <= epsilon[t])
    cp.Problem(cp.Minimize(loss), constraints).solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    model = FunctionalCrossLearning(**plain(epsilon=epsilon, dual_lr=dual_lr, collapse_patience=0, **ALGORITHM_1))
    trainer(500, **DOUBLE).fit(model, data)
    duals = [constraint.dual_value.item() for constraint in constraints]
    assert min(duals[:2]) > 0.1
    np.testing.assert_allclose(model.multipliers, duals, atol=1e-3)
    np.testing.assert_allclose(flat(model.tasks, model.central), weights.value.ravel(), atol=1e-3)


def plain_training(network, loss, steps=6):
    network = copy.deepcopy(network)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(network).backward()
        optimizer.step()
    return network


def mean_loss(*parts):
    return lambda network: sum(cross_entropy(network(x.double()), y) for x, y in parts) / len(parts)


MOMENTUM = plain(network="mlp", optimizer="momentum", weight_decay=0.01)


@pytest.mark.parametrize("weighting", ["sample", "domain"])
@pytest.mark.parametrize("kind", [Consensus, FunctionalCrossLearning, ParametricCrossLearning])
def test_epsilon_zero_is_one_network_on_the_pooled_data(kind, weighting):
    domains = tensors()
    model = built(
        kind(weighting=weighting, **MOMENTUM, **{} if kind is Consensus else {"epsilon": 0}),
        data := datamodule(domains),
    )
    parts = domains.values() if weighting == "domain" else [map(torch.cat, zip(*domains.values(), strict=True))]
    expected = plain_training(model.central, mean_loss(*map(tuple, parts)))
    trainer(6, **DOUBLE).fit(model, data)
    assert model.tasks is None
    torch.testing.assert_close(flat(model.central), flat(expected))


@pytest.mark.parametrize("kind", [Agnostic, FunctionalCrossLearning, ParametricCrossLearning])
def test_epsilon_inf_is_a_network_per_domain(kind):
    domains = tensors()
    model = built(kind(**MOMENTUM, **{} if kind is Agnostic else {"epsilon": math.inf}), data := datamodule(domains))
    expected = [plain_training(model.tasks.network(0), mean_loss(part)) for part in domains.values()]
    trainer(6, **DOUBLE).fit(model, data)
    assert model.central is None
    torch.testing.assert_close(flat(model.tasks), flat(*expected))


def test_fine_tuning_is_consensus_and_then_each_domain_alone():
    domains = tensors()
    model = built(FineTuning(warm_start=0.4, **MOMENTUM), data := datamodule(domains))
    pooled = plain_training(model.central, mean_loss(*domains.values()), 4)
    trainer(10, **DOUBLE).fit(model, data)
    tuned = [plain_training(pooled, mean_loss(part), 6) for part in domains.values()]
    torch.testing.assert_close(flat(model.central, model.tasks), flat(pooled, *tuned))


def test_the_default_recipe_is_a_warm_start_and_then_steps_with_a_supervised_central_network():
    domains = tensors()
    model = built(FunctionalCrossLearning(**plain(epsilon=1e-6, lr=1)), data := datamodule(domains))
    central, multipliers = copy.deepcopy(model.central), torch.zeros(3, dtype=torch.float64)
    networks = nn.ModuleList([central])
    for epoch in range(8):
        if epoch == 4:
            networks = nn.ModuleList([*(copy.deepcopy(central) for _ in domains), central])
        objective, distances = mean_loss(*domains.values())(central), torch.zeros_like(multipliers)
        if epoch >= 4:
            pairs = list(zip(networks, domains.values(), strict=False))
            distances = torch.stack(
                [(f(x.double()) - central(x.double())).var(1, correction=0).mean() for f, (x, _) in pairs]
            )
            objective = 3 * objective + sum(mean_loss(part)(f) for f, part in pairs) + multipliers @ distances
        networks.zero_grad()
        objective.backward()
        torch.optim.SGD(networks.parameters(), 1 if epoch < 4 else 2 * math.sqrt(1e-6)).step()
        multipliers = ((multipliers + 0.05) * (distances.detach() / 1e-6).sqrt().clamp(0.5, 2) - 0.05).clamp_min(0)
    trainer(8, **DOUBLE).fit(model, data)
    assert multipliers.min() > 0
    np.testing.assert_allclose(model.multipliers, multipliers, rtol=1e-5)
    torch.testing.assert_close(flat(model.tasks, model.central), flat(networks))


def test_the_running_distance_is_a_mean_over_samples_however_they_fall_into_steps():
    data = datamodule(tensors((40, 9, 3)), batch_size=8)
    model = built(FunctionalCrossLearning(**plain(lr=1e-30, **ALGORITHM_1)), data)
    nn.init.normal_(model.central[1].weight)
    trainer(**DOUBLE).fit(model, data)
    running = [model.history[0][f"distance/d{t}"] for t in range(3)]
    assert running == pytest.approx(model.measure_distances(data), rel=1e-6)


def test_accumulating_a_whole_epoch_is_a_full_batch_step():
    results = []
    for batch_size, accumulate in ((1000, 1), (6, 99)):
        torch.manual_seed(0)
        model = FunctionalCrossLearning(**plain(accumulate=accumulate, epsilon=1e-4))
        (fit := trainer(4, **DOUBLE)).fit(model, datamodule(tensors(), batch_size=batch_size))
        assert fit.global_step == 4
        results.append(flat(model))
    torch.testing.assert_close(*results)


def test_clipping_is_per_network():
    model = built(Agnostic(**plain(clip=0.01)), data := datamodule(tensors()))
    before = flat(model.tasks.network(0))
    trainer(**DOUBLE).fit(model, data)
    steps = [(flat(model.tasks.network(t)) - before).norm().item() for t in range(3)]
    assert steps == pytest.approx([0.1 * 0.01] * 3, rel=1e-4)
