"""The site layer against dense solves, a direct maximisation of the restricted likelihood, and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import linalg, optimize, special, stats

from cross_learning import UsageError
from cross_learning.core.sites import likelihoods, system
from cross_learning.core.sites.fitting import Fit, Structure
from cross_learning.core.sites.layer import SharedPart, SiteLayer, without_sums
from cross_learning.core.sites.spread import Spread, count_quantiles
from cross_learning.core.sites.system import Rows

SITES = 30
KINDS = {
    "numbers": likelihoods.Gaussian(),
    "labels": likelihoods.Bernoulli(),
    "classes": likelihoods.Categorical(),
    "counts": likelihoods.NegativeBinomial(),
}


def sample(kind="numbers", levels=(), count=600):
    """Uneven sites with a level and a slope on x1. `nested` groups hold two sites each, and others are crossed."""
    rng, outputs = np.random.default_rng(0), {"labels": 2, "classes": 3}.get(kind, 1)
    sites = np.r_[np.arange(SITES).repeat(2), rng.choice(SITES, count - 2 * SITES, p=rng.dirichlet([1] * SITES))]
    x = np.c_[np.ones(count), rng.normal(size=(count, 2))]
    groups = np.zeros((count, len(levels)), int)
    for i, size in enumerate(levels):
        groups[:, i] = 1 + (sites // 2 if size == SITES // 2 else rng.integers(size, size=count))
    effects = rng.multivariate_normal([0, 0], [[0.8, 0.25], [0.25, 0.3]], (SITES, outputs))
    f = x @ rng.normal(size=(3, outputs)) / 2 + np.einsum("nok,nk->no", effects[sites], x[:, :2])
    f += sum(0.7 * rng.normal(size=(size + 1, outputs))[groups[:, i]] for i, size in enumerate(levels))
    y = {
        "numbers": lambda: f + 0.5 * rng.normal(size=f.shape),
        "labels": lambda: np.where(rng.random(f.shape) < 0.1, np.nan, rng.random(f.shape) < special.expit(f)),
        "classes": lambda: np.eye(3)[(f + rng.gumbel(size=f.shape)).argmax(1)],
        "counts": lambda: rng.poisson(np.exp(f + 1) * rng.gamma(2, 0.5, f.shape)).astype(float),
    }[kind]()
    parts = (sites, np.zeros_like(f), x, np.zeros((count, outputs, 0)), groups)
    return Rows(*map(torch.from_numpy, parts)), torch.from_numpy(y), torch.from_numpy(rng.uniform(0.5, 1.5, count))


def fitted(rows, y, weights=None, kind="numbers", levels=(), own=(0, 1), rounds=80, epsilon=None):
    layer = SiteLayer(KINDS[kind], SITES, SharedPart(y.shape[1]).double()).double()
    structure = Structure([0, 0, 0], own, range(len(own)), levels, epsilon)
    fit = Fit(layer, structure, rows, y, torch.ones(len(y)) if weights is None else weights)
    return layer, fit.run(rounds, 1e-7), fit


def dense(rows, layer, variances, levels):
    """The whole design, and the prior's precision."""
    x, sites = rows.features.numpy(), np.eye(SITES)[rows.sites]
    own = (sites[:, :, None] * x[:, None, layer.own.numpy()]).reshape(len(x), -1)
    groups = [np.eye(size + 1)[rows.groups[:, i]][:, 1:] for i, size in enumerate(levels)]
    precisions = [np.eye(size) / float(variances.groups[i]) for i, size in enumerate(levels)]
    precision = linalg.block_diag(1e-4 * np.eye(3), *[np.linalg.inv(layer.prior)] * SITES, *precisions)
    return np.hstack([x, own, *groups]), precision


