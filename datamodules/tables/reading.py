"""From a table's cells to samples, given the roles of its columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import Aside, DataError, progress_bar, some
from datamodules.names import name_key
from datamodules.samples import Samples, fingerprints
from datamodules.split import linked
from datamodules.tables import targets
from datamodules.tables.columns import Features, completed
from datamodules.tables.copies import copied_rows, equal_texts
from datamodules.tables.dates import read_dates
from datamodules.tables.features import Feature, guess_feature, holds_dates, holds_numbers, read_feature, why_no_feature
from datamodules.tables.fingerprints import names_field, numbers_field, row_fingerprints
from datamodules.tables.rules import Rules
from datamodules.tables.spellings import leave_out_missing, read_names
from datamodules.tables.table import Table
from datamodules.tables.texts import Texts, read_texts


@dataclass(frozen=True)
class Roles:
    """What the user has said about the columns. TableDataModule describes each."""

    domain: str
    target: str | list[str]
    task: str | None
    group: str | None
    split: str | None
    time: str | None
    ignore: Sequence[str]
    categorical: Sequence[str]
    numeric: Sequence[str]
    text: Sequence[str] = ()
    further_groups: Sequence[str] = ()
    weight: str | None = None
    exposure: str | None = None

    @property
    def essential(self) -> list[str]:
        """The columns that every labelled table has."""
        return [self.domain, *([self.target] if isinstance(self.target, str) else self.target)]

    @property
    def not_features(self) -> list[str]:
        """The columns that are no inputs."""
        return [*self.essential, *filter(None, (self.group, self.split, self.weight)), *self.ignore]

    @property
    def named(self) -> list[str]:
        """Every column that an option names."""
        return [*self.not_features, *self.of_features, *self.categorical, *self.numeric, *self.text]

    @property
    def of_features(self) -> dict[str, str]:
        """The features that are more than that, and their roles."""
        others = {name: role for role, name in (("time", self.time), ("exposure", self.exposure)) if name}
        return others | dict.fromkeys(self.further_groups, "group")


class Parsed(NamedTuple):
    """A table's features, and how they were read."""

    features: Features
    left_out: list[str]  # the columns that were found to be no features
    decimal: str | None
    rules: Rules
    places: Table  # without its cells; it names each row's line
    texts: Texts


def read_samples(table: Table, roles: Roles, spec: dict[str, Any] | None) -> Samples:
    """Read a table. A model's `spec` says what kind each column is; without one, the cells do."""
    known = spec["domains"] if spec else ()
    leave_out_missing(table, roles.domain, "name", known)
    table.sites = table.distinct(roles.domain).codes
    found = _read_targets(table, roles, spec)
    sites, table.sites = table.sites, table.files  # a site's own name may be spelt differently from file to file
    domains, table.sites = read_names(table, roles.domain, "name", known), sites
    texts = read_texts(table, spec.get("text", ()) if spec else sorted(roles.text, key=name_key))
    features, left_out = _read_features(table, roles, spec, texts)
    groups, stages, times = (
        _read_groups(table, roles.group),
        _read_stages(table, roles.split),
        _read_times(table, roles.time, features),
    )
    weights = _read_weights(table, roles.weight)
    if table.rules.reader.finds_copies:
        groups = _with_copies(table, groups, domains.codes, features, texts, found.values)
    decimal = table.rules.decimal or table.decimal_mark or table.usual_decimal
    table.forget_cells()
    fields = [
        names_field(f.keys, f.values) if f.kind == "category" else numbers_field(f.values) for f in features.values()
    ]
    fields += [names_field(list(map(str, fingerprints(column.texts))), column.codes) for column in texts.values()]
    keys = row_fingerprints([names_field(domains.keys, domains.codes), found.field, *fields], len(table))
    return Samples(
        domains.shown,
        found.classes,
        domains.codes.astype(np.int64),
        found.values,
        Parsed(features, left_out, decimal, table.rules, table, texts),
        keys,
        keys,
        groups,
        stages,
        [*table.notes, *_notes_on_gaps(features)],
        label_names=None if isinstance(roles.target, str) else roles.target,
        class_keys=found.class_keys,
        times=times,
        weights=weights,
    )


def _read_targets(table: Table, roles: Roles, spec: dict[str, Any] | None) -> targets.Targets:
    if not isinstance(roles.target, str):
        return targets.read_labels(table, roles.target)
    if spec and spec.get("labels"):
        raise DataError(f"The model predicts the labels {some(spec['labels'])}. Give a list of them as target.")
    known = (spec or {}).get("classes") or []
    if spec.get("counted") if spec else roles.task == "counts":
        return targets.read_counts(table, roles.target)
    task = roles.task if spec is None else "classification" if known else "regression"
    if targets.settle_task(table, roles.target, task) == "regression":
        return targets.read_amounts(table, roles.target)
    return targets.read_classes(table, roles.target, known)


