"""adapt."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from cross_learning.cli import held_out, runs
from cross_learning.cli.options import PlainParser
from cross_learning.cli.predicting import open_model
from cross_learning.cli.printing import describe_problems
from cross_learning.cli.yaml_limits import check_yaml
from cross_learning.core.factories import arguments_of, instantiate, resolve
from cross_learning.errors import UsageError, require
from cross_learning.training.checkpoints import read_checkpoint, with_weights_of, write_checkpoint
from cross_learning.training.module import DomainModule
from datamodules.errors import some
from datamodules.names import name_key


def adapt(args: Sequence[str]) -> None:
    """Add new domains to a checkpoint, from their own samples alone. The known domains' predictions do not change.

    The data is read as the checkpoint's was, and any --data.OPTION of fit changes that. Without --data.root, the
    domains that fit held out are added from their training samples, and scored on their test samples before and after.
    """
    parser = PlainParser(prog="cross-learning adapt", description=adapt.__doc__, allow_abbrev=False)
    parser.add_argument("--ckpt_path", type=Path, required=True)
    parser.add_argument("--data.root", dest="root", help="the new domains' samples, which all train")
    parser.add_argument("--name", help="the new run's folder")
    parser.add_argument("--trainer.default_root_dir", dest="runs", type=Path, default=Path("runs"))
    parser.add_argument("--epochs", type=int, default=30, help="for a method that adapts by gradient steps")
    parser.add_argument("--model.network", dest="network", help="its import path, if it could not be stored")
    options, others = parser.parse_known_args(args)
    require(options.epochs >= 1, f"--epochs is {options.epochs}. Give 1 or more.")
    checkpoint, model = read_checkpoint(options.ckpt_path, lazily=True), open_model(options)
    require(isinstance(model, DomainModule), "A ranking model serves new users as it is. Use predict.")
    section = runs.stored_settings(checkpoint, resuming=False).get("data")
    if section is None:
        raise UsageError("This model was trained on Datasets from Python. Call model.adapt(datamodule) there.")
    if options.root is not None:
        for name in ("manifest", "hold_out"):  # which are about the earlier data
            section["init_args"].pop(name, None)
        section["init_args"]["root"] = options.root
    section["init_args"] |= _data_options(others, section["class_path"])
    holds_out = bool(section["init_args"].get("hold_out"))
    require(holds_out or options.root, "This run held no domain out. Name the new domains' samples with --data.root.")
    run = None if options.name is None else runs.named_run(options.runs, options.name)
    require(not (run and (run / "checkpoints").exists()), f"{run} already holds a run. Give another --name.")
    started, data = time.monotonic(), instantiate(section)
    before = model.score_held_out(data) if holds_out else {}
    new = model.adapt(data, options.epochs)
    grown = with_weights_of(model, checkpoint)
    stored = grown.get("datamodule_hyper_parameters", {})
    if stored.get("hold_out"):  # from now on, test scores the added domains like the others
        added = set(map(name_key, new))
        still_out = [name for name in stored["hold_out"] if name_key(name) not in added]
        grown["datamodule_hyper_parameters"] = stored | {"hold_out": still_out or None}
    path = (run or runs.new_run(options.runs)) / "checkpoints" / "last.ckpt"
    write_checkpoint(grown, path)
    if holds_out:
        print(held_out.compare(model, data, before, path.parent.parent))
        data = data.held_out("train")
        data.adopt(model.spec)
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