@pytest.mark.parametrize("levels", [(), (15, 40)])
@pytest.mark.parametrize("kind", KINDS)
def test_it_finds_the_minimum_that_scipy_finds_on_the_dense_design(kind, levels):
    rows, y, weights = sample(kind, levels)
    layer, variances, _ = fitted(rows, y, weights, kind, levels, rounds=25)
    (design, precision), spread = dense(rows, layer, variances, levels), float(layer.dispersion[0])
    root = np.linalg.inv(np.linalg.cholesky(design.T @ design + precision))  # coordinates in which scipy is quick
    design, precision = torch.from_numpy(design @ root.T), torch.from_numpy(root @ precision @ root.T)

    def objective(numbers):
        numbers = torch.tensor(numbers.reshape(-1, y.shape[1]), requires_grad=True)
        f, kinds = design @ numbers, torch.distributions
        log_likelihood = {
            "numbers": lambda: kinds.Normal(f, spread**0.5).log_prob(y).sum(1),
            "labels": lambda: (kinds.Bernoulli(logits=f).log_prob(y.nan_to_num()) * ~y.isnan()).sum(1),
            "classes": lambda: kinds.Categorical(logits=f).log_prob(y.argmax(1)),
            "counts": lambda: kinds.NegativeBinomial(1 / spread, logits=f + np.log(spread)).log_prob(y).sum(1),
        }[kind]()
        (value := (numbers * (precision @ numbers)).sum() / 2 - weights @ log_likelihood).backward()
        return value.item(), numbers.grad.numpy().ravel()

    best = optimize.minimize(objective, np.zeros(len(root) * y.shape[1]), jac=True, method="L-BFGS-B", tol=1e-11).x
    expected = KINDS[kind].mean(design @ torch.from_numpy(best).view(-1, y.shape[1]))
    torch.testing.assert_close(KINDS[kind].mean(layer(rows)[0]), expected, atol=5e-3, rtol=5e-3)


def test_variances_coefficients_and_site_effects_are_those_of_statsmodels():
    rows, y, _ = sample()
    (layer, _, fit), x = fitted(rows, y), rows.features.numpy()
    peer = sm.MixedLM(y[:, 0].numpy(), x, rows.sites.numpy(), x[:, :2]).fit(reml=True)
    np.testing.assert_allclose(layer.prior, peer.cov_re, rtol=5e-3)
    np.testing.assert_allclose(layer.dispersion, peer.scale, rtol=1e-3)
    np.testing.assert_allclose(layer.shared.weights[0], peer.fe_params, atol=1e-4)
    np.testing.assert_allclose(fit.solution.arrow.shared[0].diagonal().sqrt(), peer.bse_fe, rtol=1e-2)
    np.testing.assert_allclose(layer.effects[1:, 0], np.stack(list(peer.random_effects.values())), atol=1e-3)
    means = [x[rows.sites == t, :2].mean(0) for t in range(SITES)]
    expected = [mean @ np.asarray(peer.random_effects_cov[t]) @ mean for t, mean in enumerate(means)]
    np.testing.assert_allclose(layer.variances[1:, 0, 1], expected, rtol=5e-3)


@pytest.mark.parametrize(("levels", "tolerance"), [((40,), 0.05), ((300,), 0.1), ((15,), 0.35)])
def test_further_groups_get_about_the_variances_of_the_restricted_likelihood(levels, tolerance):
    rows, y, _ = sample(levels=levels)
    layer, variances, _ = fitted(rows, y, levels=levels, own=(0,))
    x, y = rows.features.numpy(), y.numpy()
    same = [np.equal.outer(codes, codes) for codes in (rows.sites.numpy(), rows.groups[:, 0].numpy(), range(len(x)))]

    def cost(logs):
        factor = linalg.cho_factor(sum(np.exp(v) * part for v, part in zip(logs, same, strict=True)))
        information, pulled = x.T @ linalg.cho_solve(factor, x), linalg.cho_solve(factor, y)
        fit = y.T @ pulled - pulled.T @ x @ np.linalg.solve(information, x.T @ pulled)
        return 2 * np.log(factor[0].diagonal()).sum() + np.linalg.slogdet(information)[1] + fit.item()

    found = [layer.prior.item(), variances.groups.item(), layer.dispersion.item()]
    np.testing.assert_allclose(found, np.exp(optimize.minimize(cost, np.log(found), tol=1e-2).x), rtol=tolerance)


def test_overdispersion_is_found():
    rows, y, _ = sample("counts", count=4000)
    assert fitted(rows, y, kind="counts", rounds=30)[0].dispersion.item() == pytest.approx(0.5, rel=0.15)


def test_sums_add_over_batches(monkeypatch):
    rows, y, weights = sample()
    whole = fitted(rows, y, weights, rounds=5)[0]
    monkeypatch.setattr(system, "_NUMBERS_AT_ONCE", 100)
    monkeypatch.setattr(system, "_MOST_KEPT_NUMBERS", 0)
    torch.testing.assert_close(fitted(rows, y, weights, rounds=5)[0].state_dict(), whole.state_dict())


