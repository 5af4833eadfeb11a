"""How the task networks are held and run."""

from cross_learning.core.task_networks.copies import Copies
from cross_learning.core.task_networks.heads import Heads
from cross_learning.core.task_networks.layer_adapters import make_adapters
from cross_learning.core.task_networks.stacked import Stacked

TASK_NETWORKS = {"copies": Copies, "stacked": Stacked, "heads": Heads, "adapters": make_adapters}
