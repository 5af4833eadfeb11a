"""Structured prediction in the manner of scikit-learn: fit, predict and score on arrays or tensors."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cross_learning.structured.arrays import as_matrix, as_numpy, check_choice, check_positive, require_memory
from cross_learning.structured.kernels import (
    Features,
    Gram,
    Inputs,
    SparseFeatures,
    center_gram_,
    check_gram,
    gaussian_kernel,
)
from cross_learning.structured.losses import StructuredLoss, ZeroOneLoss
from cross_learning.structured.outputs import DENSE_SHARE, Outputs, PartialCodes
from cross_learning.structured.path import GRID_POINTS, PATIENCE, Fit, RidgePath, Solver, TraceNormPath, check_solver
from cross_learning.structured.predictor import Predictor
from cross_learning.structured.sparse import SparseMatrix
from cross_learning.structured.trace_norm import SMALL

Kernel = Literal["linear", "gaussian", "precomputed"]
Samples = Tensor | SparseMatrix
Data = tuple[Samples, np.ndarray]
Progress = Callable[[dict[str, float]], None]

VALIDATION_SHARE = 0.2
SINGLE_PRECISION_TOL = 1e-5  # from this tolerance up, sparse products may be rounded to float32
WORTHWHILE = 0.999  # a costly path goes on only while each point brings the validation loss below this share
HOPELESS = 1.005  # a costly fit is given up when its first round validates this many times worse than the best
COSTLY_RANK = 40  # from here, each further point of a sparse path costs as much as all before it


@dataclass(repr=False, eq=False)  # scikit-learn has its own repr, and needs estimators to be hashable
class SurrogateEstimator(BaseEstimator, ABC):
    """What the two penalties share. Inputs and codes are centred, so the model has an unpenalised intercept."""

    loss: StructuredLoss | None = None
    _: KW_ONLY
    kernel: Kernel = "linear"
    gamma: float | None = None
    regularization: float | Sequence[float] | None = None
    tol: float = 1e-6
    max_iter: int | None = None
    device: str | torch.device | None = None
    random_state: int = 0

    _gram_copies: ClassVar[int]  # n x n matrices alive at the solver's peak

    @abstractmethod
    def _path(self, inputs: Inputs, outputs: Outputs) -> TraceNormPath | RidgePath: ...

    def fit(self, X: Any, y: Any, validation: tuple[Any, Any] | None = None, progress: Progress | None = None) -> Self:
        """Fit, choosing the regularization by the loss on `validation` = (X, y).

        If there is a choice to make but no `validation`, a random fifth of the samples makes it, and the model is
        then fitted again on all of them. `progress` is called with each new entry of `path_`.
        """
        self.check_options()
        loss = copy.copy(self.loss or ZeroOneLoss())
        lams = None if self.regularization is None else np.unique(self.regularization).astype(float)[::-1].tolist()
        X, y = _samples(X, y, loss, self.device or (X.device if isinstance(X, Samples) else "cpu"))
        if self.kernel == "precomputed" and isinstance(X, Tensor):
            check_gram(X, "With kernel='precomputed', X")
        self.path_: list[dict[str, float]] = []
        if validation is not None:
            X_val, y_val = _samples(validation[0], validation[1], loss, X.device, "validation ")
            _check_width(X_val, X.shape[1], "validation X")
            if len(y.shape) > 1 and y_val.shape[1:] != y.shape[1:]:
                raise ValueError(f"validation y has shape {y_val.shape} and y {y.shape}: give both the same columns")
            fit, predictor = self._select((X, y), (X_val, y_val), loss, lams, progress)
        else:
            if lams is None or len(lams) > 1:
                lams = [self._select(*self._hold_out(X, y), loss, lams, progress)[0].lam]
            fit, predictor = next(self._fits((X, y), loss, lams, lambda predictor: False))
        fit.warn()
        self.loss_, self.predictor_, self.n_features_in_ = loss, predictor, X.shape[1]
        self.regularization_, self.certificate_ = fit.lam, fit.certificate
        self.rank_ = min(fit.left.shape)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The output with the least estimated loss, for each row."""
        inputs = self._checked_inputs(X)
        return self.predictor_.predict(inputs, self.loss_)

    def decision_function(self, X: Any) -> np.ndarray:
        """The estimated codes that `predict` decodes, such as class or item scores."""
        inputs = self._checked_inputs(X)
        return np.concatenate([as_numpy(scores) for scores in self.predictor_.scores(inputs)])

    def score(self, X: Any, y: Any) -> float:
        """Minus the mean loss, so that higher is better."""
        check_is_fitted(self, "predictor_")
        X, y = _samples(X, y, self.loss_, self.predictor_.left.device)
        return -_mean_loss(self.loss_(self.predict(X), y))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.target_tags.required = True
        return tags

    def _select(
        self, train: Data, validation: Data, loss: StructuredLoss, lams: list[float] | None, progress: Progress | None
    ) -> tuple[Fit, Predictor]:
        """The fit with the least validation loss along the path."""
        least, X = np.inf, self._dense_if_faster(train[0])

        def costly(predictor: Predictor) -> bool:
            sparse_path = lams is None and isinstance(X, SparseMatrix)
            return sparse_path and predictor.right is not None and predictor.left.shape[1] >= COSTLY_RANK

        def hopeless(predictor: Predictor) -> bool:
            return costly(predictor) and _mean_loss(loss.evaluate(predictor, *validation)) > HOPELESS * least

        for fit, predictor in self._fits((X, train[1]), loss, lams, hopeless):
            val_loss = _mean_loss(loss.evaluate(predictor, *validation))
            self.path_.append({"regularization": fit.lam, "validation_loss": val_loss} | fit.figures())
            if progress is not None:
                progress(self.path_[-1])
            spent = costly(predictor) and val_loss > WORTHWHILE * least
            if val_loss < least:
                least, best = val_loss, (fit, predictor)
            if spent or (lams is None and _path_can_stop([point["validation_loss"] for point in self.path_])):
                break
        return best

    def _fits(
        self, train: Data, loss: StructuredLoss, lams: list[float] | None, hopeless: Callable[[Predictor], bool]
    ) -> Iterator[tuple[Fit, Predictor]]:
        """A trace-norm fit that is `hopeless` after its first round is not solved any further."""
        X, y = self._dense_if_faster(train[0]), train[1]
        inputs, mean, gamma = self._centered_inputs(X)
        surrogate = loss.encode(y, X.device)
        outputs = surrogate.outputs
        if isinstance(inputs, SparseFeatures) and isinstance(outputs, PartialCodes) and self._rounds():
            outputs = outputs.in_single_precision()
        path = self._path(inputs, outputs)
        anchors = X.clone() if self.kernel == "gaussian" and isinstance(X, Tensor) else None

        def predictor_of(fit: Fit) -> Predictor:
            left, right = fit.left, fit.right
            if isinstance(inputs, Gram):  # centring the coefficients centres the kernel rows of new inputs
                left = left - left.mean(0)
            if surrogate.readout is not None:
                right = surrogate.readout if right is None else surrogate.readout @ right
            offset = surrogate.offset - (mean @ left if right is None else right @ (mean @ left))
            return Predictor(left, right, offset, anchors, gamma)

        for lam in lams or path.grid():
            fit = path.solve(lam, lambda early: hopeless(predictor_of(early)))
            yield fit, predictor_of(fit)

    def _rounds(self) -> bool:
        return self.tol >= SINGLE_PRECISION_TOL and getattr(self, "solver", None) != "descent"

    def _dense_if_faster(self, X: Samples) -> Samples:
        if isinstance(X, Tensor):
            return X
        sparse = self.kernel == "linear" and min(X.shape) > SMALL and len(X.values) <= DENSE_SHARE * len(X) * X.width
        return X if sparse else X.dense()

    def _centered_inputs(self, X: Samples) -> tuple[Inputs, Tensor, float]:
        if isinstance(X, SparseMatrix):
            inputs = SparseFeatures(X, torch.float32 if self._rounds() else torch.float64)
            return inputs, inputs.mean, 0.0
        if self.kernel == "linear":
            what = f"A copy of {len(X):,} x {X.shape[1]:,} features"
            require_memory(2 * X.numel(), X.device, what, "fit on fewer samples or features")
            return Features(X - X.mean(0)), X.mean(0), 0.0
        require_memory(
            self._gram_copies * len(X) ** 2,
            X.device,
            f"The {self.kernel} kernel of {len(X):,} samples",
            "use kernel='linear' (on sklearn's Nystroem features, to keep it nonlinear), or fit on fewer samples",
        )
        if self.kernel == "precomputed":
            gram, gamma = X.clone(), 0.0
        else:
            mean_squared_distance = 2 * float(X.var(0, correction=0).sum())
            gamma = self.gamma or 1 / (mean_squared_distance or 1.0)
            gram = gaussian_kernel(X, X, gamma)
        return Gram(gram), center_gram_(gram), gamma

    def _hold_out(self, X: Any, y: np.ndarray) -> tuple[Data, Data]:
        count = int(VALIDATION_SHARE * len(X))
        if not count:
            raise ValueError(f"{len(X)} samples are too few to hold some out: give `validation` or `regularization`")
        held, kept = np.split(np.random.default_rng(self.random_state).permutation(len(X)), [count])
        if self.kernel == "precomputed":
            X = X[:, kept]
        return (X[kept], y[kept]), (X[held], y[held])

    def check_options(self) -> None:
        """Raise ValueError for an option that `fit` could not use."""
        check_choice("kernel", self.kernel, Kernel)
        if self.loss is not None and not isinstance(self.loss, StructuredLoss):
            raise ValueError(
                f"`loss` is {self.loss!r}: pass ZeroOneLoss(), HammingLoss(), F1Loss(), PairwiseLoss() "
                "or CandidateLoss(function)"
            )
        if self.gamma is not None:
            check_positive("gamma", self.gamma)
        if self.regularization is not None:
            for value in np.ravel(self.regularization).tolist() or [self.regularization]:
                check_positive("regularization", value)
        check_solver(self.tol, self.max_iter)

    def _checked_inputs(self, X: Any) -> Tensor:
        check_is_fitted(self, "predictor_")
        inputs = as_matrix(X, "X", self.predictor_.left.device)
        _check_width(inputs, self.n_features_in_, "X")
        return inputs


