"""The one table of metrics. Validation, sweeps, summaries and reports all read it.

It imports no torch, since `t2g --help` lists the names. `t2g.training.metrics` adds up the totals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

LOSS = "loss"
"""What training minimises. Every task reports it beside its metrics, and early stopping follows it."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A score of a model on held-out rows."""

    name: str
    """Its key in JSON and in metrics.csv, and its value for `--metric`."""
    label: str
    """What summaries and reports call it."""
    tasks: tuple[str, ...]
    higher_is_better: bool
    compute: Callable[[Any], Any]
    """From the task's totals, a `Scores` or a `RankScores`, to a tensor of one number. NaN stands for undefined."""
    is_default: bool = False
    """Each task has one default, which the progress bar shows and by which a sweep picks its winner."""


_TABLE = (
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
        compute=lambda totals: totals.correct / totals.rows,
        is_default=True,
    ),
    Metric(
        name="logloss",
        label="log loss",
        tasks=("binary", "multiclass"),
        higher_is_better=False,
        compute=lambda totals: totals.mean_loss,
    ),
    Metric(
        name="rmse",
        label="RMSE",
        tasks=("regression",),
        higher_is_better=False,
        compute=lambda totals: totals.mean_loss.sqrt() * totals.target.deviation,
    ),
    Metric(
        name="r2",
        label="R2",
        tasks=("regression",),
        higher_is_better=True,
        compute=lambda totals: 1 - totals.mean_loss / totals.label_variance,
        is_default=True,
    ),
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
METRICS = {metric.name: metric for metric in _TABLE}
"""By name, in the order in which a summary lists them."""


def metric_names(task: str) -> tuple[str, ...]:
    """The task's metrics, with its default first."""
    metrics = [metric for metric in METRICS.values() if task in metric.tasks]
    metrics.sort(key=lambda metric: not metric.is_default)
    return tuple(metric.name for metric in metrics)


def compute_metrics(task: str, totals: Any) -> dict[str, Any]:
    return {name: metric.compute(totals) for name, metric in METRICS.items() if task in metric.tasks}


def higher_is_better(name: str) -> bool:
    """name: of a metric, or LOSS."""
    return name != LOSS and METRICS[name].higher_is_better


def metric_label(name: str) -> str:
    """name: of a metric, or LOSS."""
    return LOSS if name == LOSS else METRICS[name].label
