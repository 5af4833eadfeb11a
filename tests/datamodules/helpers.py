from pathlib import Path

import torch

from datamodules import TableDataModule


def csv_data(text, name="t.csv", **options):
    """A table with the columns site and y, from its text."""
    Path(name).write_text(text, encoding="utf-8")
    return TableDataModule(name, **{"domain": "site", "target": "y"} | options)


def gathered(loader, key):
    """One entry of all batches, without the padding."""
    return torch.cat([batch[key][batch["weights"] > 0] for batch in loader]).tolist()
