"""Tables whose columns have types: DataFrames and Parquet files."""

import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from datamodules.errors import DataError
from datamodules.names import name_key
from datamodules.readers import Reader
from datamodules.tables.header import NoHeader, name_columns
from datamodules.tables.table import Table
from datamodules.tables.text import check_size

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")
_LARGEST_EXACT = 2**53  # of the whole numbers in a float


def as_pandas(source: Any) -> Any:
    """Any library's data frame as one of pandas, without passing whole numbers through floats. Other things stay."""
    frame = source if isinstance(source, pd.DataFrame) else narwhals.from_native(source, pass_through=True)
    frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    return frame.to_arrow().to_pandas(integer_object_nulls=True) if isinstance(frame, narwhals.DataFrame) else source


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
    zoned = ((name, column) for name, column in zip(header, series, strict=True) if column.dtype.kind == "M")
    table.zones = {name: pa.array(column[:1]).type.tz for name, column in zoned if getattr(column.dt, "tz", None)}
    return table


def _typed(column: pd.Series) -> tuple[str, pa.Array]:
    if column.dtype == np.float64:  # the usual case, which is many times faster so
        return "number", pa.array(column.to_numpy())
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    category = isinstance(column.dtype, pd.CategoricalDtype)
    held = "categorical" if category else pd.api.types.infer_dtype(column, skipna=True)
    if column.dtype == object and held in ("mixed", "mixed-integer", "mixed-integer-float", "decimal"):
        cells = column.dropna()
        if all(isinstance(cell, numbers.Number) and not isinstance(cell, bool | complex) for cell in cells):
            held = "decimal"
            if any(abs(cell) > _LARGEST_EXACT for cell in cells) and all(float(cell) % 1 == 0 for cell in cells):
                held, column = "integer", pd.Series([None if pd.isna(x) else int(x) for x in column], dtype=object)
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
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind in "iu":
        column = column.cat.rename_categories(str)  # beside a gap they would become floats
    cells = pa.array(column.astype(str).to_numpy(object), pa.string(), mask=column.isna().to_numpy(), from_pandas=True)
    return pc.utf8_trim_whitespace(cells.fill_null(""))


def read_parquet(path: Path, required: Sequence[str], reader: Reader) -> Table:
    """Read a Parquet file as the DataFrame that it holds."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, max(sum(group.total_byte_size for group in groups), file.metadata.num_rows))
            frame = file.read().to_pandas(integer_object_nulls=reader.whole_sources)
    except PermissionError:
        raise
    except (pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DataError(f"{path} is not a readable Parquet file ({cause}). Write it again.") from error
    return from_frame(frame, required, path)
