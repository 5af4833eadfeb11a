"""The networks of a method: how they are built, restored, matched with data, and used."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.checkpoints import KEY, header, read_checkpoint
from cross_learning.errors import UsageError, require
from cross_learning.factories import UNSTORED, Factory, import_path, to_builtins
from cross_learning.modules.distributed import check_world
from cross_learning.modules.stored import StoredModule, load
from cross_learning.networks.building import Affine, checked, make_network, probe
from cross_learning.networks.pretrained import FrozenBackbone, is_pretrained, pretrained
from cross_learning.networks.tasks import NetworkList, NetworkStack, TaskNetworks

Batch = dict[str, Any]
_STAGES = ("train", "val", "test")


class DomainPredictor(StoredModule):
    """A network per domain, a central network, or both.

    Args:
        network: small_cnn, mlp, linear, alexnet, timm/NAME, torchvision/NAME, an import path, a mapping with
            class_path and init_args, or a function of (input_shape, num_outputs). By default small_cnn for images
            and mlp for the rest.
        backbone: A frozen pretrained network, timm/NAME or torchvision/NAME, on whose features `network` works.
        start_from: A checkpoint to take the first weights from. Domains that it lacks start from its central network.
    """

    central_trained: Tensor
    separated: Tensor

    def __init__(
        self, network: Factory | None = None, backbone: str | None = None, start_from: str | Path | None = None
    ) -> None:
        super().__init__()
        require(not (backbone and is_pretrained(network)), "network and backbone are both pretrained. Keep one.")
        self._network, self._backbone_name, self._start_from = network, backbone, start_from
        self.seed = int(torch.randint(2**31, ()))
        self.spec: dict[str, Any] = {}
        self.tasks: TaskNetworks | None = None
        self.central: nn.Module | None = None
        self.backbone: FrozenBackbone | None = None
        self.new_data = False
        """Set it to score data that shares no sample with the run's."""
        self._trained_on = torch.empty(0, dtype=torch.int64)  # fingerprints of every sample that the weights have seen
        self._split: dict[str, Tensor] = {}

    def _needs(self) -> tuple[bool, bool]:
        """Whether the method has task networks, and whether it has a central one."""
        return True, True

    def _make_tasks(self, network: nn.Module, input_shape: list[int]) -> TaskNetworks:
        kind = NetworkStack if self.spec["stacked"] else NetworkList
        return kind(network, len(self.spec["domains"]))

    def build(self, spec: dict[str, Any]) -> None:
        """Make the networks for a datamodule's `spec`, all from one initialisation. `Trainer` calls this for you."""
        if not self._start_from:
            self._build(spec, download=True)
            return
        unstored = read_checkpoint(self._start_from)["hyper_parameters"].get("network") == UNSTORED
        earlier = load(self._start_from, **{"network": self._network} if unstored else {})
        require(isinstance(earlier, DomainPredictor), f"{self._start_from} has no networks to start from. Use another.")
        for key in ("classes", "input_kind", *["input_shape"] * ("columns" not in spec)):
            require(earlier.spec.get(key) == spec.get(key), f"start_from has other {key} than this data. Use another.")
        counts = {key: spec[key] for key in ("domains", "counts", "class_counts") if key in spec}
        self._build({key: value for key, value in earlier.spec.items() if key != "stacked"} | counts, download=False)
        self.take_weights(earlier, earlier)

    def _build(self, spec: dict[str, Any], download: bool) -> None:
        for key in ("domains", "counts", "input_shape"):
            require(key in spec, f"The datamodule's spec lacks {key!r}. See the batch contract in docs/python.md.")
        self.spec = spec = to_builtins(spec)
        shape, outputs = spec["input_shape"], len(spec.get("classes") or spec.get("target_mean", [0]))
        mean, std = spec.get("input_mean", [0.0]), spec.get("input_std", [1.0])
        if self._backbone_name or is_pretrained(self._network):
            require(len(shape) == 3 and shape[0] == 3, "A pretrained network needs colour images. Use another.")
        with torch.random.fork_rng(devices=[]):
            if self._backbone_name:
                features, (mean, std) = pretrained(self._backbone_name, 0, download)
                shape = list(probe(features, shape).shape[1:])
                self.backbone = FrozenBackbone(checked(features, spec["input_shape"], shape[0]))
            torch.default_generator.manual_seed(self.seed)
            if is_pretrained(self._network):
                network, (mean, std) = pretrained(str(self._network), outputs, download)
            else:
                network = make_network(self._network, shape, outputs)
            network = checked(network, shape, outputs)
            spec.setdefault("stacked", NetworkStack.suits(network, spec["counts"]))
            has_tasks, has_central = self._needs()
            self.tasks = self._make_tasks(network, shape) if has_tasks else None
        self.central = network if has_central else None
        self.normalize = Affine([-m for m in mean], [1 / s for s in std], len(spec["input_shape"]) - 1)
        centre, spread = spec.get("target_mean", [0.0]), spec.get("target_std", [1.0])
        self.rescale = Affine([m / s for m, s in zip(centre, spread, strict=True)], spread)
        self.register_buffer("central_trained", torch.tensor(False))
        self.register_buffer("separated", torch.tensor(has_tasks))  # False while the central network serves all
        self._prepare()

    def _prepare(self) -> None:
        """Called when the networks are built, for whatever else depends on the spec."""

    def take_weights(self, tasks_from: "DomainPredictor", central_from: "DomainPredictor") -> None:
        """Copy other modules' weights. Domains that `tasks_from` lacks get the central network's."""
        known = tasks_from.spec["domains"]
        central = central_from.central if central_from.central_trained else None
        pairs: list[tuple[nn.Module | None, nn.Module | None]] = [(self.backbone, central_from.backbone)]
        for t, name in enumerate(self.spec["domains"] if self.tasks else []):
            assert self.tasks is not None
            pairs.append((self.tasks.network(t), tasks_from._network_of(name) if name in known else central))
        for own, other in [*pairs, (self.central, central)]:
            if own is None:
                continue
            require(other is not None, "start_from lacks the trained central network or the backbone. Use another.")
            assert other is not None
            try:
                own.load_state_dict(other.state_dict())
            except RuntimeError as error:
                raise UsageError("start_from has another network. Give the same network and backbone.") from error
        self.central_trained.fill_(self.central is not None)
        self._trained_on = torch.cat([tasks_from._trained_on, central_from._trained_on]).unique()

    def setup(self, stage: str) -> None:
        check_world(self.trainer)
        self.seed = self.trainer.strategy.broadcast(self.seed)
        spec = getattr(self._data, "spec", None)
        raw_numbers = spec is not None and ("columns" in spec or not spec.get("classes"))
        require(
            not (raw_numbers and self.trainer.precision in ("bf16-true", "16-true")),
            f"{self.trainer.precision} would round features and targets before they are scaled. Use bf16-mixed.",
        )
        if not self.spec:
            require(spec is not None, "There is no datamodule with a spec. Pass one, such as DomainDataModule.")
            assert spec is not None
            self.build(spec)
        self.attach(self._data, self.trainer.strategy.root_device)

    def attach(self, data: Any, device: torch.device) -> None:
        """Check that a datamodule suits these networks, and have it served as they expect. `Trainer` calls this."""
        if data is None:
            return
        if hasattr(data, "adopt"):
            data.adopt(self.spec)
        for key in ("domains", "classes", "input_shape"):
            own, other = self.spec.get(key), to_builtins(data.spec.get(key))
            if own != other:
                odd = sorted(set(own or []) ^ set(other or []), key=str)[:5]
                raise UsageError(
                    f"The data and the model differ in their {key} ({odd}). Use the data and options of the run, or "
                    "start a new run with --model.start_from."
                )
        if hasattr(data, "use_encoder"):
            if self.backbone is None:
                data.use_encoder(None)
            else:
                encoder = copy.deepcopy(nn.Sequential(self.normalize, self.backbone))
                encoder.to(device, torch.float32)
                data.use_encoder(lambda images: encoder(images.to(device)), self.backbone.identity())

    def _sample_ids(self, stage: str) -> Tensor:
        data = self._data
        return data.sample_ids(stage) if data is not None and hasattr(data, "sample_ids") else self._trained_on[:0]

    def on_fit_start(self) -> None:
        split = {stage: self._sample_ids(stage) for stage in _STAGES}
        if self._start_from and not self._split:
            for stage in ("val", "test"):
                seen = int(torch.isin(split[stage], self._trained_on).sum())
                require(
                    not seen, f"start_from was trained on {seen} of these {stage} samples. Keep its split and draw."
                )
        self._split = split
        self._trained_on = torch.cat([self._trained_on, split["train"]]).unique()

    def _refuse_seen_samples(self, stage: str) -> None:
        if not self._split:
            return
        ids, train = self._sample_ids(stage), self._split["train"]
        stated_on_both_sides = train[torch.isin(train, self._split[stage])]  # which the run reported at its start
        seen = int((torch.isin(ids, self._trained_on) & ~torch.isin(ids, stated_on_both_sides)).sum())
        require(
            not seen,
            f"{seen} of the {len(ids)} {stage} samples were trained on, because the data or its split has changed. "
            "Restore both, or train again.",
        )
        unknown = int((~torch.isin(ids, torch.cat(list(self._split.values())))).sum())
        gone = int((~torch.isin(train, torch.cat([self._sample_ids(each) for each in _STAGES]))).sum())
        require(
            self.new_data or not (unknown and gone),
            f"{unknown} {stage} samples are new and {gone} training samples are gone, so these may be those, edited or "
            "saved again. Restore the data, or vouch for it with --new_data (in Python, model.new_data = True).",
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY].update(spec=self.spec, seed=self.seed, split=self._split, trained_on=self._trained_on)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored, options = header(checkpoint), checkpoint["hyper_parameters"]
        require(
            stored["model_class"] in (UNSTORED, *map(import_path, type(self).__mro__)),
            f"The checkpoint holds a {stored['model_class']}, and the method cannot change. Use that class, or start "
            "a new run with --model.start_from.",
        )
        for name in ("network", "backbone"):
            require(
                UNSTORED in (options[name], self.hparams[name]) or options[name] == self.hparams[name],
                f"The checkpoint's {name} is {options[name]}, and it cannot change. Leave --model.{name} out.",
            )
        self.seed, self._split = stored["seed"], {stage: ids.cpu() for stage, ids in stored["split"].items()}
        self._trained_on = stored["trained_on"].cpu()
        if self.spec != stored["spec"]:
            self._build(stored["spec"], download=False)
        self.to(checkpoint["state_dict"]["normalize.scale"].dtype)
        shapes = [
            {k: getattr(v, "shape", None) for k, v in d.items()} for d in (self.state_dict(), checkpoint["state_dict"])
        ]
        require(
            shapes[0] == shapes[1],
            "The checkpoint has other networks than these options give: a changed network, or an epsilon moved to or "
            "from 0 or inf. Restore them, or start a new run with --model.start_from.",
        )
        if self.backbone is not None:  # Lightning loads the weights later, and the features are computed from them now
            self.backbone.load_state_dict(
                {k: checkpoint["state_dict"][f"backbone.{k}"] for k in self.backbone.state_dict()}
            )
        if self._trainer is None:
            return
        self.attach(self._data, self.trainer.strategy.root_device)
        for stage, ids in self._split.items() if self.trainer.state.fn == "fit" else []:
            require(
                torch.equal(ids, self._sample_ids(stage)),
                f"The {stage} samples are not those of the checkpoint, and a run cannot change its split. Restore "
                "the data and its options, or start a new run.",
            )

    def _inputs(self, batch: Batch) -> Tensor:
        """What the networks take for a batch."""
        inputs = batch["inputs"].to(self.dtype)
        if batch.get("encoded"):
            return inputs
        inputs = self.normalize(inputs)
        return inputs if self.backbone is None else self.backbone(inputs)

    def _network_of(self, domain: str | None) -> nn.Module:
        require(bool(self.spec), "The model has no networks yet. Fit it, or load a checkpoint.")
        names = self.spec["domains"]
        require(domain is None or domain in names, f"There is no domain {domain!r}. The model has {names}.")
        if domain is not None and self.tasks is not None and self.separated:
            return self.tasks.network(names.index(domain))
        if self.central is None or not self.central_trained:
            cause = "This method has none" if self.central is None else "No constraint was ever active"
            raise UsageError(f"There is no trained central network. {cause}. Name a domain: one of {names}.")
        return self.central

    def network_for(self, domain: str | None) -> nn.Module:
        """A domain's network, or the central one for None, from raw inputs to logits or to the target's units.

        It shares its weights with this module.
        """
        network = self._network_of(domain)
        return nn.Sequential(self.normalize, *([self.backbone] if self.backbone else []), network, self.rescale)

    def forward(self, inputs: Tensor, domain: str | None) -> Tensor:
        """Apply `network_for(domain)`."""
        return self.network_for(domain)(inputs.to(self.dtype))
