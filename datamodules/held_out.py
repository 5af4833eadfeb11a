"""Domains that are kept out of training. The split is drawn with them, so that holding them out moves nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from datamodules.errors import DataError, some
from datamodules.names import find_names
from datamodules.samples import Samples
from datamodules.split import TEST, TRAIN, UNUSED, VAL, units_of

Part = Literal["train", "test", "all"]


@dataclass(frozen=True)
class HeldOut:
    """Which domains a datamodule serves: all but the named ones or, with a `part`, those alone."""

    names: tuple[str, ...] = ()
    part: Part | None = None

    @classmethod
    def named(cls, option: Sequence[str] | None) -> Self:
        """Read the option, which may also be one name."""
        names = () if option is None else [option] if isinstance(option, str | int) else option
        return cls(tuple(dict.fromkeys(map(str, names))))

    def _rows(self, source: Samples) -> np.ndarray:
        return np.isin(source.domains, find_names(self.names, source.domain_names))

    def _absent(self, source: Samples) -> list[str]:
        return [self.names[i] for i in np.flatnonzero(find_names(self.names, source.domain_names) < 0)]

    def found(self, source: Samples) -> list[str]:
        """The held-out domains that the data has, as it spells them."""
        return [source.domain_names[i] for i in find_names(self.names, source.domain_names) if i >= 0]

    def is_served(self, source: Samples) -> np.ndarray:
        """Whether each sample is in a domain that is served."""
        return self._rows(source) == (self.part is not None)

    def check(self, source: Samples, asked_for: bool = False) -> None:
        """Refuse names that leave nothing to train on or, if the held-out domains are `asked_for`, nothing of them."""
        if asked_for and not self.names:
            raise DataError("No domain is held out. Name some under `hold_out`.")
        absent = self._absent(source)
        if len(absent) == len(self.names) if asked_for else absent and self.part is None:
            raise DataError(
                f"`hold_out` names {some(absent)}, and the data has the domains {some(source.domain_names)}. "
                "Correct the name."
            )
        if self.names and not asked_for and not self.is_served(source).any():
            raise DataError("`hold_out` names every domain. Leave at least one to train on.")

    def served(self, samples: Samples, source: Samples) -> Samples:
        """A reading of the source's rows, with only the served domains named. The other rows stay, in no stage."""
        if not self.names or not len(kept := np.unique(samples.domains[self.is_served(source)])):
            return samples
        numbers = np.zeros(len(samples.domain_names), dtype=np.int64)
        numbers[kept] = np.arange(len(kept))
        return replace(samples, domain_names=[samples.domain_names[i] for i in kept], domains=numbers[samples.domains])

    def stages(self, source: Samples, stages: np.ndarray) -> np.ndarray:
        """The stages of the served samples, given those of all.

        Duplicates and groups may span domains, or a stated split. Nothing is scored whose like was learnt from.
        """
        if not self.names:
            return stages
        held = self._rows(source)
        if self.part is None:
            return np.where(held, UNUSED, stages)
        units = units_of(source)
        unseen = held & ~np.isin(units, units[~held & np.isin(stages, (TRAIN, VAL))])
        tested = unseen & (stages == TEST)
        if self.part == "train":
            return np.where(held & (stages == TRAIN) & ~np.isin(units, units[tested]), TRAIN, UNUSED)
        return np.where(unseen if self.part == "all" else tested, TEST, UNUSED)

    def notes(self, source: Samples) -> Iterator[str]:
        """What is held out, and what was meant to be."""
        if (found := self.found(source)) and self.part is None:
            yield f"Held out of training: {some(found)}, with {self._rows(source).sum():,} samples."
        if absent := self._absent(source):
            yield f"`hold_out` names {some(absent)}, which this data lacks."
