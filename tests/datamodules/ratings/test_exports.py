"""Ratings as other programs write them: respelt ids, missing values, no header, and items that were rated again."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from datamodules import RatingsDataModule
from tests.datamodules.ratings.test_ratings import read

ROWS = [(u, i, 1 + (u * i) % 5, 978300000 + 10 * u + i) for u in range(1, 31) for i in range(1, 11) if (u + i) % 10 > 2]
EXPECTED = {(str(user), str(item)): rating for user, item, rating, _ in ROWS}
FILMS = [(item, f"Film {item}, The (1990)") for item in range(1, 11)]


def lines(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def table(rows, header="user,item,rating,timestamp"):
    Path("r.csv").write_text(f"{header}\n{lines(rows)}")
    return "r.csv"


def notes(root, **options):
    return " ".join(RatingsDataModule(root, **options).notes())


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("spelling", ["{}.0", "{}.00", " {} "])
def test_an_id_in_two_spellings_is_one_id(column, spelling):
    rows = [list(row) for row in ROWS]
    for row in rows[::2]:
        row[column] = spelling.format(row[column])
    assert read(table(rows)) == EXPECTED
    if "." in spelling:
        assert "are taken as one value" in notes("r.csv")
        assert spelling.format(9) in {pair[column] for pair in read("r.csv", merge_spellings=False)}


def test_predict_knows_an_item_in_another_spelling(cli):
    cli(f"fit --config movielens --data.root {table(ROWS)} --data.halvings 1 --model.regularization 1 --name a")
    outputs = []
    for spelling in ("{}", "{}.0"):
        table([(user, spelling.format(item), *rest) for user, item, *rest in ROWS])
        assert "does not rank" not in cli("predict --ckpt_path runs/a/checkpoints/last.ckpt --inputs r.csv").out
        outputs.append(Path("predictions.csv").read_text())
    assert outputs[0] == outputs[1] and len(outputs[0].splitlines()) == 1 + 30 * 3


@pytest.mark.parametrize("marker", ["", "NA", "NaN", "NULL", "\\N", ".", "<NA>"])
def test_a_missing_cell_is_no_user_item_or_rating(marker):
    root = table([*ROWS, (marker, 1, 5, 0), (1, marker, 5, 0), (1, 1, marker, 0)])
    assert read(root) == EXPECTED and len(RatingsDataModule(root).ratings.items) == 10
    for note in ("(line 212) is left out", "(line 213) is left out", "missing in 1 rows"):
        assert note in notes(root)


def test_markers_can_be_declared():
    root = table([*ROWS, ("NA", 1, 5, 0), (1, 1, -99, 0)])
    assert "set `missing` to [-99]" in notes(root)
    assert read(root, missing=[-99]) == EXPECTED | {("NA", "1"): 5}


@pytest.mark.parametrize(
    "files",
    [
        {"ratings.dat": lines(ROWS, "::"), "movies.dat": lines([(*film, "Drama") for film in FILMS], "::")},
        {
            "ratings.csv": "userId,movieId,rating,timestamp\n" + lines(ROWS),
            "movies.csv": "movieId,title,genres\n" + lines((item, f'"{title}"', "Drama") for item, title in FILMS),
            "tags.csv": "userId,movieId,tag,timestamp\n1,1,fun,0\n",
        },
        {"a.csv": "Customer_ID;Product_ID;Stars;Title\n" + lines([(*r[:3], FILMS[r[1] - 1][1]) for r in ROWS], ";")},
        {"a.tsv": lines([row[:3] for row in ROWS], "\t")},
        {"a.csv": lines(ROWS)},
        {"ratings.txt": lines(ROWS, " ")},
    ],
    ids=["1m", "latest", "own headings", "no header", "no header but times", "spaces"],
)
def test_usual_layouts_are_read_with_their_titles(files, tmp_path):
    for name, content in files.items():
        Path(name).write_text(content)
    assert read(tmp_path) == EXPECTED and len(EXPECTED) == 210
    titled = any("Film" in content for content in files.values())
    assert RatingsDataModule(tmp_path).titles == [title if titled else "" for _, title in FILMS]


def test_parquet_workbooks_and_compressed_text_are_read():
    frame = pd.DataFrame(ROWS, columns=["user_id", "item_id", "rating", "timestamp"])
    frame.to_parquet("r.parquet")
    frame.to_excel("r.xlsx", index=False)
    Path("r.csv.gz").write_bytes(gzip.compress(frame.to_csv(index=False).encode()))
    assert read("r.parquet") == read("r.xlsx") == read("r.csv.gz") == EXPECTED


@pytest.mark.parametrize(
    ("heading", "times", "latest", "note"),
    [
        ("timestamp", [20, 100, 3], 2, "latest by 'timestamp'"),
        ("date", ["2020-11-01", "2020-02-01", "2019-12-31"], 1, "latest by 'date'"),
        ("date", ["13/01/2020", "02/02/2020", "30/12/2019"], 2, "latest by 'date'"),
        ("time", [5, 5, ""], 2, "latest by 'time'"),
        ("shop", [3, 2, 1], 3, "last in the file"),
    ],
)
def test_the_latest_rating_counts(heading, times, latest, note):
    rows = [("ann", "tea", rating, time) for rating, time in enumerate(times, start=1)]
    root = table([*rows, ("bob", "tea", 4, times[0])], f"user,item,rating,{heading}")
    assert read(root) == {("ann", "tea"): latest, ("bob", "tea"): 4}
    assert "again on line 3" in notes(root) and note in notes(root)


def test_inspect_and_fit_print_the_notes(cli):
    options = f"--config movielens --data.root {table([*ROWS, (1, 'NA', 5, 0)])}"
    summary = json.loads(cli(f"inspect {options} --json").out)
    assert (summary["ratings"], summary["users"], summary["items"]) == (210, 30, 10)
    (problem,) = summary["problems"]
    assert problem in cli(f"fit {options} --data.halvings 1 --model.regularization 1").out


@pytest.mark.parametrize(
    ("root", "files"),
    [
        ("a.csv", {"a.csv": "user,item,rating\n1,2,3\n"}),
        ("a.csv", {"a.csv": "userId,movieId,rating,timestamp\n" + lines(ROWS)}),
        ("a.csv", {"a.csv": "user,item\n1,2\n"}),
        ("a.tsv", {"a.tsv": lines(ROWS, "\t")}),
        ("jester.csv", {"jester.csv": "2,-7.82,99,0\n"}),
        (".", {"ratings.dat": lines(ROWS, "::"), "movies.dat": lines(FILMS, "::")}),
        (".", {"u.data": lines(ROWS, "\t"), "u.item": lines(FILMS, "|")}),
    ],
)
def test_ratings_given_as_a_table_of_sites_get_a_hint(root, files, refused):
    for name, content in files.items():
        Path(name).write_text(content)
    assert "If these are ratings of items to rank, add --config" in refused(f"fit --data.root {root}")