def _read_features(
    table: Table, roles: Roles, spec: dict[str, Any] | None, texts: Texts
) -> tuple[dict[str, Feature], list[str]]:
    skipped = set(map(name_key, [*roles.not_features, *texts]))
    names = {name_key(name): name for name in sorted(table.columns, key=name_key) if name_key(name) not in skipped}
    trained = {column["name"]: column for column in completed(spec["columns"])} if spec else {}
    if spec:
        kinds = {key: column["kind"] for key, column in trained.items()}
        earlier = [*spec.get("left_out", ()), name_key(roles.time or "")]
        left_out = [key for key in names if key not in kinds and (key in earlier or why_no_feature(table, names[key]))]
        if differing := sorted((names.keys() - set(left_out)) ^ kinds.keys()):
            raise DataError(
                f"The column {some(differing)} is new or gone, compared with the model's training table. Give a "
                "table with the same features, or list a new column under `ignore`."
            )
    else:
        kinds = dict.fromkeys(map(name_key, roles.numeric), "number")
        kinds |= dict.fromkeys(map(name_key, roles.categorical), "category")
        special = {name_key(name): role for name, role in roles.of_features.items()}
        trained = {key: {"role": role} for key, role in special.items()}
        kinds |= {key: "category" if role == "group" else "number" for key, role in special.items() if role != "time"}
        left_out = []
    features = {}
    for key in progress_bar("Reading columns", " columns", iterable=[key for key in names if key not in left_out]):
        is_time, is_last = key == name_key(roles.time or ""), len(names) + len(texts) <= len(left_out) + 1
        may_go = table.rules.reader.finds_identifiers and not (is_time or is_last)
        if key in kinds:
            features[key] = read_feature(table, names[key], kinds[key], trained.get(key))
        elif may_go and (note := why_no_feature(table, names[key])):
            table.notes.append(note)
            left_out.append(key)
        else:
            features[key] = guess_feature(table, names[key], is_time)
    for key in features.keys() & trained.keys():
        if trained[key].get("role") != "time" or features[key].kind != "category":
            features[key].role = trained[key].get("role")
    if not (features or texts):
        raise DataError(
            f"{table.path} has no column left as a feature. Add one, which may be constant, or shorten `ignore`."
        )
    return features, left_out


def _read_weights(table: Table, name: str | None) -> np.ndarray | None:
    if not name or name not in table:
        return None
    weights = table.numbers(name)
    table.check_rows(name, weights >= 0, "A weight cannot be negative. Correct it, or give 0 to leave the row out.")
    if not weights.any():
        raise DataError(f"{table.path}: all weights in {name!r} are zero. Give some rows a positive one.")
    return weights


def _read_groups(table: Table, name: str | None) -> np.ndarray | None:
    if not name or name not in table:
        return None
    names = read_names(table, name, "name", fold=table.rules.key)  # in doubt, two spellings are one group
    groups = fingerprints(names.keys)[names.codes]
    if "" in names.keys:
        alone = np.flatnonzero(names.codes == names.keys.index(""))
        groups[alone] = alone
        table.notes.append(f"{name!r} is missing in {len(alone):,} rows, each of which is a group of its own.")
    return groups


def _with_copies(
    table: Table, groups: np.ndarray | None, domains: np.ndarray, features: Features, texts: Texts, answers: np.ndarray
) -> np.ndarray | None:
    """The groups, joined by copies of a row and by equal texts."""
    inputs = [*(feature.values for feature in features.values()), *(column.codes for column in texts.values())]
    if not (copies := [*copied_rows(domains, inputs, answers), *equal_texts(list(texts.values()))]):
        return groups
    count = len(table) - len(np.unique(linked(copies)))
    what = "are copies of others" + ", or of their text" * bool(texts)
    table.notes.append(Aside(f"{count:,} rows {what}. A drawn split keeps them together."))
    return linked(copies if groups is None else [groups, *copies])


def _read_stages(table: Table, name: str | None) -> np.ndarray | None:
    if name and name in table and any(table.distinct(name).texts):
        return np.array(table.stages(name))
    if name:
        table.notes.append(f"The column {name!r} is empty or absent, so it states no split.")
    return None


def _read_times(table: Table, name: str | None, features: Features) -> np.ndarray | None:
    if not name:
        return None
    if name not in table:
        table.notes.append(f"The column {name!r} is absent, so the split is not by time.")
        return None
    if (feature := features.get(name_key(name))) and feature.kind != "category":
        times = feature.values
    elif holds_numbers(table, name) and not holds_dates(table, name):
        times = table.numbers(name, allow_missing=True)
    else:
        times = read_dates(table, name)[0]
    if (unknown := np.isnan(times)).all():
        raise DataError(f"{table.path}: {name!r} is missing in every row. Fill it in, or leave `time` out.")
    if unknown.any():
        table.notes.append(f"{name!r} is missing in {unknown.sum():,} rows, which count as the earliest.")
    return np.where(unknown, -np.inf, times)


def _notes_on_gaps(features: Features) -> list[str]:
    counts = {f.heading: int(np.isnan(f.values).sum()) for f in features.values() if f.kind != "category"}
    return [
        Aside(f"{name!r} is missing in {n:,} {'row, which gets' if n == 1 else 'rows, which get'} the training mean.")
        for name, n in counts.items()
        if n
    ]
