"""Refuse to score what a model was trained on. Samples and users are known by 64-bit fingerprints."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from cross_learning.errors import require

_NONE = torch.empty(0, dtype=torch.int64)


def refuse_seen(ids: Tensor, seen: Tensor, what: str) -> None:
    """Raise an error if any fingerprint is among those seen. `what` says what that means."""
    share = torch.isin(ids, seen).double().mean().nan_to_num()
    require(
        not share,
        f"The data or its split has changed: some {what} ({share:.1%} of them). Restore the data and its options, "
        "or fit again.",
    )


@dataclass
class SeenSamples:
    """The split of a model's own run, and every sample that its weights have been trained on, in any run."""

    split: dict[str, Tensor] = field(default_factory=dict)
    trained_on: Tensor = _NONE

    def start_training(self, split: dict[str, Tensor], inherited: bool) -> None:
        """Record a run's split. With `inherited` weights, its held-out samples must be new to them."""
        for stage in ("val", "test") if inherited and not self.split else ():
            seen = int(torch.isin(split[stage], self.trained_on).sum())
            require(not seen, f"`start_from` was trained on {seen} of these {stage} samples. Keep its split and draw.")
        self.split, self.trained_on = split, torch.cat([self.trained_on, split["train"]]).unique()

    def includes(self, ids: Tensor) -> Tensor:
        """Which of these were trained on. For a few ids this sorts nothing."""
        return torch.isin(ids, self.trained_on[torch.isin(self.trained_on, ids)])

    def add(self, ids: Tensor) -> None:
        """Record further samples as trained on."""
        self.trained_on = torch.cat([self.trained_on, ids[~self.includes(ids)].unique()])

    def check_same_split(self, split: dict[str, Tensor]) -> None:
        """Refuse to resume on another split."""
        for stage, ids in split.items() if self.split else ():
            require(
                torch.equal(ids, self.split[stage]),
                f"The {stage} samples are not those of the checkpoint, and a run cannot change its split. Restore "
                "the data and its options, or start a new run.",
            )

    def check_unseen(self, now: dict[str, Tensor], stage: str, new_data: bool) -> None:
        """Refuse to score a stage with samples that were trained on, or that may be such samples after an edit."""
        if not self.split:
            return
        train = self.split["train"]
        stated_in_both = train[torch.isin(train, self.split[stage])]  # the run has already reported these
        refuse_seen(
            now[stage][~torch.isin(now[stage], stated_in_both)], self.trained_on, f"{stage} samples were trained on"
        )
        unknown = int((~torch.isin(now[stage], torch.cat(list(self.split.values())))).sum())
        gone = int((~torch.isin(train, torch.cat(list(now.values())))).sum())
        require(
            new_data or not (unknown and gone),
            f"{unknown} {stage} samples are new and {gone} training samples are gone, so they may be the same ones, "
            "edited. Restore the data, or add --new_data (in Python, model.new_data = True) if they are really new.",
        )
