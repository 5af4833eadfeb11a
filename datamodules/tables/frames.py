"""Tables whose columns have types: DataFrames and Parquet files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from datamodules.errors import DataError
from datamodules.names import name_key
from datamodules.tables.header import NoHeader, name_columns
from datamodules.tables.table import Table
from datamodules.tables.text import check_size

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")


def from_frame(frame: pd.DataFrame, required: Sequence[str], path: Path | str = "The DataFrame") -> Table:
    """The table that the frame's CSV would give, with the frame's types. Its index is read only if required."""
    header, series = [str(name).strip() for name in frame.columns], [column for _, column in frame.items()]
    absent = set(map(name_key, required)) - set(map(name_key, header))
    for level, name in enumerate(frame.index.names):
        if name is not None and name_key(str(name)) in absent:
            header.append(str(name))
            series.append(frame.index.get_level_values(level).to_series())
    if absent - set(map(name_key, header)):
        raise NoHeader(path, required, header)
    if not len(frame):
        raise DataError(f"{path} has no rows. Give it some.")
    table, typed = Table(path, {}, np.arange(1, len(frame) + 1), unit="row"), list(map(_typed, series))
    name_columns(table, header, [pa.chunked_array(getattr(cells, "chunks", [cells]), cells.type) for _, cells in typed])
    table.types = {name: kind for name, (kind, _) in zip(header, typed, strict=True)}
    return table


def _typed(column: pd.Series) -> tuple[str, pa.Array]:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    category = isinstance(column.dtype, pd.CategoricalDtype)
    held = "categorical" if category else pd.api.types.infer_dtype(column, skipna=True)
    if held == "integer":
        try:
            return "number", pa.array(column, pa.int64(), from_pandas=True)
        except (pa.ArrowInvalid, OverflowError):
            return "number", _as_text(column)
    if held in _NUMBERS:
        if getattr(column.dtype, "itemsize", 8) < 8:  # 0.1 in float32 is written 0.1, not 0.10000000149
            return "number", pa.array(column, from_pandas=True).cast(pa.string()).cast(pa.float64())
        return "number", pa.array(column.mask(column.isna(), np.nan).to_numpy(np.float64, na_value=np.nan))
    if held in ("timedelta", "timedelta64"):
        return "number", pa.array(pd.to_timedelta(column).dt.total_seconds().to_numpy(np.float64, na_value=np.nan))
    return "category" if category or held == "boolean" else "text", _as_text(column)


def _as_text(column: pd.Series) -> pa.Array:
    cells = pa.array(column.astype(str).to_numpy(object), pa.string(), mask=column.isna().to_numpy(), from_pandas=True)
    return pc.utf8_trim_whitespace(cells.fill_null(""))


def read_parquet(path: Path, required: Sequence[str]) -> Table:
    """Read a Parquet file as the DataFrame that it holds."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, max(sum(group.total_byte_size for group in groups), file.metadata.num_rows))
            frame = file.read().to_pandas()
    except PermissionError:
        raise
    except (pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DataError(f"{path} is not a readable Parquet file ({cause}). Write it again.") from error
    return from_frame(frame, required, path)
