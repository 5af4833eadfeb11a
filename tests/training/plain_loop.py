"""Algorithm 1 as one would write it by hand, over a dict of loaders."""

import copy
import itertools

import numpy as np
import torch

from tests.helpers import flat


def centred_square(a, b, targets=None, axis=1):
    return (a - b - (a - b).mean(axis, keepdim=True)).square().mean(axis)


def algorithm_1(network, loaders, loss, distance, epochs=4, epsilon=1e-4, dual_lr=5.0):
    """`distance(f, g, y)` gives the values of which the constraint takes the mean."""
    *tasks, central = networks = torch.nn.ModuleList(copy.deepcopy(network) for _ in range(len(loaders) + 1))
    optimizer, multipliers = torch.optim.SGD(networks.parameters(), lr=0.1), np.zeros(len(loaders))
    for _ in range(epochs):
        seen = [[] for _ in loaders]
        for batches in itertools.islice(
            zip(*map(itertools.cycle, loaders.values()), strict=False), max(map(len, loaders.values()))
        ):
            lagrangian = 0
            for t, (x, y) in enumerate(batches):
                seen[t].append(distance(outputs := tasks[t](x), central(x), y).flatten())
                lagrangian += loss(outputs, y) + multipliers[t] * seen[t][-1].mean()
            optimizer.zero_grad()
            lagrangian.backward()
            optimizer.step()
        distances = np.array([torch.cat(values).mean().item() for values in seen])
        multipliers = np.maximum(0, multipliers + dual_lr * (distances - epsilon))
    return networks, multipliers


def assert_same_training(model, expected):
    networks, multipliers = expected
    assert multipliers.all()
    np.testing.assert_allclose(model.multipliers, multipliers, rtol=1e-3)
    torch.testing.assert_close(flat(model.tasks, model.central), flat(networks), rtol=1e-4, atol=1e-5)
