"""The module under the name of each built-in method, and with any method as an option."""

from typing import Any, Literal, cast

from cross_learning.core.factories import Factory, build
from cross_learning.core.methods import AUTO, METHODS, FineTuned, Functional, Parametric, Pooled, Separate, Trunk
from cross_learning.core.methods.base import Method
from cross_learning.core.methods.constrained import Epsilon
from cross_learning.errors import require
from cross_learning.migrate import names_layer_adapters
from cross_learning.training.module import DomainModule


class CrossLearning(DomainModule):
    """Trains by any method, such as your own.

    Args:
        method: consensus, agnostic, fine_tuning, shared_trunk, parametric, functional, auto, the import path of a
            Method, or a mapping with class_path and init_args.
        epsilon: Passed on to a method that takes it.
    """

    def __init__(self, method: Factory = "functional", epsilon: Epsilon | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.method = build(method, "method", METHODS, Method, **{} if epsilon is None else {"epsilon": epsilon})


class FunctionalCrossLearning(DomainModule):
    """A network per domain, kept within epsilon of a central network in output space.

    Args:
        epsilon: Bound on each domain's mean distance: one value, or one per domain. 0 is consensus, inf is agnostic.
            auto lets the data set it. (auto_0.1 is what release 0.1.0 stored as auto.)
        distance: logits, kl, l1, l2 or l2_squared for classes; squared or absolute between raw outputs; or the import
            path of a function. By default logits for classes, and otherwise squared.
        dual_lr: Step size of the multipliers. By default it adapts to each multiplier and to epsilon, and after a
            warm start `lr` is multiplied by min(1, 2 * sqrt(epsilon)).
        constraint_evaluation: Take the dual step from the distances seen during the epoch (running), or from a
            further pass in eval mode at its final weights (exact).
        supervise_central: Add the central network's own loss on every domain to the objective.
        warm_start: Share of the epochs in which the central network trains alone. The tasks then start from it. By
            default half, and none with adapters, which find nothing to learn once the network fits its samples.
    """

    def __init__(
        self,
        epsilon: Epsilon | Literal["auto", "auto_0.1"] = 0.3,
        distance: Factory | None = None,
        dual_lr: float | None = None,
        constraint_evaluation: Literal["running", "exact"] = "running",
        supervise_central: bool = True,
        warm_start: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        own = (distance, dual_lr, constraint_evaluation, supervise_central)
        if isinstance(epsilon, str) and epsilon in AUTO:
            require(
                own == (None, None, "running", True) and warm_start is None,
                "`epsilon` auto sets the distance, the dual step and the start itself. Leave their options out, or "
                "give a number.",
            )
            self.method = METHODS[epsilon]()
        else:
            usual = 0.0 if names_layer_adapters(kwargs) else 0.5
            self.method = Functional(cast(Epsilon, epsilon), *own, usual if warm_start is None else warm_start)


class ParametricCrossLearning(DomainModule):
    """A network per domain, whose weights are projected after each step to within epsilon of a central network's.

    Args:
        epsilon: Bound on the Euclidean distance between weights: one value, or one per domain. 0 is consensus, inf
            is agnostic.
    """

    def __init__(self, epsilon: Epsilon = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.method = Parametric(epsilon)


class FineTuning(DomainModule):
    """Consensus, and then a copy of it trained on each domain alone.

    Args:
        warm_start: Share of the epochs spent on consensus.
    """

    def __init__(self, warm_start: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.method = FineTuned(warm_start)


class Consensus(DomainModule):
    """One network for all domains: epsilon = 0."""

    default_method = Pooled


class Agnostic(DomainModule):
    """A separate network for each domain: epsilon = inf."""

    default_method: type[Method] = Separate


class SharedTrunk(Agnostic):
    """One network up to its last layer, and that layer for each domain."""

    default_method = Trunk
