"""Segment discs for three labs that draw their outlines differently. Run it as: python examples/segmentation.py"""

import torch
from lightning.pytorch import Trainer, seed_everything
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from cross_learning import FunctionalCrossLearning

LABS = {"tight": (-1.0, 32), "exact": (0.0, 24), "generous": (1.0, 32)}  # the outline's margin, and the images' side


def block(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())


class UNet(nn.Module):
    """Three levels. It takes images of any size, and gives two logits for each pixel."""

    def __init__(self, channels=1, width=16):
        super().__init__()
        self.down = nn.ModuleList([block(channels, width), block(width, width), block(width, 2 * width)])
        self.up = nn.ModuleList([block(3 * width, width), block(2 * width, width)])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            x = layer(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for layer, skip in zip(self.up, skips[-2::-1], strict=True):
            x = layer(torch.cat([functional.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)


def discs(count, margin, side):
    """Noisy images of one disc each, and masks that reach `margin` pixels beyond it."""
    centres, radii = side * (0.3 + 0.4 * torch.rand(count, 2, 1, 1)), 4 + 3 * torch.rand(count, 1, 1)
    pixels = torch.stack(torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij"))
    outside = (pixels - centres).norm(dim=1) - radii
    images = (outside < 0).float() + 0.3 * torch.randn(count, side, side)
    return TensorDataset(images[:, None], (outside < margin).long())


def loaders(count, shuffle=False):
    return {name: DataLoader(discs(count, *lab), batch_size=4, shuffle=shuffle) for name, lab in LABS.items()}


def main():
    seed_everything(0)
    model = FunctionalCrossLearning(network=UNet(), epsilon=0.3, lr=0.02)
    trainer = Trainer(max_epochs=12, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, loaders(24, shuffle=True), loaders(4))
    scores = trainer.test(model, loaders(16), verbose=False)[0]
    for name, multiplier in zip(LABS, model.multipliers, strict=True):
        own, central = scores[f"test/dice/{name}"], scores[f"test/central/dice/{name}"]
        print(f"{name}: Dice {own:.3f}, central network {central:.3f}, multiplier {multiplier:.3f}")
    return model.eval(), scores


if __name__ == "__main__":
    main()
