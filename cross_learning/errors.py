"""Errors that the command shows as one line. They name an option in backticks, which the command turns into a flag."""

NOT_ACTIONABLE = (
    ".*does not have many workers",  # cached data needs none
    ".*smaller than the logging interval",  # everything is logged by epoch
    ".*resuming from a checkpoint that ended before the epoch ended",  # the sampler skips the finished steps
    ".*Using `DistributedSampler` with the dataloaders",  # padding is masked
    ".*in eval mode at the start of training",  # those that are held fixed
    ".*The `srun` command is available",
    ".*callbacks used to create the checkpoint need to be provided",
    ".*Total length of .* across ranks is zero",  # there is no validation split
    r"\s*(By default only one Jsonargparse|Changing class_path from)",  # about a major release that we exclude
    ".*LeafSpec.* is deprecated",  # between Lightning and torch
)
"""Other libraries' warnings that a user can do nothing about."""


class UsageError(ValueError):
    """An option, a checkpoint or their combination cannot be used. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run collapsed or went non-finite."""


def require(condition: object, message: str) -> None:
    """Raise a `UsageError` unless the condition holds."""
    if not condition:
        raise UsageError(message)
