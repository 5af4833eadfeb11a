"""Run the jobs that have no result yet, then print the tables of all that have one."""

import argparse
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks import sites
from benchmarks.sites import intervals, mixed_models, published, speed, table
from benchmarks.sites.files import Job, read_results

PARTS = {"table": table, "published": published, "mixed_models": mixed_models, "intervals": intervals, "speed": speed}


def shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError("write I/N with I from 1 to N, such as 1/2")
    return int(match[1]), int(match[2])


def parse(args: Sequence[str] | None) -> argparse.Namespace:
    names = sorted({name for part in PARTS.values() for name, _, _ in part.PLAN})
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sites", description=sites.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    for flag, choices in (("--parts", list(PARTS)), ("--methods", table.METHODS), ("--sets", names)):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=", ".join(choices))
    parser.add_argument("--shard", type=shard, default=(1, 1), metavar="I/N", help="run the Ith of every N cases")
    parser.add_argument("--only", choices=["run", "report"], help="leave out the other")
    return parser.parse_args(args)


def jobs(options: argparse.Namespace) -> Iterator[Job]:
    """All methods of a case fall to one shard, so that their times are taken side by side."""
    index, count = options.shard
    cases = [(part, *case) for part in options.parts for case in PARTS[part].PLAN if case[0] in options.sets]
    for part, name, split, methods in cases[index - 1 :: count]:
        for method in methods:
            if method in options.methods:
                yield Job(options.data, options.work, part, name, split, method)


def attempt(job: Job) -> bool:
    """A failure is shown, and holds up no other job. No score is shown."""
    start = time.process_time()
    try:
        with threadpool_limits(1):
            job.save(PARTS[job.part].run(job))
    except Exception:
        print(f"{job} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return False
    print(f"{job}: {time.process_time() - start:.1f} s", file=sys.stderr)
    return True


def main(args: Sequence[str] | None = None) -> None:
    options = parse(args)
    failed = []
    if options.only != "report":
        failed = [job for job in jobs(options) if not (job.result_file.exists() or attempt(job))]
    if options.only != "run":
        for part in options.parts:
            if results := read_results(options.work, part):
                print("\n".join(PARTS[part].report(results)))
    if failed:
        raise SystemExit(f"Failed: {'; '.join(map(str, failed))}")


if __name__ == "__main__":
    main()
