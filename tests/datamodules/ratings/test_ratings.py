"""The ratings readers, and the split that keeps test users and held-out ratings away from the model."""

import zipfile

import numpy as np
import pytest
import torch
import xlwt

from datamodules import DataError, RatingsDataModule
from datamodules.ratings.splitting import dense

JESTER = {("1", "1"): -7.82, ("1", "3"): 0, ("2", "2"): 10}
PLAIN = {("ann", "tea"): 4.5, ("bob", "café"): 1}


def read(root, **options):
    ratings = RatingsDataModule(root, **options).ratings
    triples = zip(ratings.rows, ratings.columns, ratings.values, strict=True)
    return {(ratings.users[row], ratings.items[column]): value for row, column, value in triples}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("u.data", "196\t242\t3\t881250949\n7\t10\t5\t891717742\t\n", {("196", "242"): 3, ("7", "10"): 5}),
        ("jester-data-1.csv", "2,-7.82,99,0\n1,99,10,99\n", JESTER),
        ("jester.csv", "\ufeffJester\r\ncount;a;b;c\r\n2;-7,82;99;0\r\n;;;\r\n1;99;10;99\r\n", JESTER),
        ("sushi3b.5000.10.score", "-1 0 4\n2 -1 -1 \n", {("1", "1"): 0, ("1", "2"): 4, ("2", "0"): 2}),
        ("a.order", "5 1\n0 2 4 0\n0 2 1 4\n", {("1", "4"): 1, ("1", "0"): 0, ("2", "1"): 1, ("2", "4"): 0}),
        ("mine.csv", "user,item,rating\nann,tea,4.5\nbob,café,1\n", PLAIN),
        ("mine.csv", "Export\nRating;Item;When;User\n4,5;tea;x;ann\n1;café;x;bob\n1;café;y;bob\nNA;tea;x;bob\n", PLAIN),
        ("mine.csv", "user,item,rating\na b,007,1\na\u00a0b,7,2\n", {("a b", "007"): 1, ("a b", "7"): 2}),
    ],
)
def test_reads_each_format_from_a_file_a_folder_and_a_zip(tmp_path, name, content, expected):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / name).write_bytes(content.encode())
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.writestr(f"inner/{name}", content)
    for root in (tmp_path / "inner" / name, tmp_path, tmp_path / "download.zip"):
        assert read(root) == expected


def test_reads_jesters_spreadsheet(tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("jester")
    for (row, column), value in np.ndenumerate([[2, -7.82, 99, 0], [1, 99, 10, 99]]):
        sheet.write(row, column, float(value))
    book.save(tmp_path / "jester-data-3.xls")
    assert read(tmp_path) == JESTER


def test_ids_that_differ_in_case_stay_apart_with_a_warning(tmp_path):
    (tmp_path / "r.csv").write_text("user,item,rating\naB,x,1\nAb,x,2\n")
    with pytest.warns(UserWarning, match="'Ab', 'aB' in 'user' count as two"):
        assert read(tmp_path) == {("aB", "x"): 1, ("Ab", "x"): 2}


def test_headings_can_be_named(tmp_path):
    (tmp_path / "ratings.csv").write_text("userId,movieId,stars\n1,2,3.5\n")
    assert read(tmp_path, user_column="userId", item_column="movieId", rating_column="stars") == {("1", "2"): 3.5}


def test_titles_come_from_the_item_file_of_the_same_set(tmp_path):
    (tmp_path / "u.data").write_text("1\t1\t3\t0\n1\t2\t3\t0\n")
    (tmp_path / "u.item").write_bytes("2|Cérémonie, La (1995)|x\n".encode("latin-1"))
    assert RatingsDataModule(tmp_path, val_fraction=0, test_fraction=0).titles == ["", "Cérémonie, La (1995)"]
    (tmp_path / "sushi3.idata").write_text("0\tebi\t1\n1\tanago\t1\n2\tmaguro\t1\n")
    for size, titles in ((3, ["ebi", "anago"]), (2, ["", ""])):
        (tmp_path / "x.order").write_text(f"{size} 1\n0 2 1 0\n")
        assert RatingsDataModule(tmp_path / "x.order", val_fraction=0, test_fraction=0).titles == titles


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("u.data", "1\t1\t3\t0\n\n1\t2\t3\n", "line 3: 3 values where 4"),
        ("u.data", "1\t1\t3\t0\n1\t2\t6\t0\n", "line 2: 6 in 'rating' should be from 1 to 5"),
        ("u.data", "1\t1\t3\t0\nx\t2\t3\t0\n", "line 2: 'x' in 'user'"),
        ("u.data", "x\t2\t3\t0\n1\t1\t3\t0\n", "line 1: 'x' in 'user'"),
        ("u.data", "", "no row of numbers"),
        ("jester.csv", "1,99,2\n1,99,2\n1,5\n", "line 3: 2 values where 3"),
        ("jester.csv", "1,99,2\n1,99,20\n", "line 2: 20 in 'column 3' should be from -10 to 10"),
        ("jester.csv", "-7.8,99,2\n1,99,2\n", "line 1: -7.8 .* number of jokes"),
        ("jester.csv", "0,99,99\n", "holds no rating"),
        ("jester.xls", "not a workbook", "not a readable .xls"),
        ("s.score", "0 1\n2 5\n", "line 2: 5 in 'column 2' should be from 0 to 4"),
        ("s.order", "0 2 1 0\n", "line 1: the header"),
        ("s.order", "3 1\n0 2 1 0\n0 2 1 1\n", "line 3: an item appears twice"),
        ("s.order", "3 1\n0 2 3 0\n", "line 2: 3 .* from 0 to 2"),
        ("r.csv", "user,item,rating\na,x,1\na,y,good\n", "line 3: 'good'"),
        ("r.csv", "user,film,rating\na,x,1\n", "column 'item'"),
    ],
)
def test_a_malformed_file_is_reported_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(tmp_path)


