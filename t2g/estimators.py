"""scikit-learn estimators, and a finished run as one of them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from data_pipeline.conventions import column_labels, selected, unpack_eval_set
from data_pipeline.dataset.folder import shipped
from data_pipeline.dataset.records import Rows
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.frames import as_column, as_table, named_columns
from data_pipeline.encoding.stream import encode_columns
from data_pipeline.errors import InputError, listing
from data_pipeline.options import PrepareOptions, as_tuple
from data_pipeline.progress import no_bars, no_warnings_of
from data_pipeline.storage.archives import MODEL_FILE
from data_pipeline.storage.locations import location
from t2g.explain.entities import EvidenceGroups
from t2g.explain.pair_ranking import column_graph, rank_pairs
from t2g.explain.probe import Probe
from t2g.explain.reference import read_reference
from t2g.explain.shapley import RowInputs, Shapley
from t2g.model.network import Network, score_rows
from t2g.model_file import load_network
from t2g.options import ModelOptions
from t2g.own_models import model_name, naming
from t2g.tasks import Quantiles
from t2g.training.schedule import Schedule

TARGET = "(target)"
WEIGHT = "(weight)"


@dataclass(eq=False, repr=False, kw_only=True)
class _Estimator(BaseEstimator):
    """Parameters are the command's options of the same names. None stands for a default that follows the table.

    categorical: the columns to read as categories, besides text and those of a categorical type: by name, by position
    or by a mask. numeric: the same for numbers, such as a row number that is not to be left out.
    time_column: the name or position of the column whose latest rows validate, if that is not to be found.
    increasing, decreasing, exposure, offset: columns of X, which are chosen in the same ways.

    With a column of y for each of several targets, a label may be missing, and each method gives a result for each.
    """

    model: str | type[Network] = "table2graph"
    width: int | None = None
    layers: int = 2
    hidden: int | None = None
    lambda1: float | None = None
    lambda2: float | None = None
    lambda3: float | None = None
    scan: bool = True
    crosses: int = 10
    cross: Sequence[str] = ()
    aggregates: int | None = None
    aggregate: Sequence[str] = ()
    blend: bool = True
    extrapolate: bool = False
    learning_rate: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    patience: int = 8
    best_by: str = "loss"
    regression_loss: str = "auto"
    tweedie_power: float = 1.5
    increasing: Any = ()
    decreasing: Any = ()
    quantiles: Sequence[float] = ()
    exposure: str | int | None = None
    offset: str | int | None = None
    sequence: Sequence[str] = ()
    categorical: Any = ()
    numeric: Any = ()
    split: str = "auto"
    time_column: str | int | None = None
    refit: bool = True
    device: str = "auto"
    random_state: Any = 0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(
        self, X: Any, y: np.ndarray, sample_weight: Any, eval_set: Any, task: Any, class_weight: tuple[str, ...] = ()
    ) -> Self:
        """y: (rows, targets)."""
        from t2g.training.in_memory import fit_table

        table = as_table(X)
        self._check_columns(X, table, reset=True)
        self.columns_ = table.column_names
        """The names under which `graph_` and `interactions` have the columns of X."""
        self._by_name = column_labels(X) is not None
        labels = column_labels(X) or self.columns_

        def named(option: str) -> tuple[str, ...]:
            chosen = selected(getattr(self, option), labels, option)
            return tuple(name if isinstance(name, str) else self.columns_[name] for name in chosen)

        typed = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        is_seed = isinstance(self.random_state, int | np.integer)
        seed = int(self.random_state if is_seed else check_random_state(self.random_state).randint(2**31))
        preparing = PrepareOptions(
            target=_target_names(y),
            weight=WEIGHT,
            task=task,
            categorical=(*named("categorical"), *(name for name in typed if name not in named("numeric"))),
            numeric=named("numeric"),
            split=self.split,  # type: ignore[arg-type]
            time_column=next(iter(named("time_column")), None),
            exposure=next(iter(named("exposure")), None),
            offset=next(iter(named("offset")), None),
            sequence=as_tuple(self.sequence),
            seed=seed,
        )
        weights = _checked_weights(sample_weight, y, len(table))
        if len(np.unique(y[weights > 0])) < 2:
            raise ValueError(f"y holds one class or value, in {len(y)} sample(s), so there is nothing to learn.")
        table = _labelled(table.columns, self.columns_, y, weights)
        valid = None if eval_set is None else self._validation_table(eval_set)
        parameters = self.get_params() | {"model": model_name(self.model), "seed": seed, "class_weight": class_weight}
        parameters |= {option: named(option) for option in ("increasing", "decreasing")}
        model = ModelOptions(**_fields_of(ModelOptions, parameters))
        schedule = Schedule(**_fields_of(Schedule, parameters))
        fitted = fit_table(table, valid, preparing, model, schedule, self.device, self.refit)
        encoder, network, self.validation_scores_, self.split_, reference = fitted
        self._reference: RowInputs | None = reference
        self._shown = list(range(y.shape[1]))
        return self._set_fitted(encoder, network)

    def _validation_table(self, eval_set: Any) -> pa.Table:
        X, y, sample_weight = unpack_eval_set(eval_set)
        columns = self._fitted_columns(X, self.columns_)
        targets = self._targets(y)
        return _labelled(columns, self.columns_, targets, _checked_weights(sample_weight, targets, len(columns[0])))

    def _targets(self, y: Any) -> np.ndarray:
        """The targets in the form that the training table holds, (rows, targets)."""
        return _target_columns(y, float)

    def _labels(self, y: Any) -> np.ndarray:
        """The first target's labels, as the network has them."""
        return self._targets(y)[:, 0]

    def _set_fitted(self, encoder: Encoder, network: Network) -> Self:
        self.encoder_ = encoder
        self.network_ = network
        self.graph_ = graph = column_graph(Probe(network.for_target(self._shown[0])))
        """(columns, columns), or None for a model that learns no graph. A column that was left out has no edges."""
        used = encoder.schema.columns
        if graph is not None and set(used) < set(self.columns_):
            is_used = np.isin(self.columns_, used)
            self.graph_ = np.zeros((len(is_used), len(is_used)))
            self.graph_[np.ix_(is_used, is_used)] = graph
        return self

    def named_encoder(self, target: str | None = None) -> Encoder:
        """The encoder, with the caller's own labels and without the columns that `fit` has added."""
        schema = self.encoder_.schema
        if schema.target.name != TARGET:
            return self.encoder_
        targets = []
        for i, own in enumerate(schema.targets):
            name = (target or "target") + (f"_{i + 1}" if schema.further else "")
            labels = map(str, self._network_classes(i)) if own.classes else ()
            targets.append(replace(own, name=name, classes=tuple(labels), weight=None, mean_weight=1.0))
        return Encoder(schema.with_targets(targets), self.encoder_.vocabulary)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the mean size of the reasons, over the reference rows and the targets."""
        check_is_fitted(self)
        if self._reference is None:
            raise AttributeError("this run has no reference rows, on which feature_importances_ is measured.")
        sizes = np.zeros(len(self.encoder_.schema.columns))
        for view in map(self.network_.for_target, self._shown):
            contributions = Shapley(view, view.schema, self._reference).contributions(self._reference)
            sizes += np.abs(contributions).mean(axis=(0, 2))
        by_name = dict(zip(self.encoder_.schema.columns, sizes / sum(sizes), strict=True))
        return np.array([by_name.get(name, 0.0) for name in self.columns_])

    def _check_columns(self, X: Any, table: pa.Table, reset: bool) -> None:
        """Set or validate the columns through scikit-learn, which keeps their count, and names only if all are text."""
        has_names = all(isinstance(label, str) for label in column_labels(X) or [0])
        validate_data(self, X if has_names else np.empty((0, table.num_columns)), reset=reset, skip_check_array=True)

    def _fitted_columns(self, X: Any, names: list[str]) -> list[Any]:
        """The named columns of X. A data frame's are matched by name, if the model was fitted on one."""
        if not self._by_name or column_labels(X) is None:
            table = as_table(X)
            self._check_columns(X, table, reset=False)
            X = table.rename_columns(self.columns_)
        return named_columns(X, names)

    def _rows(self, X: Any) -> Rows:
        check_is_fitted(self)
        codes, numbers = encode_columns(self.encoder_, self._fitted_columns(X, self.encoder_.schema.columns))
        return Rows(codes, numbers, np.zeros(len(codes)), np.arange(len(codes)), numbers[:, :0])

    def _predictions(self, X: Any, of_quantiles: bool = False) -> list[np.ndarray]:
        """What the task of each target that is shown predicts."""
        rows = self._rows(X)
        outputs = score_rows(self.network_, rows.codes, rows.numbers).cpu()
        heads = [head for head in self.network_.heads if isinstance(head.task, Quantiles) == of_quantiles]
        return [head.task.predictions(outputs[:, head.columns]).numpy() for head in heads if head.target in self._shown]

    def interactions(self, X: Any, y: Any, error_rate: float = 0.01, groups: Any = None) -> list[dict[str, Any]]:
        """Pairs of columns as `t2g explain` gives them, strongest first. The rows must not have been fitted on.

        A third of them rank the pairs, and the rest test the strongest.
        groups: a value for each row, such as its user, by which the evidence is counted.
        """
        rows = self._rows(X)._replace(target=self._labels(y))
        check_consistent_length(rows.row, rows.target)
        order = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(rows.target)))
        third = -(-len(order) // 3)
        measuring = rows.take(order[:third])
        confirming = rows.take(order[third:])
        if groups is not None:
            keys = as_column(groups).dictionary_encode().indices.fill_null(-1).to_numpy()
            check_consistent_length(rows.row, keys)
            keys = np.where(keys < 0, -1 - rows.row, keys)  # a row without a value is a group alone
            groups = EvidenceGroups("groups", keys[confirming.row], are_unseen=False)
        with no_bars():
            probe = Probe(self.network_.for_target(self._shown[0]))
            return rank_pairs(probe, measuring, confirming, error_rate, groups).pairs


def _target_names(y: np.ndarray) -> tuple[str, ...]:
    return (TARGET, *(f"(target {number})" for number in range(2, y.shape[1] + 1)))


def _target_columns(y: Any, dtype: Any) -> np.ndarray:
    """(rows, targets). Only one of several targets may lack labels."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    labels = check_array(y, ensure_2d=False, dtype=dtype, ensure_all_finite=False, input_name="y")
    if labels.ndim == 2 and labels.shape[1] > 1:
        return labels
    return column_or_1d(check_array(labels, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)[:, None]


def _labelled(columns: list[Any], names: list[str], y: np.ndarray, weights: np.ndarray) -> pa.Table:
    table = pa.table([*columns, *map(as_column, y.T), weights], names=[*names, *_target_names(y), WEIGHT])
    return table.filter(weights > 0)


def _fields_of(options: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {spec.name: values[spec.name] for spec in fields(options) if spec.name in values}


def _checked_weights(sample_weight: Any, y: np.ndarray, rows: int) -> np.ndarray:
    weights = np.ones(len(y)) if sample_weight is None else check_array(sample_weight, ensure_2d=False, dtype=float)
    check_consistent_length(np.empty(rows), y, weights)
    if weights.ndim != 1 or weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight takes one weight for each row, none negative and not all zero.")
    return weights


def _has_label(labels: np.ndarray) -> np.ndarray:
    return as_column(labels).is_valid().to_numpy(zero_copy_only=False)


def _positions(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's place among the classes, or NaN where it is missing."""
    index = {label: i for i, label in enumerate(classes.tolist())}
    return np.array([index.get(label, np.nan) for label in labels.tolist()], float)


def _one_or_all(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else results


class Table2GraphRegressor(RegressorMixin, _Estimator):
    __doc__ = _Estimator.__doc__

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Fit the model. eval_set: (X, y) or (X, y, sample_weight), to validate on in place of a tenth of X."""
        return self._fit(X, self._targets(y), sample_weight, eval_set, "regression")

    def predict(self, X: Any) -> np.ndarray:
        return np.transpose(_one_or_all(self._predictions(X)))

    def predict_quantiles(self, X: Any) -> Any:
        """(rows, quantiles), from the lowest to the highest."""
        if not self.quantiles:
            raise InputError("this model has no quantiles. Fit it with quantiles=(0.1, 0.9), or others.")
        return _one_or_all(self._predictions(X, of_quantiles=True))


class Table2GraphClassifier(ClassifierMixin, _Estimator):
    __doc__ = _Estimator.__doc__

    def fit(self, X: Any, y: Any, sample_weight: Any = None, class_weight: Any = None, eval_set: Any = None) -> Self:
        """Fit the model. class_weight: 'balanced' or a dict. It shifts attention; probabilities stay calibrated.

        eval_set: (X, y) or (X, y, sample_weight), the rows to validate on in place of a tenth of X.
        """
        labels = _target_columns(y, None)
        is_counted = _checked_weights(sample_weight, labels, len(labels)) > 0
        counted = [np.array(own[is_counted & _has_label(own)].tolist()) for own in labels.T]
        for own in counted:
            check_classification_targets(own)
        self._classes = list(map(np.unique, counted))
        self.classes_ = _one_or_all(self._classes)
        codes = np.column_stack(list(map(_positions, labels.T, self._classes)))
        weights = compute_class_weight(class_weight, classes=self._classes[0], y=counted[0]) if class_weight else []
        given = tuple(f"{i}={weight}" for i, weight in enumerate(weights))
        task = "binary" if max(map(len, self._classes)) == 2 else "multiclass"
        with no_warnings_of(*_target_names(codes)):  # they would speak of the codes, and not of the caller's labels
            self._fit(X, codes, sample_weight, eval_set, task, given)
        self._places = [np.array(target.classes, float).astype(int) for target in self.encoder_.schema.targets]
        """For each target, the place in `classes_` of each of the network's classes."""
        return self

    def _network_classes(self, target: int) -> np.ndarray:
        return self._classes[target][self._places[target]]

    def _targets(self, y: Any) -> np.ndarray:
        labels = _target_columns(y, None)
        for own, classes in zip(labels.T, self._classes, strict=True):
            if unknown := set(own[_has_label(own)].tolist()).difference(classes.tolist()):
                raise InputError(f"y holds {listing(list(unknown))}, but the classes are {listing(classes.tolist())}.")
        return np.column_stack(list(map(_positions, labels.T, self._classes)))

    def _labels(self, y: Any) -> np.ndarray:
        return _positions(self._targets(y)[:, 0], self._places[0])

    def _probabilities(self, X: Any) -> list[np.ndarray]:
        results = []
        for own, classes, places in zip(self._predictions(X), self._classes, self._places, strict=True):
            results.append(np.zeros((len(own), len(classes))))
            results[-1][:, places] = own if own.ndim > 1 else np.column_stack([1 - own, own])
        return results

    def predict_proba(self, X: Any) -> Any:
        return _one_or_all(self._probabilities(X))

    def predict(self, X: Any) -> np.ndarray:
        pairs = zip(self._probabilities(X), self._classes, strict=True)
        return np.transpose(_one_or_all([classes[own.argmax(axis=1)] for own, classes in pairs]))


def load(
    run: str | Path, model: str | type[Network] | None = None, target: str | None = None
) -> Table2GraphClassifier | Table2GraphRegressor:
    """The model that a run ships, as a fitted estimator. Its `classes_` are sorted, as scikit-learn's scorers expect.

    model: for a run of your own network, its class or that class's name, without which it is not imported.
    target: which of several targets it predicts. The default is the first.
    """
    folder = shipped(location(run))
    encoder = Encoder.load(folder)
    with naming([model_name(model)] if model else []):
        network = load_network(folder / MODEL_FILE, encoder.schema)
    position = encoder.schema.target_position(target)
    shown = encoder.schema.targets[position]
    estimator = Table2GraphClassifier() if shown.classes else Table2GraphRegressor()
    shared = _fields_of(ModelOptions, estimator.get_params())
    estimator.set_params(random_state=network.options.seed, **{name: getattr(network.options, name) for name in shared})
    estimator.feature_names_in_ = np.array(encoder.schema.columns, dtype=object)
    estimator.n_features_in_ = len(encoder.schema.columns)
    estimator.columns_ = encoder.schema.columns
    estimator._by_name = True
    estimator._shown = [position]
    estimator._reference = read_reference(folder)
    if isinstance(estimator, Table2GraphClassifier):
        estimator.classes_, places = np.unique(shown.labels, return_inverse=True)
        estimator._classes = [estimator.classes_]
        estimator._places = [places]
    return estimator._set_fitted(encoder, network)
