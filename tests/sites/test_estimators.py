"""What the site layer gives the estimators, the command and the export, on data whose truth is known."""

import copy
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch

from cross_learning import CrossLearningClassifier, CrossLearningRegressor, UsageError, cli
from cross_learning.core.methods.auto import method
from cross_learning.core.sites.spread import Spread, count_quantiles
from datamodules.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:.*unknown sites")


def regressor(domain="site", **options):
    return CrossLearningRegressor(domain, **{"max_epochs": 3} | options)


def table(sizes, spread=1.0, seed=0):
    """y = sin(2 x) + the site's level + noise of 0.5. The levels do not depend on the seed."""
    rng, site = np.random.default_rng(seed), np.arange(len(sizes)).repeat(sizes)
    levels, x = spread * np.random.default_rng(99).normal(size=len(sizes)), rng.normal(size=len(site))
    y = np.sin(2 * x) + levels[site] + 0.5 * rng.normal(size=len(site))
    return pd.DataFrame({"site": [f"s{i}" for i in site], "x": x, "y": y}), levels


def covered(model, rows, level=0.9):
    lower, upper = model.predict_interval(rows, level).T
    return ((lower <= rows["y"]) & (rows["y"] <= upper)).mean()


def rmse(model, rows):
    return np.sqrt(np.mean((model.predict(rows) - rows["y"]) ** 2))


@pytest.fixture(scope="module")
def uneven():
    """One giant site, 300 of one row, and 40 of ten."""
    return regressor().fit(table([1500, *[1] * 300, *[10] * 40])[0], "y")


@pytest.fixture(scope="module")
def visits():
    """Counts with an exposure, a crossed group of 60 levels, a category and a time."""
    rng, n = np.random.default_rng(0), 1500
    site, nurse = rng.integers(30, size=n), rng.integers(60, size=n)
    rows = pd.DataFrame({"site": [f"s{i}" for i in site], "nurse": [f"n{i}" for i in nurse], "x": rng.normal(size=n)})
    rows = rows.assign(kind=rng.choice([*"ab"], n), day=rng.integers(100, size=n), at_risk=rng.uniform(0.1, 10, n))
    means = rows["at_risk"] * np.exp(0.5 * (rows["x"] + rng.normal(size=30)[site] + rng.normal(size=60)[nurse]))
    rows["y"] = rng.poisson(means * rng.gamma(4, 0.25, n))
    options = {"family": "counts", "exposure": "at_risk", "data_options": {"time": "day"}}
    return regressor(["site", "nurse"], **options).fit(rows[:1000], "y"), rows[1000:], means[1000:]


def test_intervals_cover_in_one_row_large_unseen_and_just_adapted_sites(uneven):
    new = table([1000, *[4] * 340, *[5] * 400], seed=1)[0]
    number = new["site"].str[1:].astype(int)
    unseen = new[number > 340]
    parts = [new[number == 0], new[number.between(1, 300)], unseen]
    adapted = copy.deepcopy(uneven).adapt(unseen.groupby("site").head(2), "y")
    shares = [*(covered(uneven, rows) for rows in parts), covered(adapted, unseen.groupby("site").tail(3))]
    assert shares == pytest.approx([0.9] * 4, abs=0.04)
    assert covered(uneven, new, 0.5) == pytest.approx(0.5, abs=0.04)
    below = new[["y"]].to_numpy() <= uneven.predict_quantiles(new, [0.8, 0.1])
    assert below.mean(0) == pytest.approx([0.8, 0.1], abs=0.03)


def test_the_intervals_of_site_effects_hold_the_true_ones(uneven):
    found, levels = uneven.differences(), table([1] * 341)[1]
    truth = (levels - levels.mean())[found.index.str[1:].astype(int)]
    assert ((found["shift_lower"] <= truth) & (truth <= found["shift_upper"])).mean() == pytest.approx(0.9, abs=0.05)
    lines = uneven.plot_differences().axes[0].collections[0].get_segments()
    assert np.array(lines)[:, :, 0] == pytest.approx(found[:20].sort_values("shift")[["shift_lower", "shift_upper"]])


