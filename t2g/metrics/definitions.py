"""The metrics, each with its formula. Validation, sweeps, summaries and reports all read their table, `METRICS`.

This module imports no torch, since `t2g --help` lists the names.
"""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from data_pipeline.dataset.schema import Target
from data_pipeline.errors import InputError

LOSS = "loss"
"""What training minimises. Every task reports it beside its metrics, and by default it picks the best model."""
WEIGHTS = "--weight"
GROUPS = "--group-by"
"""The extras: what rows may have besides a label. Each is named by the flag of `prepare` that gives it."""
AMOUNTS = "--regression-loss poisson, tweedie or gamma"
"""The extra of a task that predicts a count or an amount."""


@dataclass(frozen=True)
class Metric:
    """A score of a model on held-out rows."""

    name: str
    """The metric's key in JSON and in metrics.csv, and its value for `--best-by` and `--metric`."""
    label: str
    """What summaries and reports call it."""
    tasks: tuple[str, ...]
    compute: Callable[[Any], Any]
    """Maps the task's totals, a `Totals` or a `RankScores`, to a tensor of one number. NaN stands for undefined."""
    _: KW_ONLY
    higher_is_better: bool = False
    ideal: float | None = None
    """The best possible value, for a metric that is better the nearer it is to one value."""
    is_default: bool = False
    """Each task has one default, which the progress bar shows and by which a sweep picks its winner."""
    is_weighted: bool = False
    """Whether a row counts by its weight, where it has one."""
    needs: str | None = None
    """The extra without which it is left out."""


def _mean(term: str) -> Callable[[Any], Any]:
    """The formula of a metric that is the mean of one of its task's `terms`."""
    return lambda totals: totals.mean(term)


def _ratio(term: str, other: str) -> Callable[[Any], Any]:
    return lambda totals: totals.mean(term) / totals.mean(other)


def _ndcg(ranks: Any) -> Any:
    return ranks.discounted_gain / ranks.rows


BINARY = ("binary",)
NUMBER = ("regression",)
_COUNTED_ONCE = (
    Metric("auc", "AUC", BINARY, lambda totals: totals.auc(), higher_is_better=True, is_default=True),
    Metric("accuracy", "accuracy", ("multiclass",), _mean("correct"), higher_is_better=True, is_default=True),
    Metric("logloss", "log loss", ("binary", "multiclass"), _mean("logloss")),
    Metric("rmse", "RMSE", NUMBER, lambda totals: totals.mean("squared_error").sqrt() * totals.target.deviation),
    Metric("r2", "R2", NUMBER, lambda totals: totals.r2(), higher_is_better=True, is_default=True),
)
_WEIGHTED = (
    Metric("pr_auc", "PR AUC", BINARY, lambda totals: totals.average_precision(), higher_is_better=True),
    Metric("normalized_entropy", "normalised entropy", BINARY, lambda totals: totals.normalized_entropy()),
    Metric("calibration", "calibration", BINARY, _ratio("prediction", "label"), ideal=1.0),
    Metric("group_auc", "group AUC", BINARY, lambda totals: totals.group_auc(), higher_is_better=True, needs=GROUPS),
    Metric("mae", "MAE", NUMBER, lambda totals: totals.mean("absolute_error") * totals.target.deviation),
    Metric("deviance", "deviance", NUMBER, _mean("deviance"), needs=AMOUNTS),
    Metric("gini", "Gini", NUMBER, lambda totals: 2 * totals.auc() - 1, higher_is_better=True, needs=AMOUNTS),
    Metric(
        "actual_over_expected", "actual over expected", NUMBER, _ratio("actual", "expected"), ideal=1.0, needs=AMOUNTS
    ),
    *(
        replace(plain, name=f"weighted_{plain.name}", label=f"weighted {plain.label}", is_default=False, needs=WEIGHTS)
        for plain in _COUNTED_ONCE
    ),
)
_ALL = (
    *_COUNTED_ONCE,
    *(replace(metric, is_weighted=True) for metric in _WEIGHTED),
    Metric("coverage", "coverage", ("quantiles",), _mean("covered"), higher_is_better=True),
    Metric("interval_width", "width", ("quantiles",), _mean("width")),
    Metric("hr@10", "HR@10", ("ranking",), lambda ranks: ranks.hits / ranks.rows, higher_is_better=True),
    Metric("ndcg@10", "NDCG@10", ("ranking",), _ndcg, higher_is_better=True, is_default=True),
)
METRICS = {metric.name: metric for metric in _ALL}
"""The metrics by name, in the order in which a summary lists them."""


def extras_of(target: Target) -> set[str]:
    """The extras of a dataset's rows. Schema version 1 names no weight column, but the mean weight shows one."""
    has = {WEIGHTS: target.weight or target.mean_weight != 1, GROUPS: target.group}
    return {extra for extra, present in has.items() if present}


def _applicable(task: str, extras: Collection[str]) -> list[Metric]:
    return [metric for metric in METRICS.values() if task in metric.tasks and metric.needs in (None, *extras)]


def metric_names(task: str, extras: Collection[str] = ()) -> tuple[str, ...]:
    """The task's metrics, with its default first."""
    metrics = sorted(_applicable(task, extras), key=lambda metric: not metric.is_default)
    return tuple(metric.name for metric in metrics)


def compute_metrics(task: str, totals: Any, weighted: Any = None, extras: Collection[str] = ()) -> dict[str, Any]:
    """Compute a task's metrics. totals: with each row counted once. weighted: with each counted by its weight."""
    return {each.name: each.compute(weighted if each.is_weighted else totals) for each in _applicable(task, extras)}


def require_metric(option: str, name: str, target: Target) -> None:
    """Refuse a metric that validation on this target does not give. option: the flag that names it."""
    names = (*metric_names(target.task, extras_of(target)), LOSS)
    if name in names:
        return
    if target.task in METRICS[name].tasks and METRICS[name].needs != AMOUNTS:
        raise InputError(f"{option} {name} needs data that was prepared with {METRICS[name].needs}.")
    raise InputError(f"{option} takes {', '.join(names)} for a {target.task} target, not {name}.")


def merit(value: float, name: str) -> float:
    """A metric's value, or the loss, as a number of which more is better."""
    if name == LOSS:
        return -value
    metric = METRICS[name]
    if metric.ideal is not None:
        return -abs(value - metric.ideal)
    return value if metric.higher_is_better else -value


def higher_is_better(name: str) -> bool:
    return name != LOSS and METRICS[name].higher_is_better


def metric_label(name: str) -> str:
    return LOSS if name == LOSS else METRICS[name].label
