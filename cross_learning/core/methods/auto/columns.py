"""What the centre and the site layer each take of a row's inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cross_learning.core.sites.fitting import Structure
from cross_learning.core.sites.layer import Fitted
from cross_learning.core.spec import DataSpec

_FEW_LEVELS, _FEW_LEVELS_IF_LINEAR = 40, 400
_CALIBRATION_ROWS, _LANDMARKS, _CURVES, _COMPONENTS = 20_000, 128, 24, 32
_MOST_SHARED, _MOST_OWN, _MOST_SITE_SUMS = 400, 200, 3e6


class Parts(NamedTuple):
    """Of some rows."""

    numbers: Tensor
    dense: Tensor
    """The numbers, and then a flag for each level of the categories that have few."""
    codes: Tensor
    """Each category's level, counted from 1, or 0 for an unknown one."""
    groups: Tensor
    """The codes that get random effects in place of flags. A linear centre keeps more flags, as those are exact."""
    onward: Tensor
    """(rows, 1): how far the layer's slopes follow a time beyond the latest one, at which `numbers` holds it."""


class Columns(nn.Module):
    """Tells numbers from categories. A table's inputs come last, after any embeddings of its text."""

    numeric: Tensor
    coded: Tensor
    owners: Tensor
    values: Tensor
    flag_owners: Tensor
    flag_values: Tensor
    many: Tensor

    def __init__(self, spec: DataSpec, width: int, linear: bool) -> None:
        super().__init__()
        self.first = place = width - spec.input_shape[0] if "columns" in spec else width
        numeric, coded, flags, many = list(range(place)), [], [], []
        self.levels: list[int] = []
        self.roles: dict[str, tuple[int, float, float]] = {}
        """For the time and the exposure: its input, and the mean and the deviation that it was standardised by."""
        self.groupings: list[bool] = []
        for column in spec.get("columns", ()):
            if "categories" not in column:
                parts = column.get("parts", [column])
                if role := column.get("role"):
                    self.roles[role] = (place, parts[0]["mean"], parts[0]["std"])
                numeric += range(place, place := place + len(parts))
                continue
            owner, levels, is_group = len(self.levels), len(column["categories"]), column.get("role") == "group"
            coded += [(place + i, owner, i + 1) for i in range(1 if is_group else levels)]
            if levels > (_FEW_LEVELS_IF_LINEAR if linear else 0 if is_group else _FEW_LEVELS):
                many.append(owner)
            else:
                flags += [(owner, level + 1) for level in range(levels)]
            self.levels.append(levels)
            self.groupings.append(is_group)
            place += 1 if is_group else levels
        known = [0] * self.first + spec.get("input_levels", []) if "columns" in spec else [math.inf] * width
        self.dense_levels = [known[i] for i in numeric] + [2] * len(flags)
        self.group_levels = [self.levels[owner] for owner in many]
        self.time = numeric.index(self.roles["time"][0]) if "time" in self.roles else None
        lists = {"numeric": numeric, "many": many}
        lists |= {name: [entry[i] for entry in coded] for i, name in enumerate(("coded", "owners", "values"))}
        lists |= {name: [entry[i] for entry in flags] for i, name in enumerate(("flag_owners", "flag_values"))}
        for name, entries in lists.items():
            self.register_buffer(name, torch.tensor(entries, dtype=torch.int64), persistent=False)

    def forward(self, inputs: Tensor) -> Parts:
        numbers, onward = inputs.index_select(1, self.numeric), torch.zeros_like(inputs[:, :1])
        if not self.levels:
            return Parts(numbers, numbers, numbers[:, :0].long(), numbers[:, :0].long(), onward)
        cells = inputs.index_select(1, self.coded).long() * self.values
        codes = cells.new_zeros(cells.shape[0], len(self.levels)).scatter_add(1, self.owners.expand_as(cells), cells)
        flags = (codes.index_select(1, self.flag_owners) == self.flag_values).to(numbers.dtype)
        return Parts(numbers, torch.cat([numbers, flags], 1), codes, codes.index_select(1, self.many), onward)

    def log_exposure(self, inputs: Tensor) -> Tensor:
        """(rows, 1), and 0 for data without one."""
        place, mean, std = self.roles.get("exposure", (0, 0.0, 0.0))
        return inputs[:, place, None] * std + mean


