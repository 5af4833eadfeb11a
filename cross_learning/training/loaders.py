"""Plain loaders, one for each domain, as Lightning serves them to any module."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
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
from cross_learning.training.distributed import check_ranks_agree, is_padding, unpad
from cross_learning.training.feeds import START_ANEW, Feed

_BATCHES_TO_COUNT_CLASSES = 8
_EMPTY = "has no batch. Give it samples, or with drop_last a smaller batch_size."


class LoaderFeed(Feed):
    """Each training step has a batch of every domain, and the shorter loaders start again until the longest ends."""

    rereads = False

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(None)
        self._trainer, self._given = trainer, internals.given_loaders(trainer)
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
        if trainer.world_size > 1:
            check_ranks_agree({f"{stage} domains": sorted(map(str, own)) for stage, own in self._given.items()})
            internals.prepare_loaders_with(trainer, unpad)

    def describes(self, task: str) -> bool:
        return task in ("fit", "validate")

    def describe(self, options: Mapping[str, Any], earlier: DataSpec | None = None) -> Mapping[str, Any]:
        stage, loaders = next(iter(self._given.items()))
        if earlier is not None:
            return spec_with_domains(earlier, loaders)
        classes = options["classes"] or _listed_classes(loaders)
        options = {**options, "classes": list(map(str, range(classes) if isinstance(classes, int) else classes))}
        batches = self._first_batches(stage, must_count=not classes and not isinstance(options["network"], nn.Module))
        with torch.random.fork_rng(devices=[]):
            spec = infer_spec(batches, options)
        require(
            options["weighting"] != "sample" or all(_length(loader) for loader in loaders.values()),
            "With this `weighting` or method, each domain's size must be known. Give the Datasets a __len__.",
        )
        spec.numbered = all(isinstance(name, int) for name in loaders)
        by_rank = ranks.of_all_ranks(spec_with_domains(spec, loaders))
        return max(by_rank, key=lambda own: own["num_outputs"])  # each rank has seen other batches

    def _first_batches(self, stage: str, must_count: bool) -> dict[str, list[Any]]:
        """One of each domain, or a few if the number of classes must be read off them, but never a whole loader."""
        loaders, batches = self._given[stage], dict[str, list[Any]]()
        lengths = [sized_len(loader) or 0 for loader in loaders.values()]
        limits = [min(max(length // 4, 1), _BATCHES_TO_COUNT_CLASSES) if must_count else 1 for length in lengths]
        with isolate_rng():
            for name, batch in itertools.chain.from_iterable(self._batches(stage, loaders, limits)):
                batches.setdefault(str(name), []).append(move_data_to_device(batch, "cpu"))
        for name in loaders:
            require(str(name) in batches, f"The {stage} loader of {name!r} {_EMPTY}")
        return batches

    def _batches(
        self, stage: str, loaders: Mapping[Any, Any], limits: Sequence[Any]
    ) -> Iterator[list[tuple[Any, Any]]]:
        """Names and batches, after the user's transfer hooks, which get them grouped as in Lightning's loops."""
        streams = [itertools.islice(internals.apart(own), n) for own, n in zip(loaders.values(), limits, strict=True)]
        if stage == "train":
            for batches in itertools.zip_longest(*streams):
                together = {name: batch for name, batch in zip(loaders, batches, strict=True) if batch is not None}
                yield list(internals.to_device(self._trainer, together, 0).items())
        for number, (name, stream) in enumerate(zip(loaders, streams, strict=True) if stage != "train" else ()):
            yield from ([(name, internals.to_device(self._trainer, batch, number))] for batch in stream)

    def attach(self, model: DomainNetworks, device: torch.device) -> None:
        known = model.spec.domains
        for stage, loaders in self._given.items():
            names = [str(name) for name in loaders if name is not None or stage != "predict"]
            if unknown := [name for name in names if name not in known]:
                raise UsageError(
                    f"The {stage} loaders have the domain {unknown[0]!r}, and the model was given only {known[:20]} to "
                    f"train on. Correct the name, train on that domain too, {START_ANEW}"
                )
            missing = [
                name for name, count in zip(known, model.spec.counts, strict=True) if count and name not in names
            ]
            require(
                stage != "train" or not missing, f"The training loaders lack {missing[:20]}. Add them, {START_ANEW}"
            )
        require(model.tokenizer is None, "The model was trained on a table with text. Give it a TableDataModule.")

    def check_epochs(self, model: DomainNetworks, trainer: Trainer) -> None:
        require(
            math.isfinite(trainer.num_training_batches)
            or (trainer.max_epochs or -1) > 0
            or internals.finds_lr(trainer),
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
        loaders, alike = internals.running_loaders(self._trainer, stage), dict[str, list[dict[str, Any]]]()
        places = {name: t for t, name in enumerate(model.spec.domains)}
        for name in sorted(batches, key=lambda name: places[str(name)]):
            share = self._share(model, name, batches[name], check=stage != "train" or not model.position[0])
            share["domains"] = torch.full_like(share["weights"], places[str(name)], dtype=torch.int64)
            share["place"] = places[str(name)]
            if is_padding(loaders[name], index):
                share["weights"].zero_()
            shapes = [row_shapes(share["inputs"]), row_shapes(share["targets"])]
            alike.setdefault(str(name if None in shapes else shapes), []).append(share)
        pieces = []
        for shares in alike.values():
            sizes = {share["place"]: len(share["weights"]) for share in shares}
            joined = {
                key: _join([share[key] for share in shares]) for key in ("inputs", "targets", "domains", "weights")
            }
            pieces.append(Step.of(model, joined | {"sizes": [sizes.get(t, 0) for t in range(len(places))]}))
        return Joined(pieces) if pieces[1:] else pieces[0]

    def _share(self, model: DomainNetworks, name: Any, batch: Any, check: bool) -> dict[str, Any]:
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

    def predict(self, model: DomainNetworks, batch: Any, loader: int) -> Tensor:
        name = list(self._given["predict"])[loader]
        return model(_read(model.spec, batch)[0], None if name is None else str(name))

    def steps(self, model: DomainNetworks, stage: str) -> Iterator[Step]:
        loaders = internals.running_loaders(self._trainer, stage)
        steps = self._trainer.num_training_batches if stage == "train" else self._trainer.limit_val_batches
        limits = [steps if isinstance(steps, int) else None] * len(loaders)
        read = dict.fromkeys(loaders, -1)
        for name, batch in itertools.chain.from_iterable(self._batches(stage, loaders, limits)):
            read[name] += 1
            yield self._step(model, stage, {name: batch}, read[name])


def spec_with_domains(spec: DataSpec, loaders: Mapping[Any, Any]) -> dict[str, Any]:
    """A spec with these loaders' domains in place of its own."""
    domains = {"domains": list(map(str, loaders)), "counts": [_length(loader) or 1 for loader in loaders.values()]}
    return {key: value for key, value in spec.items() if key != "class_counts"} | domains


def _read(spec: DataSpec, batch: Any) -> tuple[Any, Any]:
    if "fields" in spec:
        return Fields(**spec["fields"]).read(batch)
    return next(readings(batch, list(spec.input_shape) if isinstance(spec.input_shape, dict) else [])).read(batch)


def _join(parts: list[Any]) -> Any:
    if len(parts) > 1 and isinstance(parts[0], Mapping):
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _length(loader: Any) -> int | None:
    return sized_len(getattr(loader, "dataset", loader))


def _listed_classes(loaders: Mapping[Any, Any]) -> Sequence[Any]:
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
    return lists[0] or []
