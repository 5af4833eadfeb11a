"""The two extremes, and the two compromises that a practitioner would try first."""

from collections.abc import Mapping
from typing import Any

from cross_learning.core.methods.base import Method, insisting
from cross_learning.core.spec import DataSpec
from cross_learning.errors import require


class Pooled(Method):
    """Consensus: one network for all domains."""

    has_tasks, splits_by_domain = False, True


class Separate(Method):
    """Agnostic: a network for each domain, trained on that domain alone."""

    has_central, splits_by_domain = False, True


class Trunk(Separate):
    """One network up to its last layer, and that layer for each domain."""

    def configure(self, options: Mapping[str, Any], spec: DataSpec) -> dict[str, Any]:
        return insisting(options, task_networks="heads")


class FineTuned(Method):
    """Consensus for a share of the epochs, and then a copy of it trained on each domain alone."""

    splits_by_domain = True

    def __init__(self, warm_start: float = 0.5) -> None:
        require(0 < warm_start < 1, f"`warm_start` is {warm_start}. Give a share of the epochs between 0 and 1.")
        self.warm_start = warm_start

    def trains_central(self) -> bool:
        return False
