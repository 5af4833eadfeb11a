"""Which rank holds which domain under the strategy domain_parallel, and what the other ranks keep in its place."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from cross_learning.core.spec import DataSpec
from cross_learning.errors import require


def deal(spec: DataSpec, ranks: int, fixed: Mapping[str, int]) -> list[int]:
    """Each domain's rank. From the largest on, one that is not `fixed` goes where there are the fewest rows."""
    require(
        (trained := sum(map(bool, spec.counts))) >= ranks,
        f"There are fewer domains to train ({trained}) than ranks ({ranks}). Use fewer `devices`, or `strategy` ddp.",
    )
    rows, held, owners = [0] * ranks, [0] * ranks, dict[str, int]()
    for name, count in sorted(zip(spec.domains, spec.counts, strict=True), key=lambda pair: -pair[1]):
        lightest = min(range(ranks), key=lambda rank: (rows[rank] if count else 0, held[rank]))
        owners[name] = rank = fixed.get(name, lightest)
        rows[rank], held[rank] = rows[rank] + count, held[rank] + 1
    return [owners[name] for name in spec.domains]


def hollow(network: nn.Module) -> nn.Module:
    """Empty the tensors of another rank's network. It then ignores what is loaded into it, and refuses to run.

    It keeps its place, so the weights have the same names and the optimizer the same groups as in one process.
    """
    if not is_hollow(network):
        for tensor in (*network.parameters(), *network.buffers()):
            tensor.grad, tensor.data = None, tensor.new_empty(0, *tensor.shape[1:])
        network.register_load_state_dict_pre_hook(_stay_empty)
        network.register_forward_pre_hook(require_whole)
        vars(network)["_is_hollow"] = True
    return network


def is_hollow(network: nn.Module) -> bool:
    """Whether another rank holds this network."""
    return "_is_hollow" in vars(network)


def require_whole(network: nn.Module, inputs: object = None) -> None:
    """Refuse a module of which another rank holds a part."""
    require(
        not any(map(is_hollow, network.modules())),
        "This needs a domain's network that domain_parallel has left on another rank. Open the run's checkpoint with "
        "cross_learning.load, which has them all.",
    )


def _stay_empty(network: nn.Module, state: dict[str, Any], prefix: str, *others: object) -> None:
    state.update(network.state_dict(prefix=prefix))