class RidgeEstimator(SurrogateEstimator):
    """Structured prediction with a Hilbert-Schmidt penalty:  |Phi W - Y|^2 / 2 + lam |W|^2 / 2.

    The baseline in which every output is learned alone. Its arguments are among those of `TraceNormEstimator`.
    """

    _gram_copies = 5

    def _path(self, inputs: Inputs, outputs: Outputs) -> RidgePath:
        return RidgePath(inputs, outputs, self.tol, self.max_iter)


@dataclass(repr=False, eq=False, kw_only=True)
class TraceNormEstimator(SurrogateEstimator):
    """Structured prediction with a trace-norm penalty:  |Phi W - Y|^2 / 2 + lam |W|_*.

    Args:
        loss: What the outputs are and how errors are counted. By default `ZeroOneLoss()`.
        kernel: "linear" costs time and memory linear in the samples; the others hold an n x n matrix. With
            "precomputed", X holds kernel values against the training samples.
        gamma: Of the Gaussian kernel exp(-gamma |x - z|^2). By default one over the mean squared distance.
        regularization: lam, or several values to choose from. By default a path down from the lam that gives W = 0.
        rank: An upper limit. By default the solver finds the optimum's rank.
        solver: "subspace", or "descent" for the paper's Algorithm 1, which needs a `rank`.
        tol: Stop when the objective improves by less than this share of its improvement over W = 0.
        max_iter: For each lam: 500 rounds of "subspace" or 50,000 steps of "descent" by default.
        device: Where to compute, in float64. By default, where X is.
        random_state: Picks the held-out fifth when `fit` gets no validation data.

    Attributes:
        regularization_: The chosen lam.
        rank_: The number of directions that the outputs share.
        certificate_: At most 1, up to the tolerance, at the global optimum.
        path_: `regularization`, `validation_loss`, `rank` and `certificate` of each value that was validated.
    """

    rank: int | None = None
    solver: Solver = "subspace"

    _gram_copies = 2

    def check_options(self) -> None:
        super().check_options()
        check_solver(self.tol, self.max_iter, self.rank, self.solver)

    def _path(self, inputs: Inputs, outputs: Outputs) -> TraceNormPath:
        return TraceNormPath(inputs, outputs, self.rank, self.solver, self.tol, self.max_iter)


