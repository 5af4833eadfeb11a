"""The runs stored in fixtures/release_dfa77c2_transformers_5_0.tar.xz, whose layers later versions name otherwise.

`python -m tests.released.cases_transformers NAME` stored them, under that release and transformers 5.0.0.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests import encoders
from tests.helpers import image_tree
from tests.released.cases import command, read_columns
from tests.released.cases_dfa77c2 import CPU, IMAGES, adapters, store_checkpoint

RUNS = {
    "vit_copies": "--model.network hf/./vit",
    "vit_backbone": "--model.backbone hf/./vit --model.network linear",
    "dinov2_copies": "--model.network hf/./dinov2",
    "dinov2_adapters": f"--model.network hf/./dinov2 --model.epsilon 10 {adapters('layers: 6, lr_factor: 10')}",
    "dinov2_half_a_block": f"--model.network hf/./dinov2 {adapters('layers: 5')}",
}
RESUMABLE = ("vit_backbone", "dinov2_copies")


def predictions(checkpoint):
    command(f"predict --ckpt_path {checkpoint} --inputs images/art/cat --domain art")
    return dict(read_columns("predictions.csv"))


def continued(name):
    command(f"fit --ckpt_path {name}/last.ckpt --name {name}_continued {CPU}")
    return predictions(f"runs/{name}_continued/checkpoints/last.ckpt")


def store_runs():
    image_tree(Path("images"), count=6)
    encoders.SIZES.update(hidden_size=4, intermediate_size=4, initializer_range=0.5)
    encoders.image_model(Path("vit"), "ViT")
    encoders.image_model(Path("dinov2"))
    for name, options in RUNS.items():
        command(f"fit {IMAGES} {options} {CPU} --name {name}")
        store_checkpoint(f"runs/{name}/checkpoints/last.ckpt", name)
    expected = {"predictions": {name: predictions(f"{name}/last.ckpt") for name in RUNS}}
    Path("expected.json").write_text(json.dumps(expected | {"continued": {n: continued(n) for n in RESUMABLE}}))
    Path("predictions.csv").unlink()
    for made in ("runs", "cache", "vit", "dinov2"):
        shutil.rmtree(made)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        store_runs()
        shutil.make_archive(str(archive), "xztar")