def test_adapt_takes_a_known_sites_rows_in_any_portions_and_leaves_the_others(uneven):
    rows = table([1] * 341, seed=2)[0]
    more = table([12], seed=3)[0].assign(site="s7")
    at_once = copy.deepcopy(uneven).adapt(more, "y")
    in_turn = pickle.loads(pickle.dumps(copy.deepcopy(uneven).adapt(more[:5], "y"))).adapt(more[5:], "y")
    assert in_turn.predict_interval(rows) == pytest.approx(at_once.predict_interval(rows), abs=1e-5)
    assert np.flatnonzero(at_once.predict(rows) != uneven.predict(rows)).tolist() == [7]
    assert at_once.differences().loc["s7", "rows"] == 13
    with pytest.warns(UserWarning, match="count again"):
        at_once.adapt(more, "y")


def test_a_site_takes_rows_alike_under_its_own_spelling_and_another(uneven):
    more = table([3, 4], seed=3)[0].replace({"s0": "s20", "s1": "s7"})
    exact, other = (
        copy.deepcopy(uneven).adapt(rows, "y") for rows in (more, more.assign(site=more["site"].str.upper()))
    )
    assert exact.predict_interval(more) == pytest.approx(other.predict_interval(more))
    pd.testing.assert_frame_equal(exact.differences(), other.differences(), atol=1e-5)
    assert exact.module_.spec == other.module_.spec


@pytest.mark.parametrize("guarded", [True, False])
def test_one_outlier_does_not_free_the_layers_coefficient_of_its_rare_category(guarded, monkeypatch):
    if not guarded:
        monkeypatch.setattr(method, "_OUTLYING", 1e9)
    rows = table([100] * 6)[0].assign(kind=["rare", *np.resize([*"ab"], 599)])
    model = regressor(max_epochs=1).fit(rows.assign(y=rows["y"] + 15 * (rows["kind"] == "rare")), "y")
    assert (model.module_.central.shared.weights[0, 2:5].abs().max() < 0.3) == guarded


@pytest.mark.parametrize("network", [None, "linear"])
@pytest.mark.parametrize("slope", [0, 1])
def test_a_target_without_noise_is_met(slope, network):
    rows, levels = table([30] * 10)
    rows["y"] = levels.repeat(30) + slope * rows["x"]
    assert rmse(regressor(max_epochs=1, model_options={"network": network}).fit(rows, "y"), rows) < 0.02


def test_five_rows_place_a_site_that_lies_far_from_all_others():
    far = table([505], seed=1)[0].assign(site="far").eval("y = y + 10")
    model = regressor().fit(table([30] * 20, 0.1)[0], "y").adapt(far[:5], "y")
    assert rmse(model, far[5:]) < 0.7 and covered(model, far[5:]) > 0.8


def test_adapt_learns_how_noisy_a_site_is():
    noisy = table([700], seed=1)[0].assign(site="noisy")
    noisy["y"] += np.random.default_rng(2).normal(0, 2, 700)
    model = regressor().fit(table([30] * 20)[0], "y").adapt(noisy[:200], "y")
    assert covered(model, noisy[200:]) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("network", [None, "linear"])
def test_an_unknown_level_of_a_small_grouping_widens_the_interval_by_their_variance(network):
    rows, effects = table([60] * 10)[0].assign(group=np.arange(600) % 12), np.linspace(-3, 3, 12)
    rows["y"] += effects[rows["group"]]
    model = regressor(["site", "group"], model_options={"network": network}).fit(rows, "y")
    known, unknown = (np.diff(model.predict_interval(own)).mean() / 3.29 for own in (rows, rows.assign(group=99)))
    assert unknown**2 - known**2 == pytest.approx(effects.var(ddof=1), rel=0.25)


