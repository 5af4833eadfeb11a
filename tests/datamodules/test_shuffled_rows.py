"""Steps that are random draws of rows, whatever their domains."""

import numpy as np
import pytest

from datamodules.sampling import RowSampler, StepSampler
from tests.helpers import datamodule, tensors

COUNTS = np.array([40, 0, 1, 9, 1, 2])
DOMAINS = np.repeat(np.arange(len(COUNTS)), COUNTS)


def sampler(batch_size=8, training=True, kind=RowSampler, **options):
    return kind(np.arange(COUNTS.sum()), COUNTS, batch_size, training, **options)


def weights_by_step(ranks, **options):
    samplers = [sampler(rank=rank, ranks=ranks, **options) for rank in range(ranks)]
    table = np.zeros((len(samplers[0]), COUNTS.sum()))
    for own in samplers:
        for row, step in zip(table, own, strict=True):
            assert len(step.indices) > 0
            assert DOMAINS[step.indices].tolist() == np.repeat(range(len(COUNTS)), step.sizes).tolist()
            np.add.at(row, step.indices, step.weights)
    return table


@pytest.mark.parametrize("ranks", [1, 3, 10])
def test_each_row_is_in_one_step_on_any_number_of_ranks(ranks):
    table = weights_by_step(ranks)
    assert ((table > 0).sum(0) == 1).all() and sorted((table > 0).sum(1)) == [7, 7, 7, 8, 8, 8, 8]
    np.testing.assert_allclose(table.sum(0), 7 / COUNTS[DOMAINS], rtol=1e-6)
    np.testing.assert_array_equal(table, weights_by_step(1))
    assert weights_by_step(ranks, training=False).sum(0).tolist() == [1] * 53


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_sampler_by_domain_copes_with_an_empty_one(ranks):
    np.testing.assert_allclose(weights_by_step(ranks, kind=StepSampler).mean(0), 1 / COUNTS[DOMAINS], rtol=1e-6)


def test_the_steps_follow_the_seed_and_the_epoch_and_resume_midway():
    def steps(epoch, **options):
        own = sampler(**options)
        own.set_epoch(epoch)
        return [(step.indices.tolist(), step.seed) for step in own]

    assert steps(2, start=(2, 3)) == steps(2)[3:] and steps(3, start=(2, 3)) == steps(3)
    assert steps(2)[0][0] != steps(3)[0][0] != steps(3, seed=1)[0][0]


def test_a_datamodule_shuffles_rows_when_asked():
    data = datamodule(tensors(sizes=(3000, 1, 5)), batch_size=32)
    data.shuffle_rows(100)
    batches = list(data.train_dataloader())
    assert len(batches) == 31 and sum(batch["sizes"] for batch in batches).tolist() == [3000, 1, 5]
    assert [len(batch["targets"]) for batch in data.constraint_dataloader()] == [1503, 1503]
    data.shuffle_rows(None)
    assert len(data.train_dataloader()) == 94
