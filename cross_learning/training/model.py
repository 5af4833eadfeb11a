"""Networks with a method and the record of their run: how they are built for some data, stored and restored."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from cross_learning import migrate
from cross_learning.core import ranks
from cross_learning.core.assembly import assemble, make_tasks
from cross_learning.core.dealing import deal, hollow, require_whole
from cross_learning.core.distances import Distance
from cross_learning.core.factories import UNSTORED, import_path, to_builtins
from cross_learning.core.intervals import Intervals
from cross_learning.core.methods.base import Method
from cross_learning.core.model import DomainNetworks
from cross_learning.core.sites.layer import Fitted
from cross_learning.core.spec import DataSpec
from cross_learning.core.targets import make_target
from cross_learning.core.torch_metrics import choose_metrics
from cross_learning.errors import require
from cross_learning.training import footprint, transfer
from cross_learning.training.checkpoints import (
    KEY,
    METHOD_WEIGHTS,
    StoredModule,
    drop_method_weights,
    header,
    keep_method_state,
    load,
    read_checkpoint,
)
from cross_learning.training.collapse import CollapseWatch
from cross_learning.training.encoder_weights import follow_transformers
from cross_learning.training.feeds import START_ANEW, Feed, feed_of
from cross_learning.training.fingerprints import SeenSamples
from cross_learning.training.optimization import Optimization


class TrainableModel(DomainNetworks, StoredModule):
    """What is built, stored and restored."""

    default_method: type[Method] = Method

    def __init__(self, parts: Mapping[str, Any], optimization: Optimization) -> None:
        """`parts` holds the options that say what to build, as they were given."""
        super().__init__()
        self._parts, self.method, self.optimization = dict(parts), self.default_method(), optimization
        self.seed = int(torch.randint(2**31, ()))
        self.history: list[dict[str, float]] = []
        """What the method logged in each epoch, such as multipliers and distances."""
        self.collapse, self.seen = CollapseWatch(), SeenSamples()
        self._set_by_method: dict[str, Any] = {}
        self._training_plan: footprint.Plan | None = None
        self._fixed_owners: dict[str, int] | None = None
        keep_method_state(self)

    @property
    def options(self) -> dict[str, Any]:
        """The options in force: the user's, and those that the method sets."""
        return {**self.hparams, **self._parts, **self._set_by_method}

    @property
    def distance(self) -> Distance | None:
        return None if self.pooled else self.method.distance

    @property
    def epsilon(self) -> np.ndarray:
        """A constrained method's bound for each domain."""
        return self.method.epsilon  # type: ignore[attr-defined]

    @property
    def multipliers(self) -> np.ndarray:
        """One for each constraint, in a method that has them."""
        return self.method.multipliers  # type: ignore[attr-defined]

    @multipliers.setter
    def multipliers(self, values: np.ndarray) -> None:
        self.method.multipliers = values  # type: ignore[attr-defined]

    def networks(self) -> list[torch.nn.Module]:
        """The parts that each get one of the optimizer's parameter groups."""
        groups = [] if self.tasks is None else self.tasks.groups()
        return [network for network in (*groups, self.central, self.method_weights) if network is not None]

    # Building

    def method_for(self, spec: Mapping[str, Any]) -> Method:
        """The method that would train on such data."""
        return self.method.suited_to({**self.hparams, **self._parts}, DataSpec.of(spec))

    def make_networks(self, spec: Mapping[str, Any], download: bool) -> None:
        """Make all networks from one initialisation. Without `download`, a checkpoint will give the weights."""
        self.spec, tasks = DataSpec.of(spec), None
        self.method = method = self.method_for(self.spec)
        self._set_by_method = method.configure({**self.hparams, **self._parts}, self.spec)
        spec, options = self.spec, self.options
        require(
            options["weighting"] != "sample" or not spec.get("unsized"),
            "With this `weighting` or method, each domain's size must be known. Give the Datasets a __len__.",
        )
        require(
            method.has_site_layer or not (spec.counted or "group" in (c.get("role") for c in spec.get("columns", ()))),
            "Counts and further groupings need `epsilon` auto, with its own network and loss. Give that, or else "
            "`task` regression and one `domain`.",
        )
        self.target = make_target(spec, options["target"], options["loss"], to_builtins(options["class_weights"]))
        self.chosen_metrics, self.metric = choose_metrics(options["metric"], spec, self.target)
        own = self._deal()
        with torch.random.fork_rng(devices=[]):
            made = assemble(spec, options["network"], options["backbone"], self.target.num_outputs, self.seed, download)
            if own and download:  # in an unseeded script, each rank has been given other weights
                ranks.of_all_ranks(None)  # where another rank's refusal arrives
                for tensor in (*made.network.parameters(), *made.network.buffers()):
                    tensor.data = self.trainer.strategy.broadcast(tensor.data.cpu()).to(tensor.device)
            if method.has_tasks:
                footprint.check_copies(made, spec, method, options["task_networks"], self._training_plan, own)
                tasks = make_tasks(made, spec, options["task_networks"], method.has_central, own)
        self.hold(made, tasks, method.has_central)
        self._keep_own_domains()
        method.model = self
        method.setup()
        self.method_weights = method.weights

    def _deal(self) -> list[int] | None:
        """Settle who holds which domain, and return this rank's if it does not hold all."""
        self.owners, self.own_domains = None, list(range(len(self.spec.domains)))
        if self._fixed_owners is None or not self.spec:
            return None
        require(
            self.method.splits_by_domain,
            f"Under domain_parallel a method sees one rank's domains, and {type(self.method).__name__} does not set "
            "splits_by_domain to say that it allows for that. Use `strategy` ddp.",
        )
        self.owners = deal(self.spec, self.trainer.world_size, self._fixed_owners)
        self.own_domains = [t for t, owner in enumerate(self.owners) if owner == self.global_rank]
        return self.own_domains

    def _keep_own_domains(self) -> None:
        for t, part in enumerate(self.tasks.private_parts() if self.owners and self.tasks else ()):
            (require_whole if t in self.own_domains else hollow)(part)

    def join_ranks(self, owners: Mapping[str, int] | None) -> None:
        """Hold all domains, or with `owners` a share. A domain goes to the rank that has its data, or its network."""
        earlier = dict(zip(self.spec.domains, self.owners or (), strict=False))
        self._fixed_owners = None if owners is None else {**earlier, **owners}
        if not self._deal():
            require_whole(self)
        self._keep_own_domains()

    def build(self, spec: Mapping[str, Any]) -> None:
        """Make the networks for a datamodule's `spec`. `Trainer` calls this for you."""
        if (earlier := self._earlier_model()) is None:
            self.make_networks(spec, download=True)
        else:
            self._start_from(earlier, spec)

    def build_for(self, data: Any) -> None:
        """`build` for a datamodule or its feed. Plain loaders are left to the trainer, which hands them out."""
        if (feed := data if isinstance(data, Feed) else feed_of(data)) is None:
            return
        if (earlier := self._earlier_model()) is None:
            self.make_networks(feed.describe(self.options), download=True)
        else:
            self._start_from(earlier, feed.describe(self.options, earlier.spec))

    def _earlier_model(self) -> "TrainableModel | None":
        """Load `start_from`. What its checkpoint could not store is taken from this model's options."""
        if not (path := self._parts["start_from"]):
            return None
        stored = read_checkpoint(path, lazily=True)["hyper_parameters"]
        earlier = load(Path(path), **{name: own for name, own in self._parts.items() if stored.get(name) == UNSTORED})
        require(isinstance(earlier, TrainableModel), f"{path} has no networks to start from. Use another.")
        return earlier

    def _start_from(self, earlier: "TrainableModel", spec: Mapping[str, Any]) -> None:
        transfer.check_keeps_samples(earlier.spec, spec)
        self.inherit(earlier, spec)

    def inherit(self, earlier: "TrainableModel", spec: Mapping[str, Any], **more: Any) -> None:
        """Take an earlier model's preprocessing and weights, and the domains of both it and a datamodule's spec."""
        require_whole(earlier)
        self.make_networks(transfer.merged_spec(earlier.spec, spec) | more, download=False)
        self.take_weights(earlier, earlier)
        self.intervals = earlier.intervals

    def take_weights(self, tasks_from: "TrainableModel", central_from: "TrainableModel") -> None:
        """Copy other modules' weights. Domains that `tasks_from` lacks get the central network's."""
        transfer.copy_weights(self, tasks_from, central_from)
        self.seen.trained_on = torch.cat([tasks_from.seen.trained_on, central_from.seen.trained_on]).unique()

    def check_trainer(self, trainer: Trainer) -> None:
        """Refuse networks whose training its device cannot hold: now, or when they are built. `Trainer` calls this."""
        self._training_plan = footprint.Plan.of(trainer, self.optimization)
        if self.spec:
            footprint.check_built(self, self.method, self._training_plan)
            self._training_plan = None

    def attach(self, data: Any, device: torch.device) -> None:
        """Check that a datamodule suits these networks, and have it served as they expect. `Trainer` calls this."""
        if (feed := feed_of(data)) is not None:
            feed.attach(self, device)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY].update(
            spec=dict(self.spec),
            seed=self.seed,
            split=self.seen.split,
            trained_on=self.seen.trained_on,
            position=self.position,
            health=dataclasses.asdict(self.collapse),
            history=self.history,
            finished=self.method.finished,
            intervals=self.intervals and dataclasses.asdict(self.intervals),
        )
        if self.method.finished and self.method_weights is not None:
            drop_method_weights(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Build the checkpoint's networks, ready for its weights, and take back what it says of its run."""
        stored, state = header(checkpoint), checkpoint["state_dict"]
        migrate.checkpoint(checkpoint)
        require(
            stored["model_class"] in (UNSTORED, *map(import_path, type(self).__mro__)),
            f"The checkpoint holds a {stored['model_class']}, and the method cannot change. Use that, {START_ANEW}",
        )
        _check_same_parts(checkpoint.get("hyper_parameters", {}), migrate.options(dict(self.hparams)))
        self.seed = stored["seed"]
        self.seen = SeenSamples(
            {stage: ids.cpu() for stage, ids in stored["split"].items()}, stored["trained_on"].cpu()
        )
        if self.spec != stored["spec"]:
            self.make_networks(stored["spec"], download=False)
        self.to(state["normalize.scale"].dtype)
        for name, module in self.named_modules():
            if isinstance(module, Fitted):
                module.take_shapes(state, f"{name}.")
        self.method.finished, own = stored.get("finished", False), self.state_dict()
        if self.method.finished:  # so the checkpoint lacks the method's own weights
            state.update({key: own[key] for key in own if key.startswith(METHOD_WEIGHTS) and key not in state})
        for key in [key for key in state if key.startswith("target.custom_loss.") and key not in own]:
            del state[key]  # of a loss that could not be stored
        follow_transformers(self, checkpoint)
        elsewhere = {key: own[key] for key in own.keys() & self.private_names() if not own[key].numel()}
        _check_same_weights(state | elsewhere, own)
        if self.backbone is not None:  # Lightning loads the weights later, and the features are computed from them now
            self.backbone.load_state_dict({key: state[f"backbone.{key}"] for key in self.backbone.state_dict()})
        self.position, self.collapse = tuple(stored["position"]), CollapseWatch(**stored["health"])
        self.history = list(stored["history"])
        self.intervals = Intervals(**stored["intervals"]) if stored.get("intervals") else None


def _check_same_parts(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuse options that name other parts than a checkpoint's."""

    def identity(value: Any, with_arguments: bool) -> Any:
        if isinstance(value, Mapping) and "class_path" in value:
            return (value["class_path"], value.get("init_args")) if with_arguments else value["class_path"]
        return value

    for name in stored.keys() & {"network", "backbone", "method", "task_networks", "target"}:
        before, now = (identity(options.get(name), name == "network") for options in (stored, given))
        require(
            UNSTORED in (before, now) or before == now,
            f"The checkpoint's {name} is {stored.get(name)}, and it cannot change. Leave `{name}` out.",
        )


def _check_same_weights(stored: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse a checkpoint whose weights have other names or shapes than the model's."""
    shapes = [
        {k: v.shape for k, v in state.items() if not k.startswith("method.") and hasattr(v, "shape")}
        for state in (stored, own)
    ]
    require(
        shapes[0] == shapes[1],
        "The checkpoint has other networks than these options give: a changed network, or an epsilon moved to or "
        f"from 0 or inf. Restore them, {START_ANEW}",
    )
