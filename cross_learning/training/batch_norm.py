"""What dividing a batch among domains and ranks does to BatchNorm."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cross_learning.core.model import DomainNetworks
from cross_learning.errors import require
from cross_learning.training.distributed import averaged_ranks
from cross_learning.training.lightning_internals import syncs_batch_norm

_LEAST_ROWS = 8


def _layers(network: nn.Module | None) -> list[nn.Module]:
    return [] if network is None else [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]


def shared_layers(model: DomainNetworks) -> list[nn.Module]:
    """Those that are no single domain's."""
    private = {layer for part in (model.tasks.private_parts() if model.tasks else ()) for layer in _layers(part)}
    return [layer for layer in _layers(model) if layer not in private]


def check_conversion(model: DomainNetworks, trainer: Trainer) -> None:
    """Refuse sync_batchnorm for layers that do more than normalise, since torch's converter drops the rest."""
    synced = syncs_batch_norm(trainer) or any(isinstance(layer, nn.SyncBatchNorm) for layer in _layers(model))
    require(not (synced and model.owners), "domain_parallel joins BatchNorm's rows itself. Leave `sync_batchnorm` out.")
    for layer in _layers(model) if syncs_batch_norm(trainer) else ():
        require(
            type(layer).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward),
            f"`sync_batchnorm` would replace {type(layer).__name__} and drop its activation. Leave it out, and raise "
            "`batch_size`.",
        )


def warn_of_few_rows(model: DomainNetworks, trainer: Trainer) -> None:
    """Warn if a BatchNorm layer that trains sees too few rows in a step for its statistics."""
    counts, ranks = [count for count in model.spec.counts if count], averaged_ranks(model)
    steps, by_domain = (
        trainer.num_training_batches,
        model.tasks is not None and model.tasks.whole_copies and _layers(model.tasks),
    )
    layers = [layer for layer in by_domain or _layers(model) if layer.training]
    divided = any(not isinstance(layer, nn.SyncBatchNorm) for layer in layers) and ranks > 1
    rows = round((min(counts) if by_domain else sum(counts)) / steps / (ranks if divided else 1))
    if layers and rows < _LEAST_ROWS:
        share = " of the smallest domain" * bool(by_domain) + f" on each of {ranks} ranks" * divided
        rank_zero_warn(
            f"BatchNorm gets about {max(rows, 2)} rows{share} in a step, and fewer than {_LEAST_ROWS} can cost much "
            f"accuracy. Raise the data's batch_size, {'use fewer devices, ' * divided}or take a network with GroupNorm."
        )
