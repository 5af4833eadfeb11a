"""Segment retinal vessels for several clinics, by each method, from plain loaders. See docs/results.md.

DATA holds CLINIC/{train,test}/images/NAME.jpg, and the masks as CLINIC/{train,test}/masks/NAME.png. The last fifth of a
clinic's training images, by name, validates. On the first seed every method chooses among the same learning rates, and
cross-learning then among three epsilons, by the mean over clinics of validation Dice at the last epoch. Only the chosen
settings are scored on the test images. Finished runs are kept in WORK.
"""

import argparse
import functools
import json
import logging
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import cross_learning
from cross_learning.sweep.intervals import over_seeds
from examples.segmentation import UNet

METHODS = {
    "consensus": cross_learning.Consensus,
    "agnostic": cross_learning.Agnostic,
    "fine-tuning": cross_learning.FineTuning,
    "cross-learning": cross_learning.FunctionalCrossLearning,
    "auto": functools.partial(cross_learning.FunctionalCrossLearning, epsilon="auto"),
}
RATES, EPSILONS, TUNING_EPSILON = (0.003, 0.01, 0.03), (0.01, 0.05, 0.25), 0.05
CROP, CROPS_PER_CLINIC, STEPS_PER_EPOCH = 32, 6, 12


@functools.cache
def read(file):
    """An image at half its size, less its local mean and standardised, and its mask."""
    pixels = torch.tensor(np.array(Image.open(file).convert("RGB").reduce(2))).permute(2, 0, 1).float()
    mask = Image.open(file.parents[1] / "masks" / f"{file.stem}.png").convert("L").reduce(2)
    pixels -= functional.avg_pool2d(pixels, 15, 1, 7, count_include_pad=False)
    return pixels / pixels.std((1, 2), keepdim=True), torch.tensor(np.array(mask) >= 127).long()


class Crops(Dataset):
    """An epoch's random crops."""

    def __init__(self, pairs):
        self.pairs = pairs

    def __len__(self):
        return CROPS_PER_CLINIC * STEPS_PER_EPOCH

    def __getitem__(self, index):
        image, mask = self.pairs[torch.randint(len(self.pairs), ())]
        top, left = (int(torch.randint(side - CROP + 1, ())) for side in mask.shape)
        return image[:, top : top + CROP, left : left + CROP], mask[top : top + CROP, left : left + CROP]


def loaders(data, stage):
    """Crops for training, and whole images for scoring."""
    found = {}
    for folder in sorted(data.glob("*/test/images" if stage == "test" else "*/train/images")):
        files = sorted(folder.glob("*.jpg"))
        cut = len(files) - max(1, len(files) // 5)
        pairs = list(map(read, {"train": files[:cut], "val": files[cut:], "test": files}[stage]))
        found[folder.parts[-3]] = DataLoader(Crops(pairs), CROPS_PER_CLINIC) if stage == "train" else DataLoader(pairs)
    return found


def dice(options, stage, method, setting, seed):
    """Each clinic's Dice in percent. A run is trained once, and scored once for each stage."""
    run = options.work / "_".join(map(str, [method, *setting.values(), "epochs", options.epochs, "seed", seed]))
    if (result := run / f"{stage}.json").exists():
        return json.loads(result.read_text())["dice"]
    started, checkpoint = time.process_time(), run / "last.ckpt"
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(max_epochs=options.epochs, check_val_every_n_epoch=options.epochs, devices=1, **quiet)
    if not checkpoint.exists():
        seed_everything(seed, verbose=False)
        val = loaders(options.data, "val") if method == "auto" else None  # which sets its multipliers
        trainer.fit(METHODS[method](network=UNet(3), **setting), loaders(options.data, "train"), val)
        trainer.save_checkpoint(checkpoint, weights_only=True)
    model, scored = cross_learning.load(checkpoint, network=UNet(3)), loaders(options.data, stage)
    scores = trainer.test(model, scored, verbose=False)[0]
    found = {clinic: 100 * scores[f"test/dice/{clinic}"] for clinic in scored}
    record = {"dice": found, "last_epoch": model.history[-1:], "cpu_seconds": time.process_time() - started}
    result.with_suffix(".partial").write_text(json.dumps(record))
    result.with_suffix(".partial").replace(result)
    print(f"{run.name}, {stage}: {np.mean(list(found.values())):.1f} in {record['cpu_seconds']:.0f} s", flush=True)
    return found


def choose(options, method):
    """The setting that validates best on the first seed."""

    def best(settings):
        return max(settings, key=lambda setting: np.mean(list(dice(options, "val", method, setting, 0).values())))

    if method != "cross-learning":
        return best([{"lr": lr} for lr in RATES])
    setting = best([{"lr": lr, "epsilon": TUNING_EPSILON} for lr in RATES])
    return best([setting | {"epsilon": epsilon} for epsilon in EPSILONS])


def report(chosen, scores):
    """Means and 95% intervals over the seeds. Differences are paired by seed."""
    clinics = list(scores["consensus"][0])
    rows = {method: np.array([list(found.values()) for found in seeds]) for method, seeds in scores.items()}
    ours, others = list(METHODS)[3:], list(METHODS)[:3]
    rows |= {f"{method} minus {other}": rows[method] - rows[other] for method in ours for other in others}
    print("| " + " | ".join(["Method", *clinics, "Mean", "Chosen"]) + " |\n" + "|---" * (len(clinics) + 3) + "|")
    for title, values in rows.items():
        cells = [f"{column.mean():.1f} ± {over_seeds(column):.1f}" for column in (*values.T, values.mean(1))]
        print("| " + " | ".join([title, *cells, str(chosen.get(title, "-"))]) + " |")


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args(args)
    if not any(options.data.glob("*/train/images/*.jpg")):
        parser.error(f"{options.data} holds no CLINIC/train/images/NAME.jpg")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        chosen = {method: choose(options, method) for method in METHODS}
        seeds = range(options.seeds)
        report(chosen, {m: [dice(options, "test", m, chosen[m], seed) for seed in seeds] for m in METHODS})


if __name__ == "__main__":
    main()
