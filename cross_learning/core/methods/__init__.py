"""What is minimised, and what happens after a step and after an epoch. A file for each method."""

from cross_learning.core.methods.auto import Auto
from cross_learning.core.methods.baselines import FineTuned, Pooled, Separate, Trunk
from cross_learning.core.methods.functional import Functional
from cross_learning.core.methods.parametric import Parametric

METHODS = {
    "consensus": Pooled,
    "agnostic": Separate,
    "fine_tuning": FineTuned,
    "shared_trunk": Trunk,
    "parametric": Parametric,
    "functional": Functional,
    "auto": Auto,
}
