"""A Group FHIM run as a fitted estimator, which takes the table's raw columns."""

from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from data_pipeline.dataset.folder import shipped
from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, RARE
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.frames import named_columns
from data_pipeline.encoding.stream import encode_columns
from data_pipeline.errors import InputError
from data_pipeline.storage.archives import MODEL_FILE, stored_model_name
from data_pipeline.storage.locations import location
from fhim.dataset.stored_model import Columns, Model
from fhim.estimators import GroupFHIMClassifier, GroupFHIMRegressor
from fhim.model.coding import Form
from fhim.options import MODEL, SolverOptions

ROWS_AT_ONCE = 8192


class _Loaded:
    """A loaded run. `coef_`, `factors_` and `interaction_matrix()` are over the design matrix's columns, `terms_`."""

    def fit(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError("a loaded run cannot be fitted again. Use cluster.train, or a new estimator.")

    def _take(self, model: Model, encoder: Encoder, form: Form) -> None:
        """Set the fitted attributes from a run's model. form: gives this estimator's scores."""
        columns = encoder.schema.columns
        self._columns = model.columns
        self._form = form
        self.encoder_ = encoder
        self.feature_names_in_ = np.array(columns, dtype=object)
        self.n_features_in_ = len(columns)
        self.terms_ = _term_names(model.columns, encoder)
        self.lambda_linear_, self.lambda_factors_ = model.penalties
        self.groups_ = model.named

    def design_matrix(self, X: Any) -> Any:
        """The dense or sparse (rows, terms): standardised numbers, and indicators of missing values and of levels."""
        return self._columns.matrix(self._rows(X))

    def _rows(self, X: Any) -> Rows:
        codes, numbers = encode_columns(self.encoder_, named_columns(X, self.encoder_.schema.columns))
        return Rows(codes, numbers, np.zeros(len(codes)), np.arange(len(codes)), numbers[:, :0])

    def _scores(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        batches = (rows.take(rows.row[start : start + ROWS_AT_ONCE]) for start in rows.row[::ROWS_AT_ONCE])
        return np.concatenate([self._form.scores(self._columns.matrix(batch)) for batch in batches])


class LoadedClassifier(_Loaded, GroupFHIMClassifier):
    """A run's classifier. Its scores, calibrated if need be, are the log-odds of `classes_[1]`, or a logit a class."""

    _is_calibrated = True


class LoadedRegressor(_Loaded, GroupFHIMRegressor):
    """A run's regressor, whose scores are in the target's own units."""


def load(run: str | Path) -> LoadedClassifier | LoadedRegressor:
    """A run of `--model group-fhim` as a fitted estimator. Its `classes_` are sorted, as scikit-learn expects."""
    folder = shipped(location(run))
    encoder = Encoder.load(folder)
    if (name := stored_model_name(folder / MODEL_FILE)) != MODEL:
        raise InputError(f"{folder} holds a {name} model, and not Group FHIM. Use cluster.load.")
    model = Model.load(folder / MODEL_FILE, encoder.schema)
    target = encoder.schema.target
    parameters = {spec.name: getattr(model.options, spec.name) for spec in fields(SolverOptions)}
    constant, linear, factors, signs = model.form()
    estimator: LoadedClassifier | LoadedRegressor
    if target.classes:
        estimator = LoadedClassifier(model.named, **parameters)
        estimator.classes_, order = np.unique(target.labels, return_index=True)
        slope = -1.0 if order.tolist() == [1, 0] else 1.0
        if model.fit.has_many_classes:
            constant, linear, signs = constant[order], linear[:, order], signs[:, order]
    else:
        estimator = LoadedRegressor(model.named, **parameters)
        slope = target.deviation
    form = Form(slope * constant + target.mean, slope * linear, factors, slope * signs)
    estimator._take(model, encoder, form)
    estimator._set_coefficients(form, model.fit, model.groups)
    return estimator


def _term_names(columns: Columns, encoder: Encoder) -> list[str]:
    features = encoder.schema.features
    names = [features[i].name for i in encoder.schema.numeric]
    names += [f"{features[i].name}=(missing)" for i in columns.gaps]
    starts = np.cumsum([0, *(feature.values for feature in features)])

    def level_names(i: int, levels: int) -> list[str]:
        values = encoder.vocabulary["value"].slice(starts[i], levels - FIRST_VALUE)
        return [f"{features[i].name}={value}" for value in ("(missing)", "(rare)", *values)]

    for i, levels in columns.list_levels.items():
        names += level_names(i, levels)[RARE:]
    for i, levels in zip(columns.categories, columns.levels.tolist(), strict=True):
        names += level_names(i, levels)
    return names
