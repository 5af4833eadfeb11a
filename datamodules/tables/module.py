"""A CSV file with a domain column, a target column and features."""

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from datamodules.base import SplitDataModule
from datamodules.errors import DataError
from datamodules.names import MISSING, index_names, name_key
from datamodules.samples import Samples, fingerprints
from datamodules.tables import columns
from datamodules.tables.delimited import Table, read_table

_MOST_NUMBERED_CLASSES = 20


class TableDataModule(SplitDataModule):
    """One sample per row. Scaling and categories are fitted on the training rows alone.

    Args:
        root: The CSV file.
        domain: The column that names each row's domain.
        target: The column to predict.
        task: By default read off the target, and asked for where whole numbers could mean either.
        group: A column whose rows stay on one side of the split when equal, such as a patient's number.
        ignore: Columns that are no features.
        categorical: Columns that hold categories although they look like numbers, dates or identifiers.
        decimal: The decimal mark, for files that leave it ambiguous.
        encoding: The text encoding, if it is neither Unicode nor Windows-1252.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        domain: str = "domain",
        target: str = "target",
        task: Literal["classification", "regression"] | None = None,
        group: str | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if task not in (None, "classification", "regression"):
            raise DataError(f"task is {task!r}. Give classification or regression.")
        if name_key(domain) == name_key(target):
            raise DataError(f"domain and target are both {target!r}. Name two columns.")
        self.root = self._absolute("root", root)
        self._domain, self._target, self._task, self._group = domain, target, task, group
        self._ignore, self._categorical, self._decimal, self._text_encoding = ignore, categorical, decimal, encoding
        self._values: columns.Values = {}

    def _read(self) -> Samples:
        if self.root is None:
            raise DataError("No table was named. Set root to the CSV file.")
        special = [self._domain, self._target, *([self._group] if self._group else []), *self._ignore]
        table = read_table(self.root, [*special, *self._categorical], self._text_encoding)
        for name in sorted(table.columns, key=name_key):
            if name_key(name) in map(name_key, special):
                continue
            if name_key(name) in map(name_key, self._categorical):
                self._values[name_key(name)] = columns.read_values(table, name, False, None)
            else:
                self._values[name_key(name)] = columns.read_feature(table, name, self._decimal)
        if not self._values:
            raise DataError(f"{self.root} has no column left as a feature. Add one, or shorten ignore.")
        self._decimal_found = self._decimal or table.decimal_mark
        domain_names, domains = index_names(table.text(self._domain))
        class_names, targets = self._targets(table)
        labels = [name_key(class_names[label]) for label in targets] if class_names else targets[:, 0].tolist()
        cells = (values.tolist() for values in self._values.values())
        seen: Counter[str] = Counter()
        names = []
        for row in map(repr, zip(map(name_key, table.text(self._domain)), labels, *cells, strict=True)):
            seen[row] += 1  # equal rows can be different people, so each keeps an identity of its own
            names.append(f"{row} {seen[row]}")
        keys, groups = fingerprints(names), None
        if self._group:
            groups = fingerprints(map(name_key, table.text(self._group)))
        problems = [
            f"{name!r} is missing in {count} rows, which get the training mean."
            for name, values in self._values.items()
            if values.dtype.kind == "f" and (count := np.isnan(values).sum())
        ]
        problems += [
            f"{name!r} numbers the rows, and is used as a feature. If it is an identifier, list it under ignore."
            for name, values in self._values.items()
            if values.dtype.kind == "f" and len(values) > 10 and (np.diff(np.sort(values)) == 1).all()
        ]
        return Samples(domain_names, class_names, domains, targets, None, keys, keys, groups, problems=problems)

    def _targets(self, table: Table) -> tuple[list[str] | None, np.ndarray]:
        cells = table.text(self._target)
        for row, cell in enumerate(cells):
            if cell.casefold() in MISSING - {"none", "-"}:
                raise table.error(row, f"the target is {cell!r}, which means missing. Remove the row.")
        if self._task != "regression" and not columns.holds_numbers(table, self._target):
            return index_names(cells)
        try:
            values = table.numbers(self._target, self._decimal)
        except DataError:
            if self._task == "classification":
                return index_names(cells)
            raise
        distinct, whole = len(np.unique(values)), bool((values == np.round(values)).all())
        if self._task is None and whole and 2 < distinct <= _MOST_NUMBERED_CLASSES:
            raise DataError(
                f"{table.path}: {self._target!r} holds {distinct} different whole numbers, which may be classes or "
                "amounts. Set task to classification or regression."
            )
        if self._task == "classification" or (self._task is None and distinct <= 2):
            return index_names([f"{value:.15g}" for value in values])
        return None, values.astype(np.float32)[:, None]

    @functools.cached_property
    def _encoding(self) -> columns.Encoding:
        return columns.fit_encoding(self._values, np.concatenate(self._members("train")))

    @functools.cached_property
    def _inputs(self) -> np.ndarray:
        encoding = self._encoding  # reads the table, if nothing has yet
        return columns.encode(self._values, encoding)

    def _describe_inputs(self) -> dict[str, Any]:
        return super()._describe_inputs() | {
            "input_kind": "table",
            "input_mean": columns.scaling(self._encoding, "mean", 0.0),
            "input_std": columns.scaling(self._encoding, "std", 1.0),
            "columns": self._encoding,
            "domain_column": self._domain,
            "decimal": self._decimal_found,
        }

    def adopt(self, spec: dict[str, Any]) -> None:
        """Encode the rows as the table was encoded on which a model was trained."""
        own, other = self.spec["columns"], spec.get("columns", [])
        if own == other:
            return
        kinds = [[(column["name"], "mean" in column) for column in encoding] for encoding in (own, other)]
        if differing := set(kinds[0]) ^ set(kinds[1]):
            raise DataError(
                f"The column {min(differing)[0]!r} is new, gone or of another kind than in the model's training "
                "table. Give a table with the same features."
            )
        self._encoding, self._inputs = other, columns.encode(self._values, other)
        self.spec.update(self._describe_inputs())
