"""Which samples make up each step, on each rank."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

MIN_ROWS = 2
"""Rows of every domain in a training step on every rank. BatchNorm cannot train on fewer."""


class Step(NamedTuple):
    """One rank's rows of one step, ordered by domain."""

    indices: np.ndarray
    weights: np.ndarray
    sizes: list[int]
    seed: tuple[int, ...] | None  # for augmentation; None in evaluation


class StepSampler(DistributedSampler):
    """Deals every domain evenly over an epoch's steps, as a pure function of the seed and the epoch.

    The steps are laid out for the whole job and then divided among the ranks, so any number of ranks sees the same
    global batches. In training, a row's weight is `steps / (domain size * times its sample is drawn)`: averaged over
    an epoch, a step's weighted sum is exactly the domain's mean. In evaluation it is 1. Padding has weight 0.

    It subclasses `DistributedSampler` so that Lightning does not shard it a second time.
    """

    def __init__(
        self,
        members: list[np.ndarray],
        batch_size: int,
        training: bool,
        seed: int = 0,
        rank: int = 0,
        ranks: int = 1,
        start: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__(members, num_replicas=ranks, rank=rank, shuffle=False, seed=seed)  # type: ignore[arg-type]
        self.members = members
        self.largest = np.argmax([len(domain) for domain in members])
        self.training = training
        self.start = start
        self.epoch = start[0]
        rows = max(batch_size, MIN_ROWS * len(members)) if training else batch_size
        self.steps = math.ceil(sum(map(len, members)) / rows)

    def __len__(self) -> int:
        return self.steps

    def _deal(self, domain: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the steps, indices and weights of this rank's rows of a domain."""
        members = self.members[domain]
        if self.training:
            members = rng.permutation(members)
        draws = np.arange(max(len(members), MIN_ROWS * self.steps if self.training else 0))
        places = draws % max(len(members), 1)
        weights = self.steps / (len(members) * np.bincount(places)[places]) if self.training else np.ones(len(draws))
        mine = (draws + domain) % self.num_replicas == self.rank
        steps = draws[mine] * self.steps // max(len(draws), 1)
        least = MIN_ROWS if self.training else int(domain == self.largest)  # no step is ever empty
        padded = np.repeat(np.arange(self.steps), np.maximum(least - np.bincount(steps, minlength=self.steps), 0))
        padding = members[np.arange(len(padded)) % max(len(members), 1)]
        return (
            np.concatenate([steps, padded]),
            np.concatenate([members[places[mine]], padding]),
            np.concatenate([weights[mine], np.zeros(len(padded))]),
        )

    def __iter__(self) -> Iterator[Step]:
        epoch, rng = self.epoch, np.random.default_rng([self.seed, self.epoch])
        dealt = [self._deal(domain, rng) for domain in range(len(self.members))]
        sizes = np.stack([np.bincount(steps, minlength=self.steps) for steps, _, _ in dealt], axis=1)
        steps, indices, weights = map(np.concatenate, zip(*dealt, strict=True))
        order = np.argsort(steps, kind="stable")
        indices, weights = indices[order], weights[order].astype(np.float32)
        ends = np.cumsum([0, *sizes.sum(axis=1)])
        for step in range(self.start[1] if epoch == self.start[0] else 0, self.steps):
            rows = slice(ends[step], ends[step + 1])
            seed = (self.seed, epoch, step, self.rank) if self.training else None
            yield Step(indices[rows], weights[rows], sizes[step].tolist(), seed)
