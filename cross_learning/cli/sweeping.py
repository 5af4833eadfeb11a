"""The sweep command."""

import functools
import hashlib
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from cross_learning.cli.devices import describe_devices
from cross_learning.cli.options import Options, Settings
from cross_learning.cli.printing import describe_problems, table
from cross_learning.cli.runs import JOB_OPTIONS
from cross_learning.core.factories import instantiate, to_builtins
from cross_learning.errors import TrainingError, require
from cross_learning.sweep.methods import models_of, takes_epsilon
from cross_learning.sweep.plan import METHODS, Candidate, Plan, parse_shard
from cross_learning.sweep.report import describe_data, write_report
from cross_learning.sweep.runner import Runner
from cross_learning.sweep.selection import Outcome
from cross_learning.sweep.store import Store
from cross_learning.training.callbacks import requeueing
from datamodules.errors import some
from datamodules.locks import locked

_PerMethod = list[float] | dict[str, list[float]] | None
_NOT_COMPARED = ("root", "manifest", "cache_dir", "num_workers", "download", "url")


def _add_sweep_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("--output", type=str, default="sweep", help="The sweep's folder.")
    parser.add_argument("--seeds", type=int, default=3, help="Runs per candidate.")
    parser.add_argument(
        "--methods",
        type=list[str] | str,
        default=list(METHODS),
        help="Names or import paths. Consensus and agnostic always run.",
    )
    parser.add_argument("--epsilons", type=_PerMethod, help="A list, or one per method. By default derived.")
    parser.add_argument("--lrs", type=_PerMethod, help="A list, or one per method. By default the model's lr.")
    parser.add_argument(
        "--method_options",
        type=dict[str, dict[str, Any]] | None,
        help="Model options by method. A new name with `method: NAME` among them is a variant of that method.",
    )
    parser.add_argument("--shard", type=str, default="0/1", help="i/n: do only every n-th run.")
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


def _plan(settings: Settings) -> Plan:
    require(settings["seeds"] >= 1, f"--seeds is {settings['seeds']}. Give 1 or more.")
    require("lr" in settings["model"]["init_args"], "sweep compares networks over domains. For this model use fit.")
    require(settings["trainer"]["max_time"] is None, "max_time would give the runs unequal training. Use max_epochs.")
    asked = settings["methods"].split(",") if isinstance(settings["methods"], str) else settings["methods"]
    plan = Plan(models := models_of(settings["model"], asked, settings["method_options"] or {}), {}, settings["seeds"])
    for name, section in models.items():
        plan.lrs[name] = _for_method(settings, "lrs", name, list(models)) or [float(section["init_args"]["lr"])]
        if takes_epsilon(section):
            plan.epsilons[name] = _for_method(settings, "epsilons", name, list(models))
        model = instantiate(plan.model(Candidate(name, 1.0 if name in plan.epsilons else None, 1.0)))  # may refuse
        if model.method.lr:  # it sets its own, so further rates would repeat the same run
            plan.lrs[name] = [model.method.lr]
    return plan


def _describe(plan: Plan, data: Any, settings: Settings) -> tuple[Settings, Settings]:
    """What every shard must agree on, and what the report says about the data."""
    require(hasattr(data, "sample_ids"), "sweep needs one of the datamodules of this package. Change --data.")
    ids = {stage: data.sample_ids(stage) for stage in ("train", "val", "test")}
    require(len(ids["test"]) > 0, "There are no test samples. Raise --data.test_fraction.")
    require(
        len(ids["val"]) > 0 or all(len(lrs) == 1 for lrs in plan.lrs.values()),
        "Choosing among --lrs needs validation samples. Raise --data.val_fraction, or give one rate.",
    )
    (model := instantiate(plan.model(Candidate("consensus", None, 1.0)))).build(data.spec)
    options = settings["data"]["init_args"]
    shared = {
        "seed_everything": settings["seed_everything"],
        "data": {key: value for key, value in options.items() if key not in _NOT_COMPARED},
        "trainer": {key: value for key, value in settings["trainer"].items() if key not in JOB_OPTIONS},
        "epsilons": {name: list(grid) for name, grid in plan.epsilons.items()},
        "the data's fingerprint": hashlib.sha256(b"".join(i.numpy().tobytes() for i in ids.values())).hexdigest()[:12],
    }
    return shared, {
        "spec": {key: data.spec[key] for key in ("domains", "classes")},
        "metric": model.metric,
        "scorer": to_builtins(model.selection_metric),
        "notes": describe_problems(data.summary()["problems"]),
        "counts": {stage: len(values) for stage, values in ids.items()},
        **{key: options.get(key) for key in ("train_per_class", "val_per_class")},
    }


