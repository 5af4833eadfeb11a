"""Errors that the command shows as one line. They name an option in backticks, which the command turns into a flag."""


class UsageError(ValueError):
    """An option, a checkpoint or their combination cannot be used. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run collapsed or went non-finite."""


def require(condition: object, message: str) -> None:
    """Raise a `UsageError` unless the condition holds."""
    if not condition:
        raise UsageError(message)
