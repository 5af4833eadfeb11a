"""Ranking items for a user by low-rank structured prediction, behind Lightning's fit, test and predict."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Iterator
from typing import Any, Literal, cast

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from cross_learning.errors import UsageError, require
from cross_learning.structured.arrays import as_matrix, check_choice
from cross_learning.structured.pairwise import PairwiseRanker
from cross_learning.structured.path import Penalty, Solver
from cross_learning.structured.predictor import Predictor
from cross_learning.structured.ranker import Ranker, sparse_in
from cross_learning.structured.ranking import Decoder, Tasks
from cross_learning.structured.sparse import SparseMatrix
from cross_learning.structured.top_n import TopNRanker, best_items
from cross_learning.training.checkpoints import StoredModule
from cross_learning.training.feeds import Batch
from cross_learning.training.fingerprints import refuse_seen

Kernel = Literal["linear", "gaussian"]
Objective = Literal["pairwise", "top_n"]


class LowRankStructuredPrediction(StoredModule):
    """Learns to order all items from the ratings that a user has given. The whole fit is one training step.

    Args:
        penalty: trace_norm makes the items share a low-rank representation; ridge learns each alone.
        regularization: The penalty's weight, or several to choose from. By default a path, chosen on validation.
        rank: An upper limit for the trace norm. By default the solver finds the optimum's rank.
        solver: subspace, or descent for the paper's Algorithm 1, which needs a rank.
        kernel: On the features of a user's ratings. gaussian holds a matrix of examples by examples.
        gamma: Of the Gaussian kernel. By default one over the mean squared distance.
        tasks: One regression task for each of the items, or for each of their pairs as in the paper.
        decoder: How pairs become an order.
        tol: Stop when the objective improves by less than this share of all that it has improved.
        max_iter: Limit on the solver's rounds or steps for each regularization.
        objective: pairwise orders items by the ratings that a user would give them. top_n lists the items that a user
            will take up or like, and needs no ratings.
        min_rating: For top_n, the lowest rating that counts as liking an item. By default every rating does.
    """

    def __init__(
        self,
        penalty: Penalty = "trace_norm",
        regularization: float | list[float] | None = None,
        rank: int | None = None,
        solver: Solver = "subspace",
        kernel: Kernel = "linear",
        gamma: float | None = None,
        tasks: Tasks = "items",
        decoder: Decoder = "feedback_arc_set",
        tol: float = 1e-4,
        max_iter: int | None = None,
        objective: Objective = "pairwise",
        min_rating: float | None = None,
    ) -> None:
        super().__init__()
        check_choice("penalty", penalty, Penalty)
        check_choice("kernel", kernel, Kernel)
        check_choice("objective", objective, Objective)
        if penalty == "ridge":
            require(rank is None and solver == "subspace", "Ridge has no rank or solver. Omit `rank` and `solver`.")
        self._ranker: Ranker = (TopNRanker if self._top_n else PairwiseRanker)(self.hparams)
        self.automatic_optimization = False
        self.items: list[str] = []
        """The columns of the ratings that `forward` takes, and what its indices refer to."""
        self.titles: list[str] = []
        self._seen_users: dict[str, Tensor] = {}
        self._started = time.monotonic()
        self._figures: list[dict[str, Tensor]] = []
        # Lightning counts steps, and so decides when to save, only through an optimizer.
        self._step_counter = nn.Parameter(torch.zeros(()))

    @property
    def _top_n(self) -> bool:
        return self.hparams["objective"] == "top_n"

    @property
    def weighs_recent_items(self) -> bool:
        """Whether the times of a user's items change the list."""
        return isinstance(self._ranker, TopNRanker) and self._ranker.half_life < math.inf

    def forward(self, ratings: Tensor, times: Tensor | None = None) -> Tensor:
        """All item indices, best first, for each row of users x items ratings with NaN where there is none.

        A top_n model weighs recent items more if it is given their `times`, in a matrix of the same shape.
        """
        self._require_trained()
        matrix = as_matrix(ratings, "ratings", self.device, missing=True)
        require(matrix.shape[1] == len(self.items), f"Give {len(self.items)} columns of ratings, one for each item.")
        known, when = SparseMatrix.from_ratings(matrix), None
        if times is not None:
            times = as_matrix(times, "times", self.device, missing=True)
            require(times.shape == matrix.shape, "Give the times in a matrix of the same shape as the ratings.")
            when = known.with_values(times[known.rows, known.columns].nan_to_num(-math.inf))
        return best_items(self._ranker.scores(known, when), None)

    def lists(self, batch: Batch, top: int | None, include_rated: bool) -> Tensor:
        """The indices of the best items for a batch whose columns are `items`, and -1 where none is left."""
        self._require_trained()
        known, times = (sparse_in(batch, name, self.device) for name in ("known", "times"))
        return best_items(self._ranker.scores(known, times), top, None if include_rated else known)

    def _require_trained(self) -> None:
        require(self._ranker.predictor is not None, "The model is untrained. Fit it first, or give a checkpoint.")

    def check_trainer(self, trainer: Trainer) -> None:
        """Refuse a Trainer that the solver cannot use."""
        require(trainer.world_size == 1, f"Ranking runs on one device, not {trainer.world_size}. Set `devices` 1.")
        require(trainer.strategy.root_device.type != "mps", "MPS has no float64. Set `accelerator` cpu.")
        require(
            trainer.precision in ("32-true", "64-true"),
            f"The solver computes in float64, not in {trainer.precision}. Leave `precision` out.",
        )

    def configure_callbacks(self) -> list[Callback]:
        self.check_trainer(self.trainer)  # the only hook that runs before the ranks wait for each other
        return []

    def setup(self, stage: str) -> None:
        """Have the data split for the objective, and refuse a fit that is too large before its examples are made."""
        data = self._data
        require(hasattr(data, "fit_size"), "This model ranks from ratings. Give it a RatingsDataModule as data.")
        data.split_within_users(self._top_n)
        if stage != "fit":
            return
        require(
            self._top_n or not data.ratings.clicks,
            "The data has no ratings to order. Name their column with `rating_column`, or set `objective` top_n.",
        )
        require(
            self.hparams["min_rating"] is None or not data.ratings.clicks,
            "The data has no ratings. Name their column with `rating_column`, or omit `min_rating`.",
        )
        self._started, size = time.monotonic(), data.fit_size()
        with self._memory_advice():
            self._ranker.check_size(size, self.trainer.strategy.root_device)
        examples = f"{size['examples']:,} {'users' if self._top_n else 'examples'}"
        self._say(f"Fitting {examples} and {size['items']:,} items.")
        if self._top_n:
            self._say(f"Each user's {'latest' if data.ratings.read_times else 'randomly chosen'} items are held out.")

    @contextlib.contextmanager
    def _memory_advice(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            cause = str(error).partition(":")[0] or "Memory ran out"
            remedy = "`max_users`, `max_items` or `halvings`, or keep the default `penalty`, `kernel` and `tasks`"
            raise UsageError(f"{cause}. Lower {'`max_users` or `max_items`' if self._top_n else remedy}.") from error

    def _say(self, line: str) -> None:
        """Print progress, unless the trainer shows none."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if self.trainer.progress_bar_callback or any(getattr(each, "shows_progress", False) for each in callbacks):
            tqdm.write(line)
            sys.stdout.flush()

    def _say_point(self, point: dict[str, float]) -> None:
        figures = "".join(f"  {name} {value:.4g}" for name, value in point.items() if math.isfinite(value))
        self._say(f"{time.monotonic() - self._started:4.0f} s{figures}")

    def configure_optimizers(self) -> Optimizer:
        return torch.optim.SGD([self._step_counter], lr=0.0)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        with self._memory_advice():
            self._ranker.fit(batch, self.device, self._say_point)
        self.items, self.titles = list(self._data.items), list(self._data.titles)
        # Remember who must not be scored later. A fingerprint that two stages share by chance is not a leak.
        ids = {stage: self._data.user_ids(stage) for stage in ("train", "val", "test")}
        before = torch.cat([ids["train"], ids["val"]])
        self._seen_users["test"] = before[~torch.isin(before, ids["test"])]
        if self._top_n:  # it was fitted on the validation items too, so they are only checked for being the same
            self._seen_users["val"] = ids["val"].sum()
        else:
            self._seen_users["val"] = ids["train"][~torch.isin(ids["train"], ids["val"])]
        self._log_path()
        cast(Optimizer, self.optimizers()).step()
        self.trainer.should_stop = True

    def _log_path(self) -> None:
        chosen = self._ranker.chosen
        self.log_dict({name: float(value) for name, value in chosen.items() if math.isfinite(value)}, logger=False)
        for logger in self.loggers:
            logger.log_hyperparams(dict(self.hparams))
            for step, point in enumerate(self._ranker.path or [chosen]):
                logger.log_metrics({f"path/{k}": v for k, v in point.items() if math.isfinite(v)}, step=step)

    def _start_scoring(self, stage: str) -> None:
        self._figures = []
        if self.trainer.state.fn == "fit":
            return
        self._require_trained()
        ids, seen = self._data.user_ids(stage), self._seen_users[stage]
        if self._top_n and stage == "val":
            require(ids.sum() == seen, "The validation items are not those of the fit. Restore the data, or fit again.")
        else:
            refuse_seen(ids, seen, f"{stage} {'items' if self._top_n else 'users'} were used to fit this model")
        require(
            self._data.items == self.items,
            "The data's items are not those that this model ranks. Use the original ratings and data options, or fit "
            "again.",
        )

    def _score(self, batch: Batch) -> None:
        matrices = (sparse_in(batch, name, self.device) for name in ("known", "times", "held_out"))
        self._figures.append(self._ranker.metrics(*matrices))

    def _finish_scoring(self, stage: str) -> None:
        means: dict[str, float] = {}
        if stage == "val" and isinstance(self._ranker, TopNRanker):
            means = self._ranker.validated
        elif self._figures:
            figures = {name: torch.cat([batch[name] for batch in self._figures]) for name in self._figures[0]}
            if users := int((~next(iter(figures.values())).isnan()).sum()):
                means = {name: float(values.nanmean()) for name, values in figures.items()} | {"users": users}
        lacking = "a held-out item that counts" if self._top_n else "two different held-out ratings"
        require(
            means or self.trainer.state.fn == "fit",
            f"No {stage} user has {lacking}, so none can be scored. Give more ratings.",
        )
        for place, (name, value) in enumerate(means.items()):
            self.log(f"{stage}/{name}", float(value), prog_bar=not place)

    def on_validation_start(self) -> None:
        self._start_scoring("val")

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if not self.trainer.sanity_checking and not self._top_n:
            self._score(batch)

    def on_validation_epoch_end(self) -> None:
        self._finish_scoring("val")

    def on_test_start(self) -> None:
        self._start_scoring("test")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._score(batch)

    def on_test_epoch_end(self) -> None:
        self._finish_scoring("test")

    def predict_step(self, batch: Batch, batch_idx: int) -> Batch:
        """The users' names, and each one's `order` of indices into `items`."""
        place = {item: column for column, item in enumerate(self._data.items)}
        columns = [place.get(item, -1) for item in self.items]
        matrices = (sparse_in(batch, name).dense(math.nan) for name in ("known", "times") if name in batch)
        aligned = (nn.functional.pad(m.nan_to_num(math.nan), (0, 1), value=math.nan)[:, columns] for m in matrices)
        return {"users": batch["users"], "order": self(*aligned)}

    def get_extra_state(self) -> dict[str, Any]:
        if self._ranker.predictor is None:
            return {}
        shared = {"items": self.items, "titles": self.titles, "seen_users": self._seen_users}
        return {"predictor": dataclasses.asdict(self._ranker.predictor), **shared, **self._ranker.state()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state:
            fitted = "top_n" if "half_life" in state else "pairwise"
            require(fitted == self.hparams["objective"], f"The checkpoint was fitted for {fitted}. Omit `objective`.")
            self._ranker.predictor = Predictor(**state["predictor"])
            self._ranker.load(state)
            self.items, self.titles = state["items"], state["titles"]
            self._seen_users = {stage: ids.cpu() for stage, ids in state["seen_users"].items()}
