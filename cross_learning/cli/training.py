"""fit."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from cross_learning import fitting
from cross_learning.cli import printing, runs
from cross_learning.cli.config_files import write_config
from cross_learning.cli.devices import describe_devices, ending_ranks
from cross_learning.cli.messages import with_flags
from cross_learning.cli.options import Options, root_of
from cross_learning.core.factories import instantiate
from cross_learning.errors import TrainingError, require
from cross_learning.files import write_json
from cross_learning.fitting import Settings
from cross_learning.training import footprint
from cross_learning.training.callbacks import RunCheckpoints
from cross_learning.training.checkpoints import KEY
from cross_learning.training.feeds import feed_of
from cross_learning.training.module import DomainModule
from cross_learning.training.parallel import deals_domains


def _add_options(parser: Any) -> None:
    runs.add_options(parser)
    parser.add_argument("--checkpoint_minutes", type=float, default=10.0, help="How often to save within an epoch.")


def make_data(settings: Settings) -> Any:
    """Make the data, and note its paths as it has resolved them, so that the settings serve from any directory."""
    data = instantiate(settings["data"])
    paths = {"root", "manifest", "cache_dir"} & settings["data"]["init_args"].keys() & data.hparams.keys()
    settings["data"]["init_args"] |= {name: data.hparams[name] for name in paths if isinstance(data.hparams[name], str)}
    return data


def epochs_done(checkpoint: dict[str, Any]) -> int:
    """The whole epochs that a checkpoint has trained."""
    return checkpoint[KEY].get("position", (checkpoint["epoch"] + 1,))[0]


def _finished(checkpoint: dict[str, Any], asked: Settings, trainer: Trainer) -> bool:
    entry = checkpoint[KEY]
    if entry.get("finished") and asked["max_epochs"] == entry.get("trainer", {}).get("max_epochs"):
        return True  # the method stopped early, and no more epochs have been asked for
    return (
        0 <= (trainer.max_epochs or 0) <= epochs_done(checkpoint) or 0 < trainer.max_steps <= checkpoint["global_step"]
    )


def fit(args: Sequence[str]) -> None:
    """Train, or continue training."""
    path, run = runs.locate(options := Options("fit", args, _add_options))
    if run is None and path is not None and path.parts[-2:] == ("checkpoints", "last.ckpt"):
        run = runs.run_of(path)
    elif run is not None and path == run / "checkpoints" / "last.ckpt" and not path.exists():
        path = None  # so that one command line starts a run and continues it
    found = runs.results_in(run)
    checkpoint, stored = runs.open_checkpoint(options, path, resuming=True) if path else ({}, {})
    settings = options.settings if path else options.resolve()
    latest = [file for file in found if file.name == "last.ckpt"] or list(found)
    require(
        not found or (path and any(map(path.samefile, latest))),
        f"{run} already holds a run. Add --ckpt_path last to continue it, or give another --name.",
    )
    seed = stored.get("seed_everything")
    require(seed in (None, settings["seed_everything"]), f"The run's seed is {seed}. Leave --seed_everything out.")
    # All that can be refused is built before any folder is made or rank started.
    trial, model, data = options.make_trainer(), fitting.make_model(settings), make_data(settings)
    networks = isinstance(model, DomainModule)
    resumable = not checkpoint or "optimizer_states" in checkpoint or not networks
    runs.say(*runs.changes(stored, settings).values())
    if checkpoint and _finished(checkpoint, settings["trainer"], trial):
        how = "raise --trainer.max_epochs" if resumable else "it has no optimizer, so name it as --model.start_from"
        runs.say(f"The run is finished; {how} to train on. Checkpoint: {path}")
        return
    require(resumable, "This checkpoint has no optimizer, so it cannot be resumed. Name it as `start_from`.")
    model.check_trainer(trial)
    # Plain loaders, and a rank's share of the domains, are known only once the trainer has set up.
    if networks and (checkpoint or feed_of(data)) and not deals_domains(trial):
        model.on_load_checkpoint(checkpoint) if checkpoint else model.build_for(data)
        model.check_trainer(trial)
    del checkpoint  # which keeps open a file that training will replace
    if isinstance(interval := trial.val_check_interval, int) and trial.check_val_every_n_epoch and feed_of(data):
        steps = len(data.train_dataloader())
        require(interval <= steps, f"An epoch has {steps} steps. Lower --trainer.val_check_interval to at most that.")
    run = run or (runs.new_run(root_of(settings)) if runs.is_first_process() else root_of(settings))
    with runs.exclusive(run):
        if not runs.is_first_process() or runs.results_in(run) == found:
            runs.say(*printing.describe_data(data), printing.describe_model(model))
            runs.say(f"Run: {run}" + (f", resumed from {path}" if path else ""), describe_devices(trial))
            runs.say(footprint.describe(model, trial) if networks and model.spec else "")
            _train(options, model, data, run, path)
            return
    fit(args)  # another job has written there while this one waited, so all is decided anew


def _train(options: Options, model: Any, data: Any, run: Path, resume: Path | None) -> None:
    settings, asked = options.settings, options.settings["trainer"]
    saver, bar = RunCheckpoints(settings["checkpoint_minutes"], run), printing.shows_bar(settings)
    callbacks: list[Callback] = [printing.EpochLines()] if not bar and asked["enable_progress_bar"] is None else []
    callbacks += [saver] * (asked["enable_checkpointing"] is not False)
    if runs.is_first_process() and not (resume and (run / "config.yaml").exists()):
        write_config(run / "config.yaml", settings)
    try:
        with contextlib.ExitStack() as ranks:

            def trainer_with(*parts: Any) -> Trainer:
                return ranks.enter_context(ending_ranks(options.make_trainer(*parts, enable_progress_bar=bar)))

            trainer = fitting.fit(settings, model, data, trainer_with, callbacks, run, resume)
    except TrainingError as error:
        kept = [file for name in ("last_good", "last") if (file := run / "checkpoints" / f"{name}.ckpt").exists()]
        raise TrainingError(f"{error} Last good checkpoint: {kept[0]}" if kept else str(error)) from error
    if not trainer.is_global_zero:
        return
    write_config(run / "config.yaml", settings)
    write_json(run / "metrics.json", metrics := printing.finite(trainer.callback_metrics))
    stages = ["train", "val"] if any(name.startswith("val/") for name in metrics) else ["train"]
    print(f"\n{printing.results_table(model, metrics, stages)}\n" if metrics else "Stopped before an epoch's end.")
    runs.say(*map(with_flags, fitting.closing_remarks(model, data, metrics) if isinstance(model, DomainModule) else []))
    if saver.best_model_path and "val" in stages:
        print(f"Best on validation: {saver.best_model_path}")
    if Path(saver.last_model_path).is_file():
        print(f"Checkpoint: {saver.last_model_path}")
