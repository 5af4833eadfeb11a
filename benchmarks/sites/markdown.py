"""Tables for the report. What has no result yet stays empty."""

from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.sites.ratios import Ratio, geometric_mean


def table(caption: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    cells = (" | ".join("" if cell is None else str(cell) for cell in line) for line in lines)
    return f"{caption}\n\n" + "".join(f"| {line} |\n" for line in cells)


def _partial(done: int, wanted: int) -> str:
    return f" ({done} of {wanted})" if done < wanted else ""


def mean(values: Sequence[float], digits: int, wanted: int = 0) -> str:
    return f"{np.mean(values):.{digits}f}{_partial(len(values), wanted)}" if values else ""


def overall(ratios: Sequence[Ratio | None], wanted: int) -> str:
    """The geometric mean over sets."""
    result = geometric_mean(ratios)
    return f"{result}{_partial(sum(entry is not None for entry in ratios), wanted)}" if result else ""
