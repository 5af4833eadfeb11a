"""Time the `scratch` preset's default sweep against release 0.1.0's, and compare the results. See docs/sweeps.md.

Both run with their default options, one after the other, on a cache that is already built. Sums in torch depend on the
number of threads, and today's jobs have one each. So the results are compared with a further sweep, which is not
timed: the release's first seed on one thread.
"""

import argparse
import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

RELEASE = "42a0912"
HERE = Path(__file__).resolve().parents[1]


def start(code: Path, line: list[str], threads: int, log: Path) -> subprocess.Popen:
    """The command of one checkout, with its output in a file."""
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    environment |= {"PYTHONPATH": str(code), "CUDA_VISIBLE_DEVICES": ""}
    with log.open("a", encoding="utf-8") as file:
        command = [sys.executable, "-P", "-m", "cross_learning", *line]
        return subprocess.Popen(command, env=environment, stdout=file, stderr=file)


def results_of(folder: Path) -> dict[str, dict[str, float]]:
    """Each run's scores. A failed run has none."""
    files = sorted(folder.glob("runs/*/result.json"))
    return {file.parent.name: json.loads(file.read_bytes()).get("metrics", {}) for file in files}


def differences(released: dict[str, dict[str, float]], ours: dict[str, dict[str, float]]) -> list[float]:
    """For each score of each released run, how far ours is from it. Infinite where ours lacks it."""
    return [
        abs(ours.get(run, {}).get(tag, float("inf")) - value)
        for run, scores in released.items()
        for tag, value in scores.items()
    ]


def main(args: list[str] | None = None) -> None:
    """Print both times, and fail unless the results are the same. Further options go to every sweep."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a domain/class/image tree")
    parser.add_argument("work", type=Path, help="a new folder for the sweeps")
    parser.add_argument("--released", type=Path, help=f"a checkout of the release; by default {RELEASE} from git")
    parser.add_argument("--cores", type=int, default=2)
    options, extra = parser.parse_known_args(args)
    if (work := options.work.resolve()).exists():
        parser.error(f"{work} exists, and a resumed sweep cannot be timed. Name a new folder.")
    work.mkdir(parents=True)
    if (released := options.released) is None:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE, check=True, capture_output=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(released := work / "code")
    checkouts, log = {"released": released.resolve(), "now": HERE}, work / "log.txt"

    def line(command: str, name: str, *more: str) -> list[str]:
        data = ["--data.root", str(options.data), "--data.cache_dir", str(work / f"cache_{name}")]
        return [command, "--config", "scratch", *data, *more]

    def seconds(*processes: subprocess.Popen) -> float:
        began = time.perf_counter()
        if any([process.wait() for process in processes]):  # noqa: C419 - all must be waited for
            raise SystemExit(f"A command failed. See {log}.")
        return time.perf_counter() - began

    sized = [word for pair in itertools.pairwise(extra) if pair[0] == "--data.image_size" for word in pair]
    seconds(*(start(code, line("prepare", name, *sized), 1, log) for name, code in checkouts.items()))
    times = {}
    for name, code in checkouts.items():
        times[name] = seconds(
            start(code, line("sweep", name, *extra, "--output", str(work / name)), options.cores, log)
        )
        print(f"{name}: {times[name]:.0f} s for {len(results_of(work / name))} runs", flush=True)
    print(f"Share of the released time on {options.cores} cores: {times['now'] / times['released']:.0%}", flush=True)

    check = line("sweep", "released", *extra, "--seeds", "1", "--output", str(work / "check"))
    shards = (f"{i}/{options.cores}" for i in range(options.cores))
    seconds(*(start(checkouts["released"], [*check, "--shard", shard], 1, log) for shard in shards))
    ours, timed, single = (results_of(work / name) for name in ("now", "released", "check"))
    apart = differences(single, ours)
    print(f"Against the release on one thread: {len(single)} runs, {len(apart)} scores, at most {max(apart):g} apart")
    tag = "test/accuracy_mean"
    moved = [abs(ours[run][tag] - timed[run][tag]) for run in timed if tag in ours.get(run, {}) and tag in timed[run]]
    print(
        f"Against the timed release on {options.cores} threads: {tag} of the {len(moved)} runs with the same name is "
        f"{100 * sum(moved) / len(moved):.2f} points apart on average, and at most {100 * max(moved):.2f}"
    )
    if max(apart) > 1e-6:
        raise SystemExit("The results differ.")


if __name__ == "__main__":
    main()
