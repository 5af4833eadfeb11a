"""The split: per domain, stratified by class, a function of names and a seed alone."""

from collections import Counter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from datamodules.names import name_key
from datamodules.samples import FREE, Samples, fingerprints

TRAIN, VAL, TEST, UNUSED = range(4)


def _mix(values: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's finaliser. The order of its results is a shuffle that no library's generator can change."""
    x = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def units_of(samples: Samples) -> np.ndarray:
    """Number the sets of samples that must stay together: equal contents, equal groups, and chains of both."""
    count = len(samples.domains)
    links = []
    for labels in (samples.contents, samples.groups):
        if labels is not None:
            _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
            links.append(first[inverse])
    ends = (np.tile(np.arange(count), len(links)), np.concatenate(links))
    return connected_components(coo_array((np.ones(len(ends[0])), ends), shape=(count, count)), directed=False)[1]


def _quotas(sizes: np.ndarray, fraction: float, ties: np.ndarray) -> np.ndarray:
    """Round `fraction * sizes` (domains x classes) by largest remainder, leaving one sample of each class behind."""
    quotas = np.floor(sizes * fraction + 1e-9).astype(np.int64)
    for size, quota, tie in zip(sizes, quotas, ties, strict=True):
        order = np.lexsort((tie, np.round(quota - size * fraction, 9)))
        order = order[(quota + 1 < size)[order]]
        quota[order[: int(size.sum() * fraction + 0.5) - quota.sum()]] += 1
    return quotas


def _draw(units: list[list[int]], cells: list[int], sizes: np.ndarray, quotas: np.ndarray) -> list[int]:
    """Take whole units, in the order given, to fill the quotas as nearly as they can."""
    width, room = quotas.shape[1], quotas.ravel().tolist()
    taken: list[int] = []
    passed = []
    for unit in units:
        own = [cells[i] for i in unit]
        if room[own[0]] > 0 if len(own) == 1 else all(room[cell] >= n for cell, n in Counter(own).items()):
            taken += unit
            for cell in own:
                room[cell] -= 1
        elif len(own) > 1:
            passed.append(unit)
    # Large groups fit no class's quota. Take those that bring the domains' totals closer, or end an empty side.
    short = np.reshape(room, quotas.shape).sum(axis=1)
    wanted = quotas.sum(axis=1)
    for unit in passed:
        extra = np.bincount([cells[i] // width for i in unit], minlength=len(short))
        closer = np.abs(short - extra).sum() < np.abs(short).sum()
        first = ((short == wanted) & (wanted > 0) & (extra > 0)).any()
        if (closer or first) and (wanted - short + extra < sizes.sum(axis=1))[extra > 0].all():
            taken += unit
            short -= extra
    return taken


def split(
    samples: Samples,
    seed: int,
    test_fraction: float,
    val_fraction: float,
    train_per_class: int | None = None,
    val_per_class: int | None = None,
    draw: int = 0,
) -> np.ndarray:
    """Give each sample TRAIN, VAL, TEST or UNUSED. The test set is drawn first, so no limit or `draw` moves it."""
    width = len(samples.class_names or [None])
    cells = samples.domains * width + (samples.targets if samples.class_names else 0)
    cell_keys = fingerprints(
        f"{name_key(domain)}/{name_key(label)}"
        for domain in samples.domain_names
        for label in samples.class_names or [""]
    )
    stated = np.full(len(cells), FREE) if samples.stages is None else samples.stages
    stages = np.where(stated == FREE, TRAIN, stated)
    unit_of = units_of(samples)
    for stage, fraction, per_class in ((TEST, test_fraction, None), (VAL, val_fraction, val_per_class)):
        shuffle = seed if stage == TEST else seed + ((draw + 1) << 32)
        order = np.lexsort((samples.contents, _mix(samples.keys, shuffle)))
        if (stated == stage).any():
            continue
        pool = order[stages[order] == TRAIN]
        sizes = np.bincount(cells[pool], minlength=len(samples.domain_names) * width).reshape(-1, width)
        ties = _mix(cell_keys, shuffle).reshape(-1, width)
        quotas = _quotas(sizes, fraction, ties) if per_class is None else np.minimum(per_class, sizes // 2)
        units: dict[int, list[int]] = {}
        for index, unit in zip(pool.tolist(), unit_of[pool].tolist(), strict=True):
            units.setdefault(unit, []).append(index)
        stages[_draw(list(units.values()), cells.tolist(), sizes, quotas)] = stage
    for stage, limit in ((TRAIN, train_per_class), (VAL, val_per_class)):
        if limit is not None:
            pool = order[stages[order] == stage]
            pool = pool[np.argsort(cells[pool], kind="stable")]
            place_in_cell = np.arange(len(pool)) - np.searchsorted(cells[pool], cells[pool])
            stages[pool[place_in_cell >= limit]] = UNUSED
    return stages
