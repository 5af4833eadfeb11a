"""The estimators beside the command, and as scikit-learn uses them."""

import logging
import os
import pickle
import random
import signal
import warnings
from pathlib import Path
from unittest import SkipTest

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_only
from matplotlib import pyplot
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import assert_allclose_dense_sparse, estimator_checks_generator
from torch import nn

import cross_learning
from cross_learning import CrossLearningClassifier, CrossLearningRegressor, UsageError
from tests.helpers import assert_same_state, saved_state, site_frame

ROWS = site_frame()
X, PRICE = ROWS[["site", "size", "colour"]], ROWS["price"]
CKPT = "runs/version_0/checkpoints/last.ckpt"


@pytest.fixture(scope="module")
def fitted():
    return CrossLearningRegressor("site", max_epochs=15).fit(X, PRICE)


@pytest.mark.parametrize(
    ("kind", "target", "epsilon"), [(CrossLearningClassifier, "grade", "auto"), (CrossLearningRegressor, "price", 0.1)]
)
def test_the_command_trains_the_same_model_and_its_checkpoint_opens_as_an_estimator(kind, target, epsilon, cli):
    ROWS[[*X, target]].to_csv("t.csv", index=False)
    cli(
        f"fit --data.root t.csv --data.domain site --data.target {target} --data.test_fraction 0 "
        f"--trainer.max_epochs 4 {'' if epsilon == 'auto' else f'--model.epsilon {epsilon}'}"
    )
    model = kind("site", epsilon=epsilon, max_epochs=4).fit(X, ROWS[target])
    model.save("own.ckpt")
    assert_same_state(saved_state("own.ckpt"), saved_state(CKPT))
    assert isinstance(cross_learning.load(CKPT), cross_learning.FunctionalCrossLearning)
    opened = kind.load(CKPT)
    assert opened.module_.intervals == model.module_.intervals
    for other in (opened, clone(opened).fit(X, ROWS[target])):
        np.testing.assert_array_equal(other.predict(X), model.predict(X))
    pd.testing.assert_frame_equal(opened.differences(X), model.differences(), atol=1e-4)
    with pytest.raises(UsageError, match=f"{kind.__name__}.load"):
        ({CrossLearningClassifier, CrossLearningRegressor} - {kind}).pop().load(CKPT)


def test_the_command_uses_a_saved_estimator(fitted, cli):
    fitted.save("m.ckpt")
    site_frame(30, seed=1).drop(columns="grade").to_csv("more.csv", index=False)
    cli("predict --ckpt_path m.ckpt --inputs more.csv")
    more, written = pd.read_csv("more.csv"), pd.read_csv("predictions.csv")
    np.testing.assert_allclose(written["label"], cross_learning.load("m.ckpt").predict(more), rtol=1e-6)
    np.testing.assert_allclose(written[["lower", "upper"]], fitted.predict_interval(more), rtol=1e-6)
    assert "all 30 are scored" in cli("test --ckpt_path m.ckpt --data.root more.csv").out
    (new := more.assign(site="east")).to_csv("new.csv", index=False)
    cli("adapt --ckpt_path m.ckpt --data.root new.csv --name grown")
    grown, own = cross_learning.load("runs/grown/checkpoints/last.ckpt"), pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(grown.predict_interval(new), own.adapt(new, "price").predict_interval(new))


def test_adapting_keeps_the_known_sites_and_narrows_a_new_ones_interval(fitted):
    model, new = pickle.loads(pickle.dumps(fitted)), site_frame(40, ["east"], seed=1)
    new["price"] += 40
    unknown = model.predict_interval(new)
    np.testing.assert_array_equal(model.predict(new.assign(site=None)), model.predict(new))
    model.adapt(new[:20], new["price"][:20])
    assert (np.diff(model.predict_interval(new)).mean() < np.diff(unknown).mean()) and "east" in model.domains_
    assert model.score(new[20:], new["price"][20:]) > max(0.8, fitted.score(new[20:], new["price"][20:]))
    np.testing.assert_allclose(model.predict_interval(X), fitted.predict_interval(X), rtol=1e-6)
    assert model.differences().index[0] == "east"
    with pytest.raises(UsageError, match="already has"):
        CrossLearningRegressor("site", epsilon=1, max_epochs=1).fit(X, PRICE).adapt(X, PRICE)


