"""Boosted trees that know the site. Each fits one setting, and stops early on the validation rows."""

import catboost
import gpboost
import lightgbm
import numpy as np
import pandas as pd

from benchmarks.sites.case import Case, Predictor
from benchmarks.sites.encoding import Encoding
from benchmarks.sites.settings import Setting

QUIET = {"verbose": -1, "num_threads": 1}


def _per_class(case: Case, predictions: np.ndarray) -> np.ndarray:
    return np.stack([1 - predictions, predictions], 1) if len(case.classes) == 2 else predictions


def fit_lightgbm(case: Case, one_hot: bool, **setting: float) -> Predictor:
    train, val, classes = case.side("train"), case.side("val"), len(case.classes)
    encode = Encoding(train, one_hot)
    parameters: Setting = {
        "objective": {0: "l2", 2: "binary"}.get(classes, "multiclass"),
        "num_class": classes if classes > 2 else 1,
        "min_data_per_group": 5,
        "feature_fraction": 0.8,
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
    }
    data = lightgbm.Dataset(encode(train), case.labels(train), categorical_feature=encode.categorical)
    model = lightgbm.train(
        parameters | QUIET | setting,
        data,
        300 if classes > 2 else 1500,
        valid_sets=[lightgbm.Dataset(encode(val), case.labels(val), reference=data)],
        callbacks=[lightgbm.early_stopping(40, verbose=False)],
    )
    return lambda rows: _per_class(case, model.predict(encode(rows), num_threads=1))


def fit_catboost(case: Case, one_hot: bool, **setting: float) -> Predictor:
    train, val, many = case.side("train"), case.side("val"), len(case.classes) > 2
    encode = Encoding(train, one_hot)

    def pool(rows: pd.DataFrame, labels: np.ndarray | None = None) -> catboost.Pool:
        table = pd.DataFrame(encode(rows))
        for column in encode.categorical:
            table[column] = table[column].fillna(-1).astype(int)
        return catboost.Pool(table, labels, cat_features=encode.categorical, thread_count=1)

    parameters: Setting = {"iterations": 300 if many else 1000, "learning_rate": 0.15 if many else 0.06}
    parameters |= {"border_count": 64, "thread_count": 1, "verbose": 0, "allow_writing_files": False}
    parameters |= {"classes_count": len(case.classes)} if many else {}
    model = (catboost.CatBoostClassifier if case.classes else catboost.CatBoostRegressor)(**parameters | setting)
    model.fit(pool(train, case.labels(train)), eval_set=pool(val, case.labels(val)), early_stopping_rounds=50)
    return lambda rows: (model.predict_proba if case.classes else model.predict)(pool(rows), thread_count=1)


def fit_gpboost(
    case: Case, one_hot: bool, site_in_trees: bool = False, rate_factor: float = 1, **setting: float
) -> Predictor:
    """Trees plus a random intercept per site. More than two classes are fitted one against the rest."""
    train, val = case.side("train"), case.side("val")
    encode = Encoding(train, one_hot, site=site_in_trees)
    parameters = {"learning_rate": rate_factor * (0.2 if case.classes else 0.05), "min_data_per_group": 5}

    def fit(train_labels: np.ndarray, val_labels: np.ndarray) -> Predictor:
        likelihood = "bernoulli_logit" if case.classes else "gaussian"
        effects = gpboost.GPModel(group_data=encode.codes(train, "task"), likelihood=likelihood, num_parallel_threads=1)
        effects.set_prediction_data(group_data_pred=encode.codes(val, "task"))
        data = gpboost.Dataset(encode(train), train_labels.astype(float))
        model = gpboost.train(
            parameters | QUIET | setting,
            data,
            gp_model=effects,
            num_boost_round=600,
            valid_sets=[gpboost.Dataset(encode(val), val_labels.astype(float), reference=data)],
            categorical_feature=encode.categorical or "auto",
            early_stopping_rounds=30,
            verbose_eval=False,
        )

        def predict(rows: pd.DataFrame) -> np.ndarray:
            sites = encode.codes(rows, "task")
            return model.predict(encode(rows), group_data_pred=sites, pred_latent=False)["response_mean"]

        return predict

    if len(case.classes) <= 2:
        single = fit(case.labels(train), case.labels(val))
        return lambda rows: _per_class(case, single(rows))
    models = [fit(case.labels(train) == label, case.labels(val) == label) for label in range(len(case.classes))]

    def against_the_rest(rows: pd.DataFrame) -> np.ndarray:
        probabilities = np.stack([model(rows) for model in models], 1)
        return probabilities / probabilities.sum(1, keepdims=True)

    return against_the_rest
