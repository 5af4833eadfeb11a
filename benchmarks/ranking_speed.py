"""How fast the solvers are, in one thread's CPU time, on Jester 1.

python -m benchmarks.ranking_speed solvers FILE [--missing] [--rank 20]
python -m benchmarks.ranking_speed scale FILE
"""

import argparse
import itertools
import resource
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_array

from cross_learning.structured import PairwiseLoss, RatingFeatures, TraceNormEstimator
from cross_learning.structured.descent import descent_steps
from cross_learning.structured.kernels import Gram, center_gram_, gaussian_kernel
from cross_learning.structured.outputs import OutputGrams, Task
from cross_learning.structured.trace_norm import gradient_norm, subspace_rounds, zero_solution
from datamodules.ratings import RatingsDataModule, splitting

SAMPLES, GAP = 2000, 1e-6
TRIAL_STEPS = 120


def halve(ratings, random):
    rated = ~np.isnan(ratings)
    return map(splitting.dense, splitting.halve(csr_array((ratings[rated], rated.nonzero()), ratings.shape), random))


def problem(ratings, rank, missing):
    """Rank all 100 jokes from a random half of the ratings, for users who rated every one.

    lam is the one that validation picks at this rank. With `missing`, only the other half is seen as output.
    """
    complete = ratings[~np.isnan(ratings).any(1)][: SAMPLES + 1000]
    known, held_out = halve(complete, np.random.default_rng(0))
    inputs, outputs = RatingFeatures().fit(known[:SAMPLES]).transform(known), held_out if missing else complete
    model = TraceNormEstimator(PairwiseLoss(), kernel="gaussian", rank=rank, tol=1e-4)
    model.fit(inputs[:SAMPLES], outputs[:SAMPLES], (inputs[SAMPLES:], held_out[SAMPLES:]))
    features = torch.from_numpy(inputs[:SAMPLES])
    gram = gaussian_kernel(features, features, model.predictor_.gamma)
    center_gram_(gram)
    codes = PairwiseLoss().encode(outputs[:SAMPLES], gram.device).outputs
    if not missing:  # both solvers get two kernel matrices, which is Algorithm 1's input
        codes = OutputGrams([Task(torch.arange(SAMPLES), codes.values @ codes.values.T)])
    return Gram(gram), codes, model.regularization_


def time_to_gap(solutions, best, limit):
    """Seconds, iterations and gap when the gap first reaches `GAP`, or when `limit` seconds have passed."""
    start = time.process_time()
    for count, solution in enumerate(solutions, start=1):
        seconds, gap = time.process_time() - start, 1 - solution.gain / best
        if gap <= GAP or seconds > limit:
            return seconds, count, gap
    raise RuntimeError("The solver stopped short of the gap.")


def longest_stable_step(inputs, outputs, lam, optimum, too_long):
    """Bisect for the fastest constant step. It is judged at the optimum, where the curvature is higher than on the way.

    A step that only looks good early on ends up oscillating, which would flatter the other solver.
    """
    stable, unstable = too_long / 8, too_long
    for _ in range(6):
        step = (stable * unstable) ** 0.5
        trial = itertools.islice(
            descent_steps(inputs, outputs, lam, optimum.left.shape[1], 0, optimum, step), TRIAL_STEPS
        )
        if all(after.gain > before.gain for before, after in itertools.pairwise(trial)):
            stable = step
        else:
            unstable = step
    return 0.98 * stable


def solvers(ratings, arguments):
    rank = arguments.rank
    inputs, outputs, lam = problem(ratings, rank, arguments.missing)
    zero = zero_solution(inputs, outputs)
    lam_max = gradient_norm(inputs, outputs, zero)
    best = deque(subspace_rounds(inputs, outputs, lam, rank, 1e-11, zero), maxlen=1)[0]
    print(f"lam {lam / lam_max:.3f} of lam_max, rank {best.left.shape[1]}, certificate {best.certificate:.4f}")
    runs = sorted(time_to_gap(subspace_rounds(inputs, outputs, lam, rank, 0, zero), best.gain, 60) for _ in range(5))
    fast, rounds, gap = runs[2]
    print(f"subspace: {fast:.3f} s (median of 5, {runs[0][0]:.3f} to {runs[4][0]:.3f}), {rounds} rounds, gap {gap:.1e}")

    start = time.process_time()
    deque(subspace_rounds(inputs, outputs, lam, rank, GAP, zero), maxlen=0)
    print(f"subspace, until it stops by itself: {time.process_time() - start:.3f} s")
    step = longest_stable_step(inputs, outputs, lam, best, 1.5 / lam_max)
    steps = descent_steps(inputs, outputs, lam, best.left.shape[1], 0, zero, step)
    next(steps)  # neither the search for the step nor the descent's set-up is charged to it
    slow, count, gap = time_to_gap(steps, best.gain, arguments.limit)
    print(f"descent at {step * lam_max:.2f} / lam_max: {slow:.1f} s, {count} steps, gap {gap:.1e}")
    print(f"speed-up: {'' if gap <= GAP else 'over '}{slow / fast:.0f}")


def scale(ratings, arguments):
    """Every user trains, on both halves of four fifths of their ratings. The last fifth chooses lam."""
    random = np.random.default_rng(0)
    hidden = random.random(ratings.shape) < 0.2
    train, validation = np.where(hidden, np.nan, ratings), np.where(hidden, ratings, np.nan)
    features = RatingFeatures().fit(train)
    first, second = halve(train, random)
    inputs, outputs = features.transform(np.r_[first, second]), np.r_[second, first]
    model = TraceNormEstimator(PairwiseLoss(popularity=features.popularity_))
    model.fit(inputs, outputs, (features.transform(first), validation))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{len(ratings):,} users, {len(inputs):,} examples, {len(model.path_)} values of lam")
    print(f"rank {model.rank_}, certificate {model.certificate_:.4f}")
    print(f"whole process, imports and reading included: {time.process_time():.1f} s, {peak / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["solvers", "scale"])
    parser.add_argument("root", type=Path, help="the Jester 1 file, or its folder")
    parser.add_argument("--rank", type=int, help="a limit for both; by default the descent is told the optimum's rank")
    parser.add_argument("--missing", action="store_true", help="see half of each user's outputs")
    parser.add_argument("--limit", type=float, default=300, help="seconds after which the descent is stopped")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    read = RatingsDataModule(arguments.root).ratings
    ratings = splitting.dense(read.sparse(np.arange(len(read.users)), read.items))
    (solvers if arguments.benchmark == "solvers" else scale)(ratings, arguments)


if __name__ == "__main__":
    main()