def test_one_giant_weight_leaves_the_other_sites_intervals_alone():
    rows = table([30] * 15)[0]
    plain, weighted = (regressor().fit(rows, "y", sample_weight=np.r_[w, np.ones(449)]) for w in (1, 1e6))
    widths = [np.diff(model.predict_interval(rows[30:])).mean() for model in (plain, weighted)]
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


def test_a_clean_trend_goes_on_at_its_full_slope():
    day, site = np.tile(np.arange(120), 6), np.arange(6).repeat(120)
    for seed in range(4):
        rows = pd.DataFrame({"site": site, "day": day, "y": site + np.random.default_rng(seed).normal(day / 10)})
        values = regressor(max_epochs=1, data_options={"time": "day"}).fit(rows[day < 80], "y").predict(rows)
        assert (values[day == 119] - values[day == 80]).mean() / 39 == pytest.approx(0.1, rel=0.08)


@pytest.mark.parametrize("dispersion", [0, 0.3, 2])
@pytest.mark.parametrize("deviation", [0, 0.5, 2.5])
def test_the_quantiles_of_counts_against_simulated_ones(deviation, dispersion):
    rng, medians, levels = np.random.default_rng(0), np.array([0.05, 1, 20, 500]), [0.05, 0.5, 0.95, 0.99]
    gamma = rng.gamma(1 / dispersion, dispersion, (50_000, 1)) if dispersion else 1
    counts = rng.poisson(medians * gamma * np.exp(deviation * rng.normal(size=(50_000, 1))))
    variance, scores = torch.tensor(deviation**2 * 1.0), Spread(1).scores(levels)
    found = count_quantiles(torch.tensor(medians).float(), variance, torch.tensor(dispersion * 1.0), scores)
    for level, quantiles in zip(levels, found, strict=True):
        slack = 0.045 if level == 0.5 else 0.02
        assert (counts < quantiles.numpy()).mean(0).max() < level + slack
        assert (counts <= quantiles.numpy()).mean(0).min() > level - slack


def test_levels_a_thousand_times_the_noise_cost_nothing():
    assert rmse(regressor().fit(table([30] * 20, 500)[0], "y"), table([30] * 20, 500, seed=1)[0]) < 0.56


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_trend_goes_on_if_it_did_in_the_latest_rows(goes_on):
    rng, day = np.random.default_rng(0), np.tile(np.arange(125), 8)
    rows = pd.DataFrame({"site": np.arange(8).repeat(125), "day": pd.Timestamp("2024") + pd.to_timedelta(day, "D")})
    rows["y"] = 0.2 * day.clip(max=125 if goes_on else 70) + rng.normal(size=8)[rows["site"]] + rng.normal(size=1000)
    model = regressor(data_options={"time": "day"}).fit(rows[day < 100], "y")
    assert rmse(model, rows[day >= 100]) < 1.25 and 0.83 < covered(model, rows[day >= 100]) < 0.97


@pytest.mark.slow
def test_each_sites_own_trend_goes_on_in_the_export_too():
    rng, day, site = np.random.default_rng(0), np.tile(np.arange(125), 8), np.arange(8).repeat(125)
    slopes = np.linspace(-0.15, 0.15, 8)[site]
    rows = pd.DataFrame({"site": site.astype(str), "day": day, "y": slopes * day + rng.normal(size=1000)})
    model, later = regressor(data_options={"time": "day"}).fit(rows[day < 100], "y"), rows[day >= 100]
    assert rmse(model, later) < 1.3 and 0.83 < covered(model, later) < 0.97  # held level, they give 1.75
    model.save("trend.ckpt")
    cli.main(["export", "--ckpt_path", "trend.ckpt", "--output", "trend.onnx", "--level", "0.5"])
    feed = {"site": later["site"].to_numpy(object), "day": later["day"].to_numpy(float)}
    found = onnxruntime.InferenceSession("trend.onnx").run(["value", "lower", "upper"], feed)
    assert np.stack(found, 1) == pytest.approx(
        np.c_[model.predict(later), model.predict_interval(later, 0.5)], abs=1e-3
    )


