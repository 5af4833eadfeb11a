"""fit, validate and test."""

import errno
import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from cross_learning.cli import held_out, runs
from cross_learning.cli.advice import closing_remarks
from cross_learning.cli.config_files import write_config
from cross_learning.cli.devices import describe_devices
from cross_learning.cli.failures import ending_ranks
from cross_learning.cli.flags import with_flags
from cross_learning.cli.implied_preset import lay_tables_preset
from cross_learning.cli.options import Options, Settings
from cross_learning.cli.printing import EpochLines, describe_problems, describe_target, results_table
from cross_learning.cli.ranking import keep_all_films_for_top_n
from cross_learning.core.factories import instantiate
from cross_learning.errors import TrainingError, UsageError, require
from cross_learning.files import write_json
from cross_learning.presets import DEFAULT_EPOCHS
from cross_learning.training import footprint
from cross_learning.training.callbacks import RunCheckpoints, StoreTrainerSettings
from cross_learning.training.checkpoints import KEY, read_checkpoint
from cross_learning.training.dashboard import naming_events, run_logger
from cross_learning.training.inheriting import add_domains
from cross_learning.training.leaks import split_of
from cross_learning.training.module import DomainModule
from datamodules.errors import some

_NO_OPTIMIZER = (
    "This checkpoint has no optimizer, so it cannot be resumed. Resume the run's own, or start a new run with this one "
    "as `start_from`."
)


def _add_run_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint's path, or last or best of the named run.")
    parser.add_argument("--name", type=str | None, help="The run's folder within trainer.default_root_dir.")
    parser.add_argument("--checkpoint_minutes", type=float, default=10.0, help="How often fit saves within an epoch.")
    parser.add_argument("--new_data", action="store_true", help="Score data that shares no sample with the run's.")


def _say(message: str) -> None:
    if runs.is_first_process():
        print(message, flush=True)


def _open(command: str, args: Sequence[str]) -> tuple[Options, Path | None, dict[str, Any] | None, Path | None]:
    """Parse the options on top of the checkpoint's. Also return that, its path, and the run's folder if it is known."""
    options = Options(command, args, _add_run_options, before_checkpoint=True)
    given, name = options.settings["ckpt_path"], options.settings["name"]
    root = Path(options.settings["trainer"]["default_root_dir"] or ".")
    path, run = given and Path(given), None if name is None else runs.named_run(root, name)
    if given in ("last", "best"):
        run = runs.named_run(root, name)
        path = run / "checkpoints" / f"{given}.ckpt"
        path = None if (command, given) == ("fit", "last") and not path.exists() else path
    checkpoint = None if path is None else read_checkpoint(path, lazily=command == "fit")
    stored = {} if checkpoint is None else runs.stored_settings(checkpoint, resuming=command == "fit")
    options.parse(stored)
    if checkpoint is None:
        lay_tables_preset(options)
        keep_all_films_for_top_n(options)
    options.print_if_asked()
    for section in ("model", "data") if checkpoint is not None else ():
        require(
            section in stored or options.names_class(section),
            f"The checkpoint could not store its {section}, which was made in Python. Name it with --{section}, or "
            "use cross_learning.load.",
        )
    return options, path, checkpoint, run


def _build(settings: Settings, checkpoint: dict[str, Any] | None, trainer: Trainer | None = None) -> tuple[Any, Any]:
    """Build the model and read the data, so that their errors come before any folder is made or rank started.

    `trainer` is one like that which will train the model, if any will.
    """
    resuming = trainer is not None
    model, data = instantiate(settings["model"]), instantiate(settings["data"])
    if isinstance(model, DomainModule):
        if trainer is not None and not (checkpoint and _finished(checkpoint, settings["trainer"])):
            require(checkpoint is None or "optimizer_states" in checkpoint, _NO_OPTIMIZER)
            model.check_trainer(trainer)
        if checkpoint is None:
            model.build_for(data)
        else:
            model.on_load_checkpoint(checkpoint)
    settings["data"]["init_args"] |= {k: v for k, v in data.hparams.items() if k in ("root", "manifest", "cache_dir")}
    for change in runs.changes(runs.stored_settings(checkpoint, resuming), settings) if checkpoint else []:
        _say(f"Changed from the checkpoint: {change}")
    return model, data


def _shows_bar(settings: Settings) -> bool:
    wanted = settings["trainer"]["enable_progress_bar"]
    return sys.stdout.isatty() if wanted is None else wanted


def _finite(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in sorted(metrics.items()) if math.isfinite(value)}


