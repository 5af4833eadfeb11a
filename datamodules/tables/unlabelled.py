"""Read a table's rows for prediction."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.tables.delimited import read_table


def read_columns(source: Path | pd.DataFrame, names: Sequence[str], options: dict[str, Any]) -> list[list[str]]:
    """The cells of the named columns as they were typed, in the row order of `read_inputs`."""
    table = read_table(source, names, options.get("encoding"))
    return [table.text(name, allow_empty=True) for name in names]
