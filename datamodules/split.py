"""The split: per domain, stratified by class or label, a function of names and a seed alone."""

from collections import Counter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from datamodules.names import name_key
from datamodules.readers import TODAY, Reader
from datamodules.samples import FREE, Samples, fingerprints

TRAIN, VAL, TEST, UNUSED = range(4)


def _mix(values: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's finaliser. The order of its results is a shuffle that no library's generator can change."""
    x = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(samples: Samples, seed: int) -> np.ndarray:
    """The samples in the order of their mixed keys, and of their contents where those are equal."""
    order = np.argsort(mixed := _mix(samples.keys, seed))
    return order if np.diff(mixed[order]).all() else np.lexsort((samples.contents, mixed))


def linked(labellings: list[np.ndarray]) -> np.ndarray:
    """Number the sets of samples that chains of equal labels connect."""
    count, links = len(labellings[0]), []
    for labels in labellings:
        _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
        links.append(first[inverse])
    ends = (np.tile(np.arange(count), len(links)), np.concatenate(links))
    return connected_components(coo_array((np.ones(len(ends[0])), ends), shape=(count, count)), directed=False)[1]


def units_of(samples: Samples) -> np.ndarray:
    """Number the sets of samples that must stay together: equal contents, equal groups, and chains of both."""
    if samples.groups is None and np.diff(np.sort(samples.contents)).all():
        return np.arange(len(samples.domains))
    return linked([labels for labels in (samples.contents, samples.groups) if labels is not None])


def _quotas(sizes: np.ndarray, fraction: float, ties: np.ndarray) -> np.ndarray:
    """Round `fraction * sizes` (domains x strata), so that each domain and each stratum gives its share.

    What rounding leaves a stratum short in one domain is owed in the next. Domains too small to give a sample take
    turns. Every domain and every stratum keeps one.
    """
    totals, quotas = sizes.sum(axis=1), np.floor(sizes * fraction + 1e-9).astype(np.int64)
    order = np.argsort(np.where(sizes > 0, ties, 0).max(axis=1))
    order, wanted = order[totals[order] > 1], np.minimum((totals * fraction + 0.5).astype(np.int64), totals - 1)
    small = order[wanted[order] == 0]
    wanted[small] = np.diff((totals[small].cumsum() * fraction + 0.5).astype(np.int64), prepend=0)
    owed, left = np.zeros(sizes.shape[1]), (sizes - quotas).sum(axis=0)
    for domain in order:
        owed += sizes[domain] * wanted[domain] / totals[domain] - quotas[domain]
        if (short := wanted[domain] - quotas[domain].sum()) > 0:
            free = np.flatnonzero((sizes[domain] * fraction > quotas[domain] + 1e-9) & (left > 1))
            taken = free[np.lexsort((ties[domain, free], -owed[free].round(9)))[:short]]
            quotas[domain, taken] += 1
            owed[taken] -= 1
            left[taken] -= 1
    return quotas


def strata_of(samples: Samples) -> tuple[np.ndarray, list[str]]:
    """Each sample's stratum, and their names. A label set counts under the label that is rarest in its domain."""
    if names := samples.class_names:
        numbers = [str(i) for i in range(len(names))]
        return samples.targets, numbers if samples.split_by_number else samples.class_keys or names
    if not (names := samples.label_names):
        return np.zeros_like(samples.domains), [""]
    by_name = np.argsort([name_key(name) for name in names])  # so that the labels' order breaks no tie
    present = samples.targets[:, by_name] == 1
    counts = np.zeros((len(samples.domain_names), len(names)), dtype=np.int32)
    np.add.at(counts, samples.domains, present)
    rarest = np.where(present, counts[samples.domains], len(present) + 1).argmin(axis=1)
    return np.where(present.any(axis=1), by_name[rarest], len(names)), [*names, ""]


def place_among_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return places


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
    short = np.reshape(room, quotas.shape).sum(axis=1).tolist()
    wanted, totals = quotas.sum(axis=1).tolist(), sizes.sum(axis=1).tolist()
    for unit in passed:
        extra = Counter(cells[i] // width for i in unit).items()
        closer = sum(abs(short[domain] - n) - abs(short[domain]) for domain, n in extra) < 0
        first = any(short[domain] == wanted[domain] > 0 for domain, _ in extra)
        if (closer or first) and all(wanted[domain] - short[domain] + n < totals[domain] for domain, n in extra):
            taken += unit
            for domain, n in extra:
                short[domain] -= n
    return taken


def latest(
    samples: Samples, unit_of: np.ndarray, pool: np.ndarray, fraction: float, most: int | None, reader: Reader
) -> np.ndarray:
    """The samples of the pool from one cut-off on. Equal times stay together, and a group goes by its last time.

    `most` is a number for each domain, in place of the fraction.
    """
    assert samples.times is not None
    last = np.full(unit_of.max() + 1, -np.inf)
    np.maximum.at(last, unit_of, samples.times)
    parts = samples.domains * (not reader.splits_all_domains_as_one)
    pool = pool[np.lexsort((last[unit_of[pool]], parts[pool]))]
    taken = np.zeros(len(last), dtype=bool)
    for rows in np.split(pool, np.flatnonzero(np.diff(parts[pool])) + 1):
        own, domains = last[unit_of[rows]], len(np.unique(samples.domains[rows]))
        wanted = int(len(rows) * fraction + 0.5) if most is None else min(most * domains, len(rows) // 2)
        if wanted and len(cuts := np.flatnonzero(own[1:] > own[:-1]) + 1):
            taken[unit_of[rows[cuts[np.abs(len(rows) - cuts - wanted).argmin()] :]]] = True
    return pool[taken[unit_of[pool]]]


def leave_out_past(samples: Samples, stages: np.ndarray, stage: int, before: np.ndarray) -> None:
    """Take out of a stage what is no later than the samples `before` it: the early part of a group that goes on."""
    assert samples.times is not None
    stages[(stages == stage) & (samples.times <= samples.times[before].max(initial=-np.inf))] = UNUSED


def _train_every_domain(samples: Samples, stages: np.ndarray, unit_of: np.ndarray) -> None:
    """A domain that starts among the validation samples trains on its first."""
    assert samples.times is not None
    rows = np.flatnonzero((stages == VAL) & ~np.isin(samples.domains, samples.domains[stages == TRAIN]))
    first = np.full(len(samples.domain_names), np.inf)
    np.minimum.at(first, samples.domains[rows], samples.times[rows])
    earliest = rows[samples.times[rows] == first[samples.domains[rows]]]
    stages[(stages == VAL) & np.isin(unit_of, unit_of[earliest])] = TRAIN


def split(
    samples: Samples,
    seed: int,
    test_fraction: float,
    val_fraction: float,
    train_per_class: int | None = None,
    val_per_class: int | None = None,
    draw: int = 0,
    reader: Reader = TODAY,
) -> np.ndarray:
    """Give each sample TRAIN, VAL, TEST or UNUSED. The test set is drawn first, so no limit or `draw` moves it."""
    strata, names = strata_of(samples)
    width = len(names)
    cells = samples.domains * width + strata
    cell_keys = np.zeros(len(samples.domain_names) * width, dtype=np.int64)
    used = np.unique(cells).tolist()
    cell_keys[used] = fingerprints(
        f"{name_key(samples.domain_names[cell // width])}/{name_key(names[cell % width])}" for cell in used
    )
    stated = np.full(len(cells), FREE) if samples.stages is None else samples.stages
    stages = np.where(stated == FREE, TRAIN, stated)
    unit_of = units_of(samples)
    for stage, fraction, per_class in ((TEST, test_fraction, None), (VAL, val_fraction, val_per_class)):
        shuffle = seed if stage == TEST else seed + ((draw + 1) << 32)
        order = shuffled(samples, shuffle)
        if (stated == stage).any():
            continue
        pool = order[stages[order] == TRAIN]
        if samples.times is not None:
            stages[latest(samples, unit_of, pool, fraction, per_class and per_class * width, reader)] = stage
            if reader.splits_all_domains_as_one:
                before = stages == TRAIN
                if stage == VAL:
                    _train_every_domain(samples, stages, unit_of)
                leave_out_past(samples, stages, stage, before)
            continue
        sizes = np.bincount(cells[pool], minlength=len(samples.domain_names) * width).reshape(-1, width)
        ties = _mix(cell_keys, shuffle).reshape(-1, width)
        rounded = reader.quotas or _quotas
        quotas = rounded(sizes, fraction, ties) if per_class is None else np.minimum(per_class, sizes // 2)
        if unit_of.max() + 1 == len(unit_of):  # every sample stands alone, which needs no loop
            stages[pool[place_among_equals(cells[pool]) < quotas.ravel()[cells[pool]]]] = stage
            continue
        units: dict[int, list[int]] = {}
        for index, unit in zip(pool.tolist(), unit_of[pool].tolist(), strict=True):
            units.setdefault(unit, []).append(index)
        stages[_draw(list(units.values()), cells.tolist(), sizes, quotas)] = stage
    for stage, limit in ((TRAIN, train_per_class), (VAL, val_per_class)):
        if limit is not None:
            pool = order[stages[order] == stage]
            stages[pool[place_among_equals(cells[pool]) >= limit]] = UNUSED
    return stages
