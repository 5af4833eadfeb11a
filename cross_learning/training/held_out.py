"""Score the domains that a run held out."""

import copy
from typing import TYPE_CHECKING, Any

from cross_learning.errors import require
from cross_learning.training.evaluation import Scoreboard
from cross_learning.training.inheriting import add_domains
from cross_learning.training.leaks import refuse_seen

if TYPE_CHECKING:
    from cross_learning.training.module import DomainModule

STAGE = "held_out"


def named(data: Any) -> bool:
    """Whether a datamodule holds any domain out."""
    options = data.hparams if hasattr(data, "held_out") else {}
    return bool(options.get("hold_out") or (options.get("time") and data.held_out_domains()))


def to_adapt_to(data: Any) -> Any:
    """The held-out domains' training samples or, if no domain is held out, the data as it is."""
    if not (hasattr(data, "held_out") and data.hparams.get("hold_out")):
        return data
    part = data.held_out("train")
    require(len(part.sample_ids("train")), "The held-out domains have no training samples. Mark some as train.")
    return part


def has_centre(model: "DomainModule") -> bool:
    """Whether there is a network for a domain that the model has never seen."""
    return model.central is not None and bool(model.central_trained)


def score(model: "DomainModule", data: Any, all_samples: bool) -> dict[str, float]:
    """Tags as those of `test`, under held_out/. Domains that the model lacks are served by its central network."""
    require(named(data), "No domain is held out. Name some under `hold_out`.")
    require(model.seen.split, "The model is untrained. Fit it first, or give a checkpoint.")
    part = data.held_out("all" if all_samples else "test")
    part.adopt(model.spec, new_domains=True)
    require(len(part.sample_ids("test")), "The held-out domains have no test samples. Raise `test_fraction`.")
    refuse_seen(part.sample_ids("test"), model.seen.trained_on, "held-out samples were trained on")
    if unknown := part.spec["domains"] != model.spec["domains"]:
        require(
            has_centre(model),
            "Held-out domains need a trained central network, and this model has none. Give a finite `epsilon`.",
        )
        add_domains(model := copy.deepcopy(model), part)
    model.attach(part, model.device)
    board = Scoreboard(model, model.reported_metrics(), central=not unknown).add_all(part, part.test_dataloader())
    return board.scores(STAGE, distances=False) | board.by_domain(STAGE)
