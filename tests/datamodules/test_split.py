"""Seeded properties of the split and the sampler."""

import dataclasses

import numpy as np
import pytest

from datamodules.samples import Samples, fingerprints
from datamodules.sampling import StepSampler
from datamodules.split import TEST, TRAIN, UNUSED, VAL, split

SEEDS = range(12)


def random_samples(seed, copies=0, group_size=None):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 40, (rng.integers(1, 5), rng.integers(2, 8)))
    cells = np.repeat(np.arange(sizes.size), sizes.ravel())
    keys = fingerprints(f"{seed}/{i}" for i in range(len(cells)))
    contents = keys.copy()
    contents[rng.choice(len(cells), copies)] = keys[rng.choice(len(cells), copies)]
    groups = group_size and cells // sizes.shape[1] * 1000 + rng.permutation(len(cells)) // group_size
    names = ([f"{kind}{i}" for i in range(count)] for kind, count in zip("dc", sizes.shape, strict=True))
    return Samples(*names, *np.divmod(cells, sizes.shape[1]), None, keys, contents, groups)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_sample_gets_one_stage_in_the_stated_shares(seed):
    samples = random_samples(seed)
    stages = split(samples, seed, 0.2, 0.1)
    assert set(stages) <= {TRAIN, VAL, TEST}
    for domain in set(samples.domains):
        here = samples.domains == domain
        assert abs((stages[here] == TEST).sum() - here.sum() / 5) <= 0.5
        assert abs((stages[here] == VAL).sum() - (stages[here] != TEST).sum() / 10) <= 0.5
        for label in set(samples.targets):
            cell = stages[here & (samples.targets == label)]
            assert abs((cell == TEST).sum() - len(cell) / 5) < 1
            assert (cell == TRAIN).any()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_of_the_files_does_not_matter_and_the_seed_does(seed):
    samples = random_samples(seed, copies=5)
    order = np.random.default_rng(seed).permutation(len(samples.keys))
    fields = {name: getattr(samples, name)[order] for name in ("domains", "targets", "keys", "contents")}
    stages = split(samples, 3, 0.2, 0.1, 6, 2)
    assert np.array_equal(split(dataclasses.replace(samples, **fields), 3, 0.2, 0.1, 6, 2), stages[order])
    assert not np.array_equal(split(samples, 4, 0.2, 0.1, 6, 2) == TEST, stages == TEST)


@pytest.mark.parametrize("seed", SEEDS)
def test_copies_and_groups_stay_on_one_side(seed):
    for samples, key in (
        (random_samples(seed, copies=15), "contents"),
        (random_samples(seed, group_size=12), "groups"),
    ):
        stages, labels = split(samples, seed, 0.2, 0.1), getattr(samples, key)
        assert all(len(set(stages[labels == label])) == 1 for label in set(labels))
        assert all({TRAIN, TEST} <= set(stages[samples.domains == domain]) for domain in set(samples.domains))


@pytest.mark.parametrize("seed", SEEDS)
def test_limits_and_draws_leave_the_test_set_alone(seed):
    samples = random_samples(seed)
    whole, few, other = (split(samples, 0, 0.2, 0.1, *limits) for limits in ((), (3, 2), (3, 2, 1)))
    assert np.array_equal(whole == TEST, few == TEST) and np.array_equal(whole == TEST, other == TEST)
    assert not np.array_equal(few, other) and UNUSED in few
    cells = samples.domains * 100 + samples.targets
    assert np.bincount(cells[few == TRAIN]).max() == 3 and np.bincount(cells[few == VAL]).max() == 2


def test_without_classes_a_further_domain_does_not_move_the_others():
    samples = dataclasses.replace(random_samples(2), class_names=None)
    kept = samples.domains > 0
    fields = {name: getattr(samples, name)[kept] for name in ("targets", "keys", "contents")}
    fewer = dataclasses.replace(
        samples, domain_names=samples.domain_names[1:], domains=samples.domains[kept] - 1, **fields
    )
    assert np.array_equal(split(fewer, 0, 0.2, 0.1), split(samples, 0, 0.2, 0.1)[kept])


def members_of(sizes):
    return np.arange(sum(sizes)), np.array(sizes)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("sizes", [(50, 13, 1), (7, 7), (100, 2, 31, 5)])
def test_an_epoch_weights_every_sample_of_a_domain_alike_on_any_number_of_ranks(sizes, ranks):
    def weights_by_step(ranks):
        samplers = [StepSampler(*members_of(sizes), 16, True, 5, rank, ranks) for rank in range(ranks)]
        table = np.zeros((len(samplers[0]), sum(sizes)))
        for sampler in samplers:
            for row, step in zip(table, sampler, strict=True):
                assert min(step.sizes) >= 2
                assert (
                    np.searchsorted(np.cumsum(sizes), step.indices, "right").tolist()
                    == np.repeat(range(len(sizes)), step.sizes).tolist()
                )
                np.add.at(row, step.indices, step.weights)
        return table

    table = weights_by_step(ranks)
    np.testing.assert_allclose(table.mean(0), np.repeat(1 / np.array(sizes), sizes), rtol=1e-6)
    np.testing.assert_array_equal(table, weights_by_step(1))


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_evaluation_counts_each_sample_once(ranks):
    counts = np.zeros(11)
    for rank in range(ranks):
        for step in StepSampler(*members_of((0, 10, 1)), 4, False, 0, rank, ranks):
            assert len(step.indices)
            np.add.at(counts, step.indices, step.weights)
    assert counts.tolist() == [1] * 11


def test_epochs_differ():
    sampler = StepSampler(*members_of((20, 20)), 8, True)
    first = next(iter(sampler)).indices
    sampler.set_epoch(1)
    assert not np.array_equal(first, next(iter(sampler)).indices)
