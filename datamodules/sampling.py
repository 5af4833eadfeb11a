"""Which samples make up each step, on each rank."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from datamodules.split import place_among_equals

MIN_ROWS = 2
"""Rows of every domain in a training step of `StepSampler` on every rank. BatchNorm cannot train on fewer."""


class Step(NamedTuple):
    """One rank's rows of one step, ordered by domain."""

    indices: np.ndarray
    weights: np.ndarray
    sizes: list[int] | np.ndarray
    seed: tuple[int, ...] | None  # for augmentation; None in evaluation


class EpochSampler(DistributedSampler):
    """An epoch's steps, as a pure function of the seed and the epoch.

    The steps are laid out for the whole job and then divided among the ranks, so any number of ranks sees the same
    global batches. In training, a row's weight is `steps / (domain size * times its sample is drawn)`: averaged over
    an epoch, a step's weighted sum is exactly the domain's mean. In evaluation it is 1. Padding has weight 0.

    It subclasses `DistributedSampler` so that Lightning does not shard it a second time.

    Args:
        rows: The samples' indices, ordered by domain.
        counts: How many of them each domain has. A domain with none is in no step.
        start: The epoch and the step at which to resume.
        own: Whether each domain is this rank's. It then takes all their rows of each step, and no others.
    """

    def __init__(
        self,
        rows: np.ndarray,
        counts: np.ndarray,
        batch_size: int,
        training: bool,
        seed: int = 0,
        rank: int = 0,
        ranks: int = 1,
        start: tuple[int, int] = (0, 0),
        own: np.ndarray | None = None,
    ) -> None:
        super().__init__(rows, num_replicas=ranks, rank=rank, shuffle=False, seed=seed)  # type: ignore[arg-type]
        self.rows, self.counts, self.training, self.start, self.epoch = rows, counts, training, start, start[0]
        self.own, self.steps = own, math.ceil(len(rows) / max(batch_size, self._smallest_batch()))

    def _smallest_batch(self) -> int:
        return 1

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Step]:
        return self._steps() if self.own is None else self._own_rows(self.own)

    def _steps(self) -> Iterator[Step]:
        raise NotImplementedError

    def _own_rows(self, own: np.ndarray) -> Iterator[Step]:
        """A rank with no row in a step still takes part, with one of weight 0."""
        first, spare = (
            int((own * (1 + (self.counts > 0))).argmax()),
            self.rows[np.repeat(own, self.counts).argmax(), None],
        )
        for indices, weights, sizes, seed in self._steps():
            seed = seed and (*seed[:-1], first)
            if (mine := np.repeat(own, sizes)).any():
                yield Step(indices[mine], weights[mine], (own * sizes).tolist(), seed)
            else:
                yield Step(spare, np.zeros(1, np.float32), [int(t == first) for t in range(len(own))], seed)

    def _steps_left(self) -> list[tuple[int, tuple[int, ...] | None]]:
        """The steps of this epoch that are still to come, each with its seed."""
        steps = range(self.start[1] if self.epoch == self.start[0] else 0, self.steps)
        return [(step, (self.seed, self.epoch, step, self.rank) if self.training else None) for step in steps]


class StepSampler(EpochSampler):
    """Deals every domain evenly over the steps. A small domain is drawn again, to be in every training step."""

    def _smallest_batch(self) -> int:
        return MIN_ROWS * int(np.count_nonzero(self.counts)) if self.training else 1

    def _deal(self) -> tuple[np.ndarray, ...]:
        """The step, domain, place within the domain, and weight of each of this rank's rows."""
        counts = self.counts
        totals = np.maximum(counts, MIN_ROWS * self.steps * (counts > 0)) if self.training else counts
        domains = np.repeat(np.arange(len(counts)), totals)
        draws = np.arange(len(domains)) - (np.cumsum(totals) - totals)[domains]
        mine = (draws + domains) % self.num_replicas == self.rank
        domains, draws = domains[mine], draws[mine]
        size, total = counts[domains], totals[domains]
        places = draws % size
        times = total // size + (places < total % size)
        weights = self.steps / (size * times) if self.training else np.ones(len(draws))
        return draws * self.steps // total, domains, places, weights

    def _pad(self, steps: np.ndarray, domains: np.ndarray) -> tuple[np.ndarray, ...]:
        """Rows of weight 0 that give a training step MIN_ROWS of every domain, and leave no other step empty."""
        padded = np.flatnonzero(self.counts) if self.training else self.counts.argmax(0, keepdims=True)
        least = MIN_ROWS if self.training else 1
        cells = (np.searchsorted(padded, domains) * self.steps + steps)[np.isin(domains, padded)]
        short = np.maximum(least - np.bincount(cells, minlength=len(padded) * self.steps), 0)
        slots, steps = np.divmod(np.repeat(np.arange(len(short)), short), self.steps)
        return steps, padded[slots], place_among_equals(slots) % self.counts[padded[slots]], np.zeros(len(steps))

    def _steps(self) -> Iterator[Step]:
        rows, firsts = self.rows.copy(), np.cumsum(self.counts) - self.counts
        if self.training:
            rng, several = np.random.default_rng([self.seed, self.epoch]), self.counts > 1
            for first, count in zip(firsts[several].tolist(), self.counts[several].tolist(), strict=True):
                rng.shuffle(rows[first : first + count])
        dealt = self._deal()
        steps, domains, places, weights = map(np.concatenate, zip(dealt, self._pad(*dealt[:2]), strict=True))
        order = np.lexsort((domains, steps))
        indices, domains, weights = rows[firsts[domains] + places][order], domains[order], weights[order]
        ends = np.searchsorted(steps[order], np.arange(self.steps + 1))
        for step, seed in self._steps_left():
            part = slice(ends[step], ends[step + 1])
            sizes = np.bincount(domains[part], minlength=len(self.counts)).tolist()
            yield Step(indices[part], weights[part].astype(np.float32), sizes, seed)


class RowSampler(EpochSampler):
    """Cuts a shuffle of all rows into steps of nearly equal size, whatever their domains. `sizes` is an array."""

    def _steps(self) -> Iterator[Step]:
        count, domains = len(self.rows), np.repeat(np.arange(len(self.counts)), self.counts)
        order = np.random.default_rng([self.seed, self.epoch]).permutation(count) if self.training else np.arange(count)
        weights = (self.steps / self.counts[domains] if self.training else np.ones(count)).astype(np.float32)
        for step, seed in self._steps_left():
            drawn = np.sort(order[step * count // self.steps : (step + 1) * count // self.steps])
            idle = self.rank >= len(drawn)  # such a rank still takes part, with one row of weight 0
            mine = drawn[:1] if idle else drawn[self.rank :: self.num_replicas]
            sizes = np.bincount(domains[mine], minlength=len(self.counts))
            yield Step(self.rows[mine], np.zeros(1, np.float32) if idle else weights[mine], sizes, seed)