def test_a_folder_must_hold_exactly_one_set(tmp_path):
    with pytest.raises(DataError, match=r"holds no u\.data"):
        read(tmp_path)
    for number in (1, 2):
        (tmp_path / f"jester-data-{number}.csv").write_text("1,99,2\n")
    with pytest.raises(DataError, match=r"several ratings files: 'jester-data-1\.csv', 'jester-data-2\.csv'"):
        read(tmp_path)


def names(loader):
    return [user for batch in loader for user in batch["users"]]


def test_users_are_split_and_their_ratings_halved(tmp_path, tastes, write_ratings):
    data = RatingsDataModule(write_ratings(tmp_path / "r.csv", tastes), halvings=2)
    (train,), (test,) = data.train_dataloader(), data.test_dataloader()
    validation, tested, ratings = names(data.val_dataloader()), test["users"], dense(train["ratings"])
    assert (len(ratings), len(validation), len(tested), len({*validation, *tested})) == (75, 30, 45, 75)
    assert sorted(map(str, ratings)) == sorted(
        str(row) for user, row in enumerate(tastes) if f"u{user}" not in validation + tested
    )
    test_ratings = tastes[[int(user[1:]) for user in tested]]
    for batch, whole in ((train, np.tile(ratings, (4, 1))), (test, test_ratings)):
        known, held_out = (torch.tensor(dense(batch[name])).isfinite() for name in ("known", "held_out"))
        assert not (known & held_out).any() and ((known.sum(1) - held_out.sum(1)).abs() <= 1).all()
        np.testing.assert_array_equal(np.fmax(dense(batch["known"]), dense(batch["held_out"])), whole)


def test_the_split_follows_its_seed_and_not_the_files_order(tmp_path, tastes, write_ratings):
    header, *rows = write_ratings(tmp_path / "a.csv", tastes).read_text().splitlines()
    (tmp_path / "b.csv").write_text("\n".join([header, *reversed(rows)]))
    (first,), (second,) = (RatingsDataModule(tmp_path / name).test_dataloader() for name in ("a.csv", "b.csv"))
    np.testing.assert_equal(dense(first["known"]), dense(second["known"]))
    assert names(RatingsDataModule(tmp_path / "a.csv", max_users=9).test_dataloader()) == first["users"]
    assert set(names(RatingsDataModule(tmp_path / "a.csv", split_seed=1).test_dataloader())) != set(first["users"])


def test_items_are_chosen_without_the_test_users(tmp_path, tastes, write_ratings):
    path = write_ratings(tmp_path / "r.csv", np.where(np.arange(150)[:, None] < 10 * np.arange(12), tastes, np.nan))
    before = RatingsDataModule(path, max_items=9)
    extra = "".join(f"{user},new,1\n" for user in names(before.test_dataloader()))
    path.write_text(path.read_text() + extra)
    assert RatingsDataModule(path, max_items=9).items == before.items == [f"i{n}" for n in range(3, 12)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_fraction": 0.7}, "sum to below 1"),
        ({"test_fraction": float("nan")}, "sum to below 1"),
        ({"max_items": 1}, "Give 2 or more"),
        ({"halvings": 10**6}, "Lower `max_items`"),
        ({"val_fraction": 0.699}, "none to train on"),
    ],
)
def test_unusable_options_are_refused(tmp_path, tastes, write_ratings, options, message):
    with pytest.raises(DataError, match=message):
        RatingsDataModule(write_ratings(tmp_path / "r.csv", tastes), **options).train_dataloader()
