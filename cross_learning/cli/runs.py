"""A run's folder, and the options that a later command takes from its checkpoints."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from cross_learning.cli.config_files import keep_first_reader
from cross_learning.cli.options import Settings
from cross_learning.core.factories import UNSTORED
from cross_learning.errors import UsageError, require
from cross_learning.training.checkpoints import KEY
from datamodules.locks import locked

_LOCK_SECONDS = 10  # how long to wait for an earlier job to exit
# Trainer options that describe where and how long one job runs, and so may differ between the jobs of one run.
JOB_OPTIONS = ("accelerator", "devices", "num_nodes", "strategy", "default_root_dir", "max_time", "enable_progress_bar")


def is_first_process() -> bool:
    """Whether this is rank 0, before any Trainer can tell."""
    names = ["RANK"] if "RANK" in os.environ else ["LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"]
    return all(os.environ.get(name, "0") == "0" for name in names)


def new_run(root: Path) -> Path:
    """Make the next free version_N folder. Jobs that start together get different ones."""
    suffixes = [path.name.removeprefix("version_") for path in root.glob("version_*")]
    number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=-1)
    while True:
        number += 1
        try:
            (run := root / f"version_{number}").mkdir(parents=True)
            return run
        except FileExistsError:
            require(root.is_dir(), f"{root} is not a folder. Give another --trainer.default_root_dir.")


@contextlib.contextmanager
def exclusive(run: Path) -> Iterator[None]:
    """Keep a second job out of a run's folder."""
    with contextlib.ExitStack() as held:
        if is_first_process():
            try:
                held.enter_context(locked(run / ".lock", _LOCK_SECONDS))
            except Timeout:
                raise UsageError(f"Another job is training in {run}. Wait for it, or give another --name.") from None
        yield


def named_run(root: Path, name: str | None) -> Path:
    """The named run's folder. Without a name it is the only run there is, as `--ckpt_path last` means it."""
    if name is not None:
        require(
            name.strip() and (parts := Path(name).parts) and ".." not in parts and not Path(name).anchor,
            f"--name {name!r} is no folder within {root}. Give a plain name, and move runs by `default_root_dir`.",
        )
        return root / name
    runs = [root] if (root / "checkpoints").is_dir() else sorted(path.parent for path in root.glob("*/config.yaml"))
    require(len(runs) <= 1, f"{root} holds {len(runs)} runs. Say which with --name, or give the checkpoint's path.")
    return runs[0] if runs else root / "version_0"


def run_of(checkpoint: Path) -> Path:
    """The folder that a checkpoint's metrics and logs go to."""
    return checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else checkpoint.parent


def stored_settings(checkpoint: dict[str, Any], resuming: bool) -> Settings:
    """The options that a checkpoint was made with, except the JOB_OPTIONS."""
    entry = checkpoint[KEY]
    settings: Settings = {key: entry[key] for key in ("seed_everything",) if key in entry}
    for section, key in (("model", "hyper_parameters"), ("data", "datamodule_hyper_parameters")):
        if entry[f"{section}_class"] not in (UNSTORED, "datamodules.DomainDataModule"):
            settings[section] = {"class_path": entry[f"{section}_class"], "init_args": dict(checkpoint.get(key, {}))}
    keep_first_reader(settings.get("data"))
    trainer = {name: value for name, value in entry.get("trainer", {}).items() if name not in JOB_OPTIONS}
    if trainer.get("max_epochs") not in (None, -1):
        trainer.pop("max_steps", None)  # it only cut the earlier job short
    kept = trainer if resuming else {name: trainer[name] for name in ("precision",) if name in trainer}
    return settings | ({"trainer": kept} if kept else {})


def changes(stored: Settings, settings: Settings) -> list[str]:
    """Describe each option that now differs from the checkpoint's."""
    found = []
    for section in ("model", "data", "trainer"):
        values = stored.get(section, {})
        now = settings[section].get("init_args", settings[section])
        for name, value in values.get("init_args", values).items():
            if name in now and now[name] != value:
                found.append(f"{section}.{name}: {value} -> {now[name]}")
    return found
