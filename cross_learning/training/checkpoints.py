"""The checkpoint format: Lightning's, plus one entry of builtins and tensors under `KEY`."""

import contextlib
import copy
import inspect
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.parsing import collect_init_args

from cross_learning import migrate
from cross_learning.core.factories import UNSTORED, arguments_of, import_path, resolve, to_builtins
from cross_learning.errors import UsageError, require
from cross_learning.files import replacing

KEY = "cross_learning"
FORMAT = 2
ESTIMATOR = "estimator"
"""Where a saved estimator keeps its own state, within our entry."""
METHOD_WEIGHTS = "method_weights."
_MOST_GROWTH = 200
_RELEASED_KEYS = {"method.multipliers": "_extra_state"}


def header(checkpoint: object, source: object = "The checkpoint") -> dict[str, Any]:
    """Return our entry of a checkpoint, refusing foreign files and newer formats."""
    entry = checkpoint.get(KEY) if isinstance(checkpoint, Mapping) else None
    if not isinstance(entry, dict) or "format" not in entry:
        raise UsageError(f"{source} was not written by cross-learning. Give a .ckpt file from one of its runs.")
    require(
        entry["format"] <= FORMAT,
        f"{source} has format {entry['format']}, and this version reads up to {FORMAT}. Upgrade cross-learning.",
    )
    return entry


def read_checkpoint(path: str | Path, lazily: bool = False) -> dict[str, Any]:
    """Load and check a checkpoint, without unpickling any object. With `lazily`, tensors are read when used."""
    require(Path(path).is_file(), f"There is no checkpoint at {path}. Look in the run's checkpoints folder.")
    unpacked, mappable = 0, False
    with contextlib.suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        mappable = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    require(
        unpacked <= _MOST_GROWTH * Path(path).stat().st_size,
        f"{path} unpacks to over {_MOST_GROWTH} times its size, and checkpoints are not compressed. Use the original.",
    )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily and mappable)
    except PermissionError:
        raise
    except Exception as error:  # torch reports damage with half a dozen error types
        raise UsageError(f"{path} is truncated or is not a checkpoint. Copy it again or use another.") from error
    header(checkpoint, path)
    return migrate.checkpoint(checkpoint)


def write_checkpoint(checkpoint: dict[str, Any], path: Path, shared: bool = True) -> None:
    """Write atomically, tensor by tensor, so that memory never holds a second copy."""
    with replacing(path, shared) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # after a failed write, torch fails again as it closes the archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class StoredModule(LightningModule):
    """A module whose checkpoints are versioned, hold builtins only, and name the classes that rebuild the run.

    Subclasses add to `checkpoint[KEY]` in `on_save_checkpoint`, after calling this one.
    """

    def __init__(self) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # about a built network among them, which is not stored
            self.save_hyperparameters(
                logger=False, ignore=["parts", "optimization"]
            )  # finds the arguments of the subclasses too
        self.hparams.update({name: to_builtins(value) for name, value in self.hparams.items()})
        # A user's subclass may set some options itself, and would get those twice if they were stored.
        frames = collect_init_args(inspect.currentframe(), [], (StoredModule,))  # type: ignore[arg-type]
        ours = type(self).__init__.__module__.startswith("cross_learning.")
        self._set_by_subclass = set() if ours else self.hparams.keys() - frames[-1].keys()

    def __init_subclass__(cls) -> None:
        """Show `help` and `inspect.signature` the options that hide behind **kwargs."""
        super().__init_subclass__()
        cls.__signature__ = inspect.Signature(list(arguments_of(cls).values()))  # type: ignore[attr-defined]

    @property
    def _data(self) -> Any:
        """The trainer's datamodule, if it has one."""
        return getattr(self.trainer, "datamodule", None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key, left_out in (("hyper_parameters", self._set_by_subclass), ("datamodule_hyper_parameters", ())):
            if key in checkpoint:
                checkpoint[key] = {
                    name: to_builtins(own) for name, own in checkpoint[key].items() if name not in left_out
                }
        checkpoint.setdefault(KEY, {}).update(
            format=FORMAT, model_class=import_path(type(self)), data_class=import_path(type(self._data))
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header(checkpoint)


def keep_method_state(module: LightningModule) -> None:
    """Put the state of the module's method into its state dict, as method.NAME."""
    module.register_state_dict_post_hook(_store_method_state)
    module.register_load_state_dict_pre_hook(_restore_method_state)


def _store_method_state(module: Any, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, value in module.method.state_dict().items():
        state[prefix + _RELEASED_KEYS.get(f"method.{name}", f"method.{name}")] = value


def _restore_method_state(module: Any, state: dict[str, Any], prefix: str, *others: object) -> None:
    for key, released in _RELEASED_KEYS.items():
        if prefix + released in state:
            state[prefix + key] = state.pop(prefix + released)
    if keys := [key for key in state if key.startswith(f"{prefix}method.")]:
        module.method.load_state_dict({key.removeprefix(f"{prefix}method."): state.pop(key) for key in keys})


def drop_method_weights(checkpoint: dict[str, Any]) -> None:
    """Leave out what only further training would need: a method's own weights, and the optimizer's moments."""
    checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if not k.startswith(METHOD_WEIGHTS)}
    checkpoint["optimizer_states"] = [state | {"state": {}} for state in checkpoint.get("optimizer_states", [])]


def without_optimizer(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint that serves for everything but resuming."""
    return {key: value for key, value in checkpoint.items() if key != "optimizer_states"}


def with_weights_of(model: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint with the domains and the weights of a model that grew from it. It cannot be resumed."""
    entry = checkpoint[KEY] | {
        "spec": dict(model.spec),
        "trained_on": model.seen.trained_on,
        "running": None,
        "finished": True,
    }
    drop_method_weights(grown := checkpoint | {KEY: entry, "state_dict": model.state_dict()})
    return without_optimizer(grown)


def load(path: str | Path, **options: Any) -> Any:
    """Load a checkpoint as the class that wrote it, on the CPU and in eval mode. `options` replace the stored ones."""
    return module_of(read_checkpoint(path), **options)


def module_of(checkpoint: dict[str, Any], **options: Any) -> Any:
    """`load`, for a checkpoint that has been read."""
    checkpoint = migrate.checkpoint(checkpoint | {"state_dict": copy.copy(checkpoint["state_dict"])})  # restoring adds
    name = checkpoint[KEY]["model_class"]
    require(name != UNSTORED, "The checkpoint's class has no import path. Call its load_from_checkpoint.")
    kind = resolve(name, "model class", {})
    require(
        isinstance(kind, type) and issubclass(kind, StoredModule), f"The checkpoint names {name}, which is no module."
    )
    model = kind(**checkpoint.get("hyper_parameters", {}) | options)
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()