@pytest.mark.parametrize(
    "labels",
    [
        [False, True],
        [10, 2],
        [-1.0, 1.0],
        ["a", "A"],
        ["NA", "EU"],
        ["01", "02"],
        ["10", "9"],
        ["1,5", "2,5"],
        [1, -1],
        ["a", "B"],
    ],
)
def test_labels_come_back_as_they_were_given(labels):
    y = np.array(labels)[(ROWS["size"] > 50).astype(int)]
    CrossLearningClassifier("site", max_epochs=2).fit(X, y).save("m.ckpt")
    model = cross_learning.load("m.ckpt")
    assert model.classes_.tolist() == sorted(labels) == model._labels.tolist()
    assert set(model.differences()["class"]) == {max(labels)}
    assert model.predict(X).dtype == y.dtype and model.score(X, y) > 0.7


def test_arrays_and_frames_give_the_same_model():
    array = np.c_[np.arange(150) % 3, ROWS["size"]]
    array[::10, 1] = np.nan
    frame = pd.DataFrame({"site": np.arange(150) % 3, "size": array[:, 1]}, index=np.arange(150) % 7)
    first = CrossLearningRegressor(0, max_epochs=2).fit(array, PRICE.tolist())
    second = CrossLearningRegressor("site", max_epochs=2).fit(frame, PRICE)
    for rows in (
        array,
        array.tolist(),
        frame[["size", "site"]].assign(other="x"),
        frame.astype(float),
        frame.set_index("site"),
    ):
        np.testing.assert_allclose(second.predict(rows), first.predict(array), rtol=1e-6)


def test_numbered_columns_go_by_their_numbers_and_an_ambiguous_one_is_refused():
    frame = pd.DataFrame({0: np.arange(150) % 3, 1: ROWS["size"], 2: np.arange(150) % 7 / 2})
    model = CrossLearningRegressor(0, max_epochs=1).fit(frame, PRICE)
    np.testing.assert_array_equal(model.predict(frame[[0, 2, 1]]), model.predict(frame))
    with pytest.raises(ValueError, match="one column's number and another's position"):
        CrossLearningRegressor(1).fit(frame.set_axis([1, 2, 3], axis=1), PRICE)


def test_a_column_in_other_units_or_codes_gets_a_warning_at_prediction(recwarn):
    X = ROWS[["site", "size", "colour"]]
    model = CrossLearningRegressor("site", max_epochs=1).fit(X, PRICE)
    model.predict(X.assign(colour=["mauve", *X["colour"][1:]]))
    assert not [warning for warning in recwarn if "unlike" in str(warning.message)]
    for name, cells in (("size", X["size"] * 1e4), ("colour", "mauve")):
        with pytest.warns(UserWarning, match=f"Most values of '{name}' are unlike"):
            model.predict(X.assign(**{name: cells}))


