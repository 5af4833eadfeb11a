"""The solvers against autograd, a convex solver and closed forms."""

import functools
from collections import deque

import cvxpy
import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

from cross_learning.structured import RankTooSmallWarning, fit_weights, outputs, trace_norm
from cross_learning.structured.descent import descent_steps, evaluate
from cross_learning.structured.kernels import Features, Gram, gaussian_kernel
from cross_learning.structured.outputs import Codes, OutputGrams, Task, codes_of
from cross_learning.structured.path import RidgePath, TraceNormPath
from cross_learning.structured.trace_norm import gradient_norm, subspace_rounds, zero_solution

N, D, LAM = 30, 7, 9.0
BLOCKS = [slice(0, 1), slice(1, 3), slice(3, 6)]  # three tasks, whose outputs have 1, 2 and 3 dimensions
RANDOM = np.random.default_rng(0)
X = torch.tensor(RANDOM.normal(size=(N, D)) * np.linspace(0.4, 1.6, D))
Y = X @ torch.tensor(RANDOM.normal(size=(D, 3)) @ RANDOM.normal(size=(3, 6))) / 3 + torch.tensor(
    RANDOM.normal(size=(N, 6))
)
SEEN = torch.tensor(RANDOM.random((N, 3)) < 0.6).repeat_interleave(torch.tensor([1, 2, 3]), dim=1)
ROWS = [SEEN[:, block.start].nonzero()[:, 0] for block in BLOCKS]
TASK_CODES = [Y[rows, block] for rows, block in zip(ROWS, BLOCKS, strict=True)]


def last(solutions):
    return deque(solutions, maxlen=1)[0]


def make_inputs(kind):
    """The inputs, and the map from their left factor to A."""
    return (Features(X), torch.eye(D).double()) if kind == "features" else (Gram(X @ X.T), X.T)


def make_outputs(kind, pattern):
    """The outputs, and the map from their right factor to B."""
    if kind == "codes":
        codes = Y if pattern == "complete" else Y.masked_fill(~SEEN, torch.nan)
        return codes_of(codes, contrasts=pattern == "contrasts"), torch.eye(6).double()
    if pattern == "complete":
        return OutputGrams([Task(torch.arange(N), Y @ Y.T)]), Y.T
    tasks = [Task(rows, codes @ codes.T) for rows, codes in zip(ROWS, TASK_CODES, strict=True)]
    return OutputGrams(tasks), torch.block_diag(*TASK_CODES).T


def squared_error(error, pattern, total):
    """The misfit, written out for numpy-like arrays. Contrasts are the pairs of a row, over its length."""
    if pattern == "complete":
        return total(error)
    rows = [error[row][seen.nonzero()[0]] for row, seen in enumerate(SEEN.numpy()) if seen.any()]
    if pattern == "missing":
        return sum(total(row) for row in rows)
    pairs = [(row, *np.triu_indices(row.shape[0], 1)) for row in rows if row.shape[0] > 1]
    return sum(total(row[i] - row[j]) / row.shape[0] for row, i, j in pairs)


@functools.cache
def convex_optimum(pattern, penalty="trace_norm"):
    w = cvxpy.Variable((D, 6))
    size = cvxpy.normNuc(w) if penalty == "trace_norm" else cvxpy.sum_squares(w) / 2
    misfit = squared_error(X.numpy() @ w - Y.numpy(), pattern, cvxpy.sum_squares) / 2
    problem = cvxpy.Problem(cvxpy.Minimize(misfit + LAM * size))
    problem.solve(solver="SCS", eps=1e-9)
    return torch.tensor(w.value), float(squared_error(Y, pattern, lambda e: e.square().sum())) / 2 - problem.value


OUTPUTS = [
    ("codes", "complete"),
    ("codes", "missing"),
    ("codes", "contrasts"),
    ("gram", "complete"),
    ("gram", "missing"),
]
every_problem = pytest.mark.parametrize(
    ("input_kind", "output_kind", "pattern"), [(kind, *rest) for kind in ("features", "gram") for rest in OUTPUTS]
)


@every_problem
def test_updates_are_the_gradient_in_feature_space(input_kind, output_kind, pattern):
    (inputs, to_a), (codes, to_b) = make_inputs(input_kind), make_outputs(output_kind, pattern)
    generator = torch.Generator().manual_seed(1)
    left, right = (torch.randn(lift.shape[1], 2, generator=generator).double() for lift in (to_a, to_b))
    a, b = (to_a @ left).requires_grad_(), (to_b @ right).requires_grad_()
    misfit = functools.partial(squared_error, pattern=pattern, total=lambda error: error.square().sum() / 2)
    objective = misfit(X @ a @ b.T - Y) + LAM * (a.square().sum() + b.square().sum()) / 2
    objective.backward()
    point = evaluate(inputs, codes, LAM, left, right)
    torch.testing.assert_close(to_a @ point.toward_left, a.grad)
    torch.testing.assert_close(to_b @ point.toward_right, b.grad)
    assert point.gain == pytest.approx((misfit(Y) - objective).item())


