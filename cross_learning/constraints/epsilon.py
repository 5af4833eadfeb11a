"""Read the bound on the distances: one value, or one per domain."""

import math
from collections.abc import Mapping, Sequence

from cross_learning.errors import UsageError, require

Epsilon = float | list[float] | dict[str, float]


def _value(value: object) -> float:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise UsageError(f"epsilon is {value!r}. Give a number, inf, or one of them per domain.") from error
    require(number >= 0, f"epsilon is {value}. Give 0 (consensus), a positive number, or inf (agnostic).")
    return number


def checked_values(epsilon: Epsilon) -> list[float]:
    """The values in an epsilon of any form."""
    if not isinstance(epsilon, Mapping | list | tuple):
        return [_value(epsilon)]
    values = [_value(value) for value in (epsilon.values() if isinstance(epsilon, Mapping) else epsilon)]
    require(
        bool(values) and 0 not in values,
        "A per-domain epsilon needs a positive value for each domain. Use a small one, or a single 0 for consensus.",
    )
    return values


def per_domain(epsilon: Epsilon, domains: Sequence[str]) -> list[float]:
    """One value for each domain, in their order."""
    values = checked_values(epsilon)
    if isinstance(epsilon, Mapping):
        epsilon = {str(name): value for name, value in epsilon.items()}
        require(set(epsilon) == set(domains), f"epsilon names {list(epsilon)}. Name exactly the domains {domains}.")
        return [float(epsilon[name]) for name in domains]
    if isinstance(epsilon, list | tuple):
        require(len(values) == len(domains), f"epsilon has {len(values)} values. Give one for each of {domains}.")
        return values
    return values * len(domains)


def networks_needed(epsilon: Epsilon) -> tuple[bool, bool]:
    """Whether there are task networks, and whether there is a central one. The extremes each need only one kind."""
    values = checked_values(epsilon)
    return any(values), any(map(math.isfinite, values))
