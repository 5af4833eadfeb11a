"""What is minimised, and what happens after a step and after an epoch. A file for each method."""

from cross_learning.core.methods.auto import Auto
from cross_learning.core.methods.auto_0_1.method import NineMembers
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
    "auto_0.1": NineMembers,
}
AUTO = ("auto", "auto_0.1")
"""The methods that `epsilon` may name. The second is for what release 0.1.0 has stored."""
