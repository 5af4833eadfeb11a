"""Carry an earlier model's weights into a new one: for `start_from`, and to add domains."""

from collections.abc import Mapping
from typing import Any

from cross_learning.core.model import DomainNetworks
from cross_learning.core.spec import DataSpec, TableSpec
from cross_learning.errors import UsageError, require

_OTHER_NETWORK = "`start_from` has another network. Give the same network, backbone and task networks."


def merged_spec(earlier: DataSpec, spec: Mapping[str, Any]) -> dict[str, Any]:
    """An earlier model's spec, with the domains of both it and some data. Those that the data lacks have no samples."""
    for key in ("classes", "labels", "input_kind", *([] if isinstance(earlier, TableSpec) else ["input_shape"])):
        require(earlier.get(key) == spec.get(key), f"`start_from` has other {key} than this data. Use another.")
    counts = dict(zip(spec["domains"], spec["counts"], strict=True))
    counts |= {name: 0 for name in earlier.domains if name not in counts}
    merged = {"first_domains": len(earlier.domains)} | earlier  # which the table network is sized for
    merged |= {"domains": list(counts), "counts": list(counts.values())}
    if earlier.class_counts or "class_counts" in spec:
        before, now = (dict(zip(s["domains"], s.get("class_counts", []), strict=False)) for s in (earlier, spec))
        overall = [sum(column) for column in zip(*before.values(), strict=True)]  # for a new domain with no samples yet
        merged["class_counts"] = [
            now[name] if counts[name] and now else before.get(name, overall or now.get(name)) for name in counts
        ]
    return {key: value for key, value in merged.items() if key not in ("stacked", "epsilon_by_domain")}


def check_keeps_samples(earlier: DataSpec, spec: Mapping[str, Any]) -> None:
    """Refuse to train a known domain on a few samples alone, which would undo what it has learnt from many."""
    before = dict(zip(earlier.domains, earlier.counts, strict=True))
    for name, count in zip(spec["domains"], spec["counts"], strict=True):
        require(
            not 0 < 2 * count < before.get(name, 0),
            f"`start_from` has learnt {name!r} from {before.get(name)} samples, and would forget them by training on "
            f"these {count} alone. Give the earlier samples together with the new ones.",
        )


def copy_weights(model: DomainNetworks, tasks_from: DomainNetworks, central_from: DomainNetworks) -> None:
    """Domains that `tasks_from` lacks get the central network's weights."""
    central = central_from.central if central_from.has_centre else None
    tasks = tasks_from.tasks if tasks_from.separated or tasks_from.one_pass else None
    places = {name: t for t, name in enumerate(tasks_from.spec.domains)}
    try:
        for own, other in ((model.backbone, central_from.backbone), (model.central, central)):
            if own is not None and other is None:
                raise UsageError(
                    "The checkpoint has no trained central network to start from, or lacks the backbone. Use another."
                )
            if own is not None and other is not None:
                own.load_state_dict(other.state_dict())
        if model.tasks is not None:
            require(not model.one_pass or tasks is None or type(tasks) is type(model.tasks), _OTHER_NETWORK)
            model.tasks.take_from(tasks, [places.get(name, -1) for name in model.spec.domains], central)
    except RuntimeError as error:
        raise UsageError(_OTHER_NETWORK) from error
    model.central_trained.fill_(model.central is not None)
