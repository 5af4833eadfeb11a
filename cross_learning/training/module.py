"""The one training loop, for any method, task networks, target and metric."""

import math
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from cross_learning.core import ranks
from cross_learning.core.factories import Factory
from cross_learning.core.methods.base import Method
from cross_learning.core.methods.constrained import Constrained
from cross_learning.core.metrics import Metric, SummedMetric
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.task_networks.base import TaskNetworks, trainable
from cross_learning.errors import TrainingError, require
from cross_learning.training import (
    batch_norm,
    calibration,
    dashboard,
    distributed,
    footprint,
    held_out,
    inheriting,
    launchers,
    restoring,
)
from cross_learning.training.checkpoints import KEY, StoredModule, keep_method_state
from cross_learning.training.evaluation import Batch, Scoreboard, epoch_over, step_of
from cross_learning.training.health import Health
from cross_learning.training.leaks import SeenSamples
from cross_learning.training.lightning_internals import trainer_of
from cross_learning.training.optimization import Optimization

_DEFAULT_LR = 1e-3
_STILL_POOLED = "Training stopped within the warm start, so this is consensus. Train on, or lower `warm_start`."


class DomainModule(DomainNetworks, StoredModule):
    """Manual optimization of all networks by one optimizer.

    Args:
        optimizer: adamw, adam, sgd, momentum, an import path, or a mapping with class_path and init_args.
        lr: Learning rate.
        weight_decay: The optimizer's weight decay.
        scheduler: cosine, constant, or a torch scheduler named like the optimizer. It steps once per epoch.
        clip: Limit on each network's gradient norm.
        accumulate: Batches per optimizer step.
        weighting: Whether every domain or every sample counts alike in the loss.
        collapse_patience: Stop after this many epochs back at the majority rate. 0 never stops.
        compile: Run the networks through torch.compile.
        class_weights: balanced, or a weight for each class by name (1 for those left out).
        metric: The validation score that selects the best checkpoint and a sweep's runs: a name such as auroc or mae,
            or the import path of a Metric. Add _mean or _worst to take it over the domains. By default accuracy_mean,
            rmse_mean in regression, and log_loss_mean for label sets.
        network: small_cnn, table, mlp, linear, alexnet, timm/NAME, torchvision/NAME, hf/NAME, an import path, a
            mapping with class_path and init_args, a function of (input_shape, num_outputs), or an nn.Module. By
            default small_cnn for images and mlp for the rest.
        backbone: A frozen timm/NAME, torchvision/NAME or hf/NAME, on whose features `network` works.
        start_from: A checkpoint to take the first weights from. Domains that it lacks start from its central network.
        task_networks: How the domains' networks are held: copies, stacked, heads, adapters (the central network plus
            a few numbers per domain), or an import path. By default copies, which are stacked where that is faster.
        target: classes, domain_classes (each domain predicts only the classes that it has), numbers, label_sets, or
            the import path of a Target. By default it follows from the data.
        loss: In place of the target's own: the import path of a function of (outputs, targets) with a value per row,
            or of one of torch's losses.
    """

    default_method: type[Method] = Method

    def __init__(
        self,
        optimizer: Factory = "adamw",
        lr: float = _DEFAULT_LR,
        weight_decay: float = 0.05,
        scheduler: Factory = "cosine",
        clip: float | None = None,
        accumulate: int = 1,
        weighting: Literal["domain", "sample"] = "domain",
        collapse_patience: int = 4,
        compile: bool = False,
        class_weights: Literal["balanced"] | dict[str, float] | None = None,
        metric: Factory | None = None,
        network: Factory | None = None,
        backbone: str | None = None,
        start_from: str | Path | None = None,
        task_networks: Factory | None = None,
        target: Factory | None = None,
        loss: Factory | None = None,
    ) -> None:
        parts = {"network": network, "backbone": backbone, "task_networks": task_networks, "target": target}
        super().__init__(parts | {"loss": loss, "class_weights": class_weights, "metric": metric})
        require(weighting in ("domain", "sample"), f"`weighting` is {weighting!r}. Give domain or sample.")
        self.automatic_optimization = False
        self.method, self._start_from = self.default_method(), start_from
        self.optimization = Optimization(optimizer, lr, weight_decay, scheduler, clip, accumulate)
        self.domain_scores: dict[str, float] = {}
        """The selecting metric in every domain at the last `test` or `validate`, also where the logs leave them out."""
        self.new_data = False
        """Set it to score data that shares no sample with the run's."""
        self.history: list[dict[str, float]] = []
        """What the method logged in each epoch, such as multipliers and distances."""
        self.health, self.seen = Health(), SeenSamples()
        self._boards: dict[str, Scoreboard] = {}
        self._interrupted_sums: dict[str, Any] | None = None
        self._final_distances: dict[str, float] = {}
        self._training_plan: footprint.Plan | None = None
        keep_method_state(self)

    # Building

    def build(self, spec: dict[str, Any]) -> None:
        """Make the networks for a datamodule's `spec`, all from one initialisation. `Trainer` calls this for you."""
        if self._start_from:
            inheriting.inherit(self, inheriting.earlier_model(self._start_from, self._parts), spec)
        else:
            self.make_networks(spec, download=True)

    def build_for(self, data: Any) -> None:
        """`build`, with the data read as the model under `start_from` read its own."""
        require(hasattr(type(data), "spec") or hasattr(data, "spec"), "This model needs a datamodule with a spec.")
        if self._start_from and hasattr(data, "adopt"):
            data.adopt((earlier := inheriting.earlier_model(self._start_from, self._parts)).spec, new_domains=True)
            inheriting.inherit(self, earlier, data.spec)
        else:
            self.build(data.spec)

    def check_trainer(self, trainer: Trainer) -> None:
        """Refuse networks whose training its device cannot hold: now, or when they are built. `Trainer` calls this."""
        self._training_plan = footprint.Plan.of(trainer, self.optimization)
        if self.spec:
            footprint.check_built(self, self._training_plan)
            self._training_plan = None

    def _make_tasks(self, network: nn.Module, example: Any) -> TaskNetworks:
        option = self.method.task_networks or self._parts["task_networks"]
        footprint.check_copies(self, network, option, self._training_plan)
        return super()._make_tasks(network, example)

    def take_weights(self, tasks_from: "DomainModule", central_from: "DomainModule") -> None:
        """Copy other modules' weights. Domains that `tasks_from` lacks get the central network's."""
        inheriting.take_weights(self, tasks_from, central_from)

    def adapt(self, datamodule: Any, epochs: int = 30) -> list[str]:
        """Add a datamodule's domains from all its samples, and return their names. The known domains do not change.

        Of data with `hold_out`, those domains are added, from their training samples. `epochs` is for a method that
        adapts by gradient steps.
        """
        return inheriting.adapt(self, held_out.to_adapt_to(datamodule), epochs)

    def score_held_out(self, datamodule: Any, all_samples: bool = False) -> dict[str, float]:
        """Score the domains under `hold_out`: by the central network, or after `adapt` by their own.

        Their test samples are scored, which `adapt` never sees. Before it, `all_samples` may be.
        """
        return held_out.score(self, datamodule, all_samples)

    def attach(self, data: Any, device: torch.device) -> None:
        """Check that a datamodule suits these networks, and have it served as they expect. `Trainer` calls this."""
        if data is not None:
            restoring.attach(self, data, device)

    def setup(self, stage: str) -> None:
        launchers.check_world(self.trainer)
        ranks.work_together(self.trainer.world_size)
        self.seed = self.trainer.strategy.broadcast(self.seed)
        if not self.spec:
            if stage == "fit":
                self.check_trainer(self.trainer)
            self.build_for(self._data)
        raw_numbers = "columns" in self.spec or "target_mean" in self.spec
        require(
            not (raw_numbers and self.trainer.precision in ("bf16-true", "16-true")),
            f"{self.trainer.precision} would round features and targets before they are scaled. Use bf16-mixed.",
        )
        if stage == "fit":
            batch_norm.check_conversion(self)
            self.check_trainer(self.trainer)
        self.attach(self._data, self.trainer.strategy.root_device)

    def teardown(self, stage: str) -> None:
        ranks.work_together(1)

    # Training

    def configure_optimizers(self) -> Optimizer:
        return self.optimization.make_optimizer(self.networks(), self.trainer, self.method.lr)

    def on_fit_start(self) -> None:
        self.seen.start_training(self._data, inherited=bool(self._start_from))
        self.train()
        self.calibrated_at = None
        self._fixed = self.fixed_networks()
        for network in self._fixed:
            network.eval()  # or BatchNorm's statistics would move
        for network in self.networks() if self.hparams["compile"] else []:
            with torch._dynamo.config.patch(wrap_top_frame=True):  # or torch 2.11 silently skips an nn.Sequential
                network.compile(dynamic=True)

    def on_train_start(self) -> None:
        steps = self.trainer.num_training_batches
        require(math.isfinite(steps), "The training loader has no length, and an epoch needs one. Give it __len__.")
        batch_norm.warn_of_few_rows(self, int(steps))
        self._counts = self.tensor(self.spec["counts"])
        by_sample = (self.method.weighting or self.hparams["weighting"]) == "sample"
        self._emphasis = self._counts / self._counts.mean() if by_sample else torch.ones_like(self._counts)
        if self.position == (0, 0) and not self.central_trained and not self._start_from:
            self._begin()
        self._synchronize()
        self.central_trained.logical_or_(torch.tensor(self.pooled))
        if not self.at_extreme:
            self.method.start()
        distributed.spend_first_backward(self)
        self._start_schedule(self.current_epoch)
        self._start_training_scores(self._interrupted_sums if self.position[1] else None)
        dashboard.lay_out(self, self.metric)

    def _begin(self) -> None:
        """Let the first weights depend on the data, where the network or the method asks for that."""
        epoch, tasks = epoch_over(self, self._data), self.tasks
        first = self.central if self.central is not None or tasks is None else tasks.network(0)
        if isinstance(first, TableNetwork):
            first.calibrate(epoch.collect("train", lambda step: {"inputs": step.inputs})["inputs"])
            if tasks is not None:
                tasks.start_from(first)
        self.method.begin(epoch)
        if self._pooled_epochs():
            self.separated.fill_(False)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        steps, accumulate = int(self.trainer.num_training_batches), self.optimization.accumulate
        self._seed_step(batch_idx)
        # DDP averages the ranks' gradients, and each rank holds only its share of the rows.
        weights = batch["weights"] * self._emphasis[batch["domains"]] * self.trainer.world_size
        step = step_of(self, batch | {"weights": weights})
        step.index, step.epoch_length, step.accumulate = batch_idx, steps, accumulate
        if self.method_acts:
            objective = self.method.objective(step)
        else:
            objective = step.total(step.loss) / (len(self._counts) if self.pooled else 1)
        first = batch_idx - batch_idx % accumulate
        group = min(accumulate, steps - first)
        unused = distributed.backward(self, objective / group)
        self._boards["train"].add(step, batch["weights"] * self._counts[batch["domains"]])
        if batch_idx + 1 < first + group:
            return
        distributed.drop_unused_gradients(self, unused)
        for network in self._fixed:
            network.zero_grad()  # so that weight decay and momentum leave it alone
        optimizer = cast(Optimizer, self.optimizers())
        optimizer.step()
        optimizer.zero_grad()
        if self.method_acts:
            self.method.after_step(step)
            if self.central is not None:
                self.central_trained |= self.one_pass or self.method.trains_central()
        self.position = (self.current_epoch, batch_idx + 1)
        if batch_idx + 1 == steps:
            self._finish_epoch()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if (limit := self.optimization.clip) is not None and self.tasks is not None:
            self.tasks.clip(limit)
        for network in (self.central, self.method_weights):
            if limit is not None and network is not None:
                nn.utils.clip_grad_norm_(network.parameters(), limit)

    def _finish_epoch(self) -> None:
        """This is part of the last step, since a checkpoint taken after that step would otherwise lose it."""
        board = self._boards["train"]
        last = self.current_epoch + 1 == self.optimization.epochs(self.trainer)
        epoch = epoch_over(self, self._data, totals := board.totals(), last)
        self._synchronize()
        logged = {} if self.at_extreme else self.method.after_epoch(epoch) or {}
        self.history.append({tag: float(value) for tag, value in logged.items()})  # a checkpoint holds builtins only
        rate = float(self.trainer.optimizers[0].param_groups[0]["lr"])
        dashboard.forget_validation(self.trainer)
        dashboard.publish(
            self,
            board.scores("train", distances=False, brief=self.one_pass) | self.history[-1] | {"lr": rate},
            self.metric,
        )
        self.health.record(self.target.skill(totals))
        if 0 < self.hparams["collapse_patience"] <= self.health.fallen_for:
            raise TrainingError(
                f"Training collapsed: for {self.health.fallen_for} epochs it has done little better than always "
                f"giving the commonest answer, after doing well. {self.method.remedy()}"
            )
        self.position = (self.current_epoch + 1, 0)
        if self.method.finished:  # validate once more, so that the run ends with its final scores
            self.trainer.should_stop, self.trainer.check_val_every_n_epoch = True, 1
        self._start_training_scores()
        if self.pooled and self.tasks is not None and self.position[0] >= self._pooled_epochs():
            self.tasks.start_from(cast(nn.Module, self.central))
            self.separated.fill_(True)
            self.pooled = False
            self._start_schedule(self.position[0])
        else:
            self.optimization.scheduler.step()

    def on_train_end(self) -> None:
        if self.trainer.should_stop and self.pooled and self.tasks is not None:  # such as by early stopping
            rank_zero_warn(_STILL_POOLED)
        calibration.refresh(self, self._data)
        dashboard.publish_path(self.trainer, self.method.path())
        if self.constrains_outputs and self.central_trained and self.logged_domains():
            self._synchronize()
            distances = epoch_over(self, self._data).exact()["distance"]
            self._final_distances = self.by_domain("distance", distances)
            dashboard.publish(self, self.by_domain("train/distance", distances), self.metric, self.current_epoch - 1)

    def _seed_step(self, batch_idx: int) -> None:
        """Make dropout a function of the step, so that a resumed run needs no saved generator."""
        seed = hash((self.seed, self.current_epoch, batch_idx, self.global_rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _pooled_epochs(self) -> int:
        """How many epochs the central network trains alone on all domains, before the tasks start from it."""
        if self.tasks is None or self.central is None or self._start_from:
            return 0
        return int(self.method.warm_start * self.optimization.epochs(self.trainer))

    def _start_schedule(self, epoch: int) -> None:
        self.optimization.start_schedule(self.trainer, epoch, self.method.lr_factor() if self.method_acts else 1)

    def _synchronize(self) -> None:
        distributed.share_from_first(self.buffers(), self.trainer)
        self.pooled = not self.separated

    def check_finite(self, *values: np.ndarray) -> None:
        """Raise a `TrainingError` unless the weights, and any further values, are finite."""
        sums = torch.stack([parameter.detach().sum(dtype=torch.float32) for parameter in trainable(self)])
        if not (sums.isfinite().all() and all(np.isfinite(value).all() for value in values)):
            raise TrainingError(
                f"Training went to NaN or infinity in epoch {self.current_epoch}. {self.method.remedy()}"
            )

    def remarks(self) -> list[str]:
        """What a user should know about how the run ended."""
        if self.health.fallen_for:
            return [f"Warning: training ended little better than guessing, after doing well. {self.method.remedy()}"]
        if self.pooled and self.tasks is not None:
            return [_STILL_POOLED]
        history = [dict(epoch) for epoch in self.history]
        for tag, distance in self._final_distances.items() if history else ():  # the epoch's mean lags behind them
            history[-1][tag] = max(distance, history[-1].get(tag, 0))
        remarks = self.method.remarks(history) if self.method_acts else []
        if self.method.lr and self.hparams["lr"] not in (self.method.lr, _DEFAULT_LR):
            remarks.append(f"Note: this method sets its own learning rate, so `lr` {self.hparams['lr']} was not used.")
        return remarks

    # Scoring

    def reported_metrics(self) -> list[Metric]:
        """The target's usual metrics, and the one that selects."""
        return list({metric.name: metric for metric in (*self.target.reported(), self.selection_metric)}.values())

    def _start_training_scores(self, stored: dict[str, Any] | None = None) -> None:
        """Training is scored by running sums alone, which an interrupted epoch takes up again."""
        wanted = {metric.name: metric for metric in (*self.target.metrics[:2], self.selection_metric)}
        board = Scoreboard(self, [m for m in wanted.values() if isinstance(m, SummedMetric)], central=False)
        self._boards["train"] = board
        if stored is not None:
            board.resume(stored["names"], stored["by_rank"][self.global_rank :: self.trainer.world_size].sum(0))

    def measure_distances(self, datamodule: Any) -> np.ndarray:
        """Each task's distance from the central network at the present weights, as the method measures it."""
        require(isinstance(self.method, Constrained), "This method has no distance to measure.")
        return cast(Constrained, self.method).distances(epoch_over(self, datamodule))

    def _start_scoring(self, stage: str) -> None:
        fitting = self.trainer.state.fn == "fit"
        if not fitting:
            self.seen.check_unseen(self._data, stage, self.new_data)
        self._synchronize()
        metrics = self.reported_metrics()
        quick = [metric for metric in metrics if isinstance(metric, SummedMetric) or metric is self.selection_metric]
        self._boards[stage] = Scoreboard(self, quick if fitting else metrics)

    def _finish_scoring(self, stage: str) -> None:
        board, fitting = self._boards.pop(stage), self.trainer.state.fn == "fit"
        scores = board.scores(stage, recalls=not fitting, brief=fitting and self.one_pass)
        self.domain_scores = {} if fitting or self.logged_domains() else board.by_domain(stage)
        if not self.trainer.sanity_checking:
            dashboard.publish(self, scores, self.metric)

    def on_validation_start(self) -> None:
        self._start_scoring("val")

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._boards["val"].add(step_of(self, batch), batch["weights"])

    def on_validation_epoch_end(self) -> None:
        self._finish_scoring("val")

    def on_test_start(self) -> None:
        self.on_predict_start()
        self._start_scoring("test")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._boards["test"].add(step_of(self, batch), batch["weights"])

    def on_test_epoch_end(self) -> None:
        self._finish_scoring("test")

    def on_predict_start(self) -> None:
        require(self.seen.split, "The model is untrained. Fit it first, or give a checkpoint.")
        self._synchronize()

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        """This rank's rows without padding: logits or values in the target's units, and which samples they are."""
        rows: dict[str, Tensor] = {key: batch[key] for key in ("indices", "domains", "targets") if key in batch}
        rows["outputs"] = self.rescale(step_of(self, {"targets": None} | batch).outputs)
        return {key: values[batch["weights"] > 0] for key, values in rows.items()}

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        calibration.before_saving(self, self._data)
        restoring.store(self, checkpoint, self._boards["train"].tally if "train" in self._boards else None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        restoring.restore(self, checkpoint)
        self._interrupted_sums = checkpoint[KEY]["running"]
        if (trainer := trainer_of(self)) is not None:
            self.attach(self._data, trainer.strategy.root_device)
            if trainer.state.fn == "fit":
                restoring.resume(self, checkpoint, self._data)
