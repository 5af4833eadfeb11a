"""Turn a sampler's steps into batches."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from datamodules.samples import Samples
from datamodules.sampling import EpochSampler, Step

Batch = dict[str, Any]


@contextlib.contextmanager
def seeded(key: tuple[int, ...]) -> Iterator[None]:
    """Give a user's random transforms the same draws in any process, and leave the generators as they were."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    with isolate_rng(include_cuda=False):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield


class Batches(torch.utils.data.Dataset):
    """A data set indexed by steps, which is also its own loader when no workers are wanted.

    With `inputs` None the batches carry indices only, to be looked up on the device.
    """

    batch_sampler = None  # Lightning looks for one beside a sampler

    def __init__(self, samples: Samples, inputs: Any, sampler: EpochSampler) -> None:
        self.samples, self.inputs, self.sampler = replace(samples, inputs=None), inputs, sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, self.sampler)

    def __getitem__(self, step: Step) -> Batch:
        batch: Batch = {
            "targets": torch.from_numpy(self.samples.targets[step.indices]),
            "domains": torch.from_numpy(self.samples.domains[step.indices]),
            "weights": torch.from_numpy(step.weights),
            "indices": torch.from_numpy(step.indices),
            "sizes": step.sizes,
            "seed": step.seed,
        }
        for key, values in (("sample_weights", self.samples.weights), ("groups", self.samples.groups)):
            batch |= {} if values is None else {key: torch.from_numpy(values[step.indices])}
        if step.seed and hasattr(self.inputs, "augmented"):
            batch["inputs"] = self.inputs.augmented(step.indices, step.seed)
        elif hasattr(self.inputs, "read"):
            with seeded(step.seed or (int(step.indices[0]),)):
                batch["inputs"], targets = self.inputs.read(step.indices, self.samples)
            batch["targets"] = torch.from_numpy(targets)
        elif self.inputs is not None:
            inputs = self.inputs[step.indices]
            batch["inputs"] = inputs if isinstance(inputs, dict) else torch.as_tensor(inputs)
        return batch


def unchanged(batch: Any) -> Any:
    """A `collate_fn` for batches that are already whole."""
    return batch
