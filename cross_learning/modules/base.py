"""The training step and the epoch's end that every method shares."""

import dataclasses
import math
from typing import Any, Literal, cast

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from cross_learning.checkpoints import KEY
from cross_learning.errors import TrainingError, require
from cross_learning.factories import UNSTORED, Factory, resolve
from cross_learning.modules import dashboard
from cross_learning.modules.distributed import gather, settle_buckets, touching
from cross_learning.modules.evaluator import DomainEvaluator, Values
from cross_learning.modules.health import Health, skill
from cross_learning.modules.metrics import wide_dtype
from cross_learning.modules.optimization import OPTIMIZERS, SCHEDULERS, make_optimizer, make_scheduler
from cross_learning.modules.position import place_loop
from cross_learning.modules.predictor import Batch
from cross_learning.networks.tasks import trainable

_STILL_POOLED = (
    "Training stopped within the warm start, so this is consensus. Train on, or lower warm_start or max_epochs."
)


class DomainModule(DomainEvaluator):
    """Manual optimization of all networks by one optimizer. A method overrides `_terms` and the two `_after` hooks.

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
    """

    def __init__(
        self,
        optimizer: Factory = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        scheduler: Factory = "cosine",
        clip: float | None = None,
        accumulate: int = 1,
        weighting: Literal["domain", "sample"] = "domain",
        collapse_patience: int = 4,
        compile: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(0 < lr < math.inf, f"lr is {lr}. Give a positive number.")
        require(0 <= weight_decay < math.inf, f"weight_decay is {weight_decay}. Give 0 or more.")
        require(clip is None or clip > 0, f"clip is {clip}. Give a positive number, or null.")
        require(accumulate >= 1, f"accumulate is {accumulate}. Give 1 or more.")
        require(weighting in ("domain", "sample"), f"weighting is {weighting!r}. Give domain or sample.")
        for factory, option, built_in in ((optimizer, "optimizer", OPTIMIZERS), (scheduler, "scheduler", SCHEDULERS)):
            if factory != UNSTORED:  # which matters only if training goes on
                resolve(factory, option, built_in)
        self.automatic_optimization = False
        self._optimizer, self._scheduler_factory = optimizer, scheduler
        self._clip, self._accumulate = clip, accumulate
        self._warm_start = 0.0
        self.health = Health()
        self.history: list[dict[str, float]] = []
        """Each epoch's multipliers and distances."""
        self.position = (0, 0)
        """The finished epochs, and the further batches whose optimizer step is taken."""
        self._resumed_sums: dict[str, Any] | None = None

    def _terms(self, batch: Batch, inputs: Tensor) -> tuple[Tensor, Values]:
        """Each row's term of the objective, and the values to record."""
        values = self._scored(self._outputs(inputs, batch["sizes"]), batch["targets"])
        return values["loss"], values

    def _after_step(self, inputs: Tensor, steps_left: int) -> None:
        """Called after each optimizer step."""

    def _after_epoch(self, totals: dict[str, np.ndarray]) -> dict[str, float]:
        """Called in the epoch's last step, before any checkpoint of it. Returns what to log."""
        return {}

    def _lr_factor(self) -> float:
        """Multiplies the learning rate. It is asked for again after a warm start."""
        return 1.0

    def _idle(self) -> nn.Module | None:
        """The networks that `_terms` leaves out."""
        return self.tasks if self._pooled else self.central

    def remedy(self) -> str:
        """Which options to change after a collapse."""
        return "Lower --model.lr, or set --model.clip."

    def remarks(self) -> list[str]:
        """What a user should know about how the run ended."""
        if self.health.fallen_for:
            return [f"Warning: training ended little better than guessing, after doing well. {self.remedy()}"]
        if self._pooled and self.tasks is not None:
            return [_STILL_POOLED]
        if self.central is not None and not self.central_trained and len(self.history) > 1:
            return ["No constraint was active, so this is agnostic training. Lower --model.epsilon to share."]
        return []

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        steps = int(self.trainer.num_training_batches)
        self._seed_step(batch_idx)
        if batch_idx == 0:
            self._sums.pop("train", None)
        inputs = self._inputs(batch)
        terms, values = self._terms(batch, inputs)
        first = batch_idx - batch_idx % self._accumulate
        group = min(self._accumulate, steps - first)
        scale = self.trainer.world_size / group / (len(self.spec["domains"]) if self._pooled else 1)
        objective = (terms * batch["weights"] * self._emphasis[batch["domains"]]).sum() * scale
        idle = trainable(network) if self.trainer.world_size > 1 and (network := self._idle()) else []
        self.manual_backward(touching(objective, idle))
        self._record("train", batch, batch["weights"] * self._counts[batch["domains"]], values)
        if batch_idx + 1 < first + group:
            return
        for parameter in idle:
            parameter.grad = None
        optimizer = cast(Optimizer, self.optimizers())
        optimizer.step()
        optimizer.zero_grad()
        self._after_step(inputs, steps - batch_idx - 1)
        self.position = (self.current_epoch, batch_idx + 1)
        if batch_idx + 1 == steps:
            self._finish_epoch()

    def _seed_step(self, batch_idx: int) -> None:
        """Make dropout a function of the step, so that a resumed run needs no saved generator."""
        seed = hash((self.seed, self.current_epoch, batch_idx, self.global_rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._clip is not None and self.tasks is not None:
            self.tasks.clip(self._clip)
        if self._clip is not None and self.central is not None:
            nn.utils.clip_grad_norm_(self.central.parameters(), self._clip)

    def check_finite(self, *values: np.ndarray) -> None:
        """Raise a `TrainingError` unless the weights, and any further values, are finite."""
        sums = torch.stack([parameter.detach().sum(dtype=torch.float32) for parameter in trainable(self)])
        if not (sums.isfinite().all() and all(np.isfinite(value).all() for value in values)):
            raise TrainingError(f"Training went to NaN or infinity in epoch {self.current_epoch}. {self.remedy()}")

    def _finish_epoch(self) -> None:
        totals = self._sums.pop("train").totals()
        self.check_finite(*totals.values())
        self._synchronize()
        constraints = self._after_epoch(totals)
        self.history.append(constraints)
        for shown in (self.trainer.callback_metrics, self.trainer.progress_bar_metrics):
            for name in [name for name in shown if name.startswith("val/")]:
                del shown[name]  # not every epoch need be validated, and these describe earlier weights
        rate = float(self.trainer.optimizers[0].param_groups[0]["lr"])
        self._publish(self._scores("train", totals) | constraints | {"lr": rate})
        self.health.record(skill(totals, self.spec, balanced=self._class_weights is not None))
        if 0 < self.hparams["collapse_patience"] <= self.health.fallen_for:
            raise TrainingError(
                f"Training collapsed: for {self.health.fallen_for} epochs it has done little better than always "
                f"giving the commonest answer, after doing well. {self.remedy()}"
            )
        self.position = (self.current_epoch + 1, 0)
        if self._pooled and self.tasks is not None and self.position[0] >= self._pooled_epochs():
            self._separate()
        else:
            self._scheduler.step()

    def _pooled_epochs(self) -> int:
        """How many epochs the central network trains alone on all domains, before the tasks start from it."""
        both = self.tasks is not None and self.central is not None
        return int(self._warm_start * self._epochs()) if both and not self._start_from else 0

    def _separate(self) -> None:
        assert self.tasks is not None and self.central is not None
        for task in range(len(self.spec["domains"])):
            self.tasks.network(task).load_state_dict(self.central.state_dict())
        self.separated.fill_(True)
        self._pooled = False
        self._start_schedule(self.position[0])

    def _networks(self) -> list[nn.Module]:
        return [*(self.tasks.groups() if self.tasks else []), *([self.central] if self.central else [])]

    def configure_optimizers(self) -> Optimizer:
        # A fused optimizer unscales fp16 gradients itself, which is too late for clipping.
        fuse = self._clip is None or getattr(self.trainer.precision_plugin, "scaler", None) is None
        optimizer = make_optimizer(
            self._optimizer, map(trainable, self._networks()), self.hparams["lr"], self.hparams["weight_decay"], fuse
        )
        self._settings = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        return optimizer

    def _start_schedule(self, epoch: int) -> None:
        """Set the optimizer from today's options, whatever a checkpoint held, and bring the schedule up to date."""
        optimizer = self.trainer.optimizers[0]
        for group, settings in zip(optimizer.param_groups, self._settings, strict=True):
            parameters = group["params"]
            group.clear()
            group.update(settings, params=parameters, lr=settings["lr"] * self._lr_factor())
        self._scheduler = make_scheduler(self._scheduler_factory, optimizer, self._epochs(), epoch)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.train()
        for network in self._networks() if self.hparams["compile"] else []:
            network.compile(dynamic=True)

    def on_train_start(self) -> None:
        steps = self.trainer.num_training_batches
        require(math.isfinite(steps), "The training loader has no length, and an epoch needs one. Give it __len__.")
        counts = torch.tensor(self.spec["counts"], dtype=self._full_dtype)
        by_sample = self.hparams["weighting"] == "sample"
        self._counts = counts.to(self.device)
        self._emphasis = self._counts / self._counts.mean() if by_sample else torch.ones_like(self._counts)
        if self.position == (0, 0) and self._pooled_epochs():
            self.separated.fill_(False)
        self._synchronize()
        self.central_trained.logical_or_(torch.tensor(self._pooled))
        settle_buckets(self)
        self._start_schedule(self.current_epoch)
        self._restore_sums()
        dashboard.lay_out(self.trainer, self._all_options(), self.metric)

    def on_train_end(self) -> None:
        if self.trainer.should_stop and self._pooled and self.tasks is not None:  # such as by early stopping
            rank_zero_warn(_STILL_POOLED)

    def _epochs(self) -> int:
        """How many epochs the run will take, or 0 if that is open."""
        trainer = self.trainer
        per_epoch = math.ceil(trainer.num_training_batches / self._accumulate)
        by_steps = math.ceil(trainer.max_steps / per_epoch) if trainer.max_steps > 0 else 0
        return trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else by_steps

    def _all_options(self) -> dict[str, Any]:
        data = getattr(self._data, "hparams", {})
        options = {"method": type(self).__name__, "max_epochs": self.trainer.max_epochs, **self.hparams}
        return options | {f"data.{name}": value for name, value in data.items()}

    def _restore_sums(self) -> None:
        """Continue the running sums of an epoch that was interrupted."""
        stored, self._resumed_sums = self._resumed_sums, None
        if stored is None or not self.position[1]:
            return
        sums = self._sums["train"] = self._new_sums(stored["names"])
        parts = stored["by_rank"].to(wide_dtype(self.device)).to(self.device)
        sums.sums += parts[self.global_rank :: self.trainer.world_size].sum(0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        running = self._sums.get("train") if self.position[1] else None
        checkpoint[KEY].update(
            position=self.position,
            epoch_length=len(self.trainer.train_dataloader or []),
            health=dataclasses.asdict(self.health),
            history=self.history,
            running=None
            if running is None
            else {"names": running.names, "by_rank": gather(running.sums, self.trainer)},
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        stored = checkpoint[KEY]
        epoch, step = stored["position"]
        if self._trainer is not None and self.trainer.state.fn == "fit":
            data = self._data
            resized = data is not None and len(data.train_dataloader()) != stored["epoch_length"]
            if resized or step % self._accumulate:
                step = 0  # the rest of this epoch is no longer defined, so it starts again
            place_loop(checkpoint, epoch, step)
            if checkpoint["hyper_parameters"]["optimizer"] != self.hparams["optimizer"]:
                for state in checkpoint.get("optimizer_states", []):
                    state["state"] = {}
        self.position, self.health = (epoch, step), Health(**stored["health"])
        self.history, self._resumed_sums = list(stored["history"]), stored["running"]
