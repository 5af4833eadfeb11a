"""Run the GPU tests, then the speed benchmark on made-up photographs. Further options go to benchmarks.speed."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import speed
from benchmarks.speed_data import invent_photographs
from benchmarks.speed_timing import DEVICE

ON_THE_DEVICE = ["small_cnn", "alexnet", "overhead", "many_tasks"]  # the other cases time the disk and the decoder


def run_tests() -> int:
    """Return pytest's exit status."""
    return subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=Path(__file__).parents[1]).returncode


def main(args: list[str]) -> None:
    """Print the table for docs/results.md."""
    if DEVICE != "cuda":
        raise SystemExit("error: torch finds no CUDA device. Check the driver, and that torch is a CUDA build.")
    started, failed = time.monotonic(), run_tests()
    with tempfile.TemporaryDirectory() as work:
        photos = invent_photographs(Path(work, "photos"))
        speed.main([str(photos), work, "--repeats", "3", "--cases", *ON_THE_DEVICE, *args])
    print(f"\nThe tests and the benchmark took {time.monotonic() - started:.0f} s.")
    if failed:
        raise SystemExit("error: GPU tests failed. See above the table.")


if __name__ == "__main__":
    main(sys.argv[1:])
