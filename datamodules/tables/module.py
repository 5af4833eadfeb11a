"""A CSV file with a domain column, a target column and features."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from datamodules.base import SplitDataModule
from datamodules.errors import DataError, some
from datamodules.names import index_names, name_key
from datamodules.samples import STAGE_NAMES, Samples, fingerprints, target_kind
from datamodules.tables import columns
from datamodules.tables.delimited import Table, read_table
from datamodules.tables.targets import read_label, read_target


class _Features(NamedTuple):
    """A table's parsed feature columns, and the decimal mark that it was found to use."""

    values: columns.Values
    decimal: str | None


class TableDataModule(SplitDataModule):
    """One sample per row. Scaling and categories are fitted on the training rows alone.

    Args:
        root: The CSV file.
        domain: The column that names each row's domain.
        target: The column to predict, or a list of yes/no columns to predict together as a label set.
        task: By default read off the target, and asked for where whole numbers could mean either.
        group: A column whose rows stay on one side of the split when equal, such as a patient's number.
        ignore: Columns that are no features.
        categorical: Columns that hold categories although they look like numbers, dates or identifiers.
        decimal: The decimal mark, for files that leave it ambiguous.
        encoding: The text encoding, if it is neither Unicode nor Windows-1252.
        split: A column that says train, val or test for each row, in place of a drawn split.
    """

    def __init__(
        self,
        root: str | Path | pd.DataFrame | None = None,
        domain: str = "domain",
        target: str | list[str] = "target",
        task: Literal["classification", "regression"] | None = None,
        group: str | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        split: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if task not in (None, "classification", "regression"):
            raise DataError(f"task is {task!r}. Give classification or regression.")
        self._target = [target] if isinstance(target, str) else [str(name) for name in target]
        self._labels = None if isinstance(target, str) else self._target
        if not self._target or len(set(map(name_key, self._target))) < len(self._target):
            raise DataError(f"target is {target!r}. Name a column, or a list of distinct columns.")
        if self._labels and task == "regression":
            raise DataError("target is a list, which means a label set, and task is regression. Name one column.")
        if name_key(domain) in map(name_key, self._target):
            raise DataError(f"domain and target are both {domain!r}. Name two columns.")
        if split and name_key(split) in map(name_key, [domain, *self._target]):
            raise DataError(f"split is {split!r}, which is the domain or a target. Name a column of its own.")
        self.root: Path | pd.DataFrame | None
        if isinstance(root, pd.DataFrame):
            self.root, self.hparams["root"] = root, None
            self._hparams_initial["root"] = None
            categorical = [*categorical, *map(str, root.select_dtypes(exclude="number").columns)]
        else:
            self.root = self._absolute("root", root)
        self._domain, self._task, self._group, self._split = domain, task, group, split
        self._ignore, self._categorical, self._decimal, self._text_encoding = ignore, categorical, decimal, encoding
        self._read_for_model: Samples | None = None
        self._encoded: tuple[_Features, columns.Encoding, np.ndarray] | None = None

    def _read(self, spec: dict[str, Any] | None = None) -> Samples:
        """Read the table. A model's `spec` says what kind each column is; without one, the cells do."""
        if self.root is None:
            raise DataError("No table was named. Set `root` to the CSV file.")
        needed, others = [self._domain, *self._target], [*filter(None, (self._group, self._split)), *self._ignore]
        table = read_table(self.root, needed if spec else needed + others + [*self._categorical], self._text_encoding)
        table.usual_decimal = spec.get("decimal") if spec else None
        values = self._read_features(table, set(map(name_key, needed + others)), spec)
        domain_cells = table.text(self._domain)
        domain_names, domains = index_names(domain_cells)
        classes, targets, answers = self._read_targets(table, spec)
        rows = zip(map(name_key, domain_cells), answers, *(cells.tolist() for cells in values.values()), strict=True)
        keys = fingerprints(_numbered_copies(map(repr, rows)))
        features = _Features(values, self._decimal or table.decimal_mark or table.usual_decimal)
        samples = Samples(domain_names, classes, domains, targets, features, keys, keys, label_names=self._labels)
        samples.problems = list(_notes(values))
        if self._group and self._group in table:
            samples.groups = fingerprints(map(name_key, table.text(self._group)))
        if self._split and self._split in table and any(table.text(self._split, allow_empty=True)):
            samples.stages = np.array(table.stages(self._split))
        elif self._split:
            samples.problems.append(f"The column {self._split!r} is empty or absent, so it states no split.")
        return samples

    def _read_features(self, table: Table, skipped: set[str], spec: dict[str, Any] | None) -> columns.Values:
        names = {name_key(name): name for name in sorted(table.columns, key=name_key) if name_key(name) not in skipped}
        if spec is None:
            numeric = dict.fromkeys(map(name_key, self._categorical), False)
        else:
            numeric = _numeric(spec)
            if differing := sorted(names.keys() ^ numeric.keys()):
                raise DataError(
                    f"The column {some(differing)} is new or gone, compared with the model's training table. Give a "
                    "table with the same features, or list a new column under ignore."
                )
        if not names:
            raise DataError(f"{self.root} has no column left as a feature. Add one, or shorten ignore.")
        return {
            key: columns.read_values(table, name, numeric[key], self._decimal)
            if key in numeric
            else columns.read_feature(table, name, self._decimal)
            for key, name in names.items()
        }

    def _read_targets(self, table: Table, spec: dict[str, Any] | None) -> tuple[list[str] | None, np.ndarray, list]:
        """The classes, the targets, and each row's target as it goes into the row's fingerprint."""
        if self._labels:
            targets = np.column_stack([read_label(table, name) for name in self._labels])
            return None, targets, targets[:, np.argsort([name_key(name) for name in self._labels])].tolist()
        known = (spec or {}).get("classes") or []
        task = self._task if spec is None else "classification" if known else "regression"
        if spec and spec.get("labels"):
            raise DataError(f"The model predicts the labels {some(spec['labels'])}. Give a list of them as target.")
        classes, targets = read_target(table, self._target[0], task, self._decimal, known)
        return classes, targets, [name_key(classes[i]) for i in targets.tolist()] if classes else targets[:, 0].tolist()

    def _read_for(self, spec: dict[str, Any]) -> Samples:
        if "columns" not in spec:
            raise DataError("The model was not trained on a table. Give it data of the kind that it was trained on.")
        with contextlib.suppress(DataError):  # a few rows may be readable only with the model's help
            for samples in (self._read_for_model, self._source):
                if samples is not None and _was_read_as(samples, spec):
                    return samples
        self._read_for_model = self._read(spec)
        self.__dict__.setdefault("_source", self._read_for_model)
        return self._read_for_model

    @property
    def _inputs(self) -> np.ndarray:
        features, encoding = self._samples.inputs, self.spec["columns"]
        if self._encoded is None or self._encoded[0] is not features or self._encoded[1] != encoding:
            self._encoded = (features, encoding, columns.encode(features.values, encoding))
        return self._encoded[2]

    def _describe_inputs(self) -> dict[str, Any]:
        (values, decimal), rows, model = self._samples.inputs, self._members("train")[0], self._model_spec or {}
        encoding = model.get("columns") or columns.fit_encoding(values, rows)
        means = columns.scaling(encoding, "mean", 0.0)
        return {
            "input_shape": [len(means)],
            "input_kind": "table",
            "input_mean": means,
            "input_std": columns.scaling(encoding, "std", 1.0),
            "input_levels": model.get("input_levels") or columns.levels(values, encoding, rows),
            "columns": encoding,
            "domain_column": self._domain,
            "decimal": decimal,
        }


def _numeric(spec: dict[str, Any]) -> dict[str, bool]:
    """Whether each of a model's columns holds numbers."""
    return {column["name"]: "mean" in column for column in spec["columns"]}


def _was_read_as(samples: Samples, spec: dict[str, Any]) -> bool:
    """Whether reading the table again for this model would change nothing."""
    values, decimal = samples.inputs
    return (
        {name: cells.dtype.kind == "f" for name, cells in values.items()} == _numeric(spec)
        and samples.kind == target_kind(spec)
        and set(map(name_key, samples.class_names or [])) <= set(map(name_key, spec.get("classes") or []))
        and (decimal is not None or spec.get("decimal") != ",")
    )


def _numbered_copies(rows: Iterator[str]) -> Iterator[str]:
    """Equal rows can be different people, so each keeps an identity of its own."""
    seen: Counter[str] = Counter()
    for row in rows:
        seen[row] += 1
        yield f"{row} {seen[row]}"


def _notes(values: columns.Values) -> Iterator[str]:
    numbers = {name: cells for name, cells in values.items() if cells.dtype.kind == "f"}
    for name, cells in numbers.items():
        if count := np.isnan(cells).sum():
            yield f"{name!r} is missing in {count} rows, which get the training mean."
    for name, cells in values.items():
        if name in numbers and len(cells) > 10 and (np.diff(np.sort(cells)) == 1).all():
            yield f"{name!r} numbers the rows, and is used as a feature. If it is an identifier, list it under ignore."
        if name not in numbers and len(set(cells)) > 1 and set(cells) <= STAGE_NAMES.keys():
            yield f"{name!r} holds words such as train and test, and is used as a feature. To split by it, set split."