def test_counts_follow_their_exposure_and_groups_and_stay_above_zero(visits):
    model, rows, means = visits
    assert np.log(model.predict(rows) / means).std() < 0.3  # the groups alone give 0.5
    assert 0.88 < covered(model, rows) < 0.98  # whole numbers at both ends count as inside
    assert model.module_.tasks.layer.dispersion.item() == pytest.approx(0.25, rel=0.3)
    extreme = rows.assign(x=-50.0, at_risk=1e-6, nurse="new")
    assert model.predict(extreme).min() > 0 and model.predict_quantiles(extreme, [0.001]).min() == 0


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"w": -1}, {"data_options": {"weight": "w"}}, "A weight cannot be negative"),
        ({"w": 0}, {"data_options": {"weight": "w"}}, "all weights"),
        ({"y": 1.5}, {"family": "counts"}, "A count is a whole number"),
        ({"y": -1}, {"family": "counts"}, "A count is a whole number"),
        ({"y": 1, "e": 0}, {"family": "counts", "exposure": "e"}, "An exposure must be above zero"),
        ({"e": 1}, {"exposure": "e"}, "goes with counts"),
        ({"y": 1}, {"family": "counts", "epsilon": 1}, "need `epsilon` auto"),
        ({"g": "a"}, {"domain": ["site", "g"], "epsilon": 1}, "need `epsilon` auto"),
        ({}, {"domain": ["site", "site"]}, "named twice"),
    ],
)
def test_bad_weights_counts_and_exposures_are_refused(change, options, message):
    with pytest.raises((DataError, UsageError), match=message):
        regressor(**options).fit(table([10] * 3)[0].assign(**change), "y")


@pytest.mark.parametrize("epsilon", ["auto", 0])
def test_weights_decide_between_rows_that_disagree(epsilon):
    rows = table([200] * 2, 0)[0].assign(y=np.tile([0.0, 1.0], 200))
    model = regressor(epsilon=epsilon, max_epochs=5).fit(rows, "y", sample_weight=np.tile([1000, 4000], 200))
    assert model.predict(rows).mean() == pytest.approx(0.8, abs=0.05)


def test_a_classifier_takes_weights_and_new_rows():
    rows = table([100] * 4)[0].assign(y=np.tile([*"abcc"], 100))
    model = CrossLearningClassifier("site", max_epochs=2).fit(rows, "y", sample_weight=np.tile([6, 2, 1, 1], 100))
    assert model.predict_proba(rows).mean(0) == pytest.approx([0.6, 0.2, 0.2], abs=0.03)
    before, more = model.predict_proba(rows[:1]), table([100], seed=1)[0].assign(y="b")
    assert model.adapt(more, "y").predict_proba(rows[:1])[0, 1] > before[0, 1]


def test_a_linear_centre_with_nested_groups_is_the_mixed_model_of_statsmodels():
    rng, rows = np.random.default_rng(0), table([24] * 15)[0]
    rows = rows.assign(room=[f"r{i // 6}" for i in range(360)], x=rng.normal(size=15).repeat(24))
    rows["y"] += rows["x"] + 0.7 * rng.normal(size=60).repeat(6)
    model = regressor(["site", "room"], model_options={"network": "linear"}).fit(rows, "y")
    peer = smf.mixedlm("y ~ x", rows, groups="site", re_formula="1", vc_formula={"room": "0 + C(room)"}).fit()
    assert model.predict(rows) == pytest.approx(peer.fittedvalues, abs=0.01)
    layer, unit = model.module_.tasks.layer, rows["y"].var(ddof=0)
    assert [unit * layer.prior.item(), unit * layer.dispersion.item()] == pytest.approx(
        [peer.cov_re.iloc[0, 0], peer.scale], rel=0.02
    )


def test_other_levels_need_auto():
    rows = table([100] * 2)[0]
    with pytest.raises(UsageError, match="only 90% intervals"):
        regressor(epsilon=0, max_epochs=1).fit(rows, "y").predict_interval(rows, 0.8)


