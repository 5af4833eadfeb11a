"""adapt."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from cross_learning.cli import runs
from cross_learning.cli.options import PlainParser
from cross_learning.cli.predicting import open_model
from cross_learning.cli.printing import describe_problems
from cross_learning.cli.yaml_limits import check_yaml
from cross_learning.core.factories import arguments_of, instantiate, resolve
from cross_learning.errors import UsageError, require
from cross_learning.files import replacing
from cross_learning.training.checkpoints import read_checkpoint, with_weights_of
from cross_learning.training.module import DomainModule
from datamodules.errors import some


def adapt(args: Sequence[str]) -> None:
    """Add new domains to a checkpoint, from their own samples alone. The known domains' predictions do not change.

    The data is read as the checkpoint's was, and any --data.OPTION of fit changes that.
    """
    parser = PlainParser(prog="cross-learning adapt", description=adapt.__doc__, allow_abbrev=False)
    parser.add_argument("--ckpt_path", type=Path, required=True)
    parser.add_argument("--data.root", dest="root", required=True, help="the new domains' samples, which all train")
    parser.add_argument("--name", help="the new run's folder")
    parser.add_argument("--trainer.default_root_dir", dest="runs", type=Path, default=Path("runs"))
    parser.add_argument("--epochs", type=int, default=30, help="for a method that adapts by gradient steps")
    parser.add_argument("--model.network", dest="network", help="its import path, if it could not be stored")
    options, others = parser.parse_known_args(args)
    require(options.epochs >= 1, f"--epochs is {options.epochs}. Give 1 or more.")
    checkpoint, model = read_checkpoint(options.ckpt_path), open_model(options)
    require(isinstance(model, DomainModule), "A ranking model serves new users as it is. Use predict.")
    section = runs.stored_settings(checkpoint, resuming=False).get("data")
    if section is None:
        raise UsageError("This model was trained on Datasets from Python. Call model.adapt(datamodule) there.")
    section["init_args"].pop("manifest", None)  # which lists the earlier images
    section["init_args"] |= {"root": options.root} | _data_options(others, section["class_path"])
    run = None if options.name is None else runs.named_run(options.runs, options.name)
    require(not (run and (run / "checkpoints").exists()), f"{run} already holds a run. Give another --name.")
    started, data = time.monotonic(), instantiate(section)
    new = model.adapt(data, options.epochs)
    path = (run or runs.new_run(options.runs)) / "checkpoints" / "last.ckpt"
    with replacing(path) as file:
        torch.save(with_weights_of(model, checkpoint), file)
    for line in describe_problems(data.notes() if hasattr(data, "notes") else []):
        print(line)
    samples = sum(data.spec["counts"])
    print(f"Added {some(new, 5)} from {samples} samples in {time.monotonic() - started:.1f} s.\nCheckpoint: {path}")


def _data_options(args: list[str], class_path: str) -> dict[str, Any]:
    """Read --data.NAME VALUE pairs. fit's parser would take longer to build than the whole command does to run."""
    known, found = arguments_of(resolve(class_path, "data", {})), {}
    words = iter(word for argument in args for word in argument.split("=", argument.startswith("--")))
    for flag in words:
        name, value = flag.removeprefix("--data."), next(words, None)
        require(
            name in known and value is not None, f"{flag} is no option of adapt, or lacks its value. See its --help."
        )
        check_yaml(str(value), flag)
        is_text = value != "null" and "str" in str(known[name].annotation) and not str(value).startswith("[")
        try:
            found[name] = (
                value if is_text else yaml.load(str(value), yaml.BaseLoader if "[" in str(value) else yaml.SafeLoader)
            )
        except yaml.YAMLError as error:
            raise UsageError(f"{flag} cannot be {value}. Write a list as [a,b].") from error
    return found
