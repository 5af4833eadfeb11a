"""The four parts that a model is made of, in plain torch: a method, task networks, a target and metrics."""

from cross_learning.core.methods.base import Method
from cross_learning.core.metrics import Metric, SummedMetric
from cross_learning.core.spec import DataSpec
from cross_learning.core.step import Epoch, Step
from cross_learning.core.targets import Target
from cross_learning.core.task_networks.base import TaskNetworks

__all__ = ["DataSpec", "Epoch", "Method", "Metric", "Step", "SummedMetric", "Target", "TaskNetworks"]
