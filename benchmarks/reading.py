"""How long a large table takes to read, beside `pandas.read_csv`, and how much memory.

    python -m benchmarks.reading --rows 1000000

Ours is everything before the first training step: parsing, fingerprints, the split, the notes and the encoded inputs.
Each reader runs in a process of its own, on one thread. The memory is that process's peak, imports included.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

_ROWS_AT_ONCE = 100_000


def write_table(path: Path, rows: int, decimals: int) -> None:
    """Write 20 columns: one of 50 sites, a target, 16 numbers (one with gaps) and 2 categories."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, rows - start)
            columns = {name: random.normal(size=count).round(decimals) for name in ["y", *(f"x{i}" for i in range(16))]}
            columns["x0"][::50] = np.nan
            for name, levels in (("site", 50), ("kind", 5), ("colour", 3)):
                columns[name] = np.array([f"{name}{i}" for i in range(levels)])[random.integers(levels, size=count)]
            table = pa.table({name: pa.array(cells, from_pandas=True) for name, cells in columns.items()})
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none"))


def measure(reader: str, path: Path) -> tuple[float, float]:
    """A reader's CPU seconds, and the process's peak memory in GB."""
    if reader == "pandas":
        started = time.process_time()
        pd.read_csv(path)
    else:
        from datamodules import TableDataModule

        started = time.process_time()
        data = TableDataModule(path, domain="site", target="y")
        data.summary()
        next(iter(data.train_dataloader()))
    unit = 1 if sys.platform == "darwin" else 1024
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--decimals", type=int, default=4, help="of each number")
    arguments = parser.parse_args(args)
    with tempfile.TemporaryDirectory() as folder:
        write_table(path := Path(folder, "table.csv"), arguments.rows, arguments.decimals)
        print(f"{arguments.rows:,} rows of 20 columns, {path.stat().st_size / 1e6:,.0f} MB")
        seconds = {}
        for reader in ("pandas", "TableDataModule"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds[reader], memory = process.submit(measure, reader, path).result()
            print(f"{reader:16}{seconds[reader]:6.1f} s {memory:5.2f} GB")
    print(f"{seconds['TableDataModule'] / seconds['pandas']:.1f} times as long as pandas")


if __name__ == "__main__":
    main()
