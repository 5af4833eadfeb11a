"""What a fitted site layer has found, for the logs and in words."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from cross_learning.core.sites.layer import SiteLayer


def logged(layer: SiteLayer, of_groupings: Tensor) -> dict[str, float]:
    """The multipliers and the distance, given the variances of the further groupings."""
    level, *slopes = layer.prior.diagonal().tolist()
    values = {"multiplier/level": 1 / level, "distance/sites": layer.distances().mean().item()}
    values |= {"multiplier/slopes": len(slopes) / sum(slopes)} if slopes else {}
    values |= {f"multiplier/groups_{i}": 1 / variance for i, variance in enumerate(of_groupings.tolist(), 1)}
    return values | ({"dispersion": layer.dispersion.mean().item()} if layer.likelihood.has_dispersion else {})


def remarks(layer: SiteLayer, names: Sequence[str], std: float, left_out: Mapping[str, Tensor]) -> list[str]:
    """How the sites differ, and how well the model predicts. `std` is what numbers were standardised by."""
    loss, sizes = layer.likelihood.loss(left_out["outputs"], left_out["targets"]).mean(), layer.distances().sqrt()
    unit, score = "in logits", f"a log loss of about {loss:.4g}"
    if layer.likelihood.is_quadratic:
        unit, sizes = f"in the target's units (its standard deviation is {std:.3g})", std * sizes
        score = f"an RMSE of about {std * (2 * loss).sqrt():.4g}"
    elif layer.likelihood.has_dispersion:
        unit, score = "on the logarithmic scale", f"a deviance of about {2 * loss:.4g}"
    most = ", ".join(f"{names[t]!r} ({sizes[t]:.3g})" for t in sizes.argsort(descending=True)[:3].tolist())
    differences = [
        f"A domain typically differs from the centre by {sizes.square().mean().sqrt():.3g} {unit}.",
        f"Those that differ most: {most}.",
    ]
    return [*differences * (len(names) > 1), f"Predicting each training row without that row gives {score}."]
