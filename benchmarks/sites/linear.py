"""A linear mixed model: shared slopes, and a random intercept and random slopes per site."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

from benchmarks.sites.case import Case, Predictor
from benchmarks.sites.encoding import Encoding


def fit_linear(case: Case, shared: float, intercepts: float, slopes: float) -> Predictor:
    """The most probable coefficients, given the prior spread of each kind. An unknown site gets the shared model.

    Under a penalty of 1, scaling a column by s gives its coefficient the prior spread s, in units of the noise.
    """
    train = case.side("train")
    encode = Encoding(train, one_hot=True, site=False)

    def design(rows: pd.DataFrame) -> sparse.csr_matrix:
        inputs, sites = encode(rows).clip(-5, 5), encode.codes(rows, "task")
        own = np.column_stack([np.full(len(rows), intercepts), *([slopes * inputs] if slopes else [])])
        row, column = np.nonzero(own * (sites >= 0)[:, None])
        width = own.shape[1]
        per_site = sparse.csr_matrix(
            (own[row, column], (row, sites[row] * width + column)), shape=(len(rows), encode.sites * width)
        )
        return sparse.hstack([sparse.csr_matrix(shared * inputs), per_site], format="csr")

    model = LogisticRegression(max_iter=300) if case.classes else Ridge(1.0)
    model.fit(design(train), case.labels(train))

    def predict(rows: pd.DataFrame) -> np.ndarray:
        if not case.classes:
            return model.predict(design(rows))
        probabilities = np.zeros((len(rows), len(case.classes)))
        probabilities[:, model.classes_] = model.predict_proba(design(rows))
        return probabilities

    return predict