def _trainers(options: Options, shard: slice) -> Callable[..., Trainer]:
    """What makes each run's Trainer. Unless a device is named, the shards on one machine take its GPUs in turn."""
    make = functools.partial(options.make_trainer, enable_progress_bar=False, enable_checkpointing=True)
    if options.settings["trainer"]["devices"] == "auto":
        on_cuda = make(devices=1).strategy.root_device.type == "cuda"
        make = functools.partial(make, devices=[shard.start % torch.cuda.device_count()] if on_cuda else 1)
    require(make().world_size == 1, "A sweep's runs take one device each. To use more, start one --shard per device.")
    return make


@requeueing()
def sweep(args: Sequence[str]) -> None:
    """Run the methods over epsilon and seeds, select on validation, and report."""
    options = Options("sweep", args, _add_sweep_options)
    if not options.names_class("data"):
        options = Options("sweep", ["--config", "digits", *args], _add_sweep_options)
    settings, runner, lost = options.settings, None, ""
    require(settings["output"].strip(), "--output is empty. Name the sweep's folder.")
    store = Store(Path(settings["output"]), locked)
    if settings["report"]:
        store.load()
    else:
        plan, shard, data = _plan(settings), parse_shard(settings["shard"]), instantiate(settings["data"])
        make_trainer = _trainers(options, shard)
        shared, about_data = _describe(plan, data, settings)
        runner = Runner(settings, make_trainer, store, data)
        print(describe_devices(make_trainer()), *about_data["notes"], sep="\n", flush=True)
        with store.lock():
            store.join(plan, shared, about_data)
            runner.derive_epsilons()
        runner.run_all(store.plan.runs()[shard])
    with store.lock():
        store.load()
        outcome = Outcome(store)
        if outcome.selected is not None and not outcome.unfinished("missing"):
            if runner is not None:
                lost = runner.restore_checkpoint(outcome.selected)  # further seeds may have changed the choice
            for candidate in set(store.plan.candidates()) - {outcome.selected}:
                shutil.rmtree(store.checkpoint(candidate).parent, ignore_errors=True)
        write_report(outcome)
    _print_outcome(outcome)
    if outcome.broken:
        raise TrainingError(
            "Failed runs leave the comparison incomplete. Mend their causes, and start the sweep again."
        )
    if lost:
        raise TrainingError(f"The best run's checkpoint could not be made again: {lost}")


def _print_outcome(outcome: Outcome) -> None:
    print(f"\n{describe_data(outcome)}\n\n{table(outcome.table())}\n", *outcome.verdict, sep="\n")
    if outcome.selected is not None and (checkpoint := outcome.store.checkpoint(outcome.selected)).exists():
        print(f"Checkpoint: {checkpoint}")
    for status in ("missing", "failed"):
        if names := outcome.unfinished(status):
            print(f"Runs {status}: {some(names, 3)}. The report lists them.")
    for result in outcome.results.values():
        if result["status"] == "missing" and "error" in result:
            print(f"{result['error']} Start the sweep again to redo its run.")
    print(f"Report: {outcome.store.folder / 'report.html'}")
