"""The contract of a method."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cross_learning.core.distances import Distance
from cross_learning.core.factories import Part
from cross_learning.core.model import DomainNetworks
from cross_learning.core.spec import DataSpec
from cross_learning.core.step import Epoch, Step
from cross_learning.errors import require

DEFAULT_LR = 1e-3


class Method(Part):
    """A way of training. As it stands, it trains each domain's network on its own loss.

    From `setup` on, `self.model` holds the networks (`tasks` and `central`), the `target` and the data's `spec`.
    """

    has_tasks = True
    has_central = True
    warm_start = 0.0
    """Share of the epochs in which the central network trains alone, on all domains. The tasks then start from it."""
    lr_factor = 1.0
    """Multiplies the option `lr` after a warm start."""
    distance: Distance | None = None
    """If set, the distance between f_t(x) and g(x) is measured and logged for each domain."""
    weights: Any = None
    """An `nn.Module` of the method's own, if `setup` makes one. It is trained, and stored until the run is finished."""
    selects_epoch = False
    """Whether the method itself keeps the best weights in the model, so that the last checkpoint is the best."""
    has_site_layer = False
    """Whether it serves counts and further groupings, and solves for new domains without gradient steps."""
    updates_known = False
    """Whether known domains can take new rows, in `update`."""
    uses_validation = False
    """Whether training depends on the validation samples."""
    unlearns = False
    """Whether it takes back what does not hold on other rows, so that a falling training score is no collapse."""
    splits_by_domain = False
    """Whether `objective` is a sum over domains, and all else is right if each rank holds only `model.own_domains`."""
    finished = False
    """Set it in `after_epoch` to end the run, or in `begin` if there is nothing left for gradient steps to do."""
    model: DomainNetworks

    def objective(self, step: Step) -> Tensor:
        """The number that a gradient step lowers. It is not asked for during a warm start."""
        return step.total(step.loss)

    def after_step(self, step: Step) -> None:
        """Called after each optimizer step, except during a warm start."""

    def after_epoch(self, epoch: Epoch) -> Mapping[str, Any]:
        """Called in an epoch's last step, before any checkpoint of it. Returns numbers to log, or lists for curves."""
        return {}

    def suited_to(self, options: Mapping[str, Any], spec: DataSpec) -> "Method":
        """The method that does this one's job for a model's options and its data."""
        return self

    def configure(self, options: Mapping[str, Any], spec: DataSpec) -> dict[str, Any]:
        """The model's options that the method sets itself, given the user's. It refuses what it cannot serve."""
        return {}

    def setup(self) -> None:
        """Called once the networks are built."""

    def begin(self, epoch: Epoch) -> None:
        """Called before the first step of a run or of `adapt`, for what depends on the data."""

    def conclude(self, epoch: Epoch) -> None:
        """Called wherever training stops, perhaps twice, to complete the model. Training may still go on afterwards."""

    def update(self, epoch: Epoch) -> None:
        """With `updates_known`: let domains take the epoch's samples beside any earlier ones."""

    def start(self) -> None:
        """Called when training starts or resumes, with the networks on their device."""

    def state_dict(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for the method to resume."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state_dict` gave."""

    def trains_central(self) -> bool | Tensor:
        """Whether the last step trained the central network. One that was never trained is not scored or served."""
        return True

    def remedy(self) -> str:
        """Which options to change after a collapse."""
        return "Lower `lr`, or set `clip`."

    def remarks(self, history: list[dict[str, float]]) -> list[str]:
        """What a user should know about how the run ended, given what each `after_epoch` returned."""
        return []


def insisting(options: Mapping[str, Any], **needed: Any) -> dict[str, Any]:
    """For `configure`: the options that a method needs, unless the user has given others."""
    for name, value in needed.items():
        require(options[name] in (None, value), f"This method needs `{name}` to be {value}. Leave it out.")
    return needed
