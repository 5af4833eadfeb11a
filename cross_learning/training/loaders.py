"""Plain loaders, one for each domain, as Lightning serves them to any module."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from cross_learning.core import ranks
from cross_learning.core.fields import Fields, readings
from cross_learning.core.inference import infer_spec
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import row_shapes
from cross_learning.core.spec import DataSpec
from cross_learning.core.step import Joined, Step
from cross_learning.errors import UsageError, require
from cross_learning.training import lightning_internals as internals
from cross_learning.training.distributed import check_ranks_agree, is_padding, sampler_of, unpad
from cross_learning.training.feeds import START_ANEW, Feed
from cross_learning.training.parallel import deals_domains

_BATCHES_TO_COUNT_CLASSES = 8
_EMPTY = "has no batch. Give it samples, or with drop_last a smaller batch_size."
_SAME_TARGETS = "Give every rank targets of one kind, and the model their `classes`."


class LoaderFeed(Feed):
    """Each training step has a batch of every domain, and the shorter loaders start again until the longest ends."""

    rereads = False

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(None)
        self._trainer, self._given = trainer, internals.given_loaders(trainer)
        self._owners = _owners_of(self._given) if deals_domains(trainer) else None
        for stage, loaders in self._given.items():
            require(
                isinstance(loaders, Mapping) and loaders,
                f"The {stage} data does not say which domain it is of. Give a dict of loaders by domain, such as "
                "{'north': loader}, or the datamodule that the loader is from.",
            )
            for name, loader in loaders.items():
                require(
                    not isinstance(loader, torch.utils.data.Dataset | Mapping | Sequence | Tensor),
                    f"The {stage} data of {name!r} is a {type(loader).__name__}. Wrap it in a DataLoader.",
                )
                require(stage != "train" or sized_len(loader) != 0, f"The training loader of {name!r} {_EMPTY}")
        if self._owners is not None:
            internals.keep_loaders_whole(trainer)
        elif trainer.world_size > 1:
            check_ranks_agree({f"{stage} domains": sorted(map(str, own)) for stage, own in self._given.items()})
            internals.prepare_loaders_with(trainer, unpad)

    def owners(self) -> Mapping[str, int]:
        return self._owners or {}

    def describes(self, task: str) -> bool:
        return task in ("fit", "validate")

    def describe(self, options: Mapping[str, Any], earlier: DataSpec | None = None) -> Mapping[str, Any]:
        stage, loaders = next(iter(self._given.items()))
        if earlier is not None:
            return self._of_all_ranks(spec_with_domains(earlier, loaders))
        classes = options["classes"] or []
        classes = list(map(str, range(classes) if isinstance(classes, int) else classes))
        listed = [] if classes else _listed_classes(loaders)
        must_count = not (classes or listed or isinstance(options["network"], nn.Module))
        batches = self._first_batches(stage, must_count)
        with torch.random.fork_rng(devices=[]):
            spec = infer_spec(batches, {**options, "classes": classes, "listed_classes": listed})
        each = " for each element" * spec.dense
        rank_zero_info(f"The targets are read as {spec.target_kind or 'those of your loss'}{each}.")
        spec.unsized = not all(map(_length, loaders.values()))
        spec.numbered = all(isinstance(name, int) for name in loaders)
        named = "as counted" if must_count and spec.classes else spec.classes or spec.labels or spec.num_outputs
        if self._owners:
            check_ranks_agree({"targets": spec.target_kind, "classes": named, "batches": spec.fields}, _SAME_TARGETS)
        return self._of_all_ranks(spec_with_domains(spec, loaders))

    def _of_all_ranks(self, spec: dict[str, Any]) -> dict[str, Any]:
        by_rank = ranks.of_all_ranks(spec)
        spec = max(by_rank, key=lambda own: own.get("num_outputs", 0))  # each rank has seen other batches
        if not self._owners:
            return spec
        spec = spec | {key: [value for own in by_rank for value in own[key]] for key in ("domains", "counts")}
        return spec | {"unsized": True} if any(own.get("unsized") for own in by_rank) else spec

    def _first_batches(self, stage: str, must_count: bool) -> dict[str, list[Any]]:
        """One of each domain, or a few if the number of classes must be read off them: up to a quarter of them."""
        loaders, batches = self._given[stage], dict[str, list[Any]]()
        lengths = [sized_len(loader) or 16 for loader in loaders.values()]
        limits = [min(max(length // 4, 1), _BATCHES_TO_COUNT_CLASSES) if must_count else 1 for length in lengths]
        with isolate_rng():
            for name, batch in self._batches(stage, loaders, limits):
                batches.setdefault(str(name), []).append(move_data_to_device(batch, "cpu"))
        for name in loaders:
            require(str(name) in batches, f"The {stage} loader of {name!r} {_EMPTY}")
        return batches

    def _batches(self, stage: str, loaders: Mapping[Any, Any], limits: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Names and batches, after the user's transfer hooks, which get them grouped as in Lightning's loops."""
        streams = [itertools.islice(internals.apart(own), n) for own, n in zip(loaders.values(), limits, strict=True)]
        if stage == "train":
            for batches in itertools.zip_longest(*streams):
                together = {name: batch for name, batch in zip(loaders, batches, strict=True) if batch is not None}
                yield from internals.to_device(self._trainer, together, 0).items()
        for number, (name, stream) in enumerate(zip(loaders, streams, strict=True) if stage != "train" else ()):
            yield from ((name, internals.to_device(self._trainer, batch, number)) for batch in stream)

    def attach(self, model: DomainNetworks, device: torch.device) -> None:
        known = dict(zip(model.spec.domains, model.spec.counts, strict=True))
        for stage, loaders in self._given.items():
            names = {str(name) for name in loaders if name is not None or stage != "predict"}
            if unknown := sorted(names - known.keys()):
                raise UsageError(
                    f"The {stage} loaders have the domain {unknown[0]!r}, and the training data had only "
                    f"{list(known)[:20]}. Correct the name, train on that domain too, or add it with adapt."
                )
            names |= {name for name, rank in self.owners().items() if rank != self._trainer.global_rank}
            missing = [name for name in known if known[name] and name not in names and stage == "train"]
            require(not missing, f"The training loaders lack {missing[:20]}. Add them, {START_ANEW}")
        require(model.tokenizer is None, "The model was trained on a table with text. Give it a TableDataModule.")

    def check_epochs(self, model: DomainNetworks, trainer: Trainer) -> None:
        ends = math.isfinite(trainer.num_training_batches) or (trainer.max_epochs or -1) > 0
        require(
            ends or internals.finds_lr(trainer),
            "The multipliers move at an epoch's end, and these loaders have no length. Give the Trainer max_epochs if "
            "they end, and limit_train_batches as an epoch's length if they do not.",
        )

    def epoch_length(self) -> int | None:
        return None

    def _by_domain(self, stage: str, batch: Any, loader: int) -> Mapping[Any, Any]:
        names = self._given[stage].keys()
        if isinstance(batch, Mapping) and batch.keys() == names:
            return {name: own for name, own in batch.items() if own is not None}
        return {list(names)[loader]: batch}

    def step(self, model: DomainNetworks, stage: str, batch: Any, index: int, loader: int = 0) -> Step:
        step = self._step(model, stage, self._by_domain(stage, batch, loader), index)
        if stage == "train":  # a domain's weights add up to 1 over all ranks
            totals = step.counts.new_zeros(len(step.sizes)).index_add_(0, step.domains, step.counts)
            step.weights = step.counts / ranks.sum_over_ranks(totals).clamp_min(1)[step.domains]
        return step

    def _step(self, model: DomainNetworks, stage: str, batches: Mapping[Any, Any], index: int) -> Step:
        """Domains whose rows have one shape share a pass of the central network, and so BatchNorm's statistics."""
        loaders, alike = internals.running_loaders(self._trainer, stage), dict[str, dict[int, Any]]()
        places = {name: t for t, name in enumerate(model.spec.domains)}
        for place, name in sorted((places[str(name)], name) for name in batches):
            share = _share(model, name, batches[name], check=stage != "train" or not model.position[0])
            share["domains"] = torch.full_like(share["weights"], place, dtype=torch.int64)
            if is_padding(loaders[name], index):
                share["weights"].zero_()
            shapes = [row_shapes(share["inputs"]), row_shapes(share["targets"])]
            alike.setdefault(str(name if None in shapes else shapes), {})[place] = share
        pieces = []
        for shares in alike.values():
            sizes = [len(shares[t]["weights"]) if t in shares else 0 for t in range(len(places))]
            pieces.append(Step.of(model, _join(list(shares.values())) | {"sizes": sizes}))
        return Joined(pieces) if pieces[1:] else pieces[0]

    def predict(self, model: DomainNetworks, batch: Any, loader: int) -> Tensor:
        name = list(self._given["predict"])[loader]
        return model(_read(model.spec, batch)[0], None if name is None else str(name))

    def steps(self, model: DomainNetworks, stage: str) -> Iterator[Step]:
        loaders = internals.running_loaders(self._trainer, stage)
        steps = self._trainer.num_training_batches if stage == "train" else self._trainer.limit_val_batches
        limits = [steps if isinstance(steps, int) else None] * len(loaders)
        read = dict.fromkeys(loaders, -1)
        for name, batch in self._batches(stage, loaders, limits):
            read[name] += 1
            yield self._step(model, stage, {name: batch}, read[name])


