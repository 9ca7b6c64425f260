"""Group FHIM as scikit-learn estimators, on dense or sparse numbers."""

import warnings
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import compress
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, StratifiedKFold, check_cv
from sklearn.utils import Tags, check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from data_pipeline.conventions import column_labels, unpack_eval_set
from data_pipeline.errors import InputError
from fhim.dataset.terms import pair_strengths
from fhim.groups import by_name_or_position
from fhim.model.coding import Coding, Form, Groups, interaction_matrix
from fhim.model.fit import Fit, loss_of
from fhim.model.problem import Labelled, Problem, pose
from fhim.options import SolverOptions
from fhim.solvers.greedy import Penalties, reweight
from fhim.solvers.proximal import own_threads
from fhim.solvers.search import Fold, Search, fit_at, fold_of, usual_penalties

ALWAYS_DENSE_CELLS = 20_000
"""A sparse matrix with no more cells than this is quicker as a dense one."""


@dataclass(eq=False, repr=False)
class _Model(BaseEstimator):
    """score = intercept_ + X coef_ + x' W x, where W = `interaction_matrix()` has a low rank and lies on few groups.

    groups: lists of column positions or names, or a dict of them by group name, or a group's number for each column.
    They may overlap. A column in none is a group by itself.
    Other parameters are the command's options of the same names. Penalties apply to standardised
    columns and a standardised target; by default they follow the number of rows.

    With more than two classes, `intercept_`, `coef_`, `main_effects_` and W have a first axis of classes.
    """

    groups: Any = None
    _: KW_ONLY
    loss: str = "auto"
    lambda_linear: float | None = None
    lambda_factors: float | None = None
    max_rank: int = 10
    asymmetric: bool = False
    reweights: int = 2
    solver: str = "joint"
    tolerance: float = 0.01
    max_iterations: int = 2000

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _splits(self, X: Any, y: np.ndarray) -> list[Any]:
        return []

    def _targets(self, y: np.ndarray) -> np.ndarray:
        return y.astype(float)

    def _choose(self, problem: Problem, options: SolverOptions, folds: list[Fold]) -> tuple[Penalties, Fit]:
        if folds:
            search = Search(problem, folds, options)
            best = search.run()
            self.path_ = search.path
            return best.penalties, best.fit
        penalties = usual_penalties(problem, options)
        fit = fit_at(problem, penalties, options)
        return penalties, reweight(problem, fit, penalties, options)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Fit the model. eval_set: (X, y) or (X, y, sample_weight), which chooses open penalties in place of `cv`."""
        options = SolverOptions(**{spec.name: getattr(self, spec.name) for spec in fields(SolverOptions)})
        has_classes = is_classifier(self)
        labels = column_labels(X)
        X, y = validate_data(
            self,
            _as_numbers(X),
            y,
            accept_sparse="csr",
            dtype=[np.float64, np.float32],
            ensure_min_samples=2,
            y_numeric=not has_classes,
        )
        weights = _row_weights(sample_weight, len(y))
        if has_classes:
            check_classification_targets(y)
            self.classes_ = np.unique(y[weights > 0])
            if len(self.classes_) < 2:
                raise InputError("y holds one class only, so there is nothing to learn.")
            y = np.where(weights > 0, y, self.classes_[0])
        targets = self._targets(y)
        splits = self._splits(X, y) if eval_set is None else []
        X = _quickest_form(X)

        shift = 0.0 if has_classes else np.average(targets, weights=weights)
        scale = 1.0 if has_classes else np.average(np.square(targets - shift), weights=weights) ** 0.5 or 1.0
        self.groups_ = by_name_or_position(self.groups, X.shape[1], labels)
        """Each group's column positions by its name, the lone columns included."""
        groups = Groups.of(list(self.groups_.values()), X.shape[1])
        classes = len(getattr(self, "classes_", ()))
        options.check_classes(classes)
        loss = loss_of(options.loss, classes)

        with own_threads() as threads:
            self._coding = Coding.of(X, weights)
            X, coding = self._centred(X)
            problem = pose(Labelled(X, (targets - shift) / scale, weights), loss, groups, coding, threads)
            folds = [fold_of(problem, weights, *split) for split in splits]
            if eval_set is not None:
                folds = [Fold(problem, self._held_rows(eval_set, sparse.issparse(X), shift, scale))]
            penalties, fit = self._choose(problem, options, folds)
            self._set_fitted_attributes(problem, fit, shift, scale)
        self.lambda_linear_, self.lambda_factors_ = penalties
        if not fit.converged:
            text = "Group FHIM did not converge. Raise max_iterations, or the penalties."
            warnings.warn(text, ConvergenceWarning, stacklevel=2)
        return self

    def _held_rows(self, eval_set: Any, is_sparse: bool, shift: float, scale: float) -> Labelled:
        """The rows of `eval_set`, in the form that the training rows have."""
        X, y, sample_weight = unpack_eval_set(eval_set)
        X, y = validate_data(self, _as_numbers(X), y, reset=False, accept_sparse="csr", dtype=np.float64)
        if is_sparse:
            X = sparse.csr_array(X)
        else:
            X, _ = self._centred(X.toarray() if sparse.issparse(X) else X)
        return Labelled(X, (self._targets(y) - shift) / scale, _row_weights(sample_weight, len(y)))

    def _centred(self, X: Any) -> tuple[Any, Coding]:
        """A dense matrix is centred outright, which is more exact, and laid out by columns."""
        if sparse.issparse(X):
            return X, self._coding
        return np.subtract(X, self._coding.mean, order="F"), replace(self._coding, mean=np.zeros(X.shape[1]))

    def _set_fitted_attributes(self, problem: Problem, fit: Fit, shift: float, scale: float) -> None:
        """Set `coef_` and the other results. shift, scale: what the target was standardised by."""
        symmetric = fit.symmetric()
        weights = problem.groups.by_column(symmetric.weights) * np.repeat([scale, scale**0.5], [fit.outputs, fit.rank])
        self._standard = (fit.intercept * scale + shift, weights, symmetric.signs)
        self._set_coefficients(self._coding.form(*self._standard), fit, problem.groups)
        self.main_effects_ = weights[:, : fit.outputs].T.reshape(self.coef_.shape) * self._coding.unit
        """The slopes at the columns' means. These are sparse; `coef_` holds the slopes at zero."""
        slopes, factors = np.split(np.square(weights), [fit.outputs], axis=1)
        squares = slopes.sum(axis=1) + (factors * (factors.sum(axis=0) - factors)).sum(axis=1)
        self.feature_importances_ = squares / (squares.sum() or 1.0)
        """Each standardised column's share of the squared slopes and of each factor's squared pair weights."""
        names = list(self.groups_)
        self.pairs_ = [
            {"left": names[i], "right": names[j], "strength": strength}
            for (i, j), strength in pair_strengths(problem, fit).items()
        ]

    def _set_coefficients(self, form: Form, fit: Fit, groups: Groups) -> None:
        """Set the attributes that a loaded run has too. form: gives the estimator's scores."""
        self.intercept_ = form.constant
        self.coef_ = form.linear.T
        self.factors_ = form.factors.T
        self.signs_ = form.signs
        self._sides = fit.sides
        self.rank_ = fit.rank
        self.converged_ = fit.converged
        self.chosen_groups_ = list(compress(self.groups_, np.any(groups.norms(fit.weights), axis=1)))

    def interaction_matrix(self) -> np.ndarray:
        """The W_OD of the paper's equation 4.7, (p, p): symmetric, with a zero diagonal, in the columns' own units."""
        check_is_fitted(self)
        return interaction_matrix(self.factors_.T, self.signs_, self._sides)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, _as_numbers(X), accept_sparse="csr", reset=False)
        X, coding = self._centred(_quickest_form(X))
        return coding.form(*self._standard).scores(X)


