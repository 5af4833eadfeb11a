"""Ratings or clicks, split by user to order items for new users, or within each user to list what comes next."""

import functools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from scipy.sparse import csr_array, vstack

from datamodules.archives import unpack
from datamodules.batches import Batch
from datamodules.errors import DataError, at_least
from datamodules.ratings.files import Format, Ratings, find_ratings, read_ratings
from datamodules.ratings.splitting import Histories, dense, fingerprint, halve
from datamodules.ratings.triples import Headings
from datamodules.readers import LATEST, reader_numbered
from datamodules.samples import STAGES
from datamodules.tables.rules import Rules, as_texts

ENOUGH_USERS = 10_000  # with fewer training users, each is split into halves several times to make more examples
MAX_HALVINGS = 16
HALVED_CELLS = 25_000_000  # and by default only until examples times items reach this
MAX_CELLS = 10**10  # fitted users times items, since scoring gives every user a score for every item
MAX_RATINGS = 10**8  # in all the examples together
BATCH_CELLS = 2**22


class RatingsDataModule(LightningDataModule):
    """Users' ratings of items. The model's objective decides how they are split.

    For pairwise, the users are split, and each one's ratings are halved at random into `known` inputs and `held_out`
    targets. For top_n, each user's items are split: the latest are held out, or random ones where there are no times.
    Batches hold scipy's sparse matrices.

    Args:
        root: A ratings file, or a folder or zip file that holds one.
        format: By default, told from the file's name and first line.
        user_column: Heading in a plain CSV.
        item_column: Heading in a plain CSV.
        rating_column: Heading in a plain CSV. Higher is better. With null, or no such column, each row is a click.
        decimal: The decimal mark, where the file leaves it in doubt.
        encoding: The text encoding, if it is not Unicode, such as cp1252.
        max_items: Keep the items that most training users have rated.
        max_users: Train on at most this many users, and validate on at most as many. Pairwise test users stay the same.
        split_seed: Seed of the split and of the halves.
        val_fraction: Share of all users, or of each user's items, on which the regularization is chosen.
        test_fraction: Share of all users, or of each user's items, held out for testing.
        halvings: For pairwise, how often each training and validation user is halved; either half is the input once.
            By default once from 10,000 training users, and up to 16 times for fewer.
        missing: What marks a missing cell, such as -1. Once given, words such as NA are ids unless listed.
        merge_spellings: Take ids such as 7 and 7.0 for one.
        reader: The version of the rules for reading. A stored run keeps its own.
        time_column: Heading in a plain CSV; by default a usual one, such as timestamp. With null, times are not used.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        format: Format | None = None,
        user_column: str = "user",
        item_column: str = "item",
        rating_column: str | None = "rating",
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
        time_column: str | None = "time",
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
        markers = None if missing is None else tuple(as_texts(missing))
        self._rules = Rules(reader_numbered(reader), markers, merge_spellings, decimal)
        self._within_users = False

    def split_within_users(self, wanted: bool) -> None:
        """Hold out part of each user's items, or else whole users. The model calls this."""
        if wanted != self._within_users:
            self._within_users = wanted
            vars(self).pop("items", None)

    @functools.cached_property
    def ratings(self) -> Ratings:
        """All that the file holds."""
        options, root = self.hparams, Path(self.hparams["root"])
        headings = Headings(*(options[f"{role}_column"] for role in Headings._fields))
        with tempfile.TemporaryDirectory() as scratch:
            if root.suffix.lower() == ".zip" and root.is_file():
                root = unpack(root, Path(scratch))
            try:
                path = find_ratings(root)
                return read_ratings(path, options["format"], headings, self._rules, options["encoding"])
            except DataError as error:  # name the zip file rather than its temporary copy
                raise DataError(str(error).replace(str(root), options["root"])) from error

    def notes(self) -> list[str]:
        """What the reader has merged, dropped or reinterpreted."""
        return self.ratings.notes

    @functools.cached_property
    def _shuffled_users(self) -> np.ndarray:
        """A user's place follows from the seed and the name, whatever the order of the file."""
        return np.argsort([fingerprint(f"{self.hparams['split_seed']}:{user}".encode()) for user in self.ratings.users])

    @functools.cached_property
    def _split(self) -> dict[str, np.ndarray]:
        """Each stage's users."""
        users, options = self._shuffled_users, self.hparams
        val, test = (math.ceil(round(options[f"{stage}_fraction"] * len(users), 6)) for stage in STAGES[1:])
        if val + test >= len(users):
            raise DataError(f"{options['root']} has {len(users)} users, which leaves none to train on. Add more.")
        train, validation, held_out = np.split(users, [len(users) - val - test, len(users) - test])
        return {"train": train[: options["max_users"]], "val": validation[: options["max_users"]], "test": held_out}

    @functools.cached_property
    def _histories(self) -> Histories:
        options, users = self.hparams, self._shuffled_users[: self.hparams["max_users"]]
        return Histories(self.ratings, users, options["split_seed"], options["val_fraction"], options["test_fraction"])

    @functools.cached_property
    def items(self) -> list[str]:
        """The columns of every batch: the items that are rated in the data of the fit. A loaded model sets its own."""
        ratings = self.ratings
        if self._within_users:
            counts = np.bincount(self._histories.fitted_columns())
        else:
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
        """Fingerprints of a stage's users, or of its pairs of user and item, by which a checkpoint knows its split.

        Users who are only numbered get a second one, of their ratings, since removing a row renumbers them.
        """
        if self._within_users:
            return torch.from_numpy(self._histories.fingerprints(stage))
        ratings, users = self.ratings, self._split[stage]
        ids = [fingerprint(ratings.users[user].encode()) for user in users]
        if ratings.numbered:
            ids += [fingerprint(row.tobytes()) for row in dense(ratings.sparse(users, ratings.items))]
        return torch.tensor(ids, dtype=torch.int64)

    @property
    def _halvings(self) -> int:
        users = len(self._split["train"])
        affordable = max(1, HALVED_CELLS // (2 * users * len(self.items)))
        return self.hparams["halvings"] or min(MAX_HALVINGS, math.ceil(ENOUGH_USERS / users), affordable)

    def fit_size(self) -> dict[str, int]:
        """Counts from which a model can tell its memory before any example is made. Refuses data over the limits."""
        ratings, items = self.ratings, len(self.items)
        kept = np.isin(ratings.items, self.items)[ratings.columns]
        counts = np.bincount(ratings.rows[kept], minlength=len(ratings.users))
        if self._within_users:
            train, val, copies = counts[self._histories.users], counts[:0], 1
        else:
            train, val, copies = counts[self._split["train"]], counts[self._split["val"]], 2 * self._halvings
        if len(train) * items > MAX_CELLS:
            raise DataError(
                f"{len(train):,} training users times {items:,} items is over the limit of {MAX_CELLS:,}. Lower "
                "`max_items` or `max_users`."
            )
        if (total := copies * int(train.sum() + val.sum())) > MAX_RATINGS:
            raise DataError(
                f"The examples would hold {total:,} ratings, over the limit of {MAX_RATINGS:,}. Lower `max_items`, "
                "`max_users` or `halvings`."
            )
        pairs = copies * int((train**2).sum()) // 8
        return {"examples": copies * len(train), "items": items, "ratings": total, "pairs": pairs}

    def _examples(self, stage: str) -> Batch:
        """A stage's users, split into halves several times. Each half is once the input and once the target."""
        matrix, random = self.ratings.sparse(self._split[stage], self.items), self._random(stage)
        first, second = zip(*(halve(matrix, random) for _ in range(self._halvings)), strict=True)
        known, held_out = vstack(first + second, format="csr"), vstack(second + first, format="csr")
        return {"ratings": matrix, "known": known, "held_out": held_out}

    def _random(self, stage: str) -> np.random.Generator:
        return np.random.default_rng([self.hparams["split_seed"], STAGES.index(stage)])

    def _batches(self, users: np.ndarray, matrices: dict[str, csr_array]) -> Iterator[Batch]:
        size = max(1, BATCH_CELLS // len(self.items))
        for start in range(0, len(users), size):
            rows = {name: matrix[start : start + size] for name, matrix in matrices.items()}
            yield {"users": [self.ratings.users[user] for user in users[start : start + size]], **rows}

    def _evaluation_batches(self, stage: str) -> Iterable[Batch]:
        if self._within_users:
            return _loader(self._batches(self._histories.users, self._histories.examples(stage, self.items)))
        known, held_out = halve(self.ratings.sparse(self._split[stage], self.items), self._random(stage))
        return _loader(self._batches(self._split[stage], {"known": known, "held_out": held_out}))

    def train_dataloader(self) -> Iterable[Batch]:
        """One batch: the solver needs all examples at once, and the validation ones to choose its regularization."""
        self.fit_size()
        if self._within_users:
            ratings = self._histories.examples("test", self.items)["known"]  # all but the test items
            return _loader([{"ratings": ratings, "validation": self._histories.examples("val", self.items)}])
        validation = self._examples("val") if len(self._split["val"]) else None
        return _loader([self._examples("train") | {"validation": validation}])

    def val_dataloader(self) -> Iterable[Batch]:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> Iterable[Batch]:
        if not self.hparams["test_fraction"]:
            raise DataError("There are no test users. Raise `test_fraction` and fit again.")
        return self._evaluation_batches("test")

    def predict_dataloader(self) -> Iterator[Batch]:
        """Every user of the file, with all of their ratings known."""
        ratings, users = self.ratings, np.arange(len(self.ratings.users))
        matrices = {"known": ratings.sparse(users, self.items)}
        if self._within_users and ratings.read_times:
            matrices["times"] = ratings.sparse(users, self.items, ratings.read_times())
        return self._batches(users, matrices)


def _loader(batches: Iterable[Batch]) -> Iterable[Batch]:
    """Lightning would take a list of batches for a list of loaders, but not a view of them."""
    return dict(enumerate(batches)).values()
