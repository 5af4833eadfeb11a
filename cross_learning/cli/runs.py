"""A run's folder, and the guards that keep one command from replacing the work of another."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from cross_learning.cli.options import Options, root_of
from cross_learning.errors import UsageError, require
from cross_learning.fitting import Settings
from cross_learning.settings import stored_settings
from cross_learning.training.checkpoints import read_checkpoint
from datamodules.locks import locked

_LOCK_SECONDS = 10  # how long to wait for an earlier job to exit
_RESULTS = ("checkpoints/*.ckpt", "metrics.json", "result.json", "sweep.json")


def add_options(parser: Any) -> None:
    """The options that name a checkpoint and a run."""
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint's path, or last or best of the named run.")
    parser.add_argument("--name", type=str | None, help="The run's folder within trainer.default_root_dir.")


def is_first_process() -> bool:
    """Whether this is rank 0, before any Trainer can tell."""
    names = ["RANK"] if "RANK" in os.environ else ["LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"]
    return all(os.environ.get(name, "0") == "0" for name in names)


def say(*lines: str) -> None:
    """Print on rank 0."""
    if is_first_process() and any(lines):
        print(*filter(None, lines), sep="\n", flush=True)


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


def locate(options: Options) -> tuple[Path | None, Path | None]:
    """The checkpoint and the run's folder, as far as the options name them."""
    given = options.outside_sections()
    path, name = given["ckpt_path"], given["name"]
    if path in ("last", "best"):
        return (run := named_run(root_of(given), name)) / "checkpoints" / f"{path}.ckpt", run
    return Path(path) if path else None, None if name is None else named_run(root_of(given), name)


def open_checkpoint(options: Options, path: Path | None, resuming: bool = False) -> tuple[dict[str, Any], Settings]:
    """Resolve the options on top of a checkpoint's. Return the checkpoint and its own."""
    require(path, "This command needs trained weights. Give --ckpt_path, which fit prints when it ends.")
    stored = stored_settings(checkpoint := read_checkpoint(str(path), lazily=resuming), resuming)
    for section in ("model", "data"):
        require(
            section in stored or options.names(section),
            f"The checkpoint could not store its {section}, which was made in Python. Name it with --{section}, or "
            "use cross_learning.load.",
        )
    options.resolve(stored)
    return checkpoint, stored


def changes(stored: Settings, settings: Settings) -> dict[str, str]:
    """Describe each option that now differs from the checkpoint's, by its dotted name."""
    found = {}
    for section in ("model", "data", "trainer"):
        before, now = (own.get("init_args", own) for own in (stored.get(section, {}), settings[section]))
        for name in (name for name in before if name in now and now[name] != before[name]):
            if now[name] != str(Path(str(before[name])).absolute()):  # a stripped checkpoint's paths are relative
                option = f"{section}.{name}"
                found[option] = f"Changed from the checkpoint: {option}: {before[name]} -> {now[name]}"
    return found


def results_in(run: Path | None) -> dict[Path, int]:
    """The files by which a folder holds a run, with the times at which they were written."""
    return {file: file.stat().st_mtime_ns for pattern in _RESULTS for file in (run.glob(pattern) if run else ())}


@contextlib.contextmanager
def exclusive(run: Path, needed: bool = True) -> Iterator[None]:
    """Keep a second job out of a run's folder."""
    with contextlib.ExitStack() as held:
        if needed and is_first_process():
            try:
                held.enter_context(locked(run / ".lock", _LOCK_SECONDS))
            except Timeout:
                raise UsageError(f"Another job is training in {run}. Wait for it, or give another --name.") from None
        yield


def check_output(output: Path, *inputs: Path | str | None) -> None:
    """Refuse an --output that would replace an input, or what a run or a sweep has stored."""
    folder, output = run_of(output.resolve()), output.resolve()
    if stored := list(results_in(folder)):
        stored += [folder / name for name in ("config.yaml", "results.csv", "folds.csv")]
    taken = output in [*stored, *(Path(path).resolve() for path in inputs if path)]
    require(not (taken and output.exists()), f"--output would overwrite {output}. Give another file.")
