"""A sparse matrix on any device. As ratings, its stored entries are the rated cells, and a stored 0 is a rating."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class SparseMatrix:
    """Row i holds `values[offsets[i]:offsets[i + 1]]` in those places of `columns`, which ascend within a row."""

    offsets: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def from_scipy(cls, matrix: Any, device: torch.device | str = "cpu") -> "SparseMatrix":
        matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
        offsets, columns = (torch.as_tensor(array, device=device).long() for array in (matrix.indptr, matrix.indices))
        return cls(offsets, columns, torch.as_tensor(matrix.data, device=device).double(), matrix.shape[1])

    @classmethod
    def from_ratings(cls, ratings: Tensor) -> "SparseMatrix":
        """The cells that are not NaN."""
        rated = ~ratings.isnan()
        return cls(offsets_of(rated.sum(1)), rated.nonzero()[:, 1].contiguous(), ratings[rated], ratings.shape[1])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def device(self) -> torch.device:
        return self.values.device

    @functools.cached_property
    def counts(self) -> Tensor:
        """The number of entries in each row."""
        return self.offsets.diff()

    @functools.cached_property
    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.counts)

    @functools.cached_property
    def by_column(self) -> Tensor:
        """The order in which `T` holds the entries."""
        return self.columns.argsort(stable=True)

    @functools.cached_property
    def T(self) -> "SparseMatrix":
        offsets = offsets_of(torch.bincount(self.columns, minlength=self.width))
        return SparseMatrix(offsets, self.rows[self.by_column], self.values[self.by_column], len(self))

    def __matmul__(self, other: Tensor) -> Tensor:
        """The product with a dense matrix, in the precision of this one."""
        other = other.to(self.values.dtype).contiguous()
        if other.dtype == torch.float32 and other.numel():  # this kernel is two to three times as fast
            options: dict[str, Any] = {"mode": "sum", "per_sample_weights": self.values, "include_last_offset": True}
            return torch.nn.functional.embedding_bag(self.columns, other, self.offsets, **options)
        return self._as_tensor(self.values) @ other

    def row_sums(self, values: Tensor) -> Tensor:
        """The sums of one number for each entry."""
        return torch.segment_reduce(values, "sum", offsets=self.offsets, unsafe=True)

    def column_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.width).scatter_add_(0, self.columns, values)

    def places(self, keys: Tensor) -> Tensor:
        """Each entry's place within its row, from 0 for the highest key. Equal keys go by their columns."""
        order = keys.argsort(descending=True, stable=True)
        order = order[self.rows[order].argsort(stable=True)]
        places = torch.arange(len(order), device=self.device) - self.offsets[self.rows]
        return torch.empty_like(places).scatter_(0, order, places)

    @functools.cached_property
    def places_by_value(self) -> Tensor:
        return self.places(self.values)

    def with_values(self, values: Tensor) -> "SparseMatrix":
        return SparseMatrix(self.offsets, self.columns, values, self.width)

    def split(self, size: int) -> list["SparseMatrix"]:
        """Blocks of `size` rows."""
        blocks = []
        for start in range(0, len(self), size):
            offsets = self.offsets[start : start + size + 1]
            part = slice(int(offsets[0]), int(offsets[-1]))
            blocks.append(SparseMatrix(offsets - offsets[0], self.columns[part], self.values[part], self.width))
        return blocks

    def dense(self, fill: float = 0.0) -> Tensor:
        return self.values.new_full(self.shape, fill).index_put_((self.rows, self.columns), self.values)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of left right' in the stored places."""
        pattern = self._as_tensor(left.new_zeros(len(self.columns)))
        if not right.shape[1]:
            return pattern.values()
        # The kernel works on vectors of 16 numbers, and is up to six times slower on part of one.
        if left.dtype == torch.float32 and (padding := -left.shape[1] % 16):
            left, right = (torch.nn.functional.pad(factor, (0, padding)) for factor in (left, right))
        return torch.sparse.sampled_addmm(pattern, left.contiguous(), right.contiguous().T).values()

    def _as_tensor(self, values: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(self.offsets, self.columns, values, self.shape, check_invariants=False)


def side_by_side(blocks: list[SparseMatrix]) -> SparseMatrix:
    offsets = torch.stack([block.offsets for block in blocks]).sum(0)
    columns, values = offsets.new_empty(int(offsets[-1])), blocks[0].values.new_empty(int(offsets[-1]))
    starts, width = offsets[:-1], 0
    for block in blocks:
        places = torch.arange(len(block.values), device=block.device) + (starts - block.offsets[:-1])[block.rows]
        columns[places], values[places] = block.columns + width, block.values
        starts, width = starts + block.counts, width + block.width
    return SparseMatrix(offsets, columns, values, width)


def offsets_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))
