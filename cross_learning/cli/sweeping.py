"""The sweep command."""

import copy
import functools
import hashlib
import math
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from cross_learning.cli.devices import describe_devices
from cross_learning.cli.options import Options
from cross_learning.cli.printing import describe_problems, table
from cross_learning.core.factories import instantiate, to_builtins
from cross_learning.core.methods import AUTO
from cross_learning.core.methods.base import DEFAULT_LR
from cross_learning.errors import TrainingError, UsageError, require
from cross_learning.fitting import JOB_OPTIONS, Settings
from cross_learning.sweep import jobs, verdict, warm_starts
from cross_learning.sweep.baselines import store_baselines
from cross_learning.sweep.methods import models_of, takes_epsilon
from cross_learning.sweep.plan import METHODS, REFIT, SMALL_VALIDATION, Candidate, Plan, parse_shard
from cross_learning.sweep.report import REPORT_FILES, describe_data, write_report
from cross_learning.sweep.runner import Runner
from cross_learning.sweep.selection import Outcome
from cross_learning.sweep.store import Store
from cross_learning.training.callbacks import requeueing
from cross_learning.training.feeds import Managed
from datamodules.errors import DataError, some
from datamodules.locks import locked

_PerMethod = list[float] | dict[str, list[float]] | None
_NOT_COMPARED = ("root", "manifest", "cache_dir", "num_workers", "download", "url")
_FOLDS = 5
_MOST_DEFAULT_JOBS = 4  # each has its own networks and data in memory
_WITHOUT_AUTO = "Note: this leaves out auto, the model that fit trains on a table. --config tables compares it too."
_OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "output": (str, "sweep", "The sweep's folder."),
    "seeds": (int, 3, "Runs per candidate."),
    "methods": (list[str] | str | None, None, "Names or import paths; by default all. The two extremes always run."),
    "epsilons": (_PerMethod, None, "A list, or one per method. By default derived."),
    "lrs": (_PerMethod, None, "A list, or one per method. By default the model's lr."),
    "method_options": (dict[str, dict[str, Any]] | None, None, "Model options by method, or by a variant's name."),
    "shard": (str, "0/1", "i/n: do only every n-th run."),
    "folds": (int | None, None, f"Select by cross-validation; 0 does not. By default {_FOLDS} for a small table."),
    "jobs": (int | None, None, f"Runs at once. By default one per core up to {_MOST_DEFAULT_JOBS}, and 1 on GPUs."),
}


def _add_sweep_options(parser: LightningArgumentParser) -> None:
    for name, (kind, default, meaning) in _OPTIONS.items():
        parser.add_argument(f"--{name}", type=kind, default=default, help=meaning)
    parser.add_argument("--refit", action="store_true", help="Train the winner on all training and validation samples.")
    parser.add_argument("--report", action="store_true", help="Only merge the finished runs of --output.")


def _for_method(settings: Settings, option: str, method: str, methods: Sequence[str]) -> list[float]:
    given = settings[option] or {}
    if isinstance(given, dict):
        known = {*methods, *METHODS, *(settings["method_options"] or {})}
        require(set(given) <= known, f"--{option} names {sorted(set(given) - known)}. Name some of {list(methods)}.")
        given = given.get(method, [])
    if option == "epsilons":
        given = [value for value in given if value not in (0, math.inf)]  # the extremes run anyway
    require(all(0 < value < math.inf for value in given), f"--{option} has {given}. Give positive numbers.")
    return sorted(set(map(float, given)))


def _plan(settings: Settings, data: Any, stored: Plan | None) -> Plan:
    """A sweep that goes on keeps its choice of auto, which may be none, or that of release 0.1.0."""
    require(settings["seeds"] >= 1, f"--seeds is {settings['seeds']}. Give 1 or more.")
    require("lr" in settings["model"]["init_args"], "sweep compares networks over domains. For this model use fit.")
    require(settings["trainer"]["max_time"] is None, "max_time would give the runs unequal training. Use max_epochs.")
    asked = settings["methods"].split(",") if isinstance(settings["methods"], str) else settings["methods"]
    require(isinstance(data, Managed), "sweep needs one of the datamodules of this package. Change --data.")
    if asked is None:
        asked = [*METHODS, *["auto"] * ("auto" in stored.models if stored else not _is_plain_table(data))]
    plan = Plan(models := models_of(settings["model"], asked, settings["method_options"] or {}), {}, settings["seeds"])
    if stored and "auto" in models.keys() & stored.models.keys():
        models["auto"]["init_args"]["epsilon"] = stored.models["auto"]["init_args"]["epsilon"]
    for name, section in models.items():
        plan.lrs[name] = _for_method(settings, "lrs", name, list(models)) or [float(section["init_args"]["lr"])]
        if takes_epsilon(section):
            plan.epsilons[name] = _for_method(settings, "epsilons", name, list(models))
        model = instantiate(plan.model(Candidate(name, 1.0 if name in plan.epsilons else None, 1.0)))  # may refuse
        if model.method_for(data.spec).selects_epoch and not isinstance(settings["lrs"], dict):
            plan.lrs[name] = [DEFAULT_LR]  # common rates are the other methods'
    return plan


