"""adapt."""

import time
from collections.abc import Sequence
from typing import Any

from cross_learning import fitting
from cross_learning.cli import printing, runs
from cross_learning.cli.options import Options, root_of
from cross_learning.core.factories import instantiate
from cross_learning.errors import require
from cross_learning.files import write_json
from cross_learning.settings import stored_settings
from cross_learning.training.checkpoints import read_checkpoint, with_weights_of, write_checkpoint
from cross_learning.training.feeds import Managed
from cross_learning.training.module import DomainModule
from cross_learning.training.new_domains import HELD_OUT
from datamodules.errors import some
from datamodules.names import name_key


def _add_options(parser: Any) -> None:
    parser.description = adapt.__doc__
    parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to add domains to.")
    parser.add_argument("--name", type=str | None, help="The new run's folder within trainer.default_root_dir.")
    parser.add_argument("--epochs", type=int, default=30, help="For a method that adapts by gradient steps.")


def adapt(args: Sequence[str]) -> None:
    """Add domains to a checkpoint from their own samples, or under auto give known ones new rows. Others do not change.

    The data is read as the checkpoint's was, and any --data.OPTION of fit changes that. Without --data.root, the
    domains that fit held out are added from their training samples, and scored on their test samples before and after.
    """
    options = Options("adapt", args, _add_options)
    options.refuse(r"--model(?!\.network|\.help).*|--trainer(?!\.default_root_dir).*")
    path, run = runs.locate(options)
    if new_samples := "--data.root" in options.flags:  # so what the checkpoint says of the earlier data does not hold
        earlier = stored_settings(read_checkpoint(str(path), lazily=True)).get("data", {}).get("init_args", {})
        options.layers.insert(0, {"data": {name: None for name in ("manifest", "hold_out") if name in earlier}})
    checkpoint, settings = runs.open_checkpoint(options, path)[0], options.settings
    require(settings["epochs"] >= 1, f"--epochs is {settings['epochs']}. Give 1 or more.")
    model, data, started = fitting.restore(settings, checkpoint), instantiate(settings["data"]), time.monotonic()
    require(isinstance(model, DomainModule), "A ranking model serves new users as it is. Use predict.")
    require(isinstance(data, Managed), "adapt needs one of this package's datamodules. Use `start_from`.")
    holds_out = bool(data.hparams.get("hold_out"))
    require(holds_out or new_samples, "This run held no domain out. Name the new domains' samples with --data.root.")
    taken = f"{run} already holds a run. Give another --name."
    require(not runs.results_in(run), taken)
    before = model.score_held_out(data) if holds_out else {}
    new = model.adapt(data, settings["epochs"])
    grown, after = with_weights_of(model, checkpoint), model.score_held_out(data) if holds_out else {}
    if (stored := grown.get("datamodule_hyper_parameters", {})).get("hold_out"):
        still_out = [name for name in stored["hold_out"] if name_key(name) not in map(name_key, new)]
        grown["datamodule_hyper_parameters"] = stored | {"hold_out": still_out or None}  # test now scores the others
    with runs.exclusive(run := run or runs.new_run(root_of(settings))):
        require(not runs.results_in(run), taken)
        write_checkpoint(grown, path := run / "checkpoints" / "last.ckpt")
        if holds_out:
            central = {tag.replace(f"{HELD_OUT}/", f"{HELD_OUT}/central/", 1): value for tag, value in before.items()}
            write_json(run / "metrics.json", printing.finite(after | central))
            print(printing.held_out_table(model, {"central": before, "adapted": after}))
            print(f"Both are scored on the same {len(data.held_out('test').sample_ids('test')):,} test samples.\n")
            (data := data.held_out("train")).adopt(model.spec)
    runs.say(*printing.describe_notes(data))
    samples = sum(data.spec["counts"])
    known = [name for name in data.domains_with_samples() if name not in new]
    done = " and ".join(f"{verb} {some(names, 5)}" for verb, names in (("added", new), ("updated", known)) if names)
    print(
        f"{done[0].upper()}{done[1:]} from {samples} samples in {time.monotonic() - started:.1f} s.\nCheckpoint: {path}"
    )