class LoadersAlone(Feed):
    """A dict of training loaders, read outside any trainer."""

    def steps(self, model: DomainNetworks, stage: str) -> Iterator[Step]:
        for name, loader in self.data.items() if stage == "train" else ():
            place = model.spec.domains.index(str(name))
            for batch in loader:
                share = _share(model, name, move_data_to_device(batch, model.separated.device), check=True)
                domains = torch.full_like(share["weights"], place, dtype=torch.int64)
                sizes = domains.bincount(minlength=len(model.spec.domains)).tolist()
                yield Step.of(model, share | {"domains": domains, "sizes": sizes})


def _owners_of(given: Mapping[str, Any]) -> dict[str, int]:
    """The rank that has each domain's loaders."""
    loaders = [(stage, *pair) for stage, own in given.items() if isinstance(own, Mapping) for pair in own.items()]
    for _, name, loader in loaders:
        parts = getattr(sampler_of(loader), "num_replicas", 1)
        require(parts == 1, f"One rank must read all of {name!r}. Remove its DistributedSampler.")
    by_rank = ranks.of_all_ranks([(stage, name) for stage, name, loader in loaders if sized_len(loader) != 0])
    stages, owners = {stage for own in by_rank for stage, _ in own}, dict[str, int]()
    for rank, own in enumerate(by_rank):
        lacking = min(stages - {stage for stage, _ in own}, default=None)
        require(not lacking, f"Rank {rank} has no {lacking} batches. Give each rank a domain, or use fewer `devices`.")
        for name in (str(name) for _, name in own if name is not None):
            require(
                owners.setdefault(name, rank) == rank,
                f"The domain {name!r} is given to ranks {owners[name]} and {rank}. Give each rank only its own, as in "
                "names[trainer.global_rank :: trainer.world_size], or use `strategy` ddp.",
            )
    return owners