def _is_plain_table(data: Any) -> bool:
    return data.spec.get("input_kind") == "table" and "text" not in data.spec


def _folds(settings: Settings, data: Any) -> int:
    """How many folds select. Unasked, they never replace validation rows that the user has marked or done without."""
    asked = count = settings["folds"]
    require(asked in (None, 0) or asked >= 2, f"--folds is {asked}. Give 2 or more, or 0 for none.")
    if asked is None:
        small = 0 < len(data.sample_ids("val")) < SMALL_VALIDATION and not data.states_split("val")
        count = _FOLDS if small and data.spec.get("input_kind") == "table" else 0
    try:
        if count:
            (first := copy.copy(data)).use_fold(0, count)
            first.sample_ids("test")
    except DataError:
        if asked is None:
            return 0
        raise
    return count


def _describe(plan: Plan, data: Any, settings: Settings) -> tuple[Settings, Settings]:
    """What every shard must agree on, and what the report says about the data."""
    ids = {stage: data.sample_ids(stage) for stage in ("train", "val", "test")}
    require(len(ids["test"]) > 0, "There are no test samples. Raise --data.test_fraction.")
    selects = len(ids["val"]) > 0 or plan.folds > 0
    options, remedy = settings["data"]["init_args"], "Raise --data.val_fraction, or give --folds."
    if settings["refit"]:
        require(selects, f"--refit needs a winner, and there are no validation samples. {remedy}")
        require("train_on_val" in options, "--refit needs the data's option train_on_val. Pass **kwargs on to it.")
    one_rate = all(len(lrs) == 1 for lrs in plan.lrs.values())
    require(selects or one_rate, f"Choosing among --lrs needs validation samples. {remedy}")
    (model := instantiate(plan.model(Candidate("consensus", None, 1.0)))).build(data.spec)
    shared = {
        "seed_everything": settings["seed_everything"],
        "data": {key: value for key, value in options.items() if key not in _NOT_COMPARED},
        "trainer": {key: value for key, value in settings["trainer"].items() if key not in JOB_OPTIONS},
        "epsilons": {name: list(grid) for name, grid in plan.epsilons.items()},
        "the data's fingerprint": hashlib.sha256(b"".join(i.numpy().tobytes() for i in ids.values())).hexdigest()[:12],
    }
    return shared, {
        "spec": {key: data.spec.get(key) for key in ("domains", "classes", "labels")},
        "metric": model.metric,
        "scorer": to_builtins(model.selection_metric),
        "notes": describe_problems(data.summary()["problems"]),
        "counts": {stage: len(values) for stage, values in ids.items()},
        **{key: options.get(key) for key in ("train_per_class", "val_per_class")},
    }


def _trainers(options: Options, shard: slice, job: int = 0, count: int = 1) -> Callable[..., Trainer]:
    """What makes each run's Trainer. The shards and jobs on one machine take its GPUs, or the named ones, in turn."""
    make = functools.partial(options.make_trainer, enable_progress_bar=False, enable_checkpointing=True)
    turn, on_cuda = shard.start * count + job, make(devices=1).strategy.root_device.type == "cuda"
    if options.settings["trainer"]["devices"] == "auto":
        make = functools.partial(make, devices=[turn % torch.cuda.device_count()] if on_cuda else 1)
    elif on_cuda and count > 1:
        named = make().device_ids
        make = functools.partial(make, devices=[named[turn % len(named)]])
    require(make().world_size == 1, "A sweep's runs take one device each. To use more, give --jobs or --shard.")
    return make


def _job_count(options: Options, store: Store, shard: slice) -> int:
    """Unasked, only the cores that one run would take are divided. A sweep of format 1 goes on as it began."""
    if (asked := options.settings["jobs"]) is not None:
        require(asked >= 1, f"--jobs is {asked}. Give 1 or more.")
        return asked
    on_cpu = options.make_trainer(devices=1).strategy.root_device.type == "cpu"
    return min(torch.get_num_threads(), _MOST_DEFAULT_JOBS) if on_cpu and shard.step == 1 and store.format > 1 else 1