@pytest.mark.slow
def test_the_command_and_the_export_give_the_estimators_counts_and_hand_on_no_sums(visits):
    model, rows, _ = visits
    rows = rows.assign(site=rows["site"].replace("s3", "new"), nurse=rows["nurse"].replace("n3", "new"))
    rows = rows.assign(day=rows["day"] + 30)
    model.save("whole.ckpt")
    rows.to_csv("rows.csv", index=False)
    cli.main(["strip", "--ckpt_path", "whole.ckpt", "--output", "small.ckpt"])
    flags = ["--unknown_domains", "central", "--level", "0.8", "--quantiles", "[0.5]"]
    cli.main(["predict", "--ckpt_path", "small.ckpt", "--inputs", "rows.csv", *flags])
    written = pd.read_csv("predictions.csv")[["label", "lower", "quantile/0.5", "upper"]].to_numpy()
    assert written == pytest.approx(
        np.c_[model.predict(rows), model.predict_quantiles(rows, [0.1, 0.5, 0.9])], rel=1e-4
    )

    for ending in ("onnx", "pt2"):
        cli.main(["export", "--ckpt_path", "whole.ckpt", "--output", f"model.{ending}", *flags[2:]])
    session = onnxruntime.InferenceSession("model.onnx")
    feed = {i.name: rows[i.name].to_numpy(object if "string" in i.type else float) for i in session.get_inputs()}
    value, *quantiles = session.run(["value", "lower", "quantile/0.5", "upper"], feed)
    assert value == pytest.approx(model.predict(rows), rel=1e-3)
    assert (np.stack(quantiles, 1) == written[:, 1:]).mean() > 0.99
    assert np.isnan(session.run(["value"], feed | {"at_risk": np.zeros(len(rows))})[0]).all()

    sums = model.module_.tasks.layer.sums[0, 0, 0].numpy().tobytes()
    assert [n for n in ("whole.ckpt", "small.ckpt", "model.onnx", "model.pt2") if sums in read(n)] == ["whole.ckpt"]
    assert torch.load("small.ckpt")["state_dict"]["tasks.layer._extra_state"].numel() == 0


def read(name):
    if not zipfile.is_zipfile(name):
        return Path(name).read_bytes()
    with zipfile.ZipFile(name) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.slow
def test_the_command_fits_groups_weights_and_counts_and_updates_a_site(visits, capsys):
    rows = visits[1].assign(w=2.0)
    rows[:400].to_csv("first.csv", index=False)
    rows[400:].query("site == 's1'").to_csv("more.csv", index=False)
    data = "--data.domain [site,nurse] --data.target y --data.weight w --data.exposure at_risk --data.task counts"
    cli.main(f"fit --data.root first.csv {data} --trainer.max_epochs 2 --name a".split())
    cli.main(["test", "--ckpt_path", "runs/a/checkpoints/last.ckpt"])
    cli.main(["adapt", "--ckpt_path", "runs/a/checkpoints/last.ckpt", "--data.root", "more.csv", "--name", "b"])
    assert "Updated 's1'" in (out := capsys.readouterr().out) and "is a count" in out and "on validation" not in out
    first, second = (CrossLearningRegressor.load(f"runs/{name}/checkpoints/last.ckpt") for name in "ab")
    assert (first.domain, first.family, first.exposure) == (["site", "nurse"], "counts", "at_risk")
    assert set(rows["site"][first.predict(rows) != second.predict(rows)]) == {"s1"}


def test_copies_of_a_row_share_a_fold_and_so_do_not_narrow_the_intervals():
    rows = table([60] * 4)[0].assign(**{f"z{i}": np.random.default_rng(i).normal(size=240) for i in range(4)})
    model = regressor(max_epochs=2).fit(pd.concat([rows] * 4), "y")
    assert model.module_.tasks.layer.dispersion.item() * rows["y"].var() > 0.15  # the noise's variance is 0.25