def _as_numbers(X: Any) -> Any:
    """Turn masked values into NaN, so that they are refused. scikit-learn would take the values under the mask."""
    return X.astype(float).filled(np.nan) if np.ma.is_masked(X) else X


def _row_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None:
        sample_weight = 1.0
    if isinstance(sample_weight, Real):
        sample_weight = np.full(rows, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight")
    if weights.shape != (rows,):
        raise InputError(f"sample_weight has shape {weights.shape}, and X has {rows} rows. Give one weight a row.")
    if (weights < 0).any():
        raise InputError("sample_weight must not be negative.")
    if not weights.any():
        raise InputError("sample_weight must not be all zero.")
    return weights


def _quickest_form(X: Any) -> Any:
    """A NumPy array, or a CSR array where that saves work."""
    if not sparse.issparse(X):
        return X
    if X.shape[0] * X.shape[1] <= max(ALWAYS_DENSE_CELLS, 3 * X.nnz):
        return X.toarray()
    X = sparse.csr_array(X, dtype=np.float64, copy=True)
    X.sum_duplicates()
    return X


@dataclass(eq=False, repr=False, kw_only=True)
class _Searching(_Model):
    """Chooses each penalty that is not given by cross-validation. `path_` lists what was tried.

    cv: a number of folds, which `random_state` shuffles; or a splitter, or a list of splits.
    """

    cv: Any = 5
    random_state: Any = 0

    def _splits(self, X: Any, y: np.ndarray) -> list[Any]:
        splitter = self.cv
        if isinstance(splitter, Integral):
            kind = StratifiedKFold if is_classifier(self) else KFold
            splitter = kind(splitter, shuffle=True, random_state=self.random_state)
        return list(check_cv(splitter, y, classifier=is_classifier(self)).split(X, y))


class GroupFHIMClassifier(ClassifierMixin, _Model):
    __doc__ = _Model.__doc__
    _is_calibrated = False

    def _targets(self, y: np.ndarray) -> np.ndarray:
        if not np.isin(y, self.classes_).all():
            raise InputError(f"eval_set holds a class that y lacks. The classes are {self.classes_.tolist()}.")
        codes = np.searchsorted(self.classes_, y).astype(float)
        return codes if len(self.classes_) > 2 else 2 * codes - 1

    def decision_function(self, X: Any) -> np.ndarray:
        return self._scores(X)

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.classes_[scores.argmax(axis=1) if scores.ndim > 1 else (scores > 0).astype(int)]

    @available_if(lambda self: self._is_calibrated or self.loss in ("auto", "logistic"))
    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self._scores(X)
        return softmax(logits, axis=1) if logits.ndim > 1 else expit(np.outer(logits, [-1, 1]))


class GroupFHIMRegressor(RegressorMixin, _Model):
    __doc__ = _Model.__doc__

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)


class GroupFHIMClassifierCV(GroupFHIMClassifier, _Searching):
    __doc__ = _Searching.__doc__


class GroupFHIMRegressorCV(GroupFHIMRegressor, _Searching):
    __doc__ = _Searching.__doc__
