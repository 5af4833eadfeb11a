"""Augmentation and conversion of whole batches, on their device."""

import numpy as np
import torch


def shift_and_flip(images: torch.Tensor, seed: tuple[int, ...]) -> torch.Tensor:
    """Shift each of (images, size, size, 3) by up to an eighth, repeating its edge, and mirror half of them."""
    count, size = images.shape[:2]
    rng, reach = np.random.default_rng(seed), size // 8
    lines = np.clip(np.arange(size) + rng.integers(-reach, reach + 1, (2, count, 1)), 0, size - 1)
    lines[1] = np.where(rng.random((count, 1)) < 0.5, lines[1, :, ::-1], lines[1])
    rows, columns = torch.from_numpy(lines).to(images.device, non_blocking=images.is_cuda)
    return images[torch.arange(count, device=images.device)[:, None, None], rows[:, :, None], columns[:, None, :]]


def to_floats(images: torch.Tensor) -> torch.Tensor:
    """Turn (images, height, width, 3) bytes into (images, 3, height, width) floats in [0, 1], channels-last."""
    return images.permute(0, 3, 1, 2).float().div_(255)