def _path_can_stop(losses: list[float]) -> bool:
    """Whether the automatic path can end, given its validation losses so far."""
    best = int(np.argmin(losses))
    # While the best is still the first, nearly constant model, a worse loss is noise rather than overfitting.
    patience = PATIENCE if best else 2 * PATIENCE
    overfitting = len(losses) > patience and min(losses[-patience:]) > losses[best]
    plateau = len(losses) >= GRID_POINTS // 2 and len(losses) - best > 2 * PATIENCE
    return overfitting or plateau


def _samples(X: Any, y: Any, loss: StructuredLoss, device: str | torch.device, prefix: str = "") -> Data:
    X, y = X if isinstance(X, SparseMatrix) else as_matrix(X, f"{prefix}X", device), loss.check(y)
    if not y.shape or len(X) != len(y):
        raise ValueError(f"{prefix}X has {len(X)} rows but {prefix}y has shape {y.shape}: give one output per row")
    return X, y


def _check_width(inputs: Samples, width: int, name: str) -> None:
    if inputs.shape[1] != width:
        raise ValueError(f"{name} has {inputs.shape[1]} columns, but the training X has {width}: give the same ones")


def _mean_loss(losses: np.ndarray) -> float:
    if np.isnan(losses).all():
        raise ValueError("No held-out sample can be scored, as none has a known label or two different ratings")
    return float(np.nanmean(losses))