def _epochs_done(checkpoint: dict[str, Any]) -> int:
    return checkpoint[KEY].get("position", (checkpoint["epoch"] + 1,))[0]


def _finished(checkpoint: dict[str, Any], trainer: Settings) -> bool:
    steps = trainer["max_steps"]
    epochs = trainer["max_epochs"] if trainer["max_epochs"] is not None or steps > 0 else DEFAULT_EPOCHS
    done = _epochs_done(checkpoint)
    if checkpoint[KEY].get("finished") and trainer["max_epochs"] == checkpoint[KEY].get("trainer", {}).get(
        "max_epochs"
    ):
        return True  # the method stopped early, and no more epochs have been asked for
    return 0 <= (-1 if epochs is None else epochs) <= done or 0 < steps <= checkpoint["global_step"]


def fit(args: Sequence[str]) -> None:
    """Train, or continue training."""
    options, path, checkpoint, run = _open("fit", args)
    settings = options.settings
    if run is None and path is not None and path.parts[-2:] == ("checkpoints", "last.ckpt"):
        run = runs.run_of(path)
    last = None if run is None else run / "checkpoints" / "last.ckpt"
    if last is not None and last.exists():
        require(
            path is not None and last.samefile(path),
            f"{run} already holds a run. Add --ckpt_path last to continue it, or give another --name.",
        )
    seed = checkpoint[KEY].get("seed_everything") if checkpoint else None
    require(seed in (None, settings["seed_everything"]), f"The run's seed is {seed}. Leave --seed_everything out.")
    trial = options.make_trainer()  # for its errors, before a folder is made
    model, data = _build(settings, checkpoint, trial)
    interval = settings["trainer"]["val_check_interval"]
    if isinstance(interval, int) and settings["trainer"]["check_val_every_n_epoch"]:
        steps = len(data.train_dataloader())
        require(interval <= steps, f"An epoch has {steps} steps. Lower --trainer.val_check_interval to at most that.")
    if checkpoint is not None and _finished(checkpoint, settings["trainer"]):
        resumable = "optimizer_states" in checkpoint or not isinstance(model, DomainModule)
        how = "raise --trainer.max_epochs" if resumable else "it has no optimizer, so name it as --model.start_from"
        _say(f"The run is finished; {how} to train on. Checkpoint: {path}")
        return
    del checkpoint  # which keeps open a file that training will replace
    if hasattr(model, "check_trainer"):
        model.check_trainer(trial)
    root = Path(settings["trainer"]["default_root_dir"] or ".")
    run = run or (runs.new_run(root) if runs.is_first_process() else root)
    saver, bar = RunCheckpoints(settings["checkpoint_minutes"], run), _shows_bar(settings)
    callbacks: list[Callback] = [StoreTrainerSettings(settings)]
    if not bar and settings["trainer"]["enable_progress_bar"] is None:
        callbacks.append(EpochLines())
    if settings["trainer"]["enable_checkpointing"] is not False:
        callbacks.append(saver)
    trainer = options.make_trainer(callbacks, [run_logger(run)], enable_progress_bar=bar)
    _introduce(data, run, path)
    _say(describe_devices(trainer))
    if isinstance(model, DomainModule) and (line := footprint.describe(model, trainer)):
        _say(line)
    try:
        with runs.exclusive(run), ending_ranks(trainer), naming_events(run):
            if runs.is_first_process() and not (path and (run / "config.yaml").exists()):
                write_config(run / "config.yaml", settings)
            trainer.fit(model, datamodule=data, ckpt_path=path, weights_only=True)
    except TrainingError as error:
        kept = [file for name in ("last_good", "last") if (file := run / "checkpoints" / f"{name}.ckpt").exists()]
        raise TrainingError(f"{error} Last good checkpoint: {kept[0]}" if kept else str(error)) from error
    if trainer.is_global_zero:
        write_config(run / "config.yaml", settings)
        write_json(run / "metrics.json", metrics := _finite(trainer.callback_metrics))
        stages = ["train", "val"] if any(name.startswith("val/") for name in metrics) else ["train"]
        print(f"\n{results_table(model, metrics, stages)}\n" if metrics else "Stopped before an epoch's end.")
        for remark in closing_remarks(model, data, metrics) if isinstance(model, DomainModule) else []:
            print(with_flags(remark))
        _name_checkpoints(saver)


def _say_notes(data: Any) -> None:
    for line in describe_problems(data.notes()) if hasattr(data, "notes") else ():
        _say(line)


