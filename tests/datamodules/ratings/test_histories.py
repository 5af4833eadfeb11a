"""Clicks, times, the split within each user, and the halves of stored runs."""

from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

from datamodules import DataError, RatingsDataModule
from datamodules.ratings import splitting
from tests.datamodules.ratings.test_ratings import read

CLICKS = {("1", "10"): 1, ("1", "20"): 1, ("2", "10"): 1}


def stages(text, **options):
    """The pairs of user and item that are known at validation, held out there, and held out for testing."""
    Path("r.csv").write_text(text)
    data = RatingsDataModule("r.csv", **options)
    data.split_within_users(True)
    names = data.items + [item for item in data.ratings.items if item not in data.items]
    (val,), (test,) = data.val_dataloader(), data.test_dataloader()
    matrices = (np.isfinite(splitting.dense(each)) for each in (val["known"], val["held_out"], test["held_out"]))
    return [{(val["users"][row], names[column]) for row, column in np.argwhere(each)} for each in matrices]


@pytest.mark.parametrize(
    ("text", "options", "timed"),
    [
        ("user,item\n1,10\n1,20\n2,10\n1,10\n", {}, False),
        ("userId;trackId;date\n1;10;2024-01-01\n1;20;2024-01-02\n2;10;2024-01-01\n", {}, True),
        (
            "who,what,at\n1,10,5\n1,20,6\n2,10,7\n",
            {"user_column": "who", "item_column": "what", "time_column": "at"},
            True,
        ),
        (
            "user,item,rating,time\n1,10,,1\n1,20,good,1\n2,10,3,1\n",
            {"rating_column": None, "time_column": None},
            False,
        ),
        ("1\t10\n1\t20\n2\t10\n", {}, False),
        ("1,10,77\n1,20,78\n2,10,79\n", {"rating_column": None}, True),
    ],
)
def test_clicks_are_read(text, options, timed):
    Path("r.csv").write_text(text)
    ratings = RatingsDataModule("r.csv", **options).ratings
    assert read("r.csv", **options) == CLICKS and ratings.clicks and bool(ratings.read_times) == timed


@pytest.mark.parametrize(
    ("text", "options"),
    [("user,item\n1,2\n", {"rating_column": "stars"}), ("who,what\n1,2\n", {}), ("user,x\n1,2\n", {})],
)
def test_a_column_that_is_not_there_is_refused(text, options):
    Path("r.csv").write_text(text)
    with pytest.raises(DataError, match="no header row with the column"):
        read("r.csv", **options)


def test_the_latest_items_are_held_out_and_every_user_keeps_one():
    rows = [f"ann,i{item},{item * 3 % 10}" for item in range(10)] + ["ann,i0,99", "bob,i1,1", "cy,i1,2", "cy,i2,1"]
    train, val, test = stages("user,item,time\n" + "\n".join(rows))
    assert test == {("ann", "i0"), ("ann", "i3"), ("ann", "i6"), ("cy", "i1")}
    assert val == {("ann", "i9"), ("ann", "i2")}
    assert len(train) == 7 and {("bob", "i1"), ("cy", "i2")} < train


@pytest.mark.parametrize("time", ["", ",1"])
def test_equal_or_absent_times_are_split_by_the_seed_and_not_by_the_file_or_the_ids(time):
    header, rows = (
        "user,item" + ",time" * bool(time),
        [f"{user},{item}{time}" for user in range(200) for item in range(10)],
    )
    found = stages("\n".join([header, *rows]))
    assert found == stages("\n".join([header, *reversed(rows)])) != stages("\n".join([header, *rows]), split_seed=1)
    assert list(map(len, found)) == [1000, 400, 600]
    assert abs(np.bincount([int(item) for _, item in found[2]]) - 60).max() < 25


def test_unreadable_times_matter_only_where_they_are_used():
    text = "user,item,rating,time\n1,1,5,noon\n1,2,4,night\n2,1,1,noon\n2,2,1,dawn\n"
    with pytest.raises(DataError, match=r"line 2: 'noon'.*set `time_column` to null"):
        stages(text)
    assert len(read("r.csv")) == 4


def test_the_halves_are_those_of_a_dense_shuffle(tastes, monkeypatch):
    monkeypatch.setattr(splitting, "DRAWS", 100)
    ratings = tastes.round()  # with ratings of 0
    rated = ~np.isnan(ratings)
    place = np.where(rated, np.random.default_rng(3).random(ratings.shape), np.inf).argsort(1).argsort(1)
    first = place < rated.sum(1, keepdims=True) // 2
    halves = splitting.halve(csr_array((ratings[rated], rated.nonzero())), np.random.default_rng(3))
    for half, kept in zip(halves, (first, ~first), strict=True):
        np.testing.assert_array_equal(splitting.dense(half), np.where(kept, ratings, np.nan))


@pytest.mark.parametrize("inverted", [False, True])
def test_an_inverted_sushi_file_gets_a_note(inverted):
    random = np.random.default_rng(0)
    scores = random.choice(5, (200, 100), p=[0.08, 0.09, 0.23, 0.27, 0.33])
    np.savetxt("s.score", np.where(random.random(scores.shape) < 0.1, 4 - scores if inverted else scores, -1), "%d")
    assert ("29 December 2015" in " ".join(RatingsDataModule("s.score").notes())) == inverted
