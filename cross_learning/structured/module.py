"""Ranking items for a user by low-rank structured prediction, behind Lightning's fit, test and predict."""

import dataclasses
import math
from typing import Any, Literal, cast

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from cross_learning.errors import UsageError, require
from cross_learning.structured import PairwiseLoss, RatingFeatures, RidgeEstimator, TraceNormEstimator
from cross_learning.structured.arrays import check_choice
from cross_learning.structured.estimators import SurrogateEstimator
from cross_learning.structured.path import Penalty, Solver
from cross_learning.structured.predictor import Predictor
from cross_learning.structured.ranking import Decoder, Tasks, has_gap
from cross_learning.training.checkpoints import StoredModule
from cross_learning.training.evaluation import Batch
from cross_learning.training.leaks import refuse_seen

Kernel = Literal["linear", "gaussian"]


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
    ) -> None:
        super().__init__()
        check_choice("penalty", penalty, Penalty)
        check_choice("kernel", kernel, Kernel)
        if penalty == "ridge":
            require(rank is None and solver == "subspace", "Ridge has no rank or solver. Omit `rank` and `solver`.")
        self._estimator(PairwiseLoss(tasks, decoder)).check_options()
        self.automatic_optimization = False
        self.items: list[str] = []
        """The columns of the ratings that `forward` takes, and what its indices refer to."""
        self.titles: list[str] = []
        self._features, self._tasks = RatingFeatures(), tasks
        self._predictor: Predictor | None = None
        self._seen_users: dict[str, Tensor] = {}
        self._losses: list[np.ndarray] = []
        # Lightning counts steps, and so decides when to save, only through an optimizer.
        self._step_counter = nn.Parameter(torch.zeros(()))

    def _estimator(self, loss: PairwiseLoss) -> SurrogateEstimator:
        options = {name: self.hparams[name] for name in ("kernel", "gamma", "regularization", "tol", "max_iter")}
        if self.hparams["penalty"] == "ridge":
            return RidgeEstimator(loss, device=self.device, **options)
        options |= {name: self.hparams[name] for name in ("rank", "solver")}
        return TraceNormEstimator(loss, device=self.device, **options)

    def forward(self, ratings: Tensor) -> Tensor:
        """All item indices, best first, for each row of users x items ratings with NaN where there is none."""
        require(self._predictor is not None, "The model is untrained. Fit it first, or give a checkpoint.")
        assert self._predictor is not None
        inputs = torch.as_tensor(self._features.transform(ratings), device=self.device)
        order = self._predictor.to(self.device).predict(inputs, PairwiseLoss(self._tasks, self.hparams["decoder"]))
        return torch.as_tensor(order, device=self.device)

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
        require(hasattr(self._data, "user_ids"), "This model ranks from ratings. Give it a RatingsDataModule as data.")
        return []

    def configure_optimizers(self) -> Optimizer:
        return torch.optim.SGD([self._step_counter], lr=0.0)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        try:
            estimator = self._fit(batch)
        except MemoryError as error:
            cause = str(error).partition(":")[0] or "Memory ran out"
            raise UsageError(
                f"{cause}. Lower `max_users`, `max_items` or `halvings`, or keep the default `kernel` and `tasks`."
            ) from error
        self._predictor, self._tasks = estimator.predictor_, self.hparams["tasks"]
        self.items, self.titles = list(self._data.items), list(self._data.titles)
        # Remember who must not be scored later. A fingerprint that two stages share by chance is not a leak.
        ids = {stage: self._data.user_ids(stage) for stage in ("train", "val", "test")}
        for stage, before in (("val", ids["train"]), ("test", torch.cat([ids["train"], ids["val"]]))):
            self._seen_users[stage] = before[~torch.isin(before, ids[stage])]
        self._log_path(estimator)
        cast(Optimizer, self.optimizers()).step()
        self.trainer.should_stop = True

    def _fit(self, batch: Batch) -> SurrogateEstimator:
        choosing = self.hparams["regularization"] is None or np.size(self.hparams["regularization"]) > 1
        val = batch["validation"] if choosing else None
        require(
            val is not None or not choosing,
            "There are no validation users to choose on. Raise `val_fraction`, or set `regularization`.",
        )
        for stage, examples in (("training", batch), ("validation", val)):
            require(
                examples is None or bool(has_gap(examples["held_out"]).any()),
                f"No {stage} user has two different ratings in a half of theirs, so there is no order to learn from. "
                "Give users with 3 or more ratings that are not all alike.",
            )
        transform = self._features.fit(batch["ratings"]).transform
        loss = PairwiseLoss(self.hparams["tasks"], self.hparams["decoder"], self._features.popularity_)
        validation = None if val is None else (transform(val["known"]), val["held_out"])
        return self._estimator(loss).fit(transform(batch["known"]), batch["held_out"], validation)

    def _log_path(self, estimator: SurrogateEstimator) -> None:
        chosen = {name: getattr(estimator, f"{name}_") for name in ("regularization", "rank", "certificate")}
        self.log_dict({name: float(value) for name, value in chosen.items() if math.isfinite(value)}, logger=False)
        for logger in self.loggers:
            logger.log_hyperparams(dict(self.hparams))
            for step, point in enumerate(estimator.path_ or [chosen]):
                logger.log_metrics({f"path/{k}": v for k, v in point.items() if math.isfinite(v)}, step=step)

    def _start_scoring(self, stage: str) -> None:
        self._losses = []
        if self._predictor is None or self.trainer.state.fn == "fit":
            return
        refuse_seen(self._data.user_ids(stage), self._seen_users[stage], f"{stage} users were used to fit this model")
        require(
            self._data.items == self.items,
            "The data's items are not those that this model ranks. Use the original ratings and data options, or fit "
            "again.",
        )

    def _score(self, batch: Batch) -> None:
        personal = self(batch["known"])
        popular = np.tile(np.argsort(-self._features.popularity_, kind="stable"), (len(personal), 1))
        self._losses.append(np.stack([PairwiseLoss()(order, batch["held_out"]) for order in (personal, popular)]))

    def _finish_scoring(self, stage: str) -> None:
        losses = np.concatenate([np.empty((2, 0)), *self._losses], axis=1)
        losses = losses[:, ~np.isnan(losses[0])]
        require(
            losses.size > 0 or self.trainer.state.fn == "fit",
            f"No {stage} user has two different held-out ratings, so none can be scored. Give more ratings.",
        )
        if losses.size:
            self.log(f"{stage}/pairwise_loss", float(losses[0].mean()), prog_bar=True)
            self.log(f"{stage}/pairwise_loss_popularity", float(losses[1].mean()))
            self.log(f"{stage}/users", float(losses.shape[1]))

    def on_validation_start(self) -> None:
        self._start_scoring("val")

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if not self.trainer.sanity_checking:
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
        known = nn.functional.pad(batch["known"], (0, 1), value=math.nan)
        return {"users": batch["users"], "order": self(known[:, [place.get(item, -1) for item in self.items]])}

    def get_extra_state(self) -> dict[str, Any]:
        if self._predictor is None:
            return {}
        return {
            "predictor": dataclasses.asdict(self._predictor),
            "tasks": self._tasks,
            "items": self.items,
            "titles": self.titles,
            "popularity": torch.tensor(self._features.popularity_),
            "scale": self._features.scale_,
            "seen_users": self._seen_users,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state:
            self._predictor, self._tasks = Predictor(**state["predictor"]), state["tasks"]
            self.items, self.titles = state["items"], state["titles"]
            self._features.popularity_, self._features.scale_ = state["popularity"].cpu().numpy(), state["scale"]
            self._seen_users = {stage: ids.cpu() for stage, ids in state["seen_users"].items()}
