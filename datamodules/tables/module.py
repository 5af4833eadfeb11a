"""A table with a domain column, a target column and features."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch

from datamodules.base import SplitDataModule
from datamodules.errors import DataError, at_least, some
from datamodules.names import name_key
from datamodules.rating_headings import look_like_ratings, named_like_ratings
from datamodules.samples import Samples
from datamodules.storage import default_cache_dir
from datamodules.tables import columns
from datamodules.tables.describing import describe_column, notes_on_split, notes_on_wild_cells
from datamodules.tables.embeddings import Embedder, cached_embeddings
from datamodules.tables.frames import as_pandas
from datamodules.tables.header import NoHeader
from datamodules.tables.reading import Parsed, Roles, read_samples
from datamodules.tables.rules import Rules, as_texts
from datamodules.tables.sources import read_table
from datamodules.tables.texts import TextRows, describe_text

_READ_BY = ("columns", "text", "domains", "classes", "labels")  # the entries of a spec that guide the reading


class TableDataModule(SplitDataModule):
    """One sample per row. Scaling and categories are fitted on the training rows alone.

    Args:
        root: A CSV, Parquet or Excel file, or a folder with one per domain. In Python, also any data frame.
        domain: The column that names each row's domain. A list adds further groupings, nested or crossed.
        target: The column to predict, or a list of yes/no columns to predict together as a label set.
        task: By default read off the target, and asked for where whole numbers could mean either. Counts
            are whole numbers from 0 up, whose mean is predicted.
        group: A column whose rows stay on one side of the split when equal, such as a patient's number.
        ignore: Columns that are no features.
        categorical: Columns that hold categories although they look like numbers, dates or identifiers.
        decimal: The decimal mark, for files that leave it ambiguous.
        encoding: The text encoding, if it is not Unicode, such as cp1252.
        split: A column that says train, val or test for each row, in place of a drawn split.
        time: A column of dates or numbers. The latest rows are for testing, and those before them for validation.
        missing: What marks a missing cell, such as -9999. Once given, words such as NA are names unless listed.
        numeric: Columns that hold amounts although they look like codes or an index.
        day_first: Whether 01/02/2024 is in February, for files that leave it ambiguous.
        merge_spellings: Take names that differ only in case or spacing, or as 7 and 7.0 do, for one.
        clip_wild: Replace a feature's value that lies very far from all others by the nearest ordinary one.
        text: Columns of free text, which the model's hf/NAME encoder reads.
        max_tokens: Read only so many tokens of each text. By default as many as the encoder usually does.
        cache_dir: Where a frozen encoder's features of the texts are kept. By default ~/.cache/cross-learning.
        weight: A column that says how much each row counts in training. Only the ratios matter.
        exposure: For counts, a column that their mean is proportional to, such as the time at risk.
    """

    def __init__(
        self,
        root: str | Path | pd.DataFrame | None = None,
        domain: str | list[str] = "domain",
        target: str | list[str] = "target",
        task: Literal["classification", "regression", "counts"] | None = None,
        group: str | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        split: str | None = None,
        time: str | None = None,
        missing: Sequence[str | float] | None = None,
        numeric: Sequence[str] = (),
        day_first: bool | None = None,
        merge_spellings: bool = True,
        clip_wild: bool = True,
        text: str | Sequence[str] = (),
        max_tokens: int | None = None,
        cache_dir: str | Path | None = None,
        weight: str | None = None,
        exposure: str | None = None,
        **kwargs: Any,
    ) -> None:
        root = as_pandas(root)
        frame, root = (root, None) if isinstance(root, pd.DataFrame) else (None, root)  # before the options are stored
        super().__init__(**kwargs)
        if isinstance(self.hparams.get("root"), pd.DataFrame):  # a subclass's own argument
            self.hparams["root"] = self._hparams_initial["root"] = None  # type: ignore[attr-defined]
        self.root = self._absolute("root", root) if frame is None else frame
        if not (groupings := as_texts(domain) if isinstance(domain, list | tuple) else [str(domain)]):
            raise DataError("`domain` is an empty list. Name a column.")
        self._roles = Roles(
            groupings[0],
            as_texts(target) if isinstance(target, list | tuple) else str(target),
            task,
            group=_as_text(group),
            split=_as_text(split),
            time=_as_text(time),
            ignore=as_texts(ignore),
            categorical=as_texts(categorical),
            numeric=as_texts(numeric),
            text=list({name_key(name): name for name in as_texts(text)}.values()),
            further_groups=groupings[1:],
            weight=_as_text(weight),
            exposure=_as_text(exposure),
        )
        at_least({"max_tokens": max_tokens}, max_tokens=8)
        self.cache_dir = self._absolute("cache_dir", cache_dir) or default_cache_dir()
        _check(self._roles)
        markers = None if missing is None else tuple(as_texts(missing))
        self._rules = Rules(self._reader, markers, merge_spellings, decimal, day_first)
        self._text_encoding, self._clip_wild = encoding, clip_wild
        self._read_for_model: tuple[tuple, Samples] | None = None
        self._encoded: tuple[Parsed, columns.Encoding, np.ndarray] | None = None
        self._embedded: tuple[Parsed, str, list[np.ndarray]] | None = None

    def _read(self, spec: dict[str, Any] | None = None) -> Samples:
        if self.root is None:
            raise DataError("No table was named. Set `root` to its file, or in Python to a DataFrame.")
        roles = self._roles
        try:
            required = roles.essential if spec else roles.named
            table = read_table(self.root, required, self._text_encoding, roles.domain, self._reader)
        except NoHeader as error:
            if (roles.domain in error.absent and look_like_ratings(error.nearest)) or named_like_ratings(self.root):
                raise DataError(
                    f"{error} If these are ratings of items to rank, add --config movielens or use RatingsDataModule."
                ) from error
            raise
        table.rules = self._rules.for_model(spec) if spec else self._rules
        table.usual_decimal = spec.get("decimal") if spec else None
        return read_samples(table, roles, spec)

    def _read_for(self, spec: dict[str, Any]) -> Samples:
        if "columns" not in spec:
            raise DataError("The model was not trained on a table. Give it data of the kind that it was trained on.")
        rules = self._rules.for_model(spec)
        if rules.stored() != self._rules.stored():  # the model's split was drawn from rows as its rules read them
            self._rules = rules
            self.hparams.update(merge_spellings=rules.merge_spellings, missing=rules.stored()["missing"])
            self._forget("spec", "_source", "_split", "_samples", "_stages", "_order")
        asked = (*map(spec.get, _READ_BY), rules)
        is_first = self._model_spec is None and not self._read_for_model and self._only_stage != "train"
        with contextlib.suppress(DataError):  # a few rows may be readable only with the model's help
            if is_first and asked[:-1] == (*map(self.spec.get, _READ_BY),):
                self._read_for_model = (asked, self._source)
        if self._read_for_model and self._read_for_model[0] == asked:
            return self._read_for_model[1]
        samples, own = self._read(spec), self.__dict__.get("_source")
        if own is None or not np.array_equal(own.inputs.places.lines, samples.inputs.places.lines):
            self._source = samples
            self._forget("_split")
        self._read_for_model = (asked, samples)
        return samples

    @property
    def _inputs(self) -> np.ndarray | TextRows:
        parsed, encoding = self._samples.inputs, self.spec["columns"]
        if self._encoded is None or self._encoded[0] is not parsed or self._encoded[1] != encoding:
            self._encoded = (parsed, encoding, columns.encode(parsed.features, encoding, len(parsed.places)))
        if not parsed.texts:
            return self._encoded[2]
        embeddings = self._embedded[2] if self._embedded and self._embedded[0] is parsed else None
        return TextRows(self._encoded[2], parsed.texts, embeddings)

    def use_embedder(self, embedder: tuple | None) -> None:
        """Serve an `Embedder`'s features in place of the texts, computed once for each text and kept in the cache."""
        parsed = self._samples.inputs
        if embedder is None:
            self._embedded = None
            return
        embedder = Embedder(*embedder)
        if not (self._embedded and self._embedded[0] is parsed and self._embedded[1] == embedder.identity):
            self._embedded = (parsed, embedder.identity, cached_embeddings(parsed.texts, embedder, self.cache_dir))

    def training_embeddings(self) -> torch.Tensor:
        """After `use_embedder`, the training rows' features, or an even share of them: (rows, columns, width)."""
        rows = self._members("train")[0]
        return cast(TextRows, self._inputs).text_of(rows[:: 1 + len(rows) // 50_000])["embeddings"]

    def _describe_inputs(self) -> dict[str, Any]:
        parsed, rows, model = self._samples.inputs, self._members("train")[0], self._model_spec or {}
        encoding = model.get("columns") or columns.fit_encoding(parsed.features, rows, parsed.rules, self._clip_wild)
        inputs = [scaling for column in encoding for scaling in columns.inputs_of(column)]
        text = {"text": model.get("text") or list(parsed.texts), "max_tokens": self.hparams["max_tokens"]}
        more = text if parsed.texts else {}
        if model.get("counted") if model else self._roles.task == "counts":
            more["counted"] = True
        if (weights := self._samples.weights) is not None:
            more["weight_mean"] = model.get("weight_mean") or float(weights[rows].mean()) or 1.0
        return more | {
            "input_shape": [len(inputs)],
            "input_kind": "table",
            "input_mean": [scaling["mean"] for scaling in inputs],
            "input_std": [scaling["std"] for scaling in inputs],
            "input_levels": model.get("input_levels") or columns.levels(parsed.features, encoding, rows),
            "columns": encoding,
            "domain_column": self._roles.domain,
            "decimal": parsed.decimal,
            "reading": parsed.rules.stored(),
            "left_out": parsed.left_out,
        }

    def notes(self) -> list[str]:
        parsed, drawn = self._samples.inputs, not (self._only_stage or self.hparams["train_per_class"])
        held_out = 1 - (1 - self.hparams["test_fraction"]) * (1 - self.hparams["val_fraction"])
        return [
            *notes_on_wild_cells(parsed.places, parsed.features, self.spec["columns"]),
            *super().notes(),
            *(notes_on_split(self._source, self._split, held_out) if drawn else ()),
        ]

    def summary(self) -> dict[str, Any]:
        """Also each feature's kind and range, under "columns"."""
        parsed = self._samples.inputs
        texts = [describe_text(heading, column) for heading, column in parsed.texts.items()]
        return super().summary() | {"columns": [*map(describe_column, parsed.features.values()), *texts]}


def _as_text(name: object) -> str | None:
    return None if name is None else str(name)


def _check(roles: Roles) -> None:
    domain, *targets = map(name_key, roles.essential)
    if roles.task not in (None, "classification", "regression", "counts"):
        raise DataError(f"`task` is {roles.task!r}. Give classification, regression or counts.")
    if roles.exposure and roles.task != "counts":
        raise DataError("An `exposure` goes with counts. Set `task` (an estimator's `family`) to counts.")
    further = [*roles.further_groups, *filter(None, (roles.weight, roles.exposure))]
    taken = [*roles.essential, *filter(None, (roles.split, roles.time)), *roles.ignore, *roles.text, *further]
    if both := [name for name in further if list(map(name_key, taken)).count(name_key(name)) > 1]:
        raise DataError(f"{both[0]!r} is a grouping, the weight or the exposure, and is named twice. Give it one role.")
    if not targets or len(set(targets)) < len(targets):
        raise DataError(f"target is {roles.target!r}. Name a column, or a list of distinct columns.")
    if not isinstance(roles.target, str) and roles.task in ("regression", "counts"):
        raise DataError(f"target is a list, which means a label set, and task is {roles.task}. Name one column.")
    if domain in targets:
        raise DataError(f"domain and target are both {roles.domain!r}. Name two columns.")
    for option, name in (("split", roles.split), ("time", roles.time)):
        if name and name_key(name) in (domain, *targets):
            raise DataError(f"`{option}` is {name!r}, which is the domain or a target. Name a column of its own.")
    others = (*roles.essential, roles.split, roles.time, *roles.ignore, *roles.categorical, *roles.numeric)
    if both := [name for name in roles.text if name_key(name) in map(name_key, filter(None, others))]:
        raise DataError(f"{some(both)} is under `text`, and another option names it too. Take it out of one.")
    if both := [name for name in roles.numeric if name_key(name) in map(name_key, roles.categorical)]:
        raise DataError(f"{some(both)} is under both `numeric` and `categorical`. Take it out of one.")
