"""How fast the solvers are, in one thread's CPU time, on Jester 1.

python benchmarks/ranking_speed.py solvers FILE [--missing] [--kernel linear]
python benchmarks/ranking_speed.py scale FILE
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

from cross_learning.structured import PairwiseLoss, RatingFeatures, TraceNormEstimator
from cross_learning.structured.descent import descent_steps
from cross_learning.structured.kernels import Gram, center_gram_, gaussian_kernel
from cross_learning.structured.outputs import OutputGrams, Task
from cross_learning.structured.trace_norm import gradient_norm, subspace_rounds, zero_solution
from datamodules.ratings import halve
from datamodules.ratings_files import find_ratings, read_ratings

SAMPLES, RANK, GAP = 2000, 20, 1e-6
TRIAL_STEPS = 150


def problem(ratings, kernel, missing):
    """Rank all 100 jokes from a random half of the ratings, for users who rated every one.

    lam is the one that validation picks at this rank. With `missing`, only the other half is seen as output.
    """
    complete = ratings[~np.isnan(ratings).any(1)][: SAMPLES + 1000]
    known, held_out = halve(complete, np.random.default_rng(0))
    inputs, outputs = RatingFeatures().fit(known[:SAMPLES]).transform(known), held_out if missing else complete
    model = TraceNormEstimator(PairwiseLoss(), kernel=kernel, rank=RANK, tol=1e-4)
    model.fit(inputs[:SAMPLES], outputs[:SAMPLES], (inputs[SAMPLES:], held_out[SAMPLES:]))
    features = torch.from_numpy(inputs[:SAMPLES])
    gram = features @ features.T if kernel == "linear" else gaussian_kernel(features, features, model.predictor_.gamma)
    center_gram_(gram)
    codes = PairwiseLoss().encode(outputs[:SAMPLES], gram.device).outputs
    if not missing:  # both solvers get two kernel matrices, which is Algorithm 1's input
        codes = OutputGrams([Task(torch.arange(SAMPLES), codes.values @ codes.values.T)], SAMPLES)
    return Gram(gram), codes, model.regularization_


def time_to_gap(solutions, best, limit):
    """Seconds, iterations and gap when the gap first reaches `GAP`, or when `limit` seconds have passed."""
    start = time.process_time()
    for count, solution in enumerate(solutions, start=1):
        seconds, gap = time.process_time() - start, 1 - solution.gain / best
        if gap <= GAP or seconds > limit or not gap < 1e6:
            return seconds, count, gap
    return seconds, count, gap


def solvers(ratings, arguments):
    inputs, outputs, lam = problem(ratings, arguments.kernel, arguments.missing)
    zero = zero_solution(inputs, outputs)
    lam_max = gradient_norm(inputs, outputs, zero)
    best = deque(subspace_rounds(inputs, outputs, lam, RANK, 1e-12, zero), maxlen=1)[0]
    print(f"lam {lam / lam_max:.3f} of lam_max, rank {best.left.shape[1]}, certificate {best.certificate:.4f}")
    runs = sorted(time_to_gap(subspace_rounds(inputs, outputs, lam, RANK, 0, zero), best.gain, 60) for _ in range(5))
    fast, rounds, gap = runs[2]
    print(f"subspace: {fast:.3f} s (median of 5, {runs[0][0]:.3f} to {runs[4][0]:.3f}), {rounds} rounds, gap {gap:.1e}")

    def gain_after_trial(step):
        steps = itertools.islice(descent_steps(inputs, outputs, lam, RANK, 0, zero, step), TRIAL_STEPS)
        for count, solution in enumerate(steps):
            if count > 10 and not solution.gain > -best.gain:
                break
        return solution.gain if count == TRIAL_STEPS - 1 else -np.inf

    # The longest stable step is the fastest. Neither the search nor the descent's set-up is charged to it.
    step, gain = 1 / (lam + lam_max), -np.inf
    while (longer := gain_after_trial(step)) == -np.inf:
        step /= 2
    while longer > gain:
        step, gain = step * 1.15, longer
        longer = gain_after_trial(step)
    steps = descent_steps(inputs, outputs, lam, RANK, 0, zero, step / 1.15)
    next(steps)
    slow, count, gap = time_to_gap(steps, best.gain, arguments.limit)
    print(f"descent at {step / 1.15 * lam_max:.2f} / lam_max: {slow:.1f} s, {count} steps, gap {gap:.1e}")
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
    parser.add_argument("--kernel", choices=["gaussian", "linear"], default="gaussian")
    parser.add_argument("--missing", action="store_true", help="see half of each user's outputs")
    parser.add_argument("--limit", type=float, default=120, help="seconds after which the descent is stopped")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    read = read_ratings(find_ratings(arguments.root))
    ratings = read.matrix(np.arange(len(read.users)), read.items)
    (solvers if arguments.benchmark == "solvers" else scale)(ratings, arguments)


if __name__ == "__main__":
    main()
