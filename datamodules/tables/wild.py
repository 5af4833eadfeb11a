"""Find numbers that lie so far from all the others that they are hardly measurements."""

import re

import numpy as np

from datamodules.readers import TODAY, Reader
from datamodules.tables.table import Table

GAP = 30  # a wild cell lies this many times the range of the ordinary ones beyond them; a long tail has no such gap
_SEVERAL = 3  # cells that share a range are real, however far away
_FEWEST_CELLS = 10
_WORTH_A_SHORTCUT = 10_000  # cells, which need no sorting if all lie near their quartiles
_FEWEST_UNUSUAL = 4  # in a column that is nearly constant, any other value would look wild
_MARKER = re.compile(r"-9{2,}(\.9+)?|9{3,}(\.9+)?|-32768|-?32767|65535|-8{3,}|-7{3,}|-99+[78]")


def ordinary_range(values: np.ndarray, reader: Reader = TODAY) -> tuple[float, float, bool]:
    """The least and greatest of some numbers without the wild ones, and whether they are enough to tell."""
    if (count := len(values)) > _WORTH_A_SHORTCUT:
        least, lower, middle, upper, greatest = np.quantile(values, [0, 0.25, 0.5, 0.75, 1], method="nearest").tolist()
        if lower < middle < upper and greatest - least <= GAP * (upper - lower):
            return least, greatest, True
    ordered = np.sort(values)
    if count < _FEWEST_CELLS:
        return (float(ordered[0]), float(ordered[-1]), False) if count else (0.0, 0.0, False)
    edge, middle = count // 10, ordered[count // 2]
    low, high = edge, count - 1 - edge
    usual = slice(np.searchsorted(ordered, middle), np.searchsorted(ordered, middle, side="right"))
    if count - (usual.stop - usual.start) < _FEWEST_UNUSUAL:
        return float(ordered[0]), float(ordered[-1]), False
    while usual.start - min(low, usual.start) + max(high + 1, usual.stop) - usual.stop < _FEWEST_UNUSUAL:
        below, above = min(low, usual.start) - 1, max(high + 1, usual.stop)  # take in the nearest other value
        if above == count or (below >= 0 and middle - ordered[below] < ordered[above] - middle):
            low = below
        else:
            high = above
    if reader.finds_real_extremes:
        high = max(high, _last_shared(ordered, middle))
        low = min(low, count - 1 - _last_shared(ordered[::-1], middle))
    while True:
        reach = GAP * (ordered[high] - ordered[low])
        lower = int(np.searchsorted(ordered, ordered[low] - reach))
        higher = int(np.searchsorted(ordered, ordered[high] + reach, side="right")) - 1
        if (lower, higher) == (low, high):
            break
        low, high = lower, higher
    outside = np.concatenate([ordered[:low], ordered[high + 1 :]])
    if len(np.unique(outside)) > max(3, count // 100):  # so many are a population of their own
        low, high = 0, count - 1
    return float(ordered[low]), float(ordered[high]), True


def _last_shared(ordered: np.ndarray, middle: float) -> int:
    """The last place at which several cells lie about as far from the middle. Markers such as -9999 do not count."""
    distances = (ordered - middle) * np.sign(ordered[-1] - ordered[0])
    shared = distances[_SEVERAL - 1 :] <= GAP * distances[: 1 - _SEVERAL]
    if _MARKER.fullmatch(f"{ordered[-1]:.10g}"):
        shared &= ordered[_SEVERAL - 1 :] != ordered[-1]
    return int(np.flatnonzero(shared).max(initial=0)) + _SEVERAL - 1


def limits_of(low: float, high: float) -> list[float]:
    """Where the wild values begin, given the range of the ordinary ones."""
    return [low - GAP * (high - low), high + GAP * (high - low)]


def describe(table: Table, name: str, rows: np.ndarray) -> str:
    """Name the first of some cells with its line, and count the others."""
    row, more = int(rows.argmax()), int(rows.sum()) - 1
    return f"{table.cell(name, row)} on {table.place(row)}" + (f", and {more:,} more such," if more else "")


def note_markers(table: Table, name: str, values: np.ndarray) -> None:
    """Point out a least or greatest value, such as -9999, that stands apart and looks like a missing-value marker."""
    for extreme in np.fmin.reduce(values), np.fmax.reduce(values):
        if _MARKER.fullmatch(text := f"{extreme:.10g}") and len(rest := values[np.abs(values - extreme) > 0]):
            gap = np.abs(rest - extreme).min()
            if gap > np.ptp(rest) / 2 or extreme < 0 <= rest.min():
                table.notes.append(
                    f"{name!r} has {describe(table, name, values == extreme)} which may mark a missing value. If it "
                    f"does, set `missing` to [{text}]."
                )
