"""Describe plain loaders by their first batches, and by what the network makes of those."""

import contextlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.factories import resolve, to_builtins
from cross_learning.core.fields import TARGET_KEYS, Fields, readings
from cross_learning.core.networks.building import (
    FAILURES,
    give_one_tensor,
    last_layer,
    make_network,
    map_inputs,
    probe,
    row_shapes,
    takes,
)
from cross_learning.core.networks.pretrained import is_pretrained
from cross_learning.core.spec import FROM_LOADERS, LoaderSpec
from cross_learning.core.targets import TARGETS, make_target
from cross_learning.errors import UsageError, require

_TORCH_IGNORES = -100


def infer_spec(batches: Mapping[str, Sequence[Any]], options: Mapping[str, Any]) -> LoaderSpec:
    """The spec of some domains' batches, but for `domains` and `counts`, under the model's options.

    Beside those, `listed_classes` are the names that the Datasets give, which serve if they are as many as the outputs.

    It takes the first way to read a batch under which the network's outputs fit the targets of every domain.
    """
    errors, first = [], next(iter(batches.values()))[0]
    for fields in readings(first, _arguments(options["network"], first)):
        pairs = [(name, *fields.read(batch)) for name, own in batches.items() for batch in own]
        require(
            all(targets is not None for _, _, targets in pairs),
            f"A batch has no targets. Give (inputs, targets), or a dict with them under one of {TARGET_KEYS}.",
        )
        values = _known_values([targets for _, _, targets in pairs], _ignore_index(options))
        for width in _widths(pairs[0][2], values, options["classes"] or options["listed_classes"]):
            try:
                return _tried(fields, pairs, values, width, options)
            except UsageError as error:
                errors.append(error)
    raise errors[0]


def _arguments(option: Any, batch: Any) -> list[str]:
    """The names that the network's `forward` takes."""
    with contextlib.suppress(*FAILURES):
        shape = row_shapes(next(readings(batch, [])).read(batch)[0])
        network = option if isinstance(option, nn.Module) else make_network(option, shape, 2, {})
        parameters = inspect.signature(network.forward).parameters.values()
        return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return []


def _ignore_index(options: Mapping[str, Any]) -> int | None:
    """The option, or else what the user's loss ignores."""
    loss = options["loss"] and resolve(options["loss"], "loss", {})
    own = getattr(loss, "keywords", {}).get("ignore_index", getattr(loss, "ignore_index", None))
    return next((index for index in (options["ignore_index"], own) if index not in (None, _TORCH_IGNORES)), None)


def _known_values(targets: Sequence[Any], ignore_index: int | None) -> Tensor:
    """The different values among the targets, in order."""
    values = torch.cat([torch.zeros(0), *(own.float().unique() for own in targets if isinstance(own, Tensor))]).unique()
    return values[~values.isnan() & (values != _TORCH_IGNORES) & (values != ignore_index)]


def _widths(targets: Any, values: Tensor, classes: Sequence[str] | None) -> list[int]:
    """The numbers of outputs to ask of a function that builds the network."""
    if classes:
        return [len(classes), 1]
    if not isinstance(targets, Tensor):
        return [1]
    as_classes = [] if targets.is_floating_point() else [int(max([1, *values[-1:].tolist()])) + 1]
    return list(dict.fromkeys([*as_classes, *targets.shape[1:2], 1, *targets.shape[2:][-1:]]))


def _tried(
    fields: Fields, pairs: list[tuple[str, Any, Any]], values: Tensor, width: int, options: Mapping[str, Any]
) -> LoaderSpec:
    """The spec under one reading, after a trial of the network and the loss on each shape of batch."""
    inputs = pairs[0][1]
    spec = LoaderSpec(input_kind=FROM_LOADERS, input_shape=row_shapes(inputs), fields=to_builtins(fields._asdict()))
    if spec.input_shape is not None:
        spec.input_dtype = map_inputs(_dtype_name, inputs)
    network = None
    if options["backbone"] or is_pretrained(options["network"]):
        require(
            all(
                isinstance(x, Tensor) and x.is_floating_point() and 0 <= x.min() <= x.max() < 1.01 for _, x, _ in pairs
            ),
            "A pretrained network given by name normalises its own inputs. Give it images as floats from 0 to 1, or "
            "build the network yourself.",
        )
    else:
        network = give_one_tensor(make_network(options["network"], spec.input_shape, width, {}), inputs)
    target = None
    for name, inputs, targets in {str([row_shapes(pair[1]), row_shapes(pair[2])]): pair for pair in pairs}.values():
        if row_shapes(inputs) is not None and isinstance(targets, Tensor):
            inputs, targets = map_inputs(lambda x: x[:2], inputs), targets[:2]
        try:
            outputs = torch.zeros(len(targets), width) if network is None else _outputs(network, inputs)
            if target is None:
                layer = network and last_layer(network, inputs)[1]
                spec |= _targets(outputs, targets, values, layer, options)
                spec.setdefault("num_outputs", width)
                spec |= _names(spec, options)
                if spec.labels and network and layer:
                    _require_logits(network, layer, inputs)
                target = make_target(spec, options["target"], options["loss"], options["class_weights"])
            target.loss(target.as_rows(outputs.float()), target.prepare(targets, torch.float32, check=True))
        except UsageError as error:
            raise UsageError(f"In the domain {name!r}: {error}") from error
        except FAILURES as error:
            shapes = f"inputs of shape {row_shapes(inputs)} and targets of shape {row_shapes(targets)}"
            raise UsageError(f"In the domain {name!r}, the network or the loss fails on {shapes} ({error}).") from error
    assert target is not None
    for _, _, targets in pairs:
        target.prepare(targets, torch.float32, check=True)
    return spec


