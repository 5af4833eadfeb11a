"""How a model meets a trainer: it finds its data, and it is validated, tested and asked to predict."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer

from cross_learning.core import ranks
from cross_learning.core.metrics import SummedMetric
from cross_learning.errors import require
from cross_learning.training import batch_norm, dashboard, distributed, launchers, parallel
from cross_learning.training.evaluation import Scoreboard
from cross_learning.training.feeds import Feed, feed_of
from cross_learning.training.loaders import LoaderFeed
from cross_learning.training.model import TrainableModel
from cross_learning.training.optimization import Optimization

# Lightning refuses these options of the Trainer under manual optimization. Each has its defaults and our equivalent.
TRAINER_OPTIONS = {"gradient_clip_val": ((None, 0), "clip"), "accumulate_grad_batches": ((1,), "accumulate")}


class StagedModel(TrainableModel):
    """All of the LightningModule but its training loop."""

    def __init__(self, parts: Mapping[str, Any], optimization: Optimization) -> None:
        super().__init__(parts, optimization)
        self.domain_scores: dict[str, float] = {}
        """The selecting metric in every domain at the last `test` or `validate`, also where the logs leave them out."""
        self.new_data = False
        """Set it to score data that shares no sample with the run's."""
        self._feed: Feed | None = None
        self._boards: dict[str, Scoreboard] = {}
        self._built_from_validation = False

    @property
    def feed(self) -> Feed:
        """The data of the trainer's present task."""
        assert self._feed is not None
        return self._feed

    def configure_callbacks(self) -> list[Callback]:
        for name, (defaults, own) in TRAINER_OPTIONS.items():  # this hook runs before Lightning's own refusal
            given = self.trainer.state.fn == "fit" and getattr(self.trainer, name) not in defaults
            require(not given, f"The Trainer's {name} cannot work under manual optimization. Give the model `{own}`.")
        return []

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        launchers.check_world(trainer)
        ranks.work_together(trainer.world_size)
        self.seed = trainer.strategy.broadcast(self.seed)
        with ranks.refusing_together():
            self._prepare(trainer, stage)

    def _prepare(self, trainer: Trainer, stage: str) -> None:
        self._feed = feed_of(self._data) or LoaderFeed(trainer)
        self.join_ranks(self._feed.owners() if parallel.deals_domains(trainer) else None)
        if stage == "fit":
            self.check_trainer(trainer)
        if (not self.spec and self.feed.describes(stage)) or (stage == "fit" and self._built_from_validation):
            self.build_for(self.feed)
            self._built_from_validation = stage == "validate" and not self.feed.rereads
        require(
            not (self.spec.in_real_units and trainer.precision in ("bf16-true", "16-true")),
            f"{trainer.precision} would round features and targets before they are scaled. Use bf16-mixed.",
        )
        if stage == "fit":
            batch_norm.check_conversion(self, trainer)
            self.check_trainer(trainer)
            self.optimization.intercept(self)
        if self.spec:
            self.feed.attach(self, trainer.strategy.root_device)

    def teardown(self, stage: str) -> None:
        self._feed = self._fixed_owners = None
        self.optimization.forget()
        ranks.work_together(1)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_feed": None, "_boards": {}}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._built_from_validation = False
        if self._feed is not None:
            self._feed.attach(self, self.trainer.strategy.root_device)

    def _synchronize(self) -> None:
        private = self.private_names()
        distributed.share_from_first((x for name, x in self.named_buffers() if name not in private), self.trainer)
        self.pooled = not self.separated

    # Scoring and predicting

    def _start_scoring(self, stage: str) -> None:
        metrics = self.reported_metrics()
        if self.trainer.state.fn == "fit":
            metrics = [
                metric for metric in metrics if isinstance(metric, SummedMetric) or metric in self.chosen_metrics
            ]
        else:
            self.seen.check_unseen(self.feed.fingerprints(), stage, self.new_data)
        self._synchronize()
        self._boards[stage] = Scoreboard(self, metrics)

    def _finish_scoring(self, stage: str) -> None:
        board, fitting = self._boards.pop(stage), self.trainer.state.fn == "fit"
        scores = board.scores(stage, recalls=not fitting, brief=fitting and self.one_pass)
        self.domain_scores = {} if fitting or self.logged_domains() else board.by_domain(stage)
        if not self.trainer.sanity_checking:
            dashboard.publish(self, scores, self.metric)

    def on_validation_start(self) -> None:
        self._start_scoring("val")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._boards["val"].add(self.feed.step(self, "val", batch, batch_idx, dataloader_idx))

    def on_validation_epoch_end(self) -> None:
        self._finish_scoring("val")

    def on_test_start(self) -> None:
        self.on_predict_start()
        self._start_scoring("test")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._boards["test"].add(self.feed.step(self, "test", batch, batch_idx, dataloader_idx))

    def on_test_epoch_end(self) -> None:
        self._finish_scoring("test")

    def on_predict_start(self) -> None:
        require(self.seen.split, "The model is untrained. Fit it first, or give a checkpoint.")
        self._synchronize()

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """For plain loaders the outputs. For a datamodule with a spec a dict, which also says what the rows are."""
        return self.feed.predict(self, batch, dataloader_idx)