def test_a_descent_step_is_the_papers_update():
    kx, ky, eye, step = X @ X.T, Y @ Y.T, torch.eye(N), 1e-3
    inputs, codes = Gram(kx), make_outputs("gram", "complete")[0]
    steps = descent_steps(inputs, codes, LAM, 3, 0, zero_solution(inputs, codes), step)
    before, after = next(steps), next(steps)
    m, n = before.left, before.right
    torch.testing.assert_close(after.left, (1 - LAM * step) * m - step * (kx @ m @ n.T - eye) @ ky @ n)
    torch.testing.assert_close(after.right, (1 - LAM * step) * n - step * (n @ m.T @ kx - eye) @ kx @ m)


@every_problem
@pytest.mark.parametrize("route", ["whole space", "growing subspace", "descent"])
def test_reaches_the_convex_optimum(input_kind, output_kind, pattern, route, monkeypatch):
    if route == "growing subspace":  # small blocks, so that it takes many rounds and some restarts
        for name, value in {"SMALL": 0, "FIRST_BLOCK": 1, "LOOK_AHEAD": 1, "RESTART_ROUNDS": 2}.items():
            monkeypatch.setattr(trace_norm, name, value)
    (inputs, to_a), (codes, to_b) = make_inputs(input_kind), make_outputs(output_kind, pattern)
    rank, solver = (5, "descent") if route == "descent" else (None, "subspace")
    path = TraceNormPath(inputs, codes, rank, solver, 1e-12, None)
    fit = path.solve(LAM)
    expected, gain = convex_optimum(pattern)
    torch.testing.assert_close(to_a @ fit.left @ (to_b @ fit.right).T, expected, atol=2e-5, rtol=0)
    assert path.solution.gain == pytest.approx(gain, rel=1e-7)
    assert fit.converged and fit.certificate == pytest.approx(1, abs=1e-4)
    assert 1 < torch.linalg.matrix_rank(expected, atol=1e-6) < 6
    if rank is None:
        assert fit.left.shape[1] == torch.linalg.matrix_rank(expected, atol=1e-6)


