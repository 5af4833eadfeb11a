"""What the classifier and the regressor share. A fitted estimator is a checkpoint, and the module built from it."""

import abc
import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.utilities import move_data_to_device
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cross_learning import fitting
from cross_learning.core.networks.text import TextBackbone
from cross_learning.core.predictor import ENDS, Predictor
from cross_learning.errors import require
from cross_learning.estimators import differences, frames, parameters
from cross_learning.estimators.quiet import EpochBar, collecting_notes, isolated
from cross_learning.places import Places
from cross_learning.settings import without_paths
from cross_learning.training.checkpoints import (
    ESTIMATOR,
    KEY,
    module_of,
    read_checkpoint,
    with_weights_of,
    write_checkpoint,
)
from cross_learning.training.lightning_internals import checkpoint_of
from cross_learning.training.new_domains import update_sites
from datamodules import TableDataModule
from datamodules.errors import Aside, some
from datamodules.names import name_key
from datamodules.tables.embeddings import Embedder, cached_embeddings
from datamodules.unlabelled import read_inputs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ONLY_TRAINING = {"devices": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def _notes_on(data: TableDataModule) -> list[str]:
    """The reader's notes. An estimator is meant to have no test rows."""
    return [str(note) for note in data.summary()["problems"] if not note.startswith("There is no test sample")]


def _warn(notes: Iterable[str]) -> None:
    """Warn of what changes a result, at the line that called the estimator."""
    level = next(
        i
        for i, (frame, _) in enumerate(traceback.walk_stack(sys._getframe()))
        if __package__ != frame.f_globals.get("__package__")
    )
    for note in dict.fromkeys(note for note in notes if not isinstance(note, Aside)):
        warnings.warn(note, stacklevel=level + 1)


class TableEstimator(BaseEstimator, abc.ABC):
    """A model for each site of a table, held near a central one that also serves unknown sites.

    X is a DataFrame or an array of numbers, categories and dates, with missing cells as they are. It may also hold
    free text, in the columns that `data_options` lists under "text".

    Args:
        domain: The column of X that names each row's site, by name or position. With None all rows are one site.
            A list adds further groupings, nested or crossed, such as ["school", "teacher"].
        epsilon: How far a site may depart from the centre. auto finds that out, with the preset `tables`. 0 pools
            all sites, and inf trains each alone.
        val_fraction: Share of each site that only validates. By default none under auto, and otherwise a tenth.
        max_epochs: By default the command's.
        model_options: Any other --model option of the command, such as {"class_weights": "balanced"}.
        data_options: Any other --data option, such as {"ignore": ["id"], "time": "date"}.
        trainer_options: Any other option of Lightning's Trainer, such as {"accelerator": "cpu"}.
        random_state: The command's --seed_everything.
        verbose: Show a progress bar in a terminal or a notebook.

    Attributes:
        module_: The LightningModule.
        domains_: The sites' names.
        notes_: What the command would print: what the reader did, and what training found. Whatever changes a
            result is also a warning.
    """

    _task: ClassVar[Any]

    def __init__(
        self,
        domain: str | int | Sequence[str | int] | None = None,
        *,
        epsilon: float | str | Mapping[str, float] = "auto",
        val_fraction: float | None = None,
        max_epochs: int | None = None,
        model_options: Mapping[str, Any] | None = None,
        data_options: Mapping[str, Any] | None = None,
        trainer_options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = True,
    ) -> None:
        self.domain, self.epsilon, self.val_fraction, self.max_epochs = domain, epsilon, val_fraction, max_epochs
        self.model_options, self.data_options, self.trainer_options = model_options, data_options, trainer_options
        self.random_state, self.verbose = random_state, verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @abc.abstractmethod
    def _read(self, frame: pd.DataFrame, y: np.ndarray, options: dict[str, Any]) -> tuple[TableDataModule, Any]:
        """The data for a fit, and a function from the model's spec to what is stored of the labels."""

    @abc.abstractmethod
    def _as_cells(self, y: np.ndarray) -> np.ndarray:
        """More targets for a fitted model, as the reader must get them."""

    def _target_options(self, headings: list[str]) -> dict[str, Any]:
        """What the reader must know of the target."""
        return {"task": self._task}

    # Training

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on all rows. `y` holds the targets, or names their column of X. Only the weights' ratios matter."""
        settings = parameters.settings_of(params := self.get_params(deep=False))
        options = settings["data"]["init_args"]
        frame, named = frames.as_frame(X, self.domain)
        headings = list(frame.columns)
        groupings = [frames.heading_of(name, headings, "domain") for name in frames.listed(self.domain)]
        domain = groupings[0] if groupings else None
        frame, y, name = frames.take_target(frame, y)
        require(len(frame) > 1, "X has 1 sample. Give more rows.")
        require(domain in (None, *frame.columns), f"`domain` and y are both {domain!r}. Name two columns.")
        options |= self._target_options(headings) | {"target": frames.unused_heading(name or "target", frame.columns)}
        options["domain"] = domain or frames.unused_heading("domain", [*frame.columns, options["target"]])
        about: dict[str, Any] = {"headings": list(frame.columns), "named": named, "has_domain": domain is not None}
        frame = frame if domain else frame.assign(**{options["domain"]: frames.ONLY_DOMAIN})
        options["domain"] = groupings if groupings[1:] else options["domain"]
        weighted = frames.with_weights(frame, sample_weight, options)
        own = settings["trainer"]
        settings["trainer"] = {name: value for name, value in own.items() if isinstance(value, int | float | str)}
        with isolated():
            data, labels = self._read(weighted, y, options)
            (module := fitting.make_model(settings)).build_for(data)
            trainer_with = functools.partial(fitting.make_trainer, _ONLY_TRAINING | own)
            trainer = fitting.fit(settings, module, data, trainer_with, [EpochBar()] * bool(self.verbose))
            checkpoint = move_data_to_device(checkpoint_of(trainer), "cpu")
            remarks = fitting.closing_remarks(module, data, trainer.callback_metrics)
        about["params"], about["unstored"] = parameters.storable(params, settings["seed_everything"])
        about |= {"labels": labels(module.spec), "notes": [*_notes_on(data), *remarks], "differences": {}}
        checkpoint[KEY][ESTIMATOR], given = about, settings["model"]["init_args"]
        self._take(checkpoint, {name: given[name] for name in about["unstored"] if name in given})
        self._measure(frame, data)
        _warn([*data.notes(), *(remark for remark in remarks if remark.startswith("Warning"))])
        return self

    def adapt(self, X: Any, y: Any, epochs: int = 30, sample_weight: Any = None) -> Self:
        """Add new sites from their own rows, or under auto give known ones further rows. No other site changes.

        `epochs` is for a numeric `epsilon`, with which new sites take gradient steps.
        """
        check_is_fitted(self)
        require(self._about["has_domain"], "This estimator has no sites to add to. Fit one with `domain`.")
        require(epochs >= 1, f"`epochs` is {epochs}. Give 1 or more.")
        frame, named = frames.as_frame(X, self.domain)
        frame, y, _ = frames.take_target(frame, y)
        frame = self._as_in_training(frame, named)
        options, spec = dict(self._checkpoint["datamodule_hyper_parameters"]), self.module_.spec
        options |= {name: None for name in ("split", "group", "time", "hold_out") if name in options} | {"ignore": ()}
        needed = {name_key(spec["domain_column"]), *(column["name"] for column in spec["columns"])}
        needed |= set(map(name_key, spec.get("text", ())))
        if sample_weight is not None or name_key(options.get("weight") or "") not in map(name_key, frame):
            options["weight"] = None
        needed.add(name_key(options["weight"] or ""))
        frame = frame[[heading for heading in frame if name_key(heading) in needed]]
        weighted = frames.with_weights(frame, sample_weight, options)
        options["root"] = weighted.assign(**{options["target"]: self._as_cells(y)})
        with isolated():
            # Gradient steps go to a copy, so that an error leaves this estimator as it was.
            solves = self.module_.method.has_site_layer
            module = self.module_ if solves else module_of(self._checkpoint, **self._unstored)
            names = set(frame[frames.heading_of(spec["domain_column"], list(frame), "domain")].astype(str))
            if (sites := update_sites(module, data := TableDataModule(**options), names)) is None:
                module.adapt(data, epochs)
            checkpoint = with_weights_of(module, self._checkpoint)
            checkpoint[KEY][ESTIMATOR] = self._about | {"notes": [*self.notes_, *_notes_on(data)]}
        self._take(checkpoint, self._unstored, module if solves else None)
        if sites is None:
            self._measure(frame, data)
        else:  # without reading the rows again
            self._keep_differences((own["inputs"], sites.cpu()[own["domains"]]) for own in data.constraint_dataloader())
        _warn(data.notes())
        return self

    def _measure(self, frame: pd.DataFrame, data: TableDataModule) -> None:
        """Keep how the sites of these rows differ from the centre."""
        options = {}
        if isinstance(backbone := self.module_.backbone, TextBackbone):  # training has just cached these texts
            embedder = Embedder(backbone.embed, backbone.width, backbone.identity())
            options["embeddings"] = functools.partial(cached_embeddings, embedder=embedder, cache=data.cache_dir)
        if self.module_.has_centre:
            self._keep_differences(self._chunks(frame, **options)[0])

    def _keep_differences(self, chunks: Iterable[tuple[Any, Tensor]]) -> None:
        found, earlier = differences.measure(self.module_, chunks), self._about["differences"]
        for name in found.keys() & earlier.keys():
            found[name][0] += earlier[name][0]  # its rows
        self._about["differences"] = earlier | found

    # The fitted state

    def _take(self, checkpoint: dict[str, Any], unstored: dict[str, Any], module: Any = None) -> None:
        """Become the estimator that a checkpoint holds. `unstored` has the module's options that it could not."""
        if module is None:
            with isolated():
                module = module_of(checkpoint, **unstored)
        self.module_ = module
        self._checkpoint, self._unstored = checkpoint, unstored
        self.domains_, self.notes_ = np.array(self.module_.spec.domains, dtype=object), self._about["notes"]
        self.__dict__.pop("feature_names_in_", None)
        if (headings := self._about["headings"]) is not None:
            self.n_features_in_ = len(headings)
            if self._about["named"]:
                self.feature_names_in_ = np.array(headings, dtype=object)

    @property
    def _about(self) -> dict[str, Any]:
        return self._checkpoint[KEY][ESTIMATOR]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "module_"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_checkpoint" in state:
            self._take(self._checkpoint, self._unstored)

    def save(self, path: str | Path) -> None:
        """Write an ordinary checkpoint, for `cross_learning.load` and for the command. It holds no path."""
        check_is_fitted(self)
        write_checkpoint(without_paths(self._checkpoint), Path(path).expanduser())
        if lost := self._about.get("unstored"):
            _warn([f"The file lacks {some(lost)}, since only plain values and import paths are stored. Pass it again."])

    @classmethod
    def load(cls, path: str | Path, **options: Any) -> Self:
        """Open a saved estimator, or the command's checkpoint of a table. `options` replace the module's."""
        checkpoint = read_checkpoint(Path(path).expanduser())
        entry = checkpoint[KEY]
        spec = entry.get("spec", {})
        require(
            "columns" in spec and not spec.get("labels"),
            f"{path} does not predict one column of a table. Open it with cross_learning.load.",
        )
        task, name = ("classification", "Classifier") if spec["classes"] else ("regression", "Regressor")
        require(task == cls._task, f"{path} holds a model for {task}. Open it with CrossLearning{name}.load.")
        if ESTIMATOR not in entry:
            with isolated():
                entry[ESTIMATOR] = {"params": parameters.params_of(checkpoint), "notes": [], "differences": {}}
            entry[ESTIMATOR] |= {"labels": None, "headings": None, "named": True, "has_domain": True}
        estimator = cls(**entry[ESTIMATOR]["params"])
        if options:
            estimator.model_options = {**(estimator.model_options or {}), **options}
        estimator._take(checkpoint, options)
        return estimator

    # Predicting

    def _as_in_training(self, frame: pd.DataFrame, named: bool) -> pd.DataFrame:
        """The frame under the training table's headings. Named columns may come in any order, and among others."""
        headings, domain = self._about["headings"], self.module_.spec.domain_column
        if not (named and self._about["named"]):
            require(headings is not None, "This model was trained on a file. Give a DataFrame with its columns.")
            require(
                frame.shape[1] == len(headings),
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting {len(headings)} features as "
                "input. Give the columns that fit had.",
            )
            frame = frame.set_axis(headings, axis=1)
        if not self._about["has_domain"]:
            return frame.assign(**{domain: frames.ONLY_DOMAIN})
        require(name_key(domain) in map(name_key, frame.columns), f"X lacks {domain!r}, the `domain` column. Add it.")
        return frame

    def _table(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        return self._as_in_training(*frames.as_frame(X, self.domain))

    def _chunks(self, frame: pd.DataFrame, **options: Any) -> tuple[list[tuple[Any, Tensor]], list[str], list[str]]:
        """The networks' inputs with each row's domain or -1, the rows' unknown sites, and the reader's notes."""
        places, chunks, unknown = Places(self.module_.spec), [], []
        with collecting_notes() as notes:
            for _, names, inputs in read_inputs(frame, self.module_.spec, options):
                chunks.append((inputs, torch.tensor([places[name] for name in names or ()])))
                unknown += [name for name in names or () if places[name] < 0]
        return chunks, unknown, [note.args[0] if note.msg == "%s" else note.getMessage() for note in notes]  # type: ignore[index, misc]

    def _columns(self, X: Any, quantiles: Mapping[str, float] = ENDS) -> dict[str, np.ndarray]:
        """The columns that the command's `predict` would write."""
        chunks, unknown, notes = self._chunks(self._table(X), warn=True)
        if unknown:
            rows = f"{len(unknown):,} rows of X are of the unknown sites {some(list(dict.fromkeys(unknown)), 5)}"
            remedy = f"Give one of {some(self.module_.spec.domains)}"
            require(
                self.module_.has_centre,
                f"{rows}, and there is no central network. {remedy}, or fit a finite `epsilon`.",
            )
            notes.append(f"{rows}, which the central network serves. {remedy}, or add them with adapt.")
        _warn(notes)
        parts = list(itertools.starmap(Predictor(self.module_, quantiles), chunks))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    # How the sites differ

    def differences(self, X: Any = None) -> pd.DataFrame:
        """How each site's predictions differ from the central network's on its own rows, the largest first.

        The unit is the target's, or the probability of `class`: the second of two, or else the one that shifts most.

        Args:
            X: The rows to compare on. By default those given to `fit` and `adapt`.

        Returns:
            A row for each site, with `rows`; `shift`, the mean difference; under auto `shift_lower` and
            `shift_upper`, the ends of its 90% interval; `spread`, the difference's standard deviation;
            `distance`, its root mean square; `feature`, the input that the difference follows most closely; and
            `slope`, how much it grows with a standard deviation of that input, or with that category.
        """
        check_is_fitted(self)
        require(
            self.module_.has_centre, "This model has no central network to differ from. Fit with a finite `epsilon`."
        )
        found = self._about["differences"]
        if X is not None:
            found = differences.measure(self.module_, self._chunks(self._table(X))[0])
        require(found or X is not None, "The command's checkpoints hold no differences. Give rows as `X`.")
        require(found, "`X` has no row of a known site. Give some.")
        return differences.as_frame(found, self.module_.spec.domain_column, getattr(self, "_labels", None))

    def plot_differences(self, X: Any = None) -> "Figure":
        """Draw `differences`: the sites that differ most by name, and with many sites all of them by their size."""
        frame = self.differences(X)
        from cross_learning.estimators.plot import plot  # matplotlib is slow to import

        return plot(frame, self._checkpoint["datamodule_hyper_parameters"]["target"])
