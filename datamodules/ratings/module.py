"""Ratings, split by user so that validation and test measure how well a model ranks for new users."""

import functools
import hashlib
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from datamodules.archives import unpack
from datamodules.batches import Batch
from datamodules.errors import DataError, at_least
from datamodules.ratings.files import Format, Ratings, find_ratings, read_ratings
from datamodules.samples import STAGES
from datamodules.tables.rules import LATEST, Rules, as_texts

ENOUGH_USERS = 10_000  # with fewer training users, each is split into halves several times to make more examples
MAX_HALVINGS = 16
MAX_CELLS = 10**8  # examples times items; fitting takes about 100 bytes for each
BATCH_CELLS = 2**22


class RatingsDataModule(LightningDataModule):
    """Users' ratings of items. Each user's ratings are halved at random into `known` inputs and `held_out` targets.

    Args:
        root: A ratings file, or a folder or zip file that holds one.
        format: By default, told from the file's name and first line.
        user_column: Heading in a plain CSV.
        item_column: Heading in a plain CSV.
        rating_column: Heading in a plain CSV. Higher is better.
        decimal: The decimal mark, where the file leaves it in doubt.
        encoding: By default Unicode, or else Windows-1252.
        max_items: Keep the items that most training users have rated.
        max_users: Train on at most this many users, and validate on at most as many. The test users stay the same.
        split_seed: Seed of the split and of the halves.
        val_fraction: Share of all users on whom the regularization is chosen.
        test_fraction: Share of all users who are held out for testing.
        halvings: How often each training and validation user is halved; either half is the input once. By default
            once from 10,000 training users, and up to 16 times for fewer.
        missing: What marks a missing cell, such as -1. Once given, words such as NA are ids unless listed.
        merge_spellings: Take ids such as 7 and 7.0 for one.
        reader: The version of the rules for reading. Runs of release 0.1.0 have 1, and keep it.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        format: Format | None = None,
        user_column: str = "user",
        item_column: str = "item",
        rating_column: str = "rating",
        decimal: str | None = None,
        encoding: str | None = None,
        max_items: int | None = None,
        max_users: int | None = None,
        split_seed: int = 0,
        val_fraction: float = 0.2,
        test_fraction: float = 0.3,
        halvings: int | None = None,
        missing: Sequence[str | float] | None = None,
        merge_spellings: bool = True,
        reader: int = LATEST,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        if root is None:
            raise DataError("No ratings were named. Set `root` to a ratings file, or the folder that holds it.")
        self.hparams["root"] = str(Path(root).expanduser().resolve())  # a checkpoint may be used from elsewhere
        at_least(self.hparams, max_items=2, max_users=1, split_seed=0, halvings=1)
        if not (val_fraction >= 0 and test_fraction >= 0 and val_fraction + test_fraction < 1):
            raise DataError(
                f"`val_fraction` is {val_fraction}, `test_fraction` {test_fraction}. Give shares that sum to below 1."
            )
        self._rules = Rules(reader, None if missing is None else tuple(as_texts(missing)), merge_spellings, decimal)

    @functools.cached_property
    def ratings(self) -> Ratings:
        """All that the file holds."""
        options, root = self.hparams, Path(self.hparams["root"])
        columns = [options["user_column"], options["item_column"], options["rating_column"]]
        with tempfile.TemporaryDirectory() as scratch:
            if root.suffix.lower() == ".zip" and root.is_file():
                root = unpack(root, Path(scratch))
            try:
                path = find_ratings(root)
                return read_ratings(path, options["format"], columns, self._rules, options["encoding"])
            except DataError as error:  # name the zip file rather than its temporary copy
                raise DataError(str(error).replace(str(root), options["root"])) from error

    def notes(self) -> list[str]:
        """What the reader has merged, dropped or reinterpreted."""
        return self.ratings.notes

    @functools.cached_property
    def _split(self) -> dict[str, np.ndarray]:
        """Each stage's users. A user's place follows from the seed and the name, whatever the order of the file."""
        users, options = self.ratings.users, self.hparams
        order = np.argsort([_fingerprint(f"{options['split_seed']}:{user}".encode()) for user in users])
        val, test = (math.ceil(round(options[f"{stage}_fraction"] * len(users), 6)) for stage in STAGES[1:])
        if val + test >= len(users):
            raise DataError(f"{options['root']} has {len(users)} users, which leaves none to train on. Add more.")
        train, validation, held_out = np.split(order, [len(users) - val - test, len(users) - test])
        return {"train": train[: options["max_users"]], "val": validation[: options["max_users"]], "test": held_out}

    @functools.cached_property
    def items(self) -> list[str]:
        """The columns of every batch: the items that training users have rated. A loaded model sets its own."""
        ratings = self.ratings
        counts = np.bincount(ratings.columns[np.isin(ratings.rows, self._split["train"])])
        kept = np.argsort(-counts, kind="stable")[: self.hparams["max_items"]]
        if np.count_nonzero(counts) < 2:
            raise DataError(f"The training users of {self.hparams['root']} rate fewer than 2 items. Add ratings.")
        return [ratings.items[item] for item in np.sort(kept[counts[kept] > 0])]

    @property
    def titles(self) -> list[str]:
        """What the items are called, or empty strings where the data does not say."""
        return [self.ratings.titles.get(item, "") for item in self.items]

    def user_ids(self, stage: str) -> torch.Tensor:
        """Fingerprints of a stage's users, with which a checkpoint detects a changed split.

        Users who are only numbered get a second one, of their ratings, since removing a row renumbers them.
        """
        ratings, users = self.ratings, self._split[stage]
        ids = [_fingerprint(ratings.users[user].encode()) for user in users]
        if ratings.numbered:
            ids += [_fingerprint(row.tobytes()) for row in ratings.matrix(users, ratings.items)]
        return torch.tensor(ids, dtype=torch.int64)

    def _examples(self, stage: str) -> Batch:
        """A stage's users, split into halves several times. Each half is once the input and once the target."""
        users = self._split[stage]
        num_train = len(self._split["train"])
        affordable = max(1, MAX_CELLS // 4 // (2 * num_train * len(self.items)))
        halvings = self.hparams["halvings"] or min(MAX_HALVINGS, math.ceil(ENOUGH_USERS / num_train), affordable)
        if 2 * halvings * len(users) * len(self.items) > MAX_CELLS:
            raise DataError(
                f"{2 * halvings * len(users):,} examples of {len(self.items):,} items are over the limit of "
                f"{MAX_CELLS:,} cells. Lower `max_items`, `max_users` or `halvings`."
            )
        matrix, random = self.ratings.matrix(users, self.items), self._random(stage)
        first, second = zip(*(halve(matrix, random) for _ in range(halvings)), strict=True)
        return {
            "ratings": torch.from_numpy(matrix),
            "known": torch.from_numpy(np.concatenate(first + second)),
            "held_out": torch.from_numpy(np.concatenate(second + first)),
        }

    def _random(self, stage: str) -> np.random.Generator:
        return np.random.default_rng([self.hparams["split_seed"], STAGES.index(stage)])

    def _chunks(self, users: np.ndarray) -> Iterator[tuple[list[str], np.ndarray]]:
        size = max(1, BATCH_CELLS // len(self.items))
        for start in range(0, len(users), size):
            chunk = users[start : start + size]
            yield [self.ratings.users[user] for user in chunk], self.ratings.matrix(chunk, self.items)

    def _evaluation_batches(self, stage: str) -> Iterable[Batch]:
        random, batches = self._random(stage), []
        for users, matrix in self._chunks(self._split[stage]):
            known, held_out = map(torch.from_numpy, halve(matrix, random))
            batches.append({"users": users, "known": known, "held_out": held_out})
        return _loader(batches)

    def train_dataloader(self) -> Iterable[Batch]:
        """One batch: the solver needs all examples at once, and the validation users to choose its regularization."""
        validation = self._examples("val") if len(self._split["val"]) else None
        return _loader([self._examples("train") | {"validation": validation}])

    def val_dataloader(self) -> Iterable[Batch]:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> Iterable[Batch]:
        if not len(self._split["test"]):
            raise DataError("There are no test users. Raise `test_fraction` and fit again.")
        return self._evaluation_batches("test")

    def predict_dataloader(self) -> Iterator[Batch]:
        """Every user of the file, with all of their ratings known."""
        for users, matrix in self._chunks(np.arange(len(self.ratings.users))):
            yield {"users": users, "known": torch.from_numpy(matrix)}


def _loader(batches: list[Batch]) -> Iterable[Batch]:
    """Lightning would take a list of batches for a list of loaders, but not a view of them."""
    return dict(enumerate(batches)).values()


def halve(ratings: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Split each row's ratings at random between two matrices. With an odd number, the second gets one more."""
    rated = ~np.isnan(ratings)
    place = np.where(rated, random.random(ratings.shape), np.inf).argsort(1).argsort(1)
    first = place < rated.sum(1, keepdims=True) // 2
    return np.where(first, ratings, np.nan), np.where(first, np.nan, ratings)


def _fingerprint(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big", signed=True)
