"""Errors that the command line shows as one line."""


class UsageError(ValueError):
    """An option, a checkpoint or their combination cannot be used. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run collapsed or went non-finite."""


def require(condition: bool, message: str) -> None:
    """Raise a `UsageError` unless the condition holds."""
    if not condition:
        raise UsageError(message)
