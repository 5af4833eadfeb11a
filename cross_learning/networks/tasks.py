"""One network per domain, behind one interface. Rows come grouped by domain, with each group's size."""

import abc
import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cross_learning.errors import require
from cross_learning.networks.building import probe
from cross_learning.networks.pretrained import last_linear

_ELEMENTWISE = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.ELU, nn.Dropout, nn.Identity)
_LEAST_STACKED = 8
_MOST_PADDING = 4


def trainable(network: nn.Module) -> list[nn.Parameter]:
    """The parameters that get gradients."""
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


class TaskNetworks(nn.Module, abc.ABC):
    """The task networks of a module."""

    @abc.abstractmethod
    def forward(self, inputs: Tensor, sizes: list[int]) -> Tensor:
        """Give each domain's rows to its network."""

    @abc.abstractmethod
    def network(self, task: int) -> nn.Module:
        """A task's network as a plain module that shares its weights."""

    @abc.abstractmethod
    def groups(self) -> list[nn.Module]:
        """The parts that each get a parameter group."""

    def clip(self, limit: float) -> None:
        """Limit each network's gradient norm."""
        for group in self.groups():
            nn.utils.clip_grad_norm_(group.parameters(), limit)

    def weights(self) -> list[Sequence[Tensor] | Tensor]:
        """For each trainable parameter, every task's value: as a sequence, or already stacked."""
        return list(zip(*map(trainable, self.groups()), strict=True))


class NetworkList(TaskNetworks):
    """Copies of any network, run one after another."""

    def __init__(self, network: nn.Module, count: int) -> None:
        super().__init__()
        self.networks = nn.ModuleList(copy.deepcopy(network) for _ in range(count))

    def forward(self, inputs: Tensor, sizes: list[int]) -> Tensor:
        shares = zip(self.networks, inputs.split(sizes), strict=True)
        return torch.cat([network(rows) for network, rows in shares if len(rows)])

    def network(self, task: int) -> nn.Module:
        return self.networks[task]

    def groups(self) -> list[nn.Module]:
        return list(self.networks)


class _StackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight.detach().repeat(count, 1, 1))
        self.bias = nn.Parameter(layer.bias.detach().repeat(count, 1))

    def forward(self, columns: Tensor) -> Tensor:
        return torch.baddbmm(self.bias[:, :, None], self.weight, columns)

    def plain(self, task: int) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[2], self.weight.shape[1], device="meta")
        layer.weight, layer.bias = nn.Parameter(self.weight.detach()[task]), nn.Parameter(self.bias.detach()[task])
        return layer


class NetworkStack(TaskNetworks):
    """Copies of an MLP with their weights stacked, so that all run as one batched product per layer."""

    def __init__(self, network: nn.Module, count: int) -> None:
        super().__init__()
        assert isinstance(network, nn.Sequential)
        self.layers = nn.Sequential(
            *(
                _StackedLinear(layer, count) if type(layer) is nn.Linear else copy.deepcopy(layer)
                for layer in network[1:]
            )
        )

    @staticmethod
    def suits(network: nn.Module, counts: Sequence[int]) -> bool:
        """Whether a network can be stacked, and domains of these sizes are enough and even enough to gain by it."""
        if type(network) is not nn.Sequential or type(network[0]) is not nn.Flatten:
            return False
        linear = [layer for layer in network[1:] if type(layer) not in _ELEMENTWISE]
        return (
            all(type(layer) is nn.Linear and len(trainable(layer)) == 2 for layer in linear)
            and len(counts) >= _LEAST_STACKED
            and max(counts) * len(counts) <= _MOST_PADDING * sum(counts)
        )

    def forward(self, inputs: Tensor, sizes: list[int]) -> Tensor:
        inputs, most = inputs.flatten(1), max(sizes)
        places = (torch.arange(most) < torch.tensor(sizes)[:, None]).flatten().nonzero()[:, 0]
        places = places.to(inputs.device, non_blocking=inputs.is_cuda)
        padded = inputs.new_zeros(len(sizes) * most, inputs.shape[1]).index_copy(0, places, inputs)
        return self.layers(padded.view(len(sizes), most, -1).mT).mT.flatten(0, 1).index_select(0, places)

    def network(self, task: int) -> nn.Module:
        layers = (layer.plain(task) if isinstance(layer, _StackedLinear) else layer for layer in self.layers)
        return nn.Sequential(nn.Flatten(), *layers)

    def groups(self) -> list[nn.Module]:
        return [self.layers]

    def clip(self, limit: float) -> None:
        if gradients := [parameter.grad for parameter in self.parameters() if parameter.grad is not None]:
            norms = torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients]).norm(dim=0)
            factors = (limit / (norms + 1e-6)).clamp_max(1)
            for gradient in gradients:
                gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))

    def weights(self) -> list[Sequence[Tensor] | Tensor]:
        return list(self.parameters())


class TrunkWithHeads(TaskNetworks):
    """One network up to its last linear layer, and a copy of that layer per task."""

    def __init__(self, network: nn.Module, count: int, input_shape: Sequence[int]) -> None:
        super().__init__()
        name = last_linear(network)
        self.trunk = copy.deepcopy(network)
        if name:
            self.heads = NetworkList(network.get_submodule(name), count)
            self.trunk.set_submodule(name, nn.Identity())
        require(
            bool(name) and _same(probe(network, input_shape), self.network(0), input_shape),
            "SharedTrunk needs a network whose output comes straight from its last nn.Linear. Give such a network.",
        )

    def forward(self, inputs: Tensor, sizes: list[int]) -> Tensor:
        return self.heads(self.trunk(inputs), sizes)

    def network(self, task: int) -> nn.Module:
        return nn.Sequential(self.trunk, self.heads.network(task))

    def groups(self) -> list[nn.Module]:
        return [self.trunk, *self.heads.groups()]


def _same(outputs: Tensor, network: nn.Module, input_shape: Sequence[int]) -> bool:
    try:
        return torch.allclose(outputs, probe(network, input_shape))
    except RuntimeError:
        return False
