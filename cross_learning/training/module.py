"""The one training loop, for any method, task networks, target and metric."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from cross_learning.core import ranks
from cross_learning.core.factories import Factory
from cross_learning.core.methods.base import DEFAULT_LR
from cross_learning.core.methods.constrained import Constrained
from cross_learning.core.metrics import SummedMetric
from cross_learning.core.networks.pretrained import is_pretrained
from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.step import Step
from cross_learning.core.task_networks.base import trainable
from cross_learning.errors import TrainingError, require
from cross_learning.training import dashboard, distributed, new_domains, parallel, warm_start
from cross_learning.training.calibration import intervals_of
from cross_learning.training.checkpoints import KEY
from cross_learning.training.evaluation import Scoreboard, epoch_over
from cross_learning.training.feeds import Feed, feed_of
from cross_learning.training.lightning_internals import finds_lr, place_loop
from cross_learning.training.optimization import Optimization
from cross_learning.training.stages import StagedModel

_STILL_POOLED = "Training stopped within the warm start, so this is consensus. Train on, or lower `warm_start`."
_POOLED_WON = (
    "Sharing everything won: the best validation score lies within the warm start, so the best checkpoint has one "
    "network for all domains. The last one has a network for each."
)


def _with_inherited(hook: Any, inherited: Any) -> Any:
    if inherited.__name__ in inspect.unwrap(hook).__code__.co_names:  # it makes that call itself
        return hook

    @functools.wraps(hook)
    def both(*args: Any, **kwargs: Any) -> Any:
        inherited(*args, **kwargs)
        return hook(*args, **kwargs)

    return both


class DomainModule(StagedModel):
    """Manual optimization of all networks by one optimizer.

    Args:
        optimizer: adamw, adam, sgd, momentum, an import path, or a mapping with class_path and init_args.
        lr: Learning rate.
        weight_decay: By default 0.05 for an optimizer that is given by name, and otherwise the optimizer's own.
        scheduler: cosine, constant, or a torch scheduler named like the optimizer. OneCycleLR and CyclicLR step
            after every batch, and the others once per epoch. ReduceLROnPlateau watches val/loss, or in mode max
            the `metric`.
        clip: Limit on each network's gradient norm.
        accumulate: Batches per optimizer step.
        weighting: Whether every domain (by default) or every sample counts alike in the loss.
        collapse_patience: Stop after this many epochs back at the majority rate. 0 never stops.
        compile: Run the networks through torch.compile.
        class_weights: balanced, or a weight for each class by name (1 for those left out).
        metric: The validation score that selects the best checkpoint and a sweep's runs: a name such as auroc or mae,
            the import path of a Metric, or an object of torchmetrics. Add _mean or _worst to take it over the domains.
            By default accuracy_mean, rmse_mean in regression, log_loss_mean for label sets and dice_mean for masks.
            Of a list or a dict, all are logged and the first selects.
        network: small_cnn, table, mlp, linear, alexnet, timm/NAME, torchvision/NAME, hf/NAME, an import path, a
            mapping with class_path and init_args, a function of (input_shape, num_outputs), or an nn.Module. By
            default small_cnn for images and mlp for the rest.
        backbone: A frozen timm/NAME, torchvision/NAME or hf/NAME, on whose features `network` works.
        start_from: A checkpoint to take the first weights from. Domains that it lacks start from its central network.
        task_networks: How the domains' networks are held: copies, stacked, heads, adapters (the central network plus
            a few numbers per domain), or an import path. By default copies, which are stacked where that is faster.
        target: classes, domain_classes (each domain predicts only the classes that it has), numbers, label_sets, or
            the import path of a Target. By default it follows from the data.
        loss: In place of the target's own: a function of (outputs, targets) with one value, or one for each row or
            element; one of torch's losses; or the import path of either.
        classes: For plain loaders, the classes' names or their number. By default as many as the network has outputs.
        ignore_index: For plain loaders, the target that marks an element as unknown, beside -100 and NaN.
    """

    def __init__(
        self,
        optimizer: Factory = "adamw",
        lr: float = DEFAULT_LR,
        weight_decay: float | None = None,
        scheduler: Factory = "cosine",
        clip: float | None = None,
        accumulate: int = 1,
        weighting: Literal["domain", "sample"] | None = None,
        collapse_patience: int = 4,
        compile: bool = False,
        class_weights: Literal["balanced"] | dict[str, float] | None = None,
        metric: Factory | list[Any] | None = None,
        network: Factory | None = None,
        backbone: str | None = None,
        start_from: str | Path | None = None,
        task_networks: Factory | None = None,
        target: Factory | None = None,
        loss: Factory | None = None,
        classes: int | list[str] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        require(weighting in (None, "domain", "sample"), f"`weighting` is {weighting!r}. Give domain or sample.")
        require(not (backbone and is_pretrained(network)), "`network` and `backbone` are both pretrained. Keep one.")
        parts = {"network": network, "backbone": backbone, "task_networks": task_networks, "start_from": start_from}
        parts |= {"target": target, "loss": loss, "class_weights": class_weights, "metric": metric}  # type: ignore[dict-item]
        super().__init__(parts, Optimization(optimizer, lr, weight_decay, scheduler, clip, accumulate))
        self.automatic_optimization = False
        self._best, self._stepped_pooled, self._warm_start_is_over = warm_start.BestEpoch(), False, False
        self._interrupted_sums: dict[str, Any] | None = None
        self._final_distances: dict[str, float] = {}
        self._calibrated_at: tuple[int, int] | None = None

    def __init_subclass__(cls) -> None:
        """Lightning's hooks are usually empty, so people override them without `super()`. Ours must run even so."""
        super().__init_subclass__()
        for name, own in list(vars(cls).items()):
            is_hook = name.startswith("on_") or name in ("setup", "teardown")
            if (
                is_hook
                and inspect.isfunction(own)
                and getattr(DomainModule, name, own).__module__.startswith("cross_learning.")
            ):
                setattr(cls, name, _with_inherited(own, getattr(super(cls, cls), name)))

    # Algorithm 1: a primal step on every batch, and the method's dual step at an epoch's end

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        step, last = self._training_step_of(batch, batch_idx), self._is_last_batch(batch_idx)
        first = batch_idx - batch_idx % step.accumulate
        group = min(step.accumulate, self.trainer.num_training_batches - first)
        with parallel.shared_statistics(self.trainer, step):
            objective = step.total(step.loss) / len(self.spec.domains) if self.pooled else self.method.objective(step)
            unused = distributed.backward(self, objective / group)
            self._boards["train"].add(step)
            if last or batch_idx + 1 == first + group:
                distributed.drop_unused_gradients(self, unused)
                self._take_step(step)
        if last:  # within the last step, since a checkpoint taken after that step would otherwise lose it
            self._finish_epoch()
        return objective.detach()

    def _take_step(self, step: Step) -> None:
        for network in self._fixed:
            network.zero_grad()  # so that weight decay and momentum leave it alone
        optimizer = cast(Optimizer, self.optimizers())
        optimizer.step()
        optimizer.zero_grad()
        if not self.pooled:
            self.method.after_step(step)
            if self.central is not None:
                self.central_trained |= self.one_pass or self.method.trains_central()
        self.position, self._stepped_pooled = (self.current_epoch, step.index + 1), self.pooled
        for on_plateau in (False, True):
            self.optimization.step_schedules(self.trainer, "step", self.trainer.global_step, on_plateau)

    def _finish_epoch(self) -> None:
        if not finds_lr(self.trainer):
            board, last = self._boards["train"], self.current_epoch + 1 == self.optimization.epochs(self.trainer)
            self.check_finite(*(totals := board.totals()).values())
            self._synchronize()
            logged = self.method.after_epoch(epoch_over(self, self.feed, totals, last)) or {}
            self._log_epoch(board, logged)
            skill = 0.0 if self.method.unlearns else self.target.skill(totals)
            self.collapse.record(skill, self.hparams["collapse_patience"], self.method.remedy())
        self.position = (self.current_epoch + 1, 0)
        if self.method.finished:  # validate once more, so that the run ends with its final scores
            self.trainer.should_stop, self.trainer.check_val_every_n_epoch = True, 1
        self._start_training_scores()
        self.optimization.step_schedules(self.trainer, "epoch", self.position[0], on_plateau=False)
        self._end_warm_start_if_due()

    def _pooled_epochs(self) -> int:
        """How many epochs the central network trains alone on all domains, before the tasks start from it."""
        if self.tasks is None or self.central is None or self._parts["start_from"]:
            return 0
        return int(self.method.warm_start * self.optimization.epochs(self.trainer))

    def _end_warm_start_if_due(self) -> None:
        """Early stopping within the warm start ends the warm start, and not the run."""
        if not self.pooled or self.tasks is None or self.central is None or finds_lr(self.trainer):
            return
        if not self.position[1] and (self._warm_start_is_over or self.position[0] >= self._pooled_epochs()):
            self.tasks.start_from(self.central)
            self.separated.fill_(True)
            self.pooled = self._warm_start_is_over = False
            self._start_schedule(self.position[0])
            warm_start.renew_patience(self.trainer)

    # Around the steps

    def _training_step_of(self, batch: Any, index: int) -> Step:
        # Dropout is a function of the step, so that a resumed run needs no saved generator.
        seed = hash((self.seed, self.current_epoch, index, self.global_rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        step, length = self.feed.step(self, "train", batch, index), self.trainer.num_training_batches
        # DDP averages the ranks' gradients, and each rank holds only its share of the rows.
        step.weights = step.weights * self._emphasis[step.domains] * distributed.averaged_ranks(self)
        step.index, step.accumulate = index, self.optimization.accumulate
        step.epoch_length = int(length) if math.isfinite(length) else 1
        return step

    def _is_last_batch(self, index: int) -> bool:
        if math.isfinite(self.trainer.num_training_batches):
            return index + 1 == self.trainer.num_training_batches
        ended = ranks.of_all_ranks(self.trainer.is_last_batch)
        require(
            all(ended) == any(ended), "The ranks' loaders differ in length. Even them out, or set limit_train_batches."
        )
        return ended[0]

    def _start_schedule(self, epoch: int) -> None:
        factor = 1 if self.pooled else self.method.lr_factor
        self.optimization.start_schedule(self.trainer, epoch, self.options["lr"] * factor)

    def check_finite(self, *values: np.ndarray) -> None:
        """Raise a `TrainingError` unless the weights, and any further values, are finite."""
        sums = torch.stack([parameter.detach().sum(dtype=torch.float32) for parameter in trainable(self)])
        if self.over_all_domains((~sums.isfinite()).sum()) or not all(np.isfinite(value).all() for value in values):
            raise TrainingError(
                f"Training went to NaN or infinity in epoch {self.current_epoch}. {self.method.remedy()}"
            )

    # Lightning's hooks for a fit

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Override it as in any LightningModule. Return one optimizer, with any schedulers."""
        return self.optimization.make_optimizer(self.networks(), self.trainer, self.options["lr"])

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if (limit := self.optimization.clip) is not None and self.tasks is not None:
            self.tasks.clip(limit)
        for network in (self.central, self.method_weights):
            if limit is not None and network is not None:
                nn.utils.clip_grad_norm_(network.parameters(), limit)

    def on_fit_start(self) -> None:
        self.seen.start_training(self.feed.fingerprints(), inherited=bool(self._parts["start_from"]))
        self.train()
        for network in self.networks() if self.hparams["compile"] else []:
            with torch._dynamo.config.patch(wrap_top_frame=True):  # or torch 2.11 silently skips an nn.Sequential
                network.compile(dynamic=True)

    def on_train_start(self) -> None:
        self.feed.check_epochs(self, self.trainer)
        self._calibrated_at, self._fixed = None, self.fixed_networks()
        for network in self._fixed:
            network.eval()  # or BatchNorm's statistics would move
        counts = self.tensor(self.spec.counts)
        self._emphasis = counts / counts.mean() if self.options["weighting"] == "sample" else torch.ones_like(counts)
        if self.position == (0, 0):
            self._begin()
        self._synchronize()
        self.central_trained.logical_or_(torch.tensor(self.pooled))
        self.method.start()
        distributed.spend_first_backward(self)
        self._start_schedule(self.current_epoch)
        self._start_training_scores(self._interrupted_sums if self.position[1] else None)
        dashboard.lay_out(self, self.metric)

    def _begin(self) -> None:
        """Let the first weights depend on the data, where the network or the method asks for that."""
        epoch, tasks = epoch_over(self, self.feed), self.tasks
        fresh = not self.central_trained and not self._parts["start_from"]
        first = self.central if self.central is not None or tasks is None else tasks.network(self.own_domains[0])
        if fresh and isinstance(first, TableNetwork):
            first.calibrate(epoch.collect("train", lambda step: {"inputs": step.inputs})["inputs"])
            if tasks is not None:
                tasks.start_from(first)
        self.method.begin(epoch)
        if fresh and self._pooled_epochs():
            self.separated.fill_(False)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            score = float(self.trainer.callback_metrics.get(f"val/{self.metric}", math.nan))
            self._best.record(score if self.selection_metric.higher_is_better else -score, self._stepped_pooled)
            self._watch_early_stopping()

    def on_train_epoch_end(self) -> None:
        trainer = self.trainer
        if self.position[1] and not trainer.should_stop and trainer.global_step != trainer.max_steps:
            self._finish_epoch()  # the loaders have ended sooner than their length said
        if not self.position[1]:
            self.optimization.step_schedules(trainer, "epoch", self.position[0], on_plateau=True)
            self._watch_early_stopping()

    def _watch_early_stopping(self) -> None:
        if self.pooled and self.tasks is not None:
            self._warm_start_is_over |= warm_start.hold_back_early_stopping(self.trainer)
            self._end_warm_start_if_due()

    def on_train_end(self) -> None:
        if finds_lr(self.trainer):
            return
        self._conclude()
        self._calibrate()
        if self.feed.rereads and self.distance is not None and self.central_trained and self.logged_domains():
            self._synchronize()
            distances = epoch_over(self, self.feed).exact()["distance"]
            self._final_distances = self.by_domain("distance", distances)
            dashboard.publish(self, self.by_domain("train/distance", distances), self.metric, self.current_epoch - 1)
        for remark in self.remarks():
            (rank_zero_warn if remark is _STILL_POOLED else rank_zero_info)(remark)

    def _conclude(self) -> None:
        with isolate_rng():
            self.method.conclude(epoch_over(self, self.feed))

    def _calibrate(self) -> None:
        """Keep a regression's intervals in step with its weights. Every rank must call this."""
        if self.predicts_one_number and self.feed.rereads and self._calibrated_at != self.position:
            with isolate_rng():  # a user's loader may draw from the generators that training goes on with
                epoch = epoch_over(self, self.feed) if self.trainer.limit_val_batches != 0 else None
                self.intervals, self._calibrated_at = intervals_of(self, epoch, self.feed.drawn), self.position

    # Logging

    def _start_training_scores(self, stored: dict[str, Any] | None = None) -> None:
        """Training is scored by running sums alone, which an interrupted epoch takes up again."""
        wanted = {metric.name: metric for metric in (*self.target.reported()[:2], self.selection_metric)}
        board = Scoreboard(self, [m for m in wanted.values() if isinstance(m, SummedMetric)], central=False)
        self._boards["train"] = board
        if stored is not None:
            board.resume(stored["names"], stored["by_rank"][self.global_rank :: self.trainer.world_size].sum(0))

    def _log_epoch(self, board: Scoreboard, logged: Mapping[str, Any]) -> None:
        curves = {tag: values for tag, values in logged.items() if isinstance(values, list)}
        self.history.append({tag: float(value) for tag, value in logged.items() if tag not in curves})
        scores = board.scores("train", distances=False, brief=self.one_pass) | self.history[-1]
        dashboard.forget_validation(self.trainer)
        dashboard.publish(self, scores | {"lr": float(self.trainer.optimizers[0].param_groups[0]["lr"])}, self.metric)
        dashboard.publish_curves(self.trainer, curves)

    # Resuming

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self.trainer
        ending = trainer.should_stop or 0 < trainer.max_steps <= trainer.global_step
        if self._feed and trainer.state.fn == "fit" and not trainer.state.stopped and (ending or not self.position[1]):
            if ending:
                self._conclude()
            self._calibrate()  # not within an epoch, where a signal leaves little time
        super().on_save_checkpoint(checkpoint)
        tally = self._boards["train"].tally if self.position[1] and "train" in self._boards else None
        sums = [trainer.strategy.broadcast(tally.sums.cpu(), rank) for rank in range(trainer.world_size) if tally]
        checkpoint[KEY].update(
            epoch_length=sized_len(trainer.train_dataloader or []),
            running=tally and {"names": tally.names, "by_rank": torch.stack(sums)},
            best=dataclasses.asdict(self._best),
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        stored = checkpoint[KEY]
        self._interrupted_sums, self._best = stored["running"], warm_start.BestEpoch(**stored.get("best", {}))
        if self._feed is None or self.trainer.state.fn != "fit":
            return
        require("optimizer_states" in checkpoint, "This checkpoint cannot be resumed. Train on with `start_from`.")
        self.seen.check_same_split(self.feed.fingerprints())
        resized = self.feed.epoch_length() not in (None, stored["epoch_length"])
        if resized or self.position[1] % self.optimization.accumulate:
            self.position = (self.position[0], 0)  # the rest of this epoch is no longer defined, so it starts again
        place_loop(checkpoint, *self.position)
        if (self.hparams | checkpoint.get("hyper_parameters", {}))["optimizer"] != self.hparams["optimizer"]:
            for optimizer in checkpoint["optimizer_states"]:
                optimizer["state"] = {}

    # After training

    def remarks(self) -> list[str]:
        """What a user should know about how the run ended."""
        if self.collapse.fallen_for:
            return [f"Warning: training ended little better than guessing, after doing well. {self.method.remedy()}"]
        if self.pooled:
            return [] if self.tasks is None else [_STILL_POOLED]
        history = [dict(epoch) for epoch in self.history]
        for tag, distance in self._final_distances.items() if history else ():  # the epoch's mean lags behind them
            history[-1][tag] = max(distance, history[-1].get(tag, 0))
        return [_POOLED_WON] * self._best.pooled + self.method.remarks(history)

    def measure_distances(self, datamodule: Any) -> np.ndarray:
        """Each task's distance from the central network at the present weights, as the method measures it."""
        require(isinstance(self.method, Constrained), "This method has no distance to measure.")
        return cast(Constrained, self.method).distances(epoch_over(self, feed_of(datamodule) or Feed(datamodule)))

    def adapt(self, datamodule: Any, epochs: int = 30) -> list[str]:
        """Add the domains of a datamodule or a dict of loaders from all their samples, and return their names.

        The known domains do not change. Of data with `hold_out`, those domains are added, from their training samples.
        `epochs` is for a method that adapts by gradient steps.
        """
        return new_domains.adapt(self, datamodule, epochs)

    def score_held_out(self, datamodule: Any, all_samples: bool = False) -> dict[str, float]:
        """Score the domains under `hold_out`: by the central network, or after `adapt` by their own.

        Their test samples are scored, which `adapt` never sees. Before it, `all_samples` may be.
        """
        return new_domains.score_held_out(self, datamodule, all_samples)
