"""From the options `network`, `backbone` and `task_networks` to modules that suit the data."""

from typing import Any, NamedTuple

import torch
from torch import nn

from cross_learning.core.factories import build
from cross_learning.core.networks.building import checked, example_input, give_one_tensor, make_network, probe, takes
from cross_learning.core.networks.pretrained import FrozenBackbone, is_pretrained, pretrained
from cross_learning.core.networks.text import TextBackbone, TextNetwork, Tokenizer, text_encoder
from cross_learning.core.spec import DataSpec, LoaderSpec, TableSpec
from cross_learning.core.task_networks import TASK_NETWORKS, Copies, Stacked
from cross_learning.core.task_networks.base import TaskNetworks
from cross_learning.errors import require


class Assembly(NamedTuple):
    """One network, two rows of its input, and what goes before it."""

    network: nn.Module
    example: Any
    scaling: tuple[list[float], list[float]]
    """The mean and std that the inputs are normalised by."""
    backbone: FrozenBackbone | None = None
    tokenizer: Tokenizer | None = None


def assemble(spec: DataSpec, option: Any, backbone: Any, outputs: int, seed: int, download: bool) -> Assembly:
    """Make the network, and note in the spec how it takes its inputs. Without `download`, its weights are to follow."""
    if isinstance(spec, TableSpec) and spec.text:
        return _for_text(spec, option, backbone, outputs, seed, download)
    shape, scaling, frozen = spec.input_shape, (spec.input_mean, spec.input_std), None
    example = None if shape is None else example_input(shape)
    if brings_scaling := backbone or is_pretrained(option):
        remedy = "Name the table's `text` columns, or use another" if isinstance(spec, TableSpec) else "Use another"
        require(len(shape) == 3 and shape[0] == 3, f"A pretrained network needs colour images or text. {remedy}.")
    if backbone:
        features, scaling = pretrained(backbone, 0, download, spec)
        shape = list(probe(features, example).shape[1:])
        frozen, example = FrozenBackbone(checked(features, example, shape[0])), example_input(shape)
    torch.default_generator.manual_seed(seed)
    if is_pretrained(option):
        network, scaling = pretrained(option, outputs, download, spec)
    else:
        network = make_network(option, shape, outputs, spec)
    if spec.input_dtype and not backbone and not (brings_scaling and isinstance(spec, LoaderSpec)):
        # Integers stay as they are for a network that takes them, such as an embedding. Bytes are pixels.
        as_given = example_input(shape, spec.input_dtype)
        if isinstance(as_given, dict) or (spec.input_dtype != "uint8" and takes(network, as_given)):
            example, spec.raw_inputs = as_given, True
    if brings_scaling or not isinstance(spec, LoaderSpec):
        return Assembly(checked(network, example, outputs), example, scaling, frozen)
    # It has been tried on real batches, and stays in the user's memory layout.
    spec.raw_inputs |= shape is None
    give_one_tensor(network, dict.fromkeys(spec.fields["names"]) or example)
    takes(network, example)  # which gives lazy layers their weights
    return Assembly(network, example, scaling)


def _for_text(spec: TableSpec, option: Any, backbone: Any, outputs: int, seed: int, download: bool) -> Assembly:
    name, columns, (features,), frozen = backbone or option, len(spec.text), spec.input_shape, None
    require(
        isinstance(name, str) and name.startswith("hf/"),
        "Text needs an encoder. Give hf/NAME as `backbone` or as `network`, as the preset text does.",
    )
    encoder, tokenizer = text_encoder(name, download, spec)
    torch.default_generator.manual_seed(seed)
    if backbone:
        frozen = TextBackbone(encoder, tokenizer, columns)
        levels = [0] * (columns * encoder.width) + spec.input_levels  # so that no embedding is cut into bins
        network = make_network(option, [len(levels)], outputs, spec | {"input_levels": levels})
        example = example_input([len(levels)])
    else:
        network = TextNetwork(encoder, columns, features, outputs)
        example = example_input({"tokens": [columns, 4], "features": [features]}, {"tokens": "int64"})
    return Assembly(checked(network, example, outputs), example, (spec.input_mean, spec.input_std), frozen, tokenizer)


def make_tasks(made: Assembly, spec: DataSpec, option: Any, has_central: bool, own: list[int] | None) -> TaskNetworks:
    """The domains' networks, each equal to the one that was made. With `own`, only those need be whole."""
    stacked = spec.setdefault("stacked", own is None and Stacked.suits(made.network, spec.counts))
    kind = option or ("stacked" if stacked else "copies")
    if kind == "stacked" and 0 in spec.counts:  # weight decay would move the domains that have no rows
        kind = "copies"
    if kind == "copies":
        return Copies(made.network, len(spec.domains), own=own)
    tasks = build(kind, "task_networks", TASK_NETWORKS, TaskNetworks, made.network, len(spec.domains), made.example)
    require(
        has_central or not tasks.shares_central,
        "Adapters are built on a central network, and agnostic training has none. Leave `task_networks` out, or "
        "give a finite `epsilon`.",
    )
    return tasks
