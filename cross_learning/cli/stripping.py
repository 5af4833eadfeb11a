"""strip."""

from collections.abc import Sequence
from pathlib import Path

from cross_learning.cli.options import PlainParser
from cross_learning.errors import require
from cross_learning.training.checkpoints import KEY, read_checkpoint, without_optimizer, write_checkpoint
from cross_learning.training.footprint import amount


def strip(args: Sequence[str]) -> None:
    """Write a checkpoint without its optimizer. It serves for everything but resuming."""
    parser = PlainParser(prog="cross-learning strip", description=strip.__doc__, allow_abbrev=False)
    parser.add_argument("--ckpt_path", type=Path, required=True)
    parser.add_argument(
        "--output", type=Path, required=True, help="FILE.ckpt; name the checkpoint itself to replace it"
    )
    options = parser.parse_args(args)
    require(options.output.suffix == ".ckpt", f"--output is {options.output}. Give a name that ends in .ckpt.")
    checkpoint, size = read_checkpoint(options.ckpt_path, lazily=True), options.ckpt_path.stat().st_size
    require(
        "position" in checkpoint[KEY], "A ranking model has no optimizer to leave out. Use its checkpoint as it is."
    )
    write_checkpoint(without_optimizer(checkpoint), options.output)
    print(f"Checkpoint: {options.output} ({amount(options.output.stat().st_size)}, from {amount(size)})")
