from pathlib import Path

import numpy as np
import pandas as pd
import torch

from datamodules import TableDataModule
from datamodules.unlabelled import read_inputs


def plots(rows=60):
    """A clean table of three sites, all in text as a file has it."""
    rng = np.random.default_rng(0)
    width, depth = rng.uniform(20, 70, rows).round(1), rng.uniform(1, 9, rows).round(2)
    columns = {
        "site": np.resize(["north", "south", "west"], rows),
        "width": width,
        "depth": depth,
        "kind": rng.choice(["elm", "fir", "oak"], rows),
        "y": (width / 2 + depth + rng.normal(size=rows)).round(2),
    }
    return pd.DataFrame(columns).astype(str)


def cycled(*cells, rows=60):
    return np.resize(cells, rows)


def saved(frame, name="t.csv"):
    frame.to_csv(name, index=False)
    return Path(name)


def opened(source, **options):
    return TableDataModule(source, **{"domain": "site", "target": "y"} | options)


def read(frame, **options):
    """The data module of a frame that has gone through a CSV file."""
    data = opened(saved(frame), **options)
    data.summary()
    return data


def sizes(data):
    return {name: sum(counts.values()) for name, counts in data.summary()["domains"].items()}


def notes(data):
    return "\n".join(data.summary()["problems"])


def column(data, name):
    return next(entry for entry in data.summary()["columns"] if entry["name"] == name)


def served(data):
    """All that a model gets to see."""
    loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    torch.manual_seed(0)
    batches = [[batch[key].tolist() for key in ("inputs", "targets")] for loader in loaders for batch in loader]
    return data.spec["domains"], data.spec["classes"], batches


def for_prediction(frame, spec, **options):
    """The domains and inputs that `predict` reads from a frame that has gone through a CSV file."""
    ((_, domains, inputs),) = read_inputs(saved(frame, "new.csv"), spec, options)
    return domains, inputs.tolist()
