"""Group FHIM as scikit-learn estimators, on dense or sparse numbers."""

import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, StratifiedKFold, check_cv
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from data_pipeline.core.errors import InputError
from fhim.dataset.terms import pair_strengths
from fhim.groups.grouping import by_name_or_position
from fhim.model.coding import Coding
from fhim.model.losses import LOSSES, loss_name
from fhim.model.penalty import Groups
from fhim.model.problem import Fit, Labelled, Problem, pose
from fhim.options import SolverOptions
from fhim.solvers.greedy import Penalties, reweight
from fhim.solvers.search import Fold, Search, fit_at, fold_of, usual_penalties
from fhim.solvers.threads import own_threads

TINY_ROWS, TINY_CELLS = 200, 20_000


class _Model(BaseEstimator):
    """score = intercept_ + X coef_ + x' W x, where W = `interaction_matrix()` has a low rank and lies on few groups.

    groups: lists of column positions or names, or a dict of them by group name. They may overlap. A column in none is
    a group by itself. Other parameters are the command's options of the same names. Penalties apply to standardised
    columns and a standardised target; by default they follow the number of rows.
    """

    def __init__(
        self,
        groups: Any = None,
        *,
        loss: str = "auto",
        lambda_linear: float | None = None,
        lambda_factors: float | None = None,
        max_rank: int = 10,
        reweights: int = 2,
        solver: str = "joint",
        tolerance: float = 0.01,
        max_iterations: int = 2000,
    ) -> None:
        self.groups, self.loss, self.lambda_linear, self.lambda_factors = groups, loss, lambda_linear, lambda_factors
        self.max_rank, self.reweights, self.solver = max_rank, reweights, solver
        self.tolerance, self.max_iterations = tolerance, max_iterations

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _numbers(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return y.astype(float)

    def _splits(self, X: Any, y: np.ndarray) -> list[Any]:
        return []

    def _choose(self, problem: Problem, options: SolverOptions, folds: list[Fold]) -> tuple[Penalties, Fit]:
        penalties = usual_penalties(problem, options)
        return penalties, reweight(problem, fit_at(problem, penalties, options), penalties, options)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        options = SolverOptions(**{spec.name: getattr(self, spec.name) for spec in fields(SolverOptions)})
        checks = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "ensure_min_samples": 2}
        X, y = validate_data(self, X, y, y_numeric=not is_classifier(self), **checks)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        if not weights.any():
            raise InputError("sample_weight must not be all zero.")
        y, splits = self._numbers(y, weights), self._splits(X, y)
        X, y, places = _canonical(X, y, weights)

        def counts(rows: np.ndarray) -> np.ndarray:
            return np.bincount(places[rows], weights[rows], len(y) + 1)[:-1]

        whole = counts(np.arange(len(places)))
        shift = 0.0 if is_classifier(self) else np.average(y, weights=whole)
        scale = np.average(np.square(y - shift), weights=whole) ** 0.5 or 1.0
        self.groups_ = by_name_or_position(self.groups, X.shape[1], getattr(self, "feature_names_in_", None))
        """Each group's column positions by its name, the lone columns included."""
        groups = Groups.of(list(self.groups_.values()), X.shape[1])
        loss = LOSSES[loss_name(options.loss, is_classifier(self))]
        with own_threads() as threads:
            self._coding = Coding.of(X, whole)
            X, coding = self._centred(X)
            problem = pose(Labelled(X, (y - shift) / scale, whole), loss, groups, coding, threads)
            penalties, fit = self._choose(problem, options, [fold_of(problem, *map(counts, x)) for x in splits])
            self._describe(problem, fit, shift, scale)
        self.lambda_linear_, self.lambda_factors_ = penalties
        if not fit.converged:
            text = "Group FHIM did not converge. Raise max_iterations, or the penalties."
            warnings.warn(text, ConvergenceWarning, stacklevel=2)
        return self

    def _centred(self, X: Any) -> tuple[Any, Coding]:
        """A dense matrix is centred outright, which is more exact, and laid out by columns."""
        if sparse.issparse(X):
            return X, self._coding
        return np.subtract(X, self._coding.mean, order="F"), replace(self._coding, mean=np.zeros(X.shape[1]))

    def _describe(self, problem: Problem, fit: Fit, shift: float, scale: float) -> None:
        weights, names = problem.groups.by_column(fit.weights), list(self.groups_)
        weights = weights * np.r_[scale, [scale**0.5] * fit.rank]
        self._standard = fit.intercept * scale + shift, weights, fit.signs
        self.intercept_, self.coef_, factors, self.signs_ = self._coding.form(*self._standard)
        self.factors_, self.rank_, self.converged_ = factors.T, fit.rank, fit.converged
        self.main_effects_ = weights[:, 0] * self._coding.unit
        """The slopes at the columns' means. These are sparse; `coef_` holds the slopes at zero."""
        self.chosen_groups_ = [names[i] for i in np.flatnonzero(problem.groups.norms(fit.weights).any(axis=1))]
        self.pairs_ = [
            {"left": names[i], "right": names[j], "strength": strength}
            for (i, j), strength in pair_strengths(problem, fit).items()
        ]

    def interaction_matrix(self) -> np.ndarray:
        """W, (p, p): symmetric, with a zero diagonal, in the columns' own units."""
        check_is_fitted(self)
        matrix = (self.factors_.T * self.signs_) @ self.factors_
        np.fill_diagonal(matrix, 0)
        return matrix

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X, coding = self._centred(_plain(validate_data(self, X, accept_sparse="csr", reset=False)))
        return coding.form(*self._standard).scores(X)