def _dtype_name(values: Tensor) -> str:
    return str(values.dtype).removeprefix("torch.")


def _outputs(network: nn.Module, inputs: Any) -> Tensor:
    """Integers are cast to floats for a network that does not take them."""
    if isinstance(inputs, Tensor) and not inputs.is_floating_point() and not takes(network, inputs):
        inputs = inputs.float()
    return probe(network, inputs).cpu()


def _require_logits(network: nn.Module, last: nn.Module, inputs: Any) -> None:
    with last.register_forward_hook(lambda _, args, outputs: torch.full_like(outputs, -9)):
        squashed = _outputs(network, inputs).min() > 0
    require(not squashed, "the network ends in a sigmoid, and labels need logits. Move the sigmoid into your `loss`.")


def _targets(outputs: Tensor, targets: Any, values: Tensor, layer: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """What kind of targets these are, by how their shape fits that of the outputs, which `layer` has made."""
    made, given, asked = list(outputs.shape[1:]), row_shapes(targets), options["target"]
    asked = asked if isinstance(asked, str) and asked in TARGETS else None
    entries: dict[str, Any] = {"output_shape": made, "ignore_index": _ignore_index(options)}
    if isinstance(targets, Tensor):
        entries |= {"target_shape": given, "target_dtype": _dtype_name(targets)}
        axes = ([-1, 1] if isinstance(layer, nn.Linear) else [1, -1]) if len(made) > 1 else [1] * len(made)
        ignores = entries["ignore_index"] is not None or bool((targets.float() == _TORCH_IGNORES).any())
        if _squeezed(made) == _squeezed(given):
            binary = bool(((values == 0) | (values == 1)).all()) or "logits" in repr(options["loss"]).lower()
            require(
                asked or values.any() or not targets.is_floating_point(),
                "the first targets are all 0, and may be masks or numbers. Set `target` to label_sets or numbers.",
            )
            if asked or binary or targets.is_floating_point() or options["loss"]:
                axis = next((axis for axis in axes if layer is None or outputs.shape[axis] == len(layer.weight)), None)
                entries["target_kind"] = asked or ("label_sets" if binary else "numbers")
                entries |= {"num_outputs": outputs.shape[axis] if axis else 1, "channel_axis": axis or 1}
                return entries | {"dense": ignores or math.prod(made) != entries["num_outputs"] or len(made) > 1}
        for axis in axes if torch.equal(values, values.round()) else ():
            if outputs.shape[axis] > 1 and _squeezed(outputs.select(axis, 0).shape[1:]) == _squeezed(given):
                entries |= {"target_kind": "classes", "num_outputs": outputs.shape[axis], "channel_axis": axis}
                return entries | {"dense": ignores or len(made) > 1}
    require(
        options["loss"] or (options["target"] and not asked),
        f"the network gives outputs of shape {made} for a row, which do not fit its targets of shape {given}. Integer "
        "targets need an output for each class. To regress on them, make them floats. Otherwise give a `loss`.",
    )
    return entries


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _names(spec: LoaderSpec, options: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that name an element's outputs."""
    listed = options["listed_classes"] if len(options["listed_classes"]) == spec.num_outputs else []
    names = options["classes"] or listed or [str(number) for number in range(spec.num_outputs)]
    if spec.target_kind == "numbers":
        return {"target_mean": [0.0] * spec.num_outputs, "target_std": [1.0] * spec.num_outputs}
    require(
        len(names) == spec.num_outputs or not spec.target_kind,
        f"`classes` has {len(names)}, and the network gives {spec.num_outputs} outputs. Correct one of them.",
    )
    return {"classes": {"classes": names}, "label_sets": {"labels": names}}.get(spec.target_kind, {})
