"""The one table of metrics. Validation, sweeps, summaries and reports all read it.

It imports no torch, since `t2g --help` lists the names.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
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


_UNWEIGHTED = (
    Metric(
        name="auc",
        label="AUC",
        tasks=("binary",),
        higher_is_better=True,
        compute=lambda totals: totals.ordered_pairs / totals.pairs,
        is_default=True,
    ),
    Metric(
        name="accuracy",
        label="accuracy",
        tasks=("multiclass",),
        higher_is_better=True,
        compute=lambda totals: totals.mean("correct"),
        is_default=True,
    ),
    Metric(
        name="logloss",
        label="log loss",
        tasks=("binary", "multiclass"),
        compute=lambda totals: totals.mean("logloss"),
    ),
    Metric(
        name="rmse",
        label="RMSE",
        tasks=("regression",),
        compute=lambda totals: totals.mean("squared_error").sqrt() * totals.target.deviation,
    ),
    Metric(
        name="r2",
        label="R2",
        tasks=("regression",),
        higher_is_better=True,
        compute=lambda totals: 1 - totals.mean("squared_error") / totals.label_variance,
        is_default=True,
    ),
)
_WEIGHTED = (
    Metric(
        name="pr_auc",
        label="PR AUC",
        tasks=("binary",),
        higher_is_better=True,
        compute=lambda totals: totals.average_precision,
        is_weighted=True,
    ),
    Metric(
        name="normalized_entropy",
        label="normalised entropy",
        tasks=("binary",),
        compute=lambda totals: totals.mean("logloss") / totals.label_entropy,
        is_weighted=True,
    ),
    Metric(
        name="calibration",
        label="calibration",
        tasks=("binary",),
        ideal=1.0,
        compute=lambda totals: totals.mean("prediction") / totals.mean("label"),
        is_weighted=True,
    ),
    Metric(
        name="group_auc",
        label="group AUC",
        tasks=("binary",),
        higher_is_better=True,
        compute=lambda totals: totals.mean_auc_of_groups,
        is_weighted=True,
        needs=GROUPS,
    ),
    Metric(
        name="mae",
        label="MAE",
        tasks=("regression",),
        compute=lambda totals: totals.mean("absolute_error") * totals.target.deviation,
        is_weighted=True,
    ),
    Metric(
        name="deviance",
        label="deviance",
        tasks=("regression",),
        compute=lambda totals: totals.mean("deviance"),
        is_weighted=True,
        needs=AMOUNTS,
    ),
    Metric(
        name="gini",
        label="Gini",
        tasks=("regression",),
        higher_is_better=True,
        compute=lambda totals: 2 * totals.ordered_pairs / totals.pairs - 1,
        is_weighted=True,
        needs=AMOUNTS,
    ),
    Metric(
        name="actual_over_expected",
        label="actual over expected",
        tasks=("regression",),
        ideal=1.0,
        compute=lambda totals: totals.mean("actual") / totals.mean("expected"),
        is_weighted=True,
        needs=AMOUNTS,
    ),
    Metric(
        name="coverage",
        label="coverage",
        tasks=("quantiles",),
        higher_is_better=True,
        compute=lambda totals: totals.mean("covered"),
    ),
    Metric(name="interval_width", label="width", tasks=("quantiles",), compute=lambda totals: totals.mean("width")),
    *(
        replace(
            metric,
            name=f"weighted_{metric.name}",
            label=f"weighted {metric.label}",
            is_default=False,
            is_weighted=True,
            needs=WEIGHTS,
        )
        for metric in _UNWEIGHTED
    ),
)
_OF_RANKINGS = (
    Metric(
        name="hr@10",
        label="HR@10",
        tasks=("ranking",),
        higher_is_better=True,
        compute=lambda totals: totals.hits / totals.rows,
    ),
    Metric(
        name="ndcg@10",
        label="NDCG@10",
        tasks=("ranking",),
        higher_is_better=True,
        compute=lambda totals: totals.discounted_gain / totals.rows,
        is_default=True,
    ),
)
METRICS = {metric.name: metric for metric in (*_UNWEIGHTED, *_WEIGHTED, *_OF_RANKINGS)}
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
