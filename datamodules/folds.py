"""Cross-validation within the training and validation samples. It keeps groups together, and time in order."""

from collections import Counter

import numpy as np

from datamodules.errors import DataError
from datamodules.readers import Reader
from datamodules.samples import FREE, Samples
from datamodules.split import TEST, TRAIN, UNUSED, VAL, latest, leave_out_past, shuffled, strata_of, units_of

_NEVER = -1  # in place of a fold: the sample trains in all of them


def _dealt(samples: Samples, unit_of: np.ndarray, pool: np.ndarray, count: int, reader: Reader) -> np.ndarray:
    """A fold for each sample of the shuffled pool, such that the folds have even shares of each domain and class."""
    strata, names = strata_of(samples)
    cells, folds = samples.domains * len(names) + strata, np.full(len(unit_of), _NEVER)
    if len(np.unique(unit_of[pool])) == len(pool):
        turns = (cells[pool], strata[pool]) if reader.splits_all_domains_as_one else (cells[pool],)
        folds[pool[np.lexsort(turns)]] = np.arange(len(pool)) % count
        return folds
    units: dict[int, list[int]] = {}
    for index, unit in zip(pool.tolist(), unit_of[pool].tolist(), strict=True):
        units.setdefault(unit, []).append(index)
    filled, totals = np.zeros((len(samples.domain_names), len(names), count), dtype=int), np.zeros(count, dtype=int)
    for members in sorted(units.values(), key=len, reverse=True):  # each goes where there is least of its kind
        own = [(divmod(cell, len(names)), n) for cell, n in Counter(cells[members].tolist()).items()]
        same_cell = np.sum([n * filled[cell] for cell, n in own], 0)
        same_domain = np.sum([n * filled[domain].sum(0) for (domain, _), n in own], 0)
        folds[members] = fold = np.lexsort((totals, same_cell + same_domain, totals > 0))[0]
        totals[fold] += len(members)
        for cell, n in own:
            filled[cell][fold] += n
    return folds


def _in_time_order(samples: Samples, unit_of: np.ndarray, pool: np.ndarray, count: int, reader: Reader) -> np.ndarray:
    """The later half of the samples, in consecutive blocks. Earlier blocks would leave too little to train on."""
    folds = np.full(len(unit_of), _NEVER)
    for fold in reversed(range(count)):
        folds[latest(samples, unit_of, pool, 1 / (count + fold + 1), None, reader)] = fold
        pool = pool[folds[pool] == _NEVER]
    return folds


def fold_stages(samples: Samples, stages: np.ndarray, fold: int, count: int, seed: int, reader: Reader) -> np.ndarray:
    """TEST for one fold of the samples that train or validate, FREE for those that may train then, and else UNUSED."""
    if not 0 <= fold < count or count < 2:
        raise DataError(f"There is no fold {fold} of {count}. Give 2 or more folds, and count them from 0.")
    order, unit_of, timed = shuffled(samples, seed), units_of(samples), samples.times is not None
    pooled = np.isin(stages, (TRAIN, VAL))
    pool = order[pooled[order]]
    too_few = DataError(f"The data has too few samples, groups or times for {count} folds. Lower their number.")
    if count > len(pool):
        raise too_few
    folds = (_in_time_order if timed else _dealt)(samples, unit_of, pool, count, reader)

    def training(held: int) -> np.ndarray:
        return pooled & (folds < held if timed else folds != held)

    # Every domain's first or only group always trains, unless that would bring in the future.
    one_cut_off = timed and reader.splits_all_domains_as_one
    for held in range(0 if one_cut_off else count):
        for domain in np.setdiff1d(samples.domains[pool], samples.domains[training(held)]):
            own = pool[samples.domains[pool] == domain]
            folds[unit_of == unit_of[own[folds[own].argmin()]]] = _NEVER
    if not np.isin(np.arange(count), folds).all():
        raise too_few
    stages = np.select([folds == fold, training(fold)], [TEST, FREE], UNUSED)
    if one_cut_off:
        stages[~np.isin(samples.domains, samples.domains[stages == FREE])] = UNUSED
        leave_out_past(samples, stages, TEST, stages == FREE)
    return stages
