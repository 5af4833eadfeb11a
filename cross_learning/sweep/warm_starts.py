"""Train a warm start once for all the runs that share it.

Fine-tuning and every epsilon of functional cross-learning begin with the same epochs of the central network alone. The
first such run stores its checkpoint at their end. The others resume from that, which is exact.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from cross_learning.core.factories import arguments_of, import_path, instantiate
from cross_learning.core.step import Epoch
from cross_learning.errors import UsageError
from cross_learning.sweep.plan import METHODS, Candidate, Trial, describe_trial
from cross_learning.sweep.store import Store
from cross_learning.training.checkpoints import KEY, read_checkpoint, write_checkpoint
from cross_learning.training.lightning_internals import checkpoint_of
from cross_learning.training.module import DomainModule

_FOLDER, _LOGGED = "warm_starts", "logged"
_SHARING = (METHODS["fine_tuning"], METHODS["functional"])  # a subclass, or a user's method, may act in a warm start


def shared_file(store: Store, candidate: Candidate, trial: Trial) -> Path | None:
    """Where a run's warm start is kept, named by all that it depends on. None if the run shares none."""
    section = store.plan.model(candidate)
    options, watched = section["init_args"], store.settings["trainer"].get("callbacks")  # which may act on any epoch
    if section["class_path"] not in _SHARING or watched or options.get("start_from"):
        return None
    if not (share := instantiate(section).method.warm_start):
        return None
    common = {name: value for name, value in options.items() if name in arguments_of(DomainModule)}
    digest = hashlib.sha256(json.dumps([common, share], sort_keys=True).encode()).hexdigest()[:12]
    return store.folder / _FOLDER / f"{digest}_{describe_trial(trial).replace(' ', '')}.ckpt"


def discard_all(store: Store) -> None:
    """Remove the warm starts of a sweep that has no runs left to do."""
    shutil.rmtree(store.folder / _FOLDER, ignore_errors=True)


class WarmStart(Callback):
    """One run's part in a shared warm start. `release` lets the other runs have the file, once it is there."""

    def __init__(self, file: Path, release: Callable[[], None]) -> None:
        self._file, self._release = file, release
        self._logged: list[dict[str, float]] = []
        self._stored: dict[str, Any] | None
        try:
            self._stored = read_checkpoint(file)
            release()
        except UsageError:  # missing or damaged, so this run trains it
            self._stored = None
        self._to_store = self._stored is None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        for logger in trainer.loggers:
            for epoch, scores in enumerate(self._logged):  # those that were handed over
                logger.log_metrics(scores, step=epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not pl_module.pooled:  # the share comes to less than an epoch
            self._to_store = False
            self._release()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._to_store:
            return
        logged = trainer.callback_metrics
        self._logged.append({tag: float(logged[tag]) for tag in logged if tag not in pl_module.history[-1]})
        if not pl_module.pooled:
            write_checkpoint(checkpoint_of(trainer) | {_LOGGED: self._logged}, self._file, shared=False)
            self._to_store = False
            self._release()

    def hand_over(self, section: Mapping[str, Any], path: Path) -> None:
        """If the warm start is stored, write it as the checkpoint of a run of this model."""
        if (checkpoint := self._stored) is None:
            return
        entry, self._stored = checkpoint[KEY], None
        model = instantiate(section)  # not the run's own, which must be built as in any resumed run
        model.make_networks(entry["spec"], download=False)
        model.pooled = True
        unread: Any = None  # in a warm start these methods look at nothing
        history = [model.method.after_epoch(Epoch({}, unread, unread)) for _ in entry["history"]]
        entry.update(model_class=import_path(type(model)), history=history)
        checkpoint["hyper_parameters"] = dict(model.hparams)
        own = model.state_dict()  # whose multipliers are still 0, if its method has any
        own.update({key: value for key, value in checkpoint["state_dict"].items() if key in own})
        checkpoint["state_dict"] = own
        self._logged = [scores | own for scores, own in zip(checkpoint.pop(_LOGGED), history, strict=True)]
        write_checkpoint(checkpoint, path, shared=False)