def _plain(X: Any) -> Any:
    """A NumPy array, or a CSR array where that saves work."""
    if not sparse.issparse(X):
        return X
    if X.shape[0] * X.shape[1] <= max(TINY_CELLS, 3 * X.nnz):
        return X.toarray()
    X = sparse.csr_array(X, dtype=np.float64, copy=True)
    X.sum_duplicates()
    return X


def _canonical(X: Any, y: np.ndarray, weights: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """A tiny table's fit turns on rounding, so its rows are sorted and merged: a weight of 2 is then exactly two rows.

    Also returns each row's new place, which is past the end for one with no weight.
    """
    if sparse.issparse(X := _plain(X)) or len(y) > TINY_ROWS or X.size > TINY_CELLS:
        return X, y, np.arange(len(y))
    rows, own = np.unique(np.column_stack([y, X])[weights > 0], axis=0, return_inverse=True)
    places = np.full(len(y), len(rows))
    places[weights > 0] = own
    return rows[:, 1:], rows[:, 0], places


class _Searching(_Model):
    """Chooses each penalty that is not given by cross-validation. `path_` lists what was tried.

    cv: a number of folds, which `random_state` shuffles; or a splitter, or a list of splits.
    """

    def __init__(
        self,
        groups: Any = None,
        *,
        loss: str = "auto",
        lambda_linear: float | None = None,
        lambda_factors: float | None = None,
        max_rank: int = 10,
        reweights: int = 2,
        solver: str = "joint",
        tolerance: float = 0.01,
        max_iterations: int = 2000,
        cv: Any = 5,
        random_state: Any = 0,
    ) -> None:
        given: Mapping[str, Any] = locals()
        super().__init__(groups, **{spec.name: given[spec.name] for spec in fields(SolverOptions)})
        self.cv, self.random_state = cv, random_state

    def _splits(self, X: Any, y: np.ndarray) -> list[Any]:
        kind = StratifiedKFold if is_classifier(self) else KFold
        splitter = (
            kind(self.cv, shuffle=True, random_state=self.random_state) if isinstance(self.cv, Integral) else self.cv
        )
        return list(check_cv(splitter, y, classifier=is_classifier(self)).split(X, y))

    def _choose(self, problem: Problem, options: SolverOptions, folds: list[Fold]) -> tuple[Penalties, Fit]:
        search = Search(problem, folds, options)
        best, self.path_ = search.run(), search.path
        return best.penalties, best.fit


class GroupFHIMClassifier(ClassifierMixin, _Model):
    __doc__ = _Model.__doc__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _numbers(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        check_classification_targets(y)
        self.classes_, places = np.unique(y, return_inverse=True)
        if len(self.classes_) > 2:
            raise InputError("Only binary classification is supported. Wrap this in a OneVsRestClassifier.")
        if len(np.unique(places[weights > 0])) < 2:
            raise InputError("y holds one class only, so there is nothing to learn.")
        return 2.0 * places - 1

    def decision_function(self, X: Any) -> np.ndarray:
        return self._scores(X)

    def predict(self, X: Any) -> np.ndarray:
        positive = self._scores(X) > 0
        return self.classes_[positive.astype(int)]

    @available_if(lambda self: self.loss in ("auto", "logistic"))
    def predict_proba(self, X: Any) -> np.ndarray:
        return expit(np.outer(self._scores(X), [-1, 1]))


class GroupFHIMRegressor(RegressorMixin, _Model):
    __doc__ = _Model.__doc__

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)


class GroupFHIMClassifierCV(GroupFHIMClassifier, _Searching):
    __doc__ = _Searching.__doc__


class GroupFHIMRegressorCV(GroupFHIMRegressor, _Searching):
    __doc__ = _Searching.__doc__