class Features(Fitted):
    """The site layer's columns: the constant, the inputs or their main components, and a few smooth curves.

    The curves are the main components of the inputs' similarity to some landmarks. They let a site depart locally.
    """

    mean: Tensor
    kept: Tensor
    basis: Tensor
    metric: Tensor
    landmarks: Tensor
    curves: Tensor
    curve_mean: Tensor
    blocks: Tensor
    own: Tensor
    of_unknown: Tensor
    """For each category that is a grouping with flags, the variance of an unknown level."""

    def __init__(self, columns: Columns, linear: bool) -> None:
        width, indices = len(columns.dense_levels), torch.zeros(0, dtype=torch.int64)
        shapes = {"mean": [width], "basis": [width, 0], "metric": [width], "landmarks": [0, width], "curves": [0, 0]}
        shapes |= {"curve_mean": [0], "of_unknown": [len(columns.levels)]}
        buffers = {name: torch.zeros(shape) for name, shape in shapes.items()}
        super().__init__(kept=indices, blocks=indices, own=indices, **buffers)
        self.linear, self._numbers, self._owners = linear, len(columns.numeric), columns.flag_owners.tolist()
        self._groupings, self._levels, self._group_levels = columns.groupings, columns.levels, columns.group_levels
        self._time = columns.time

    def _scaled(self, dense: Tensor) -> Tensor:
        return torch.cat([dense[:, : self._numbers], 2 * dense[:, self._numbers :]], 1)

    def _centred(self, dense: Tensor) -> Tensor:
        centred = self._scaled(dense) - self.mean
        return centred if self.linear else centred.clamp(-4, 4)

    def _similarities(self, x: Tensor) -> Tensor:
        x = x * self.metric
        return (2 * x @ self.landmarks.T - x.square().sum(1, keepdim=True) - self.landmarks.square().sum(1)).exp()

    def forward(self, dense: Tensor, onward: Tensor) -> Tensor:
        x = linear = self._centred(dense)
        if self._time is not None:
            linear = x + onward * (torch.arange(x.shape[1], device=x.device) == self._time)
        parts = [x.new_ones(x.shape[0], 1), linear.index_select(1, self.kept)]
        parts += [linear @ self.basis] if self.basis.numel() else []
        parts += [self._similarities(x) @ self.curves - self.curve_mean] if self.curves.numel() else []
        return torch.cat(parts, 1)

    def _varying(self, x: Tensor, sites: Tensor, count: int) -> Tensor:
        """Which columns vary enough within sites to have slopes there. Flags of a category with many levels do not."""
        sums, total = x.new_zeros(count, x.shape[1]).index_add_(0, sites, x), x.square().sum(0)
        within = total - (sums.square() / sites.bincount().clamp_min(1)[:, None]).sum(0)
        allowed = sites.new_tensor([1] * self._numbers + [self._levels[i] <= _FEW_LEVELS for i in self._owners]).bool()
        return allowed & (within * len(x) > 0.05 * total * (len(x) - count)) & (within > 1e-3 * total + 1e-6)

    def _fit_curves(self, x: Tensor, varies: Tensor, most: int) -> int:
        """Return how many there are."""
        self.keep(metric=varies / (x * varies).square().sum(1).mean().sqrt().clamp_min(1e-6))
        threes = x[: 3 * min(_LANDMARKS, max(len(x) // 3, 1))].split(3)  # a mean of three, so that no row is stored
        self.keep(landmarks=torch.stack([rows.mean(0) for rows in threes]) * 3**0.5 * self.metric)
        values, vectors = _main_components((near := self._similarities(x)) - near.mean(0), most)
        self.keep(curves=vectors / values**0.25 / values.sqrt().mean().sqrt())
        self.keep(curve_mean=near.mean(0) @ self.curves)
        return len(values)

    def calibrate(self, dense: Tensor, sites: Tensor, outputs: int) -> None:
        """Choose the columns, and those along which a site may depart: as many as its rows and the memory allow."""
        count, width = int(sites.max()) + 1, dense.shape[1]
        by_memory = min((_MOST_SITE_SUMS / count / outputs) ** 0.5, _MOST_OWN / outputs**0.5)
        room = int(min(3 * len(sites) / count + 2, by_memory))
        self.keep(mean=self._scaled(dense).mean(0))
        varies = self._varying(x := self._centred(dense), sites, count)
        x = x[torch.randperm(len(x))[:_CALIBRATION_ROWS]]

        kept = list(range(width)) if self.linear or width**2 * outputs <= _MOST_SHARED**2 else []
        held = [not self.linear or 10 * width > len(sites) or grouping for grouping in (False, *self._groupings)]
        sources = [0] * self._numbers + [1 + owner for owner in self._owners]  # all numbers, or a category
        blocks = [0, *((1 + sources[i]) * held[sources[i]] for i in kept)]
        curves = 0 if self.linear or not varies.any() else min(_CURVES, room // 3)
        room, own = max(room - curves - 2 + self.linear, 0), [(0, 0)]
        self.keep(kept=torch.tensor(kept), basis=x[:0].T, curves=x[:0])

        def add_block(size: int) -> None:
            block = own[-1][1] + 1
            own.extend((len(blocks) + i, block) for i in range(size))
            blocks.extend([max(blocks) + 1] * size)

        if len(slopes := varies.nonzero()[:, 0].tolist()) <= room and kept:
            names = [i if i < self._numbers else -sources[i] for i in slopes]
            places = {name: 1 + i * (len(set(names)) <= _COMPONENTS) for i, name in enumerate(dict.fromkeys(names))}
            own += [(1 + i, places[name]) for i, name in zip(slopes, names, strict=True)]
        elif slopes and room:
            values, vectors = _main_components(x * varies, min(room, _COMPONENTS))
            self.keep(basis=vectors / values.mean().sqrt())
            add_block(len(values))
        if curves:
            add_block(self._fit_curves(x, varies, curves))
        if not self.linear:  # the centre's output, which a site may scale, and the gap between its two kinds of model
            add_block(1)
            blocks.append(max(blocks) + 1)
        self.keep(blocks=torch.tensor(blocks), own=torch.tensor(own))

    def keep_variances(self, of_blocks: Tensor) -> None:
        """Given those that the layer has found. A flag is 0 or 2."""
        for owner in (owner for owner in set(self._owners) if self._groupings[owner]):
            self.of_unknown[owner] = 4 * of_blocks[2 + owner].item()

    def structure(self, epsilon: float | None) -> Structure:
        own, own_blocks = self.own.T.tolist()
        return Structure(self.blocks.tolist(), own, own_blocks, self._group_levels, epsilon)


def _main_components(x: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The largest variances that are not 0, and their directions."""
    values, vectors = torch.linalg.eigh((x.T @ x / len(x)).cpu().double())
    count = min(most, int((values > 1e-4 * values[-1] + 1e-12).sum()))
    return values[len(values) - count :].to(x), vectors[:, len(values) - count :].to(x)
