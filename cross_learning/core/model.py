"""A model's networks, and how they predict."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cross_learning.core import ranks
from cross_learning.core.assembly import Assembly
from cross_learning.core.distances import Distance
from cross_learning.core.intervals import NINETY, Bounds, Intervals
from cross_learning.core.metrics import Metric
from cross_learning.core.networks.building import map_inputs
from cross_learning.core.networks.pretrained import FrozenBackbone
from cross_learning.core.networks.text import Tokenize, Tokenizer
from cross_learning.core.scaling import Normalize, Rescale
from cross_learning.core.scores import tagged
from cross_learning.core.spec import DataSpec
from cross_learning.core.targets import Target
from cross_learning.core.task_networks.base import TaskNetworks
from cross_learning.errors import UsageError, require

MOST_LOGGED_DOMAINS = 20
_NO_NETWORKS = "The model has no networks yet. Fit it, or load a checkpoint."
Domains = str | int | Sequence[str | int | None] | Tensor | np.ndarray | None


class DomainNetworks(nn.Module):
    """A network per domain, a central network, or both, between the data's normalisation and the target's units."""

    target: Target
    seed: int
    chosen_metrics: list[Metric]
    """Those of the option `metric`. The first selects."""
    central_trained: Tensor
    separated: Tensor
    """False while the central network serves all domains."""

    def __init__(self) -> None:
        super().__init__()
        self.spec = DataSpec()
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
        self.owners: list[int] | None = None
        """The rank that holds each domain, under the strategy domain_parallel."""
        self.own_domains: list[int] = []
        """Those that this rank holds, which otherwise are all."""

    def hold(self, made: Assembly, tasks: TaskNetworks | None, has_central: bool) -> None:
        """Take on new networks, for the present `spec` and `target`."""
        self.backbone, self.tokenizer = made.backbone, made.tokenizer
        self.tasks, self.central = tasks, made.network if has_central else None
        axes = len(self.spec.input_shape) - 1 if isinstance(made.example, Tensor) else 0
        self.normalize = Normalize(*made.scaling, axes)
        self.rescale = Rescale(self.target.mean, self.target.std)
        self.register_buffer("central_trained", torch.tensor(False))
        self.register_buffer("separated", torch.tensor(tasks is not None))

    @property
    def loss_dtype(self) -> torch.dtype:
        """The dtype of losses and distances, which is never below float32."""
        return torch.promote_types(self.normalize.scale.dtype, torch.float32)

    @property
    def distance(self) -> Distance | None:
        """What is measured between the task networks' outputs and the central network's, if anything is."""
        return None

    @property
    def selection_metric(self) -> Metric:
        """The metric that selects the best epoch."""
        return self.chosen_metrics[0]

    def reported_metrics(self) -> list[Metric]:
        """The target's usual metrics, and the chosen ones."""
        return list({metric.name: metric for metric in (*self.target.reported(), *self.chosen_metrics)}.values())

    @property
    def has_centre(self) -> bool:
        """Whether there is a trained central network, which can serve a domain that the model has never seen."""
        return self.central is not None and bool(self.central_trained)

    @property
    def one_pass(self) -> bool:
        """Whether one pass of the central network serves all domains."""
        return self.tasks is not None and self.tasks.shares_central

    @property
    def shared_is_fixed(self) -> bool:
        """Whether some domains have no training samples. What they share with the others must then stay as it is."""
        return self.tasks is not None and 0 in self.spec.counts

    @property
    def predicts_one_number(self) -> bool:
        """Whether this is the plain regression for which there are intervals."""
        return self.target.one_number

    def bounds(self, probabilities: Sequence[float] = NINETY) -> nn.Module | None:
        """What turns predictions, their domains and their inputs into quantiles, if the model has been calibrated."""
        require(all(0 < p < 1 for p in probabilities), f"{list(probabilities)} must lie between 0 and 1. Correct that.")
        if self.predicts_one_number and self.tasks is not None and (own := self.tasks.quantiles(self, probabilities)):
            return own
        require(
            self.intervals is None or (len(probabilities) == 2 and np.allclose(probabilities, NINETY)),
            "This model has only 90% intervals. For other levels and for quantiles, fit with `epsilon` auto.",
        )
        return None if self.intervals is None else Bounds(self.intervals, self.spec.domains, self.spec.counts)

    def fixed_networks(self) -> list[nn.Module]:
        """What must not train, because domains without training samples depend on it."""
        if self.tasks is None or not self.shared_is_fixed:
            return []
        return self.tasks.shared_parts() if self.central is None else [self.central, *self.tasks.shared_parts()]

    def private_names(self) -> dict[str, int]:
        """The rank of each weight and buffer that one rank alone holds."""
        owners = dict(zip(self.tasks.private_parts(), self.owners, strict=False)) if self.owners and self.tasks else {}
        return {
            name: owners[part]
            for prefix, part in self.named_modules()
            if part in owners
            for name, _ in (*part.named_parameters(prefix, True, False), *part.named_buffers(prefix, True, False))
        }

    def over_all_domains(self, total: Tensor) -> Tensor:
        """Complete a sum over `own_domains` by those of the other ranks. It takes no gradient there."""
        return ranks.sum_over_ranks(total) if self.owners else total

    def tensor(self, values: Any) -> Tensor:
        """Values on the networks' device, in the dtype of the losses."""
        return torch.tensor(values, dtype=self.loss_dtype, device=self.separated.device)

    def by_domain(self, tag: str, values: Iterable[float]) -> dict[str, float]:
        """Each domain's value as `tag/DOMAIN`, for the logs."""
        return tagged(tag, self.logged_domains(), values)

    def logged_domains(self) -> list[str]:
        """The domains that get tags of their own. With adapters there may be thousands, and then none do."""
        return [] if self.one_pass and len(self.spec.domains) > MOST_LOGGED_DOMAINS else self.spec.domains

    def as_inputs(self, inputs: Any) -> Any:
        """Inputs in the networks' precision. Integers are left alone if the network takes them."""
        if self.tokenizer and not isinstance(inputs, Mapping):
            return inputs  # strings
        raw, dtype = self.spec.raw_inputs or self.tokenizer, self.normalize.scale.dtype
        return map_inputs(
            lambda x: x.to(dtype) if isinstance(x, Tensor) and (x.is_floating_point() or not raw) else x, inputs
        )

    def preprocessing(self) -> list[nn.Module]:
        """What lies between the data's inputs and the networks."""
        first = Tokenize(self.tokenizer, self.normalize, len(self.spec.text)) if self.tokenizer else self.normalize
        return [] if self.spec.raw_inputs else [first, *([self.backbone] if self.backbone else [])]

    def bare_network(self, domain: str | None) -> nn.Module:
        """A domain's network, or the central one for None, with nothing before or after it."""
        require(self.spec, _NO_NETWORKS)
        names = self.spec.domains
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
            layers.append(_Restricted(self.target, self.spec.domains.index(domain)))
        return nn.Sequential(*self.preprocessing(), *layers, self.rescale)

    def forward(self, inputs: Any, domain: Domains) -> Tensor:
        """Logits or values from a domain's network, given one name, or a name or an index for each row.

        None stands for the central network, and so does the index -1.
        """
        if isinstance(inputs, tuple | list) and (names := self.spec.get("fields", {}).get("names")):
            inputs = dict(zip(names, inputs, strict=True))
        given: Any = domain.tolist() if isinstance(domain, Tensor | np.ndarray | np.generic) else domain
        if isinstance(given, str | int | None):
            place = self._places([given])[0]
            return self.network_for(None if place < 0 else self.spec.domains[place])(self.as_inputs(inputs))
        places = torch.tensor(self._places(given), dtype=torch.int64, device=self.separated.device)
        rows = len(next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs)
        require(rows == len(places), f"There are {rows} rows and {len(places)} domains. Give one, or one for each row.")
        return self.predict_rows(inputs, places)

    def _places(self, domains: Iterable[Any]) -> list[int]:
        require(self.spec, _NO_NETWORKS)
        names = self.spec.domains
        places: dict[Any, int] = {name: t for t, name in enumerate(names)} | {None: -1, -1: -1}
        places |= {int(name) if self.spec.get("numbered") else t: t for t, name in enumerate(names)}
        try:
            return [places[domain] for domain in domains]
        except (KeyError, TypeError) as error:
            raise UsageError(f"There is no domain {error}. The model has {names[:20]}.") from None

    def predict_rows(self, inputs: Any, domains: Tensor) -> Tensor:
        """Predictions for rows of any domains in any order, given each one's index, or -1 for the central network."""
        self.pooled, inputs, order = not self.separated, self.as_inputs(inputs), domains.argsort(stable=True)
        unknown, known = order.tensor_split([int((domains < 0).sum())])
        parts = []
        if len(unknown):
            parts.append(self.network_for(None)(map_inputs(lambda x: x[unknown], inputs)))
        if len(known):
            own = nn.Sequential(*self.preprocessing())(map_inputs(lambda x: x[known], inputs))
            sizes = domains[known].bincount(minlength=len(self.spec.domains)).tolist()
            tasks = None if self.pooled else self.tasks
            outputs = self.bare_network(None)(own) if tasks is None else tasks(own, domains[known], sizes)
            parts.append(self.rescale(self.target.restrict(outputs.to(self.loss_dtype), domains[known])))
        return torch.cat(parts)[order.argsort()] if parts else self.tensor(0).new_empty(0, self.target.num_outputs)


class _Restricted(nn.Module):
    def __init__(self, target: Target, domain: int) -> None:
        super().__init__()
        self.target, self.domain = target, domain

    def forward(self, outputs: Tensor) -> Tensor:
        return self.target.restrict(outputs, self.domain)
