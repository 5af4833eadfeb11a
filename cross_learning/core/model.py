"""A model's networks: how they are built from its parts, and how they predict."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from cross_learning.core.factories import Factory, build, to_builtins
from cross_learning.core.intervals import Bounds, Intervals
from cross_learning.core.methods.base import Method, Step
from cross_learning.core.methods.constrained import Constrained
from cross_learning.core.metrics import choose_metric
from cross_learning.core.networks.building import (
    checked,
    example_input,
    make_network,
    map_inputs,
    probe,
    takes,
)
from cross_learning.core.networks.pretrained import FrozenBackbone, is_pretrained, pretrained
from cross_learning.core.networks.text import TextBackbone, TextNetwork, Tokenize, Tokenizer, text_encoder
from cross_learning.core.scaling import Normalize, Rescale
from cross_learning.core.scores import tagged
from cross_learning.core.targets import Numbers, Target, make_target
from cross_learning.core.task_networks import TASK_NETWORKS
from cross_learning.core.task_networks.base import TaskNetworks
from cross_learning.core.task_networks.stacked import Stacked
from cross_learning.errors import UsageError, require

MOST_LOGGED_DOMAINS = 20


class DomainNetworks(nn.Module):
    """A network per domain, a central network, or both, between the data's normalisation and the target's units."""

    method: Method
    target: Target
    central_trained: Tensor
    separated: Tensor
    """False while the central network serves all domains."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        """`parts` holds the options network, backbone, task_networks, target, loss, class_weights and metric."""
        super().__init__()
        require(
            not (parts["backbone"] and is_pretrained(parts["network"])),
            "`network` and `backbone` are both pretrained. Keep one.",
        )
        self._parts = dict(parts)
        self.seed = int(torch.randint(2**31, ()))
        self.spec: dict[str, Any] = {}
        self.tasks: TaskNetworks | None = None
        self.central: nn.Module | None = None
        self.backbone: FrozenBackbone | None = None
        self.tokenizer: Tokenizer | None = None
        self.metric = ""
        """The tag of the validation score that selects, such as accuracy_mean."""
        self.position = (0, 0)
        """The finished epochs, and the further batches whose optimizer step is taken."""
        self.pooled = False
        """The opposite of `separated`, kept on the host so that a step never waits for the device."""
        self.intervals: Intervals | None = None
        self.calibrated_at: tuple[int, int] | None = None
        """The `position` at which the intervals were calibrated."""

    def make_networks(self, spec: Mapping[str, Any], download: bool) -> None:
        """Make all networks from one initialisation. Without `download`, a checkpoint will give the weights."""
        for key in ("domains", "counts", "input_shape"):
            require(key in spec, f"The datamodule's spec lacks {key!r}. See the batch contract in docs/python.md.")
        self.spec, parts, method = to_builtins(spec), self._parts, self.method
        self.target = make_target(self.spec, parts["target"], parts["loss"], to_builtins(parts["class_weights"]))
        self.selection_metric, self.metric = choose_metric(parts["metric"], self.target.metrics)
        method.model = self
        with torch.random.fork_rng(devices=[]):
            make = self._make_text_network if self.spec.get("text") else self._make_network
            network, example, (mean, std) = make(download)
            self.tasks = self._make_tasks(network, example) if method.has_tasks else None
        self.central = network if method.has_central else None
        axes = len(self.spec["input_shape"]) - 1 if isinstance(example, Tensor) else 0
        self.normalize = Normalize(mean, std, axes)
        self.rescale = Rescale(self.target.mean, self.target.std)
        self.register_buffer("central_trained", torch.tensor(False))
        self.register_buffer("separated", torch.tensor(method.has_tasks))
        method.setup()
        self.method_weights = method.weights

    def _make_network(self, download: bool) -> tuple[nn.Module, Any, tuple[list[float], list[float]]]:
        """The network, an example of its input, and the mean and std that the data is normalised by."""
        spec, option, backbone = self.spec, self._parts["network"], self._parts["backbone"]
        shape, outputs = spec["input_shape"], self.target.num_outputs
        example, scaling = example_input(shape), (spec.get("input_mean", [0.0]), spec.get("input_std", [1.0]))
        if backbone or is_pretrained(option):
            remedy = "Name the table's `text` columns, or use another" if "columns" in spec else "Use another"
            require(len(shape) == 3 and shape[0] == 3, f"A pretrained network needs colour images or text. {remedy}.")
        if backbone:
            features, scaling = pretrained(backbone, 0, download, spec)
            shape = list(probe(features, example).shape[1:])
            self.backbone, example = FrozenBackbone(checked(features, example, shape[0])), example_input(shape)
        torch.default_generator.manual_seed(self.seed)
        option = self.method.network(option)
        if is_pretrained(option):
            network, scaling = pretrained(str(option), outputs, download, spec)
        else:
            network = make_network(option, shape, outputs, spec)
        if "input_dtype" in spec and not backbone:
            # Integers stay as they are for a network that takes them, such as an embedding. Bytes are pixels.
            as_given = example_input(shape, spec["input_dtype"])
            if isinstance(as_given, dict) or (spec["input_dtype"] != "uint8" and takes(network, as_given)):
                example, spec["raw_inputs"] = as_given, True
        return checked(network, example, outputs), example, scaling

    def _make_text_network(self, download: bool) -> tuple[nn.Module, Any, tuple[list[float], list[float]]]:
        """The same for a table with text. The mean and std are those of its other features."""
        spec, backbone, outputs = self.spec, self._parts["backbone"], self.target.num_outputs
        name, columns, (features,) = backbone or self._parts["network"], len(spec["text"]), spec["input_shape"]
        require(
            isinstance(name, str) and name.startswith("hf/"),
            "Text needs an encoder. Give hf/NAME as `backbone` or as `network`, as the preset text does.",
        )
        encoder, self.tokenizer = text_encoder(name, download, spec)
        if backbone:
            self.backbone = TextBackbone(encoder, self.tokenizer, columns)
        torch.default_generator.manual_seed(self.seed)
        option = self.method.network(self._parts["network"])
        if backbone:
            levels = [0] * (columns * encoder.width) + spec["input_levels"]  # so that no embedding is cut into bins
            network = make_network(option, [len(levels)], outputs, spec | {"input_levels": levels})
            example = example_input([len(levels)])
        else:
            network = TextNetwork(encoder, columns, features, outputs)
            example = example_input({"tokens": [columns, 4], "features": [features]}, {"tokens": "int64"})
        return checked(network, example, outputs), example, (spec["input_mean"], spec["input_std"])

    def _make_tasks(self, network: nn.Module, example: Any) -> TaskNetworks:
        spec, needed, option = self.spec, self.method.task_networks, self._parts["task_networks"]
        require(
            needed is None or option in (None, needed),
            f"This method needs its task networks as {needed}. Leave `task_networks` out.",
        )
        spec.setdefault("stacked", Stacked.suits(network, spec["counts"]))
        kind: Factory = needed or option or ("stacked" if spec["stacked"] else "copies")
        if kind == "stacked" and 0 in spec["counts"]:  # weight decay would move the domains that have no rows
            kind = "copies"
        tasks = build(kind, "task_networks", TASK_NETWORKS, TaskNetworks, network, len(spec["domains"]), example)
        require(
            self.method.has_central or not tasks.shares_central,
            "Adapters are built on a central network, and agnostic training has none. Leave `task_networks` out, or "
            "give a finite `epsilon`.",
        )
        return tasks

    @property
    def loss_dtype(self) -> torch.dtype:
        """The dtype of losses and distances, which is never below float32."""
        return torch.promote_types(self.normalize.scale.dtype, torch.float32)

    @property
    def at_extreme(self) -> bool:
        """Whether an epsilon of 0 or inf has turned the method into consensus or agnostic training."""
        return isinstance(self.method, Constrained) and (self.tasks is None or self.central is None)

    @property
    def method_acts(self) -> bool:
        """Whether the method decides the steps: not in a warm start, and not at an extreme."""
        return not (self.pooled or self.at_extreme)

    @property
    def constrains_outputs(self) -> bool:
        """Whether there is a distance between the task networks' outputs and the central network's."""
        return self.method.distance is not None and self.method_acts

    @property
    def one_pass(self) -> bool:
        """Whether one pass of the central network serves all domains."""
        return self.tasks is not None and self.tasks.shares_central

    @property
    def shared_is_fixed(self) -> bool:
        """Whether some domains have no training samples. What they share with the others must then stay as it is."""
        return self.tasks is not None and 0 in self.spec["counts"]

    @property
    def predicts_one_number(self) -> bool:
        """Whether this is the plain regression for which there are intervals."""
        return isinstance(self.target, Numbers) and self.target.num_outputs == 1

    def bounds(self) -> Bounds | None:
        """What turns predictions into 90% intervals, if the model has been calibrated."""
        return None if self.intervals is None else Bounds(self.intervals, self.spec["domains"], self.spec["counts"])

    @property
    def epsilon(self) -> np.ndarray:
        """A constrained method's bound for each domain."""
        return cast(Constrained, self.method).epsilon

    def networks(self) -> list[nn.Module]:
        """The parts that each get one of the optimizer's parameter groups."""
        groups = [] if self.tasks is None else self.tasks.groups()
        return [network for network in (*groups, self.central, self.method_weights) if network is not None]

    def fixed_networks(self) -> list[nn.Module]:
        """What must not train, because domains without training samples depend on it."""
        if self.tasks is None or not self.shared_is_fixed:
            return []
        return self.tasks.shared_parts() if self.central is None else [self.central, *self.tasks.shared_parts()]

    def tensor(self, values: Any) -> Tensor:
        """Values on the networks' device, in the dtype of the losses."""
        return torch.tensor(values, dtype=self.loss_dtype, device=self.separated.device)

    def by_domain(self, tag: str, values: Iterable[float]) -> dict[str, float]:
        """Each domain's value as `tag/DOMAIN`, for the logs."""
        return tagged(tag, self.logged_domains(), values)

    def logged_domains(self) -> list[str]:
        """The domains that get tags of their own. With adapters there may be thousands, and then none do."""
        return [] if self.one_pass and len(self.spec["domains"]) > MOST_LOGGED_DOMAINS else self.spec["domains"]

    def as_inputs(self, inputs: Any) -> Any:
        """Inputs in the networks' precision. Integers are left alone if the network takes them."""
        if self.tokenizer and not isinstance(inputs, Mapping):
            return inputs  # strings
        raw, dtype = self.spec.get("raw_inputs") or self.tokenizer, self.normalize.scale.dtype
        return map_inputs(lambda x: x if raw and not x.is_floating_point() else x.to(dtype), inputs)

    def preprocessing(self) -> list[nn.Module]:
        """What lies between the data's inputs and the networks."""
        first = Tokenize(self.tokenizer, self.normalize, len(self.spec["text"])) if self.tokenizer else self.normalize
        return [] if self.spec.get("raw_inputs") else [first, *([self.backbone] if self.backbone else [])]

    def bare_network(self, domain: str | None) -> nn.Module:
        """A domain's network, or the central one for None, with nothing before or after it."""
        require(self.spec, "The model has no networks yet. Fit it, or load a checkpoint.")
        names = self.spec["domains"]
        if domain is not None and domain not in names:
            raise UsageError(f"There is no domain {domain!r}. The model has {names[:20]}.")
        if domain is not None and self.tasks is not None and self.separated:
            return self.tasks.network(names.index(domain))
        if self.central is None or not self.central_trained:
            cause = "This method has none" if self.central is None else "No constraint was ever active"
            raise UsageError(f"There is no trained central network. {cause}. Name a domain: one of {names[:20]}.")
        return self.central

    def network_for(self, domain: str | None) -> nn.Module:
        """A domain's network, or the central one for None, from raw inputs to logits or to the target's units.

        It shares its weights with this module.
        """
        layers = [self.bare_network(domain)]
        if domain is not None and type(self.target).restrict is not Target.restrict:
            layers.append(_Restricted(self.target, self.spec["domains"].index(domain)))
        return nn.Sequential(*self.preprocessing(), *layers, self.rescale)

    def forward(self, inputs: Any, domain: str | None) -> Tensor:
        """Apply `network_for(domain)`."""
        return self.network_for(domain)(self.as_inputs(inputs))

    def predict_rows(self, inputs: Any, domains: Tensor) -> Tensor:
        """Predictions for rows of any domains in any order, given each one's index, or -1 for the central network."""
        inputs, predictions = self.as_inputs(inputs), self.tensor(0).new_zeros(len(domains), self.target.num_outputs)
        predictions = self.rescale(predictions)
        if (unknown := domains < 0).any():
            predictions[unknown] = self(map_inputs(lambda x: x[unknown], inputs), None)
        if len(rows := domains.argsort(stable=True)[int(unknown.sum()) :]):
            self.pooled, sizes = not self.separated, domains[rows].bincount(minlength=len(self.spec["domains"]))
            inputs = nn.Sequential(*self.preprocessing())(map_inputs(lambda x: x[rows], inputs))
            step = Step(self, inputs, predictions, domains[rows], sizes.tolist(), predictions)  # no targets or weights
            predictions[rows] = self.rescale(step.outputs)
        return predictions


class _Restricted(nn.Module):
    def __init__(self, target: Target, domain: int) -> None:
        super().__init__()
        self.target, self.domain = target, domain

    def forward(self, outputs: Tensor) -> Tensor:
        return self.target.restrict(outputs, self.domain)
