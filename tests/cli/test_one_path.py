"""`predict`, the estimators and the export give the same columns, with all their digits."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import cross_learning
from cross_learning import CrossLearningClassifier, CrossLearningRegressor, SummedMetric, Target
from cross_learning.core.targets import Numbers
from cross_learning.export import programs
from tests.helpers import site_frame

pytestmark = pytest.mark.slow
ROWS = site_frame()
X = ROWS[["site", "size"]]


class Misfit(SummedMetric):
    higher_is_better = False

    def per_row(self, predictions, targets):
        return predictions[:, 0].exp() - targets.flatten() * predictions[:, 0]


class Rates(Target):
    num_outputs, metrics = 1, (Misfit(),)

    def loss(self, outputs, targets):
        return Misfit().per_row(outputs, targets)

    def decode(self, predictions):
        return {"rate": predictions[:, 0].exp().tolist()}


class Negated(Numbers):
    def decode(self, predictions):
        return super().decode(-predictions)


def written_and_served(model, cli):
    model.save("m.ckpt")
    X.to_csv("x.csv", index=False)
    cli("predict --ckpt_path m.ckpt --inputs x.csv")
    cli("export --ckpt_path m.ckpt --output m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    found = session.run(None, {"site": X["site"].to_numpy(object), "size": X["size"].to_numpy()})
    return pd.read_csv("predictions.csv"), dict(zip([o.name for o in session.get_outputs()], found, strict=True))


def test_a_users_target_is_decoded_everywhere(cli):
    counts = np.random.default_rng(0).poisson(3, len(X))
    model = CrossLearningRegressor("site", max_epochs=15, model_options={"target": Rates}).fit(X, counts)
    written, served = written_and_served(model, cli)
    assert list(served) == ["outputs", "served_by", "rate"] and model.predict(X).mean() == pytest.approx(3, abs=0.6)
    for found in (written["rate"], served["rate"], np.exp(served["outputs"][:, 0])):
        np.testing.assert_allclose(found, model.predict(X), rtol=1e-5)
    gaps = pd.Series(model.predict(X) - np.exp(model.module_(torch.tensor(X[["size"]].values), None)[:, 0].tolist()))
    np.testing.assert_allclose(model.differences()["shift"].sort_index(), gaps.groupby(X["site"]).mean(), atol=1e-4)


@pytest.mark.parametrize(("target", "sign"), [(None, 1), (Negated, -1)])
def test_a_target_far_from_zero_keeps_its_digits_and_its_interval(target, sign, cli):
    y = 1e9 + X["size"].to_numpy() + np.random.default_rng(0).normal(0, 1, len(X))
    model = CrossLearningRegressor("site", max_epochs=25, model_options={"target": target}).fit(X, y)
    values, ends = model.predict(X), model.predict_interval(X)
    assert np.std(values - sign * y) < 3 and ((ends[:, 0] < sign * y) & (sign * y < ends[:, 1])).mean() > 0.8
    for found, name in zip(written_and_served(model, cli), ("label", "value"), strict=True):
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-4)
        np.testing.assert_allclose(np.c_[found["lower"], found["upper"]], ends, rtol=0, atol=1e-4)


def test_classes_have_one_order_large_weights_their_own_file_and_no_file_a_path(cli, monkeypatch):
    monkeypatch.setattr(programs, "_MOST_INLINE_BYTES", 0)
    model = CrossLearningClassifier("site", max_epochs=3).fit(X, np.where(X["size"] > 50, 1, -1))
    written, served = written_and_served(model, cli)
    assert model.classes_.tolist() == [-1, 1] and Path("m.onnx.data").stat().st_size > Path("m.onnx").stat().st_size
    for found in (written.filter(like="probability/"), served["probabilities"]):
        np.testing.assert_allclose(found, model.predict_proba(X), atol=1e-5)
    assert served["label"].tolist() == model.predict(X).astype(str).tolist()
    cli("export --ckpt_path m.ckpt --output m.pt2")
    with zipfile.ZipFile("m.pt2") as archive:
        contents = b"".join(map(archive.read, archive.namelist())) + Path("m.onnx").read_bytes()
    for folder in (Path(torch.__file__).parent, Path(cross_learning.__file__).parent, Path.cwd(), sys.prefix):
        assert json.dumps(str(folder))[1:-1].encode() not in contents
