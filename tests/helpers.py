"""Tiny data, networks and trainers."""

import csv
import itertools
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from datamodules import DomainDataModule

QUICK = "--trainer.accelerator cpu --trainer.max_epochs 2 --model.network mlp"
IMAGES = f"{QUICK} --data.root images --data.image_size 8"
OFFICE_HOME = ("Art", "Clipart", "Product", "Real World")


def picture(name, colour=0):
    """A distinct 12 px image, brighter in one channel."""
    pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 128, (12, 12, 3), dtype=np.uint8)
    pixels[..., colour % 3] += 127
    return Image.fromarray(pixels)


def image_tree(root, domains=("art", "photo"), classes=("blue_bird", "cat", "dog"), count=10):
    for domain in domains:
        for colour, label in enumerate(classes):
            (root / domain / label).mkdir(parents=True)
            for i in range(count):
                picture(f"{domain}/{label}/{i}", colour).save(root / domain / label / f"{i}.png")
    return root


def tensors(sizes=(12, 7, 5), classes=3, features=4, seed=0):
    """Related domains: classification, or regression if there are no classes."""
    generator = torch.Generator().manual_seed(seed)
    common = torch.randn(features, classes or 1, generator=generator)
    domains = {}
    for t, size in enumerate(sizes):
        inputs = torch.randn(size, features, generator=generator)
        outputs = inputs @ (common + 0.7 * torch.randn(common.shape, generator=generator))
        domains[f"d{t}"] = (inputs, outputs.argmax(1) if classes else outputs[:, 0])
    return domains


def datamodule(domains, **options):
    options = {"test_fraction": 0, "val_fraction": 0, "batch_size": 1000} | options
    return DomainDataModule({name: TensorDataset(*pair) for name, pair in domains.items()}, **options)


def loaders(domains, batch_size, **options):
    """With one batch size, or one for each domain."""
    sizes = np.broadcast_to(batch_size, len(domains)).tolist()
    datasets = zip(domains, (TensorDataset(*pair) for pair in domains.values()), sizes, strict=True)
    return {name: DataLoader(dataset, batch_size=size, **options) for name, dataset, size in datasets}


class Stream(IterableDataset):
    def __init__(self, pair, endless=False):
        self.pair, self.endless = pair, endless

    def __iter__(self):
        items = zip(*self.pair, strict=True)
        return itertools.cycle(items) if self.endless else items


def masks(sides=(6, 6, 6), counts=(7, 5, 4)):
    """A pixel's class is its brightest channel, which the domains weigh differently. About a fifth are 255."""
    generator, domains = torch.Generator().manual_seed(0), {}
    for t, (side, count) in enumerate(zip(sides, counts, strict=True)):
        images = torch.randn(count, 3, side, side, generator=generator)
        classes = (images + 0.3 * torch.eye(3)[t, :, None, None]).argmax(1)
        unknown = torch.rand(classes.shape, generator=generator) < 0.4 * torch.rand(count, 1, 1, generator=generator)
        domains[f"d{t}"] = (images, classes.masked_fill(unknown, 255))
    return domains


def segmenter(channels):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, channels, 1))


def trainer(epochs=1, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0}
    saving = {"enable_checkpointing": bool(options.get("callbacks"))}
    return Trainer(max_epochs=epochs, **quiet | defaults | saving | options)


def plain(**options):
    """Options for gradient descent with nothing added."""
    return {"optimizer": "sgd", "lr": 0.1, "weight_decay": 0, "scheduler": "constant", "network": "linear"} | options


ALGORITHM_1 = {"warm_start": 0, "supervise_central": False}


def flat(*networks):
    return torch.cat([p.detach().flatten() for network in networks for p in network.parameters()])


def noisy_network(input_shape, num_outputs):
    """Has both kinds of state that make resuming hard."""
    size = int(np.prod(input_shape))
    return nn.Sequential(
        nn.Flatten(), nn.Linear(size, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, num_outputs)
    )


def assert_same_state(first, second, tolerance=0.0):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=tolerance)


def saved_state(path):
    return torch.load(path, weights_only=True)["state_dict"]


def write_table(path, rows=90, delimiter=",", **text_options):
    """Three sites; `price` is a regression target and `grade` a class."""
    rng = np.random.default_rng(0)
    lines = [["site", "size", "colour", "price", "grade"]]
    for i in range(rows):
        size, colour = round(rng.normal(50, 10), 2), ["red", "green", "café"][rng.integers(3)]
        price = round(100 + 3 * size + 20 * (colour == "red") + 10 * (i % 3) + rng.normal(), 2)
        lines.append([["north", "south", "Zürich"][i % 3], size, colour, price, "high" if price > 275 else "low"])
    text = "".join(delimiter.join(map(str, line)) + "\n" for line in lines)
    path.write_text(text, **{"encoding": "utf-8"} | text_options)
    return path


def site_frame(rows=150, sites=("north", "far south", "Zürich"), seed=0):
    """Like `write_table`. Each site's prices are 10 above those of the one before."""
    rng, places = np.random.default_rng(seed), np.arange(rows) % len(sites)
    size, colour = rng.normal(50, 10, rows).round(2), rng.choice(["red", "light green", "café"], rows)
    price = (100 + 3 * size + 20 * (colour == "red") + 10 * places + rng.normal(0, 3, rows)).round(2)
    columns = {"site": np.array(sites)[places], "size": size, "colour": colour, "price": price}
    return pd.DataFrame(columns | {"grade": np.where(price > 270, "high", "low")})


def label_sets(sizes=(30, 20, 16)):
    """Related domains with three labels, of which a fifth are unknown."""
    generator, domains = torch.Generator().manual_seed(1), {}
    for name, (inputs, _) in tensors(sizes).items():
        labels = (inputs[:, :3] + torch.randn(len(inputs), 3, generator=generator) > 0).float()
        domains[name] = (inputs, labels.masked_fill(torch.rand(labels.shape, generator=generator) < 0.2, torch.nan))
    return domains


def scored_on(domains, **options):
    """A datamodule that tests on exactly these samples, and trains and validates on shifted copies of them."""
    train, val, test = (
        {name: TensorDataset(inputs + shift, targets) for name, (inputs, targets) in domains.items()}
        for shift in (0.1, 0.2, 0)
    )
    return DomainDataModule(train, val, test, **{"batch_size": 16} | options)


def read_rows(path="predictions.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