def _introduce(data: Any, run: Path, resumed: Path | None) -> None:
    if hasattr(data, "summary"):
        summary = data.summary()
        counts = [sum(domain[stage] for domain in summary["domains"].values()) for stage in ("train", "val", "test")]
        _say("{} domains with {} training, {} validation and {} test samples.".format(len(summary["domains"]), *counts))
        _say(describe_target(summary, 5))
        for line in describe_problems(summary["problems"]):
            _say(line)
    else:
        _say_notes(data)
    _say(f"Run: {run}" + (f", resumed from {resumed}" if resumed else ""))


def _name_checkpoints(saver: RunCheckpoints) -> None:
    if saver.best_model_path:
        print(f"Best on validation: {saver.best_model_path}")
    if Path(saver.last_model_path).is_file():
        print(f"Checkpoint: {saver.last_model_path}")


def _prepare_other_data(model: DomainModule, data: Any, stored_options: Mapping[str, Any]) -> None:
    """Let `test` score any labelled data: all of it if the run used none, and new domains by the central network."""
    known = set(model.spec["domains"])
    if new := add_domains(model, data):
        _say(f"The central network serves the unknown domains {some(new, 5)}.")
    samples, used = torch.cat([*split_of(data).values()]), model.seen.trained_on
    if model.seen.split and not torch.isin(samples, torch.cat([used, model.seen.split["val"]])).any():
        model.new_data |= not known.intersection(data.domains_with_samples())  # so they are no edited training samples
        if "columns" in model.spec and stored_options.get("root") is None:  # a DataFrame, so no file has been edited
            model.new_data = True
        if not data.states_split() and data.hparams["test_fraction"] == stored_options.get("test_fraction"):
            data.use_all_for("test")
            _say(f"The run has used none of these samples, so all {len(data.sample_ids('test'))} are scored.")
    elif (shared := int(torch.isin(samples, used).sum())) and not len(data.sample_ids("test")):
        raise UsageError(
            f"The run trained on {shared:,} of these samples, and their split leaves none to test. Give a file of "
            "other samples."
        )


def _evaluate(command: str, stage: str, args: Sequence[str]) -> None:
    options, path, checkpoint, _ = _open(command, args)
    require(path is not None, f"{command} needs trained weights. Give --ckpt_path, which fit prints when it ends.")
    assert path is not None and checkpoint is not None
    model, data = _build(options.settings, checkpoint)
    run, model.new_data = runs.run_of(path), options.settings["new_data"]
    trainer = options.make_trainer(enable_progress_bar=_shows_bar(options.settings), enable_checkpointing=False)
    model.load_state_dict(checkpoint["state_dict"])
    apart: tuple[dict[str, float], str] = ({}, "")
    if stage == "test" and isinstance(model, DomainModule) and hasattr(data, "use_all_for"):
        data, apart = held_out.score_apart(model, data, trainer.strategy.root_device)
        _prepare_other_data(model, data, checkpoint.get("datamodule_hyper_parameters", {}))
    _say(describe_devices(trainer))
    with ending_ranks(trainer):
        getattr(trainer, command)(model, datamodule=data, verbose=False)
    _say_notes(data)
    scores = _finite(trainer.callback_metrics)
    require(bool(scores), f"This run has no {stage} samples. Train with a --data.{stage}_fraction above 0.")
    if trainer.is_global_zero:
        ends = model.history[-1] if getattr(model, "history", None) else {}
        ends = ends | getattr(model, "domain_scores", {})
        print(f"{results_table(model, ends | scores, [stage])}\n\n{apart[1]}Checkpoint: {path}")
        scores |= apart[0]
        try:
            _store_scores(run / "metrics.json", stage, ends | scores)
            if stage == "test" and options.settings["trainer"]["logger"] is not False:
                with naming_events(run):
                    (logger := run_logger(run)).log_metrics(scores, step=_epochs_done(checkpoint) - 1)
                    logger.finalize("success")
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            print(f"Note: {run} is read-only, so the scores are not saved.")


def _store_scores(file: Path, stage: str, scores: dict[str, float]) -> None:
    """Replace one stage's scores in a run's metrics."""
    earlier, lost = {}, ""
    try:
        earlier = _finite(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError, AttributeError):
        lost = " (it was damaged, and now holds only these scores)"
    write_json(file, {name: value for name, value in earlier.items() if not name.startswith(f"{stage}/")} | scores)
    print(f"Metrics: {file}{lost}")


def validate(args: Sequence[str]) -> None:
    """Score a checkpoint on its validation samples."""
    _evaluate("validate", "val", args)


def test(args: Sequence[str]) -> None:
    """Score a checkpoint on its test samples."""
    _evaluate("test", "test", args)