def _run(options: Options, args: Sequence[str], store: Store, helper: jobs.Job | None) -> Runner:
    """Do this process's runs, and those of its jobs."""
    settings = options.settings
    if store.settings and "reader" in settings["data"]["init_args"] and "--data.reader" not in options.flags:
        settings["data"]["init_args"]["reader"] = store.settings["data"].get("reader", 1)  # a sweep keeps its split
    data_options, is_auto = settings["data"]["init_args"], settings["model"]["init_args"].get("epsilon") == "auto"
    if is_auto and data_options.get("val_fraction") == 0 and "--data.val_fraction" not in options.flags:
        data_options["val_fraction"] = 0.2  # the presets for auto have none, and a sweep chooses on them
    shard, data = parse_shard(settings["shard"]), instantiate(settings["data"])
    plan = _plan(settings, data, store.plan if store.settings else None)
    job = helper or jobs.Job(0, _job_count(options, store, shard), start=os.urandom(6).hex())
    make_trainer = _trainers(options, shard, job.index, job.count)
    plan.folds = _folds(settings, data)
    shared, about_data = _describe(plan, data, settings)
    runner = Runner(settings, make_trainer, store, data, job.start)
    if helper is None:
        devices = describe_devices(make_trainer())
        if job.count > 1:
            used = (str(_trainers(options, shard, i, job.count)().strategy.root_device) for i in range(job.count))
            warnings = "".join(f"\n{line}" for line in devices.splitlines()[1:])
            devices = f"Devices: {', '.join(dict.fromkeys(used))}, {job.count} jobs.{warnings}"
        lacks_auto = _is_plain_table(data) and "auto" not in plan.models
        print(devices, *about_data["notes"], *[_WITHOUT_AUTO] * lacks_auto, sep="\n", flush=True)
    with store.lock():
        store.join(plan, shared, about_data, folds_given=settings["folds"] is not None)
    with jobs.helped(job, args):
        runner.run_before_grid(sharded=shard.step > 1)
        with store.lock():
            store.load()
            runner.derive_epsilons()
        runner.run_all(store.plan.runs()[shard], wait=helper is None)
    return runner


def _finish(outcome: Outcome, runner: Runner | None, refit: bool) -> list[str]:
    """Fit the baselines, and once all runs are in, see to the winner's checkpoints. Return what went wrong."""
    store, selected, errors = outcome.store, outcome.selected, []
    if runner is not None:
        try:
            store_baselines(store, runner.data_for, outcome.scorer)
        except (ValueError, TypeError, KeyError, IndexError, RuntimeError) as error:  # a user's target or metric
            print(f"Note: the simple baselines are left out, since they do not suit this data or metric ({error}).")
    if outcome.unfinished("missing"):
        return []
    if selected is not None:
        # Further seeds may have changed the choice.
        if runner is not None and (error_text := runner.keep_checkpoint(selected)):
            errors.append(f"The best run's checkpoint could not be made again: {error_text}")
        for candidate in set(store.plan.candidates()) - {selected}:
            shutil.rmtree(store.checkpoint(candidate).parent, ignore_errors=True)
    if refit and runner is not None and selected is not None:
        if runner.uses_validation(selected):
            print(f"Note: {selected.method} is not refitted, since it trains with the help of its validation samples.")
        elif error_text := runner.keep_checkpoint(selected, REFIT):
            errors.append(f"The refit failed, so the checkpoint is the first seed's: {error_text}")
    warm_starts.discard_all(store)
    return errors


@requeueing()
def sweep(args: Sequence[str]) -> None:
    """Run the methods over epsilon and seeds, select on held-out samples, and report."""
    helper, options = jobs.as_helper(), Options("sweep", args, _add_sweep_options)
    if not options.names("data"):
        options = Options("sweep", ["--config", "digits", *args], _add_sweep_options)
    settings = options.resolve(default_model=False)
    require(settings["output"].strip(), "--output is empty. Name the sweep's folder.")
    require(
        not (settings["report"] and (settings["refit"] or settings["folds"])),
        "--report trains nothing. Add --refit or --folds to the sweep's own command; finished runs are kept.",
    )
    store = Store(Path(settings["output"]), locked)
    if settings["report"] or (store.folder / "sweep.json").exists():
        store.load()
    elif not any(store.folder.glob("runs/*/result.json")):
        for file in filter(Path.exists, (store.folder / name for name in (*REPORT_FILES, "config.yaml"))):
            raise UsageError(f"{store.folder} is no sweep's folder, and holds {file.name}. Give another --output.")
        if settings["model"]["init_args"].get("epsilon") not in AUTO:
            options.refuse(r"--model\.epsilon", "Give the values to compare as --epsilons.")
    runner = None if settings["report"] else _run(options, args, store, helper)
    if helper is not None:
        return
    with store.lock():
        store.load()
        errors = _finish(outcome := Outcome(store), runner, settings["refit"])
        write_report(outcome)
    _print_outcome(outcome)
    if outcome.unfinished("failed"):
        remedy = "Mend their causes, and start the sweep again."
        if not outcome.broken:
            remedy = "Their settings diverged or collapsed. Use the others, or give other --lrs or --epsilons."
        errors.insert(0, f"Failed runs leave the comparison incomplete. {remedy}")
    if errors:
        raise TrainingError(" ".join(errors))


def _print_outcome(outcome: Outcome) -> None:
    print(f"\n{describe_data(outcome)}\n\n{table(outcome.table())}\n", *verdict.sentences(outcome), sep="\n")
    if (checkpoint := outcome.checkpoint()) is not None:
        print(f"Checkpoint: {checkpoint}")
    for status in ("missing", "failed"):
        if names := outcome.unfinished(status):
            print(f"Runs {status}: {some(names, 3)}. The report lists them.")
    for result in outcome.results.values():
        if result["status"] == "missing" and "error" in result:
            print(f"{result['error']} Start the sweep again to redo its run.")
    print(f"Report: {outcome.store.folder / 'report.html'}")