@pytest.mark.parametrize("pattern", ["missing", "contrasts"])
def test_sparse_storage_reaches_the_same_optimum(pattern, monkeypatch):
    monkeypatch.setattr(outputs, "DENSE_SHARE", 1.0)
    fit = TraceNormPath(Features(X), make_outputs("codes", pattern)[0], None, "subspace", 1e-12, None).solve(LAM)
    torch.testing.assert_close(fit.left @ fit.right.T, convex_optimum(pattern)[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize(("solver", "rank"), [("subspace", None), ("descent", 5)])
def test_a_warm_start_opens_and_closes_directions(solver, rank):
    path = TraceNormPath(Features(X), Codes(Y), rank, solver, 1e-12, None)
    for detour in (0.9 * path.grid()[0], LAM / 4):
        path.solve(detour)
        fit = path.solve(LAM)
        torch.testing.assert_close(fit.left @ fit.right.T, convex_optimum("complete")[0], atol=2e-5, rtol=0)


@every_problem
def test_ridge_reaches_the_convex_optimum(input_kind, output_kind, pattern):
    (inputs, to_a), (codes, to_b) = make_inputs(input_kind), make_outputs(output_kind, pattern)
    path = RidgePath(inputs, codes, 1e-16, None)
    path.solve(10 * LAM)
    weights = to_a @ path.solve(LAM).left @ to_b.T
    torch.testing.assert_close(weights, convex_optimum(pattern, "ridge")[0], atol=1e-6, rtol=0)


@every_problem
def test_zero_is_optimal_exactly_from_lam_max(input_kind, output_kind, pattern):
    inputs, codes = make_inputs(input_kind)[0], make_outputs(output_kind, pattern)[0]
    w = torch.zeros(D, 6, dtype=torch.float64, requires_grad=True)
    squared_error(X @ w - Y, pattern, lambda error: error.square().sum() / 2).backward()
    path = TraceNormPath(inputs, codes, None, "subspace", 1e-9, None)
    lam_max = path.grid()[0]
    assert lam_max == pytest.approx(torch.linalg.matrix_norm(w.grad, 2).item())
    assert [path.solve(share * lam_max).left.shape[1] for share in (1.001, 0.999)] == [0, 1]


def test_too_small_a_rank_is_reported_with_the_true_certificate():
    kx, ky = X @ X.T, Y @ Y.T
    for solver in ("subspace", "descent"):
        with pytest.warns(RankTooSmallWarning, match="Rank 1 is too small.*raise rank"):
            weights = fit_weights(kx, ky, LAM, rank=1, solver=solver)
        error = weights(kx) - torch.eye(N)
        top = torch.linalg.eigvals(kx @ error @ ky @ error.T).real.max()
        assert weights.certificate == pytest.approx(top.sqrt().item() / LAM, rel=1e-3)
        assert weights.certificate > 1.5


@pytest.mark.filterwarnings("error")
def test_the_optimums_own_rank_is_enough():
    rank = int(torch.linalg.matrix_rank(convex_optimum("complete")[0], atol=1e-6))
    assert fit_weights(X @ X.T, Y @ Y.T, LAM, rank=rank).left.shape[1] == rank


def test_running_out_of_iterations_is_reported():
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        fit_weights(X @ X.T, Y @ Y.T, LAM, rank=4, solver="descent", max_iter=3)


@pytest.mark.parametrize("penalty", ["trace_norm", "ridge"])
def test_weights_combine_each_tasks_outputs_into_the_optimal_prediction(penalty):
    grams = [codes @ codes.T for codes in TASK_CODES]
    weights = fit_weights(X @ X.T, grams, LAM, rows=ROWS, penalty=penalty, tol=1e-12)
    new = torch.tensor(np.random.default_rng(2).normal(size=(4, D)))
    predicted = weights(new @ X.T) @ torch.block_diag(*TASK_CODES)
    torch.testing.assert_close(predicted, new @ convex_optimum("missing", penalty)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dimension", "dtype"), [(20, torch.float64), (2, torch.float64), (2, torch.float32)])
def test_infinite_dimensional_spaces_close_the_duality_gap(dimension, dtype):
    """Two Gaussian kernels, large enough for the growing subspace. In 2 dimensions they are numerically singular."""
    random = np.random.default_rng(3)
    x = torch.tensor(random.normal(size=(520, dimension)))
    y = torch.sin(2 * x[:, :2]) + 0.3 * torch.tensor(random.normal(size=(520, 2)))
    kx, ky = (gaussian_kernel(z, z, gamma).to(dtype).double() for z, gamma in ((x, 0.5 / dimension), (y, 0.5)))
    inputs, codes = Gram(kx), OutputGrams([Task(torch.arange(520), ky)])
    zero = zero_solution(inputs, codes)
    lam = 0.005 * gradient_norm(inputs, codes, zero)
    found = last(subspace_rounds(inputs, codes, lam, None, 1e-9, zero))
    m, n = found.left, found.right
    error = torch.eye(520) - kx @ m @ n.T
    error_gram = error @ ky @ error.T
    primal = error_gram.trace() / 2 + lam * ((m * (kx @ m)).sum() + (n * (ky @ n)).sum()) / 2
    shrink = min(1, lam / torch.linalg.eigvals(kx @ error_gram).real.max().sqrt())
    dual = shrink * (error * ky).sum() - shrink**2 * error_gram.trace() / 2
    assert primal - dual < 1e-4 * found.gain


def test_the_subspace_solver_needs_a_hundredth_of_the_descents_kernel_products():
    x = torch.tensor(np.random.default_rng(4).normal(size=(520, 10)))
    inputs, codes = Gram(gaussian_kernel(x, x, 0.05)), Codes(x[:, :3].sin() * torch.tensor([3.0, 1.0, 0.5]))
    zero = zero_solution(inputs, codes)
    lam = 0.01 * gradient_norm(inputs, codes, zero)
    rounds = list(subspace_rounds(inputs, codes, lam, 3, 1e-6, zero))
    steps = descent_steps(inputs, codes, lam, 3, 0, zero)
    assert last(next(steps) for _ in range(100 * len(rounds))).gain < rounds[-1].gain


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, Y @ Y.T, LAM), {}, "input_gram must be a square"),
        ((torch.cdist(X, X), Y @ Y.T, LAM), {}, "similarities, not distances"),
        (((X @ X.T).tril(), Y @ Y.T, LAM), {}, "not symmetric"),
        ((X @ X.T, Y[:5] @ Y[:5].T, LAM), {}, "task 0 has 5 rows"),
        ((X @ X.T, [Y[:2] @ Y[:2].T], LAM), {"rows": [[0, N]]}, "indices below 30"),
        ((X @ X.T, Y @ Y.T, 0), {}, "regularization is 0"),
        ((X @ X.T, Y @ Y.T, LAM), {"solver": "descent"}, "pass rank"),
    ],
)
def test_unusable_kernel_problems_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        fit_weights(*arguments, **options)