def test_left_out_errors_are_those_of_solving_without_the_row():
    rows, y, _ = sample()
    layer, variances, fit = fitted(rows, y, own=(0,))
    design, precision = dense(rows, layer, variances, ())
    hat = design @ np.linalg.solve(design.T @ design + layer.dispersion.item() * precision, design.T)
    exact = (y.numpy() - hat @ y.numpy())[:, 0] / (1 - hat.diagonal())
    np.testing.assert_allclose((y - fit.left_out()["outputs"])[:, 0], exact, rtol=0.03)


@pytest.mark.parametrize(("kind", "tolerance"), [("numbers", 1e-9), ("labels", 0.1), ("classes", 0.1), ("counts", 0.1)])
def test_a_known_site_takes_new_rows_as_if_it_had_been_solved_from_all(kind, tolerance):
    rows, y, weights = sample(kind)
    site = int(rows.sites.mode().values)
    own = (rows.sites == site).nonzero()[:, 0]
    later, earlier = own[::4], torch.tensor([i for i in range(len(y)) if i not in own[::4]])
    layer = fitted(rows.take(earlier), y[earlier], weights[earlier], kind, rounds=60)[0]
    before = layer.effects.clone()
    layer.update(rows.take(later), y[later], weights[later])
    assert (layer.effects != before).any(2).any(1).nonzero().tolist() == [[site + 1]]
    layer.reorder(torch.tensor([*range(SITES), -1]))
    layer.update(rows.take(own)._replace(sites=torch.full_like(own, SITES)), y[own], weights[own])
    torch.testing.assert_close(layer.effects[site + 1], layer.effects[-1], atol=tolerance, rtol=0)
    if kind == "numbers":
        phi, noise = rows.features[own, :2], layer.dispersion
        residuals = (y - layer(rows)[1])[own, 0] * weights[own]
        expected = torch.linalg.solve(phi.T * weights[own] @ phi + noise * layer.prior.inverse(), phi.T @ residuals)
        torch.testing.assert_close(layer.effects[-1, 0], expected)


def test_without_sums_no_row_of_a_one_row_site_is_left_and_known_sites_are_refused():
    rows, y, weights = sample()
    layer, first = fitted(rows, y, rounds=5)[0], slice(1)
    layer.reorder(torch.tensor([*range(SITES), -1]))
    layer.update(rows.take(first)._replace(sites=torch.tensor([SITES])), y[first], weights[first])
    assert layer.sums[-1, 0, 0, 1] / layer.sums[-1, 0, 0, 0] == pytest.approx(rows.features[0, 1])
    assert layer.effects[-1, 0, 0] != 0 == layer.effects[-1, 0, 1]
    holder, before = torch.nn.ModuleDict({"layer": layer}), layer(rows)[0]
    holder.load_state_dict(without_sums(holder.state_dict()))
    assert not layer.sums.numel() and torch.equal(layer(rows)[0], before)
    with pytest.raises(UsageError, match="stripped"):
        layer.update(rows.take(first), y[first], weights[first])


def test_a_given_epsilon_fixes_the_mean_square_of_the_slopes():
    rows, y, _ = sample()
    layer = fitted(rows, y, epsilon=0.05, rounds=30)[0]
    assert layer.prior[1, 1] * rows.features[:, 1].square().mean() / layer.dispersion == pytest.approx(0.05)


def test_the_noises_quantiles_follow_skewed_errors():
    errors = torch.from_numpy(np.random.default_rng(0).exponential(size=20_000) - 1).float()
    (spread := Spread(1)).calibrate(torch.zeros_like(errors), errors, sites := torch.zeros(20_000, dtype=torch.int64))
    found = spread(errors[:1], sites[:1], torch.zeros(1), torch.ones(1), spread.scores([0.05, 0.5, 0.95]))
    np.testing.assert_allclose(torch.cat(found), stats.expon.ppf([0.05, 0.5, 0.95]) - 1, atol=0.05)


@pytest.mark.parametrize("dispersion", [1e-6, 0.3, 1.5])
def test_the_quantiles_of_counts_are_within_one_of_the_negative_binomials(dispersion):
    means, probabilities = torch.tensor([0.01, 0.5, 3, 40]), [0.05, 0.5, 0.95]
    found = count_quantiles(means, torch.zeros(4), torch.tensor(dispersion), Spread(1).scores(probabilities))
    expected = stats.nbinom.ppf(np.c_[probabilities], 1 / dispersion, 1 / (1 + dispersion * means.double().numpy()))
    np.testing.assert_allclose(torch.stack(found), expected, atol=1, rtol=0.03)
