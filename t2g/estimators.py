"""scikit-learn estimators, and a finished run as one of them."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from data_pipeline.core.errors import InputError, listing
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.progress import no_bars
from data_pipeline.core.warning import no_warnings_of
from data_pipeline.dataset.folder import Rows
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.labels import MOST_INTEGER_CLASSES
from data_pipeline.encoding.stream import encode_columns
from data_pipeline.preparation.roles import PANDAS_INDEX
from data_pipeline.readers.table import match_name
from data_pipeline.storage.locations import location
from t2g.interactions.probe import Probe
from t2g.interactions.ranking import column_graph, rank_pairs
from t2g.nn.network import Network
from t2g.options import MODEL_FILE, ModelOptions
from t2g.scoring import score_rows
from t2g.training.frames import as_columns
from t2g.training.schedule import Schedule
from t2g.weights import load_network

TARGET = "(target)"
WEIGHT = "(weight)"


class _Estimator(BaseEstimator):
    """Parameters are the command's options of the same names. None stands for a default that follows the table.

    categorical: names or positions of columns to read as categories, besides text and columns of a categorical type.
    """

    def __init__(
        self,
        *,
        model: str = "table2graph",
        width: int | None = None,
        layers: int = 2,
        hidden: int | None = None,
        lambda1: float | None = None,
        lambda2: float | None = None,
        lambda3: float | None = None,
        learning_rate: float = 0.01,
        batch_size: int | None = None,
        epochs: int | None = None,
        patience: int = 8,
        categorical: Sequence[str | int] = (),
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.width = width
        self.layers = layers
        self.hidden = hidden
        self.lambda1 = lambda1
        self.lambda2 = lambda2
        self.lambda3 = lambda3
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.epochs = epochs
        self.patience = patience
        self.categorical = categorical
        self.device = device
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(self, X: Any, y: np.ndarray, sample_weight: Any, task: Any, class_weight: tuple[str, ...] = ()) -> Self:
        from t2g.training.in_memory import fit_table  # prediction does without Lightning, which loads slowly

        columns = as_columns(X)
        self._check_columns(X, columns, reset=True)
        weights = _row_weights(sample_weight, y, len(columns[0]))
        default_names = [f"x{i}" for i in range(len(columns))]
        names = [name.strip() for name in getattr(self, "feature_names_in_", default_names)]
        table = pa.table([*columns, y, weights], names=[*names, TARGET, WEIGHT])

        seed = self._seed()
        categorical, numeric = self._stated_kinds(names, columns)
        preparing = PrepareOptions(
            target=TARGET,
            weight=WEIGHT,
            task=task,
            categorical=categorical,
            numeric=numeric,
            split="random" if task == "regression" else "stratified",
            seed=seed,
        )
        parameters = self.get_params() | {"seed": seed, "class_weight": class_weight}
        model = ModelOptions(**_fields_of(ModelOptions, parameters))
        schedule = Schedule(**_fields_of(Schedule, parameters))
        encoder, network = fit_table(table, preparing, model, schedule, self.device)
        return self._set_fitted(encoder, network)

    def _seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _stated_kinds(self, names: list[str], columns: list[Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the categorical columns and of the numeric ones, where that is not left to inference."""
        typed = [name for name, column in zip(names, columns, strict=True) if pa.types.is_dictionary(column.type)]
        chosen = [name if isinstance(name, str) else names[name] for name in self.categorical]
        numeric = []
        # A file's saved index is left out unless its kind is stated, but every column of X is a feature.
        for name, column in zip(names, columns, strict=True):
            if not PANDAS_INDEX.fullmatch(name):
                continue
            if name not in chosen and pl.Series(column).dtype.is_numeric():
                numeric.append(name)
            else:
                chosen.append(name)
        return (*typed, *chosen), tuple(numeric)

    def _set_fitted(self, encoder: Encoder, network: Network) -> Self:
        self.encoder_ = encoder
        self.network_ = network
        self.graph_ = column_graph(Probe(network))
        """(columns, columns), or None for a model that learns no graph."""
        return self

    def _check_columns(self, X: Any, columns: list[Any], reset: bool) -> None:
        names_and_count = X if hasattr(X, "columns") else np.empty((0, len(columns)))
        validate_data(self, names_and_count, reset=reset, skip_check_array=True)

    def _fitted_columns(self, X: Any) -> list[Any]:
        """The columns that the model was fitted on. Those of a data frame are matched by name."""
        if not (hasattr(X, "columns") and hasattr(self, "feature_names_in_")):
            columns = as_columns(X)
            self._check_columns(X, columns, reset=False)
            return columns
        given = [name for name in X.columns if isinstance(name, str)]
        matches = {name: match_name(name, given) for name in self.feature_names_in_}
        missing = [name for name, match in matches.items() if match is None]
        if missing:
            raise InputError(f"X has no column {listing(missing)}.")
        return as_columns(X[list(matches.values())])

    def _rows(self, X: Any) -> Rows:
        check_is_fitted(self)
        codes, numbers = encode_columns(self.encoder_, self._fitted_columns(X))
        return Rows(codes, numbers, np.zeros(len(codes)), np.arange(len(codes)), numbers[:, :0])

    def _outputs(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return score_rows(self.network_, rows.codes, rows.numbers).cpu().numpy()

    def _labels(self, y: Any) -> np.ndarray:
        return column_or_1d(check_array(y, ensure_2d=False, dtype=float, input_name="y"), warn=True)

    def interactions(self, X: Any, y: Any, error_rate: float = 0.01) -> list[dict[str, Any]]:
        """Pairs of columns as `t2g explain` gives them, strongest first. The rows must not have been fitted on.

        A third of them rank the pairs, and the rest test the strongest.
        """
        rows = self._rows(X)._replace(target=self._labels(y))
        check_consistent_length(rows.row, rows.target)
        order = np.random.default_rng(0).permutation(len(rows.row))
        third = -(-len(order) // 3)
        measuring = rows.take(order[:third])
        confirming = rows.take(order[third:])
        with no_bars():
            return rank_pairs(Probe(self.network_), measuring, confirming, error_rate).pairs


def _fields_of(options: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Those of the values that are fields of a dataclass."""
    return {spec.name: values[spec.name] for spec in fields(options) if spec.name in values}


def _row_weights(sample_weight: Any, y: np.ndarray, rows: int) -> np.ndarray:
    """One for each row. They have to leave something to learn."""
    weights = np.ones(len(y)) if sample_weight is None else check_array(sample_weight, ensure_2d=False, dtype=float)
    check_consistent_length(np.empty(rows), y, weights)
    if weights.ndim != 1 or weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight takes one weight for each row, none negative and not all zero.")
    if len(np.unique(y[weights > 0])) < 2:
        raise ValueError(f"y holds one class or value, in {len(y)} sample(s), so there is nothing to learn.")
    return weights


def _require_target(y: Any) -> None:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")


class Table2GraphRegressor(RegressorMixin, _Estimator):
    __doc__ = _Estimator.__doc__

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        _require_target(y)
        return self._fit(X, self._labels(y), sample_weight, "regression")

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return self.encoder_.schema.target.restore(outputs[:, 0])


class Table2GraphClassifier(ClassifierMixin, _Estimator):
    __doc__ = _Estimator.__doc__

    def fit(self, X: Any, y: Any, sample_weight: Any = None, class_weight: Any = None) -> Self:
        """class_weight: 'balanced' or a dict. It shifts the model's attention; probabilities stay calibrated."""
        _require_target(y)
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = [] if class_weight is None else compute_class_weight(class_weight, classes=self.classes_, y=y)
        given = tuple(f"{i}={weight}" for i, weight in enumerate(weights))
        task = "auto" if len(self.classes_) <= MOST_INTEGER_CLASSES else "multiclass"
        with no_warnings_of(TARGET):  # they would speak of the codes, and not of the caller's labels
            return self._fit(X, codes, sample_weight, task, given)

    def _set_fitted(self, encoder: Encoder, network: Network) -> Self:
        self.class_places_ = np.array(list(map(int, encoder.schema.target.classes)))
        """The place in `classes_` of each of the network's classes."""
        return super()._set_fitted(encoder, network)

    def _labels(self, y: Any) -> np.ndarray:
        index = {label: i for i, label in enumerate(self.classes_[self.class_places_].tolist())}
        labels = column_or_1d(y).tolist()
        unknown = set(labels) - index.keys()
        if unknown:
            raise InputError(f"y holds {listing(list(unknown))}, but the classes are {listing(list(index))}.")
        return np.array([index[label] for label in labels], dtype=float)

    def predict_proba(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        probabilities = np.zeros((len(outputs), len(self.classes_)))
        probabilities[:, self.class_places_] = Probe(self.network_).chances(outputs)
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


def load(run: str | Path) -> Table2GraphClassifier | Table2GraphRegressor:
    """A run's best model as a fitted estimator. Its `classes_` are sorted, as scikit-learn's scorers expect."""
    folder = location(run)
    encoder = Encoder.load(folder)
    network = load_network(folder / MODEL_FILE, encoder.schema)
    estimator = Table2GraphClassifier() if encoder.schema.target.classes else Table2GraphRegressor()
    shared = _fields_of(ModelOptions, estimator.get_params())
    estimator.set_params(random_state=network.options.seed, **{name: getattr(network.options, name) for name in shared})
    estimator.feature_names_in_ = np.array(encoder.schema.columns, dtype=object)
    estimator.n_features_in_ = len(encoder.schema.columns)
    if isinstance(estimator, Table2GraphClassifier):
        estimator.classes_, estimator.class_places_ = np.unique(encoder.schema.target.labels, return_inverse=True)
    return _Estimator._set_fitted(estimator, encoder, network)
