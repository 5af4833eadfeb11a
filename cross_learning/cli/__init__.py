"""The `cross-learning` command. This file imports nothing heavy, so that `--help` answers at once."""

import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from cross_learning.cli.allocator import keep_freed_memory, leave_imports_uncollected
from cross_learning.errors import NOT_ACTIONABLE, TrainingError, UsageError

_COMMANDS = {
    "fit": ("training", "Train a model. With no options, on the built-in rotated digits."),
    "validate": ("scoring", "Score a checkpoint on its validation samples."),
    "test": ("scoring", "Score a checkpoint on its test samples."),
    "sweep": ("sweeping", "Compare methods and values of epsilon, and recommend one."),
    "predict": ("predicting", "Write a checkpoint's predictions for new inputs as CSV."),
    "adapt": ("adapting", "Add new domains to a checkpoint, from their own samples alone."),
    "export": ("exporting", "Write a model as a torch.export or ONNX file."),
    "strip": ("exporting", "Write a checkpoint without its optimizer, at about a third of the size."),
    "inspect": ("inspecting", "Show the domains, classes, split and problems of a data set."),
    "prepare": ("inspecting", "Download and cache all that a run needs, ahead of time."),
    "demo": ("demo", "Train cross-learning and both extremes on a built-in example, and compare them."),
}
_HIDDEN = "Another package named datamodules hides that of cross-learning. Rename it, or take it off PYTHONPATH."


def _usage() -> str:
    lines = "".join(f"  {name:10}{summary}\n" for name, (_, summary) in _COMMANDS.items())
    return f"usage: cross-learning COMMAND [options]\n\n{lines}\nSee cross-learning COMMAND --help."


def _quieten() -> None:
    import lightning  # noqa: F401 - it sets its loggers' levels when it is imported

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in NOT_ACTIONABLE:
        warnings.filterwarnings("ignore", message)


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. Exit with 2 after a wrong input, and with 1 after a failure of training or of the disk."""
    command, *options = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
        return
    _quieten()
    keep_freed_memory()
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # for import paths of the user's own code; last, so that it hides nothing
    if not hasattr(importlib.import_module("datamodules"), "DataError"):
        print(f"error: {_HIDDEN}", file=sys.stderr)
        raise SystemExit(2)
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    from cross_learning.cli.devices import exit_if_rank
    from cross_learning.cli.messages import with_flags
    from datamodules import DataError

    wrong_input = (UsageError, DataError, MisconfigurationException)
    try:
        if command not in _COMMANDS:
            raise UsageError(f"Unknown command {command!r}. Use one of {', '.join(_COMMANDS)}.")
        run = getattr(importlib.import_module(f"cross_learning.cli.{_COMMANDS[command][0]}"), command)
        leave_imports_uncollected()
        run(options)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        if os.environ.get("CROSS_LEARNING_DEBUG") or not isinstance(error, (*wrong_input, TrainingError, OSError)):
            exit_if_rank(1, error)
            raise
        remedy = ". Check the path, its permissions and the free space." if isinstance(error, OSError) else ""
        print(f"error: {with_flags(str(error))}{remedy}", file=sys.stderr)
        exit_if_rank(status := 2 if isinstance(error, wrong_input) else 1)
        raise SystemExit(status) from None
