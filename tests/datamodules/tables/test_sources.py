"""The same table in every kind of file."""

import csv
import gzip
import random
from pathlib import Path

import pandas as pd
import pytest

from datamodules import DataError
from datamodules.tables import text
from datamodules.tables.sources import read_table
from datamodules.unlabelled import read_inputs
from tests.datamodules.tables.helpers import opened, plots, read, saved, served, sizes


def typed():
    return plots().astype({"width": float, "depth": float, "y": float})


def per_site(name, write):
    Path(name).mkdir()
    for site, rows in typed().groupby("site"):
        write(rows.drop(columns="site"), Path(name) / site)


def sheets(name):
    with pd.ExcelWriter(name) as book:
        for site, rows in typed().groupby("site"):
            rows.drop(columns="site").to_excel(book, sheet_name=site, index=False)


def as_r_writes(name):
    rows = [f'"{i}";"{site}";{w};{d};"{kind}";{y}\n' for i, (site, w, d, kind, y) in enumerate(plots().to_numpy(), 1)]
    Path(name).write_text('"site";"width";"depth";"kind";"y"\n' + "".join(rows))


WRITERS = {
    **{f"t.csv.{end}": lambda name: plots().to_csv(name, index=False) for end in ("gz", "bz2", "xz", "zip")},
    "t.parquet": lambda name: typed().to_parquet(name),
    "categories.parquet": lambda name: typed().astype({"site": "category", "kind": "category"}).to_parquet(name),
    "partitions": lambda name: typed().to_parquet(name, partition_cols=["site"]),
    "t.xlsx": lambda name: typed().to_excel(name, index=False),
    "indented.xlsx": lambda name: typed().to_excel(name, startrow=2, startcol=1),
    "sheets.xlsx": sheets,
    "files": lambda name: per_site(name, lambda rows, stem: rows.to_csv(f"{stem}.csv", index=False)),
    "write_table.csv": as_r_writes,
    "row_names.csv": lambda name: plots().rename(index="plot{}".format).to_csv(name, quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_samples_split_and_inputs_at_prediction(name):
    def inputs(path):
        ((_, domains, rows),) = read_inputs(Path(path), clean.spec, {})
        return sorted(zip(domains, rows.tolist(), strict=True))

    clean = read(plots())
    WRITERS[name](name)
    assert served(opened(name)) == served(clean) and inputs(name) == inputs("t.csv")


@pytest.mark.parametrize("convert", [lambda frame: frame, pd.DataFrame.convert_dtypes, lambda f: f.set_index("site")])
def test_a_data_frame_gives_what_its_file_does(convert):
    assert served(opened(convert(typed()))) == served(read(plots()))


@pytest.mark.parametrize("seed", range(8))
def test_whatever_a_csv_writer_quotes_is_read_back(seed):
    rng = random.Random(seed)
    pieces = ["a", "é", ",", ";", "\t", '"', '""', "\n", "\r\n", " ", "#", "\\", "'"]
    rows = [[f"<{''.join(rng.choices(pieces, k=rng.randrange(5)))}>" for _ in range(3)] for _ in range(20)]
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=",;\t"[seed % 3], quoting=seed % 2).writerows([["site", "x", "y"], *rows])
    table = read_table("t.csv", ["site", "y"])
    assert [list(row) for row in zip(*map(table.text, table.columns), strict=True)] == rows


def test_an_error_counts_the_lines_inside_quoted_cells():
    Path("t.csv").write_text('site,kind,x,y\na,"two\nlines",1,1.5\n\na,b,2,2.5\na,b,oops,3.5\n')
    with pytest.raises(DataError, match="line 6: 'oops'"):
        opened("t.csv").summary()


def test_an_encoding_is_asked_for_and_used():
    plots().assign(site="Москва").to_csv("t.csv", index=False, encoding="cp1251")
    with pytest.raises(DataError, match=r"line 2: .*`encoding`"):
        opened("t.csv").summary()
    assert sizes(opened("t.csv", encoding="cp1251")) == {"Москва": 60}


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.xz", "t.csv.zip", "t.parquet", "t.xlsx"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_file_that_was_cut_short_is_refused_by_name(name, kept):
    WRITERS[name](name)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(DataError, match=name):
        opened(name).summary()


def test_the_size_limit_holds_for_what_a_file_unpacks_to(monkeypatch):
    Path("t.csv.gz").write_bytes(gzip.compress(raw := saved(plots()).read_bytes()))
    monkeypatch.setattr(text, "MAX_BYTES", len(raw) - 1)
    for name in ("t.csv", "t.csv.gz"):
        with pytest.raises(DataError, match="which is the limit"):
            opened(name).summary()