def test_a_search_over_a_pipeline_and_folds_of_unknown_sites():
    scale = make_column_transformer(
        (StandardScaler(), ["size"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(scale.set_output(transform="pandas"), CrossLearningRegressor("site", max_epochs=4))
    search = GridSearchCV(pipeline, {"crosslearningregressor__epsilon": ["auto", 0]}, cv=2, error_score="raise")
    assert search.fit(X, PRICE).best_score_ > 0.5
    assert cross_val_score(pipeline, X, PRICE, groups=X["site"], cv=GroupKFold(2), error_score="raise").min() > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # scikit-learn's own, for an infinite y
@pytest.mark.parametrize("kind", [CrossLearningClassifier, CrossLearningRegressor])
def test_the_checks_of_scikit_learn(kind, monkeypatch):
    def within_float32(first, second, **options):  # whose rounding depends on a row's place in the batch
        assert_allclose_dense_sparse(first, second, **options | {"atol": 1e-5})

    monkeypatch.setattr("sklearn.utils.estimator_checks.assert_allclose_dense_sparse", within_float32)
    passed, skipped, unequal = set(), set(), set()
    for estimator, check in estimator_checks_generator(kind(max_epochs=1)):
        if (name := getattr(check, "func", check).__name__) not in passed:  # some come again for other types of array
            try:
                check(estimator.set_params(max_epochs=8 if name.endswith("_train") else 1))
                passed.add(name)
            except SkipTest:
                skipped.add(name)
            except AssertionError:
                unequal.add(name)
    assert unequal == {"check_sample_weight_equivalence_on_dense_data"}  # only the weights' ratios matter here
    assert skipped <= {"check_array_api_input"}  # which runs only with SCIPY_ARRAY_API set
    assert len(passed) > 40 and passed & {"check_classifiers_train", "check_regressors_train"}


class Interrupt(Callback):
    def on_train_batch_start(self, *args):
        raise KeyboardInterrupt


def test_the_process_is_left_as_it_was(capfd, caplog, monkeypatch):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        levels = [logging.getLogger(name).level for name in ("", "lightning.pytorch", "datamodules")]
        handlers = [signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM)]
        switches = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark, rank_zero_only.rank
        return (
            generators,
            levels,
            handlers,
            switches,
            torch.get_default_dtype(),
            dict(os.environ),
            list(warnings.filters),
        )

    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(rank_zero_only, "rank", 3)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    switched = {"deterministic": True, "precision": "64-true", "detect_anomaly": True}
    before, rows = state(), X.copy()
    with warnings.catch_warnings(action="error"), torch.no_grad():
        model = CrossLearningRegressor("site", max_epochs=1, trainer_options={"deterministic": True}).fit(rows, PRICE)
        pickle.loads(pickle.dumps(model)).predict(rows)
    with pytest.raises(KeyboardInterrupt):
        CrossLearningRegressor("site", trainer_options={"callbacks": [Interrupt()], **switched}).fit(X, PRICE)
    assert state() == before and rows.equals(X)
    assert capfd.readouterr() == ("", "") and not caplog.records and not list(Path().iterdir())


def test_a_built_network_survives_pickling_and_is_given_again_to_load():
    options = {"network": nn.Linear(4, 1), "lr": 0.02}
    model = CrossLearningRegressor("site", epsilon=0.1, max_epochs=1, model_options=options).fit(X, PRICE)
    with pytest.warns(UserWarning, match="lacks 'network'"):
        model.save("m.ckpt")
    for other in (pickle.loads(pickle.dumps(model)), cross_learning.load("m.ckpt", network=options["network"])):
        assert other.model_options["lr"] == 0.02
        np.testing.assert_array_equal(other.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("options", "rows", "y", "message"),
    [
        ({"domain": "place"}, X, PRICE, "`domain` is 'place'"),
        ({}, ROWS, np.log(PRICE), "give the answer away"),
        ({}, X, ROWS["grade"], "CrossLearningClassifier"),
        ({}, X, PRICE.where(PRICE > 250), "NaN or missing"),
        ({"model_options": {"rate": 1}}, X, PRICE, "`model_options` has"),
        ({"trainer_options": {"devices": 2}}, X, PRICE, "one device"),
    ],
)
def test_errors_name_the_cause(options, rows, y, message):
    with pytest.raises(UsageError, match=message):
        CrossLearningRegressor(**{"domain": "site"} | options).fit(rows, y)


def test_the_differences_recover_each_sites_shift_and_slope():
    price = PRICE + 2 * (X["size"] - 50) * (X["site"] == "north")
    model = CrossLearningRegressor("site", max_epochs=25).fit(X, price)
    found, gaps = model.differences(), model.predict(X) - model.predict(X.assign(site="?"))
    np.testing.assert_allclose(found["shift"], pd.Series(gaps).groupby(X["site"]).mean()[found.index], atol=1e-3)
    assert found["shift"].idxmax() == "Zürich" and found["rows"].tolist() == [50] * 3
    assert found.loc["north", "feature"] == "size" and found.loc["north", "slope"] > 5
    figure = model.plot_differences()
    assert "north (50 rows)" in [label.get_text() for label in figure.axes[0].get_yticklabels()]
    pyplot.close(figure)


@pytest.mark.parametrize("listed", [pd.Index, pd.Series, np.array, set, tuple])
def test_a_saved_estimator_keeps_its_options(listed):
    options = {"data_options": {"ignore": listed(["colour"])}, "trainer_options": {"precision": "64-true"}}
    model = CrossLearningRegressor("site", max_epochs=1, random_state=np.random.RandomState(1), **options).fit(X, PRICE)
    model.save("m.ckpt")
    again = clone(cross_learning.load("m.ckpt"))
    assert again.data_options == {"ignore": ["colour"]} and again.trainer_options == {"precision": "64-true"}
    np.testing.assert_array_equal(again.fit(X, PRICE).predict(X), model.predict(X))


def test_what_changes_a_result_is_a_warning_at_the_callers_line(fitted):
    for call, message in (
        (lambda: CrossLearningRegressor("site", max_epochs=1).fit(X, PRICE.mask(X.index % 50 == 0, -9999)), "-9999"),
        (
            lambda: CrossLearningRegressor("site", max_epochs=1).fit(X.assign(site=[None, *X["site"][1:]]), PRICE),
            "left out",
        ),
        (lambda: fitted.predict(X.assign(site=np.arange(150) % 3)), "150 rows of X are of the unknown sites '0'"),
        (lambda: fitted.predict_interval(X.assign(colour=["mauve", *X["colour"][1:]])), "mauve"),
    ):
        with pytest.warns(UserWarning, match=message) as caught:
            call()
        assert {warning.filename for warning in caught if message in str(warning.message)} == {__file__}
