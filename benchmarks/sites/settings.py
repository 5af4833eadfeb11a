"""The settings that each peer tries, in order: a few usual ones, then a fixed draw from sensible ranges."""

import itertools
import random
from typing import Any

Setting = dict[str, Any]


def _drawn(**choices: tuple[Any, ...]) -> list[Setting]:
    grid = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    random.Random(0).shuffle(grid)
    return grid[:1000]


def _both_encodings(settings: list[Setting]) -> list[Setting]:
    """Native categories first. The site is a native category either way."""
    return [setting | {"one_hot": one_hot} for one_hot in (False, True) for setting in settings]


_USUAL_LIGHTGBM = [
    {"learning_rate": 0.05, "num_leaves": leaves, "min_data_in_leaf": least, "cat_smooth": smooth}
    for leaves, least, smooth in ((4, 10, 10), (16, 20, 10), (64, 5, 1))
]
LIGHTGBM_3 = [setting | {"one_hot": True} for setting in _USUAL_LIGHTGBM]
LIGHTGBM = _both_encodings(_USUAL_LIGHTGBM) + _drawn(
    learning_rate=(0.03, 0.05, 0.1),
    num_leaves=(3, 4, 8, 16, 32, 64),
    min_data_in_leaf=(5, 10, 20, 50),
    cat_smooth=(1, 10, 30),
    cat_l2=(1, 10, 50),
    feature_fraction=(0.3, 0.5, 0.8),
    lambda_l2=(0, 1, 10),
    extra_trees=(False, True),
    one_hot=(False, True),
)
CATBOOST = _both_encodings([{}]) + _drawn(
    depth=(3, 4, 6, 8),
    learning_rate=(0.04, 0.08, 0.15),
    l2_leaf_reg=(1, 3, 10),
    one_hot_max_size=(2, 25, 255),
    one_hot=(False,),
)
CATBOOST += [setting | {"random_strength": strength} for strength in (3, 0.3, 10) for setting in CATBOOST]
GPBOOST = _both_encodings([{"num_leaves": leaves, "min_data_in_leaf": 10} for leaves in (4, 32)]) + _drawn(
    num_leaves=(2, 4, 8, 16, 32, 64),
    min_data_in_leaf=(5, 10, 30, 100),
    lambda_l2=(0, 1, 10),
    feature_fraction=(0.5, 1.0),
    rate_factor=(0.5, 1, 2),
    site_in_trees=(False, True),
    one_hot=(False, True),
)
_USUAL_LINEAR = [{"shared": 1, "intercepts": a, "slopes": b} for a in (0.3, 1) for b in (0, 0.1, 0.3, 1)]
LINEAR = _USUAL_LINEAR + _drawn(shared=(0.1, 0.3, 1), intercepts=(0.1, 0.3, 1, 3), slopes=(0, 0.03, 0.1, 0.2, 0.3, 1))