def spec_with_domains(spec: DataSpec, loaders: Mapping[Any, Any]) -> dict[str, Any]:
    """A spec with these loaders' domains in place of its own."""
    domains = {"domains": list(map(str, loaders)), "counts": [_length(loader) or 1 for loader in loaders.values()]}
    return {key: value for key, value in spec.items() if key != "class_counts"} | domains


def _read(spec: DataSpec, batch: Any) -> tuple[Any, Any]:
    if "fields" in spec:
        return Fields(**spec["fields"]).read(batch)
    return next(readings(batch, list(spec.input_shape) if isinstance(spec.input_shape, dict) else [])).read(batch)


def _share(model: DomainNetworks, name: Any, batch: Any, check: bool) -> dict[str, Any]:
    """One domain's batch under the contract's keys. A row's weight is the number of its known targets."""
    inputs, targets = _read(model.spec, batch)
    try:
        require(targets is not None, "A batch has no targets. Give them as the training loaders do.")
        targets = model.target.prepare(targets, model.loss_dtype, check)
    except UsageError as error:
        raise UsageError(f"In the domain {name!r}: {error}") from error
    if (weights := model.target.elements(targets)) is None:
        rows = len(next(iter(targets.values())) if isinstance(targets, Mapping) else targets)
        weights = torch.ones(rows, device=model.separated.device)
    return {"inputs": inputs, "targets": targets, "weights": weights.to(model.loss_dtype)}


def _join(parts: list[Any]) -> Any:
    if len(parts) > 1 and isinstance(parts[0], Mapping):
        return {key: _join([part[key] for part in parts]) for key in parts[0]}
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _length(loader: Any) -> int | None:
    return sized_len(getattr(loader, "dataset", loader))


def _listed_classes(loaders: Mapping[Any, Any]) -> list[str]:
    """The classes that the Datasets list, as ImageFolder does, unless they transform their targets."""
    datasets = [getattr(loader, "dataset", None) for loader in loaders.values()]
    datasets = [own.dataset if type(own) is torch.utils.data.Subset else own for own in datasets]
    lists = [getattr(own, "classes", None) for own in datasets if getattr(own, "target_transform", None) is None]
    if len(lists) < len(datasets) or not all(isinstance(own, list | tuple) for own in lists):
        return []
    require(
        all(own == lists[0] for own in lists),
        "The domains' Datasets list different classes, so their numbers may mean different things. DomainDataModule "
        "aligns them by name. If the numbers do agree, give `classes`.",
    )
    return list(map(str, lists[0] or []))
