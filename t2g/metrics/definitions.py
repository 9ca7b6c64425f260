"""The metrics, each with its formula. Validation, sweeps, summaries and reports all read their table, `METRICS`.

This module imports no torch, since `t2g --help` lists the names.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from math import nan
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


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A score of a model on held-out rows."""

    name: str
    """The metric's key in JSON and in metrics.csv, and its value for `--best-by` and `--metric`."""
    label: str
    """What summaries and reports call it."""
    tasks: tuple[str, ...]
    higher_is_better: bool = False
    ideal: float | None = None
    """The best possible value, for a metric that is better the nearer it is to one value."""
    compute: Callable[[Any], Any]
    """Maps the task's totals, a `Totals` or a `RankScores`, to a tensor of one number. NaN stands for undefined."""
    is_default: bool = False
    """Each task has one default, which the progress bar shows and by which a sweep picks its winner."""
    is_weighted: bool = False
    """Whether a row counts by its weight, where it has one."""
    needs: str | None = None
    """The extra without which it is left out."""


METRICS: dict[str, Metric] = {}
"""The metrics by name, in the order in which a summary lists them."""


def _metric(name: str, label: str, *tasks: str, **traits: Any) -> Callable[[Callable[[Any], Any]], Metric]:
    """A decorator that enters a formula into `METRICS`."""

    def enter(compute: Callable[[Any], Any]) -> Metric:
        METRICS[name] = Metric(name=name, label=label, tasks=tasks, compute=compute, **traits)
        return METRICS[name]

    return enter


@_metric("auc", "AUC", "binary", higher_is_better=True, is_default=True)
def auc(totals: Any) -> Any:
    return totals.ordered_pairs / totals.pairs


@_metric("accuracy", "accuracy", "multiclass", higher_is_better=True, is_default=True)
def accuracy(totals: Any) -> Any:
    return totals.mean("correct")


@_metric("logloss", "log loss", "binary", "multiclass")
def logloss(totals: Any) -> Any:
    return totals.mean("logloss")


@_metric("rmse", "RMSE", "regression")
def rmse(totals: Any) -> Any:
    return totals.mean("squared_error").sqrt() * totals.target.deviation


@_metric("r2", "R2", "regression", higher_is_better=True, is_default=True)
def r2(totals: Any) -> Any:
    """The share of the labels' variance that is explained, or NaN if they are all alike."""
    mean_square = totals.mean("squared_label")
    variance = mean_square - totals.mean("label") ** 2
    return 1 - totals.mean("squared_error") / variance.where(variance > 1e-12 * mean_square, nan)


@_metric("pr_auc", "PR AUC", "binary", higher_is_better=True, is_weighted=True)
def average_precision(totals: Any) -> Any:
    """The mean, over the positive rows, of the precision of flagging that row and all above it."""
    bins, (false, found) = totals.flagged_from_top()
    positives = totals.histogram[1, bins]
    return (found / (found + false) * positives).sum() / positives.sum()


@_metric("normalized_entropy", "normalised entropy", "binary", is_weighted=True)
def normalized_entropy(totals: Any) -> Any:
    """The log loss over that of predicting these rows' own share of positives, or NaN if they are of one class."""
    by_class = totals.histogram.sum(dim=1)
    shares = by_class / by_class.sum()
    return totals.mean("logloss") / -(shares * shares.log()).sum()


@_metric("calibration", "calibration", "binary", ideal=1.0, is_weighted=True)
def calibration(totals: Any) -> Any:
    return totals.mean("prediction") / totals.mean("label")


@_metric("group_auc", "group AUC", "binary", higher_is_better=True, is_weighted=True, needs=GROUPS)
def group_auc(totals: Any) -> Any:
    _, weight, weighted_auc = totals.of_groups
    return weighted_auc / weight


@_metric("mae", "MAE", "regression", is_weighted=True)
def mae(totals: Any) -> Any:
    return totals.mean("absolute_error") * totals.target.deviation


@_metric("deviance", "deviance", "regression", is_weighted=True, needs=AMOUNTS)
def deviance(totals: Any) -> Any:
    return totals.mean("deviance")


@_metric("gini", "Gini", "regression", higher_is_better=True, is_weighted=True, needs=AMOUNTS)
def gini(totals: Any) -> Any:
    return 2 * totals.ordered_pairs / totals.pairs - 1


@_metric("actual_over_expected", "actual over expected", "regression", ideal=1.0, is_weighted=True, needs=AMOUNTS)
def actual_over_expected(totals: Any) -> Any:
    return totals.mean("actual") / totals.mean("expected")


@_metric("coverage", "coverage", "quantiles", higher_is_better=True)
def coverage(totals: Any) -> Any:
    return totals.mean("covered")


@_metric("interval_width", "width", "quantiles")
def interval_width(totals: Any) -> Any:
    return totals.mean("width")


for plain in (auc, accuracy, logloss, rmse, r2):
    twin = replace(plain, name=f"weighted_{plain.name}", label=f"weighted {plain.label}", is_default=False)
    METRICS[twin.name] = replace(twin, is_weighted=True, needs=WEIGHTS)


@_metric("hr@10", "HR@10", "ranking", higher_is_better=True)
def hit_rate(totals: Any) -> Any:
    return totals.hits / totals.rows


@_metric("ndcg@10", "NDCG@10", "ranking", higher_is_better=True, is_default=True)
def ndcg(totals: Any) -> Any:
    return totals.discounted_gain / totals.rows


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
