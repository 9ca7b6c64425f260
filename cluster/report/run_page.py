"""What every run's report has: its page, its scores and the figures of its fit."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import ChoiceLoader, Environment, PackageLoader
from matplotlib.axes import Axes

from cluster.report.figures import BLUE, GREY, ORANGE, canvas, label, svg
from cluster.report.pairs import evidence, interval, p_value, stability
from cluster.report.summaries import describe_scores
from cluster.run_folder import RunRecord, read_metrics
from data_pipeline.dataset.folder import read_warnings
from data_pipeline.dataset.schema import Target
from t2g.tasks import Classification, task_of

MAX_POINTS = 400
CALIBRATION_BINS = 10
MAX_CLASSES = 8


def _thinned(points: np.ndarray) -> np.ndarray:
    """At most MAX_POINTS of the points, evenly spaced."""
    indices = np.linspace(0, len(points) - 1, min(len(points), MAX_POINTS))
    return points[np.unique(indices.astype(int))]


@svg
def curves(metrics: list[dict[str, str]], names: dict[str, str], unit: str, best_step: int | None) -> Axes:
    """Plot metrics over the steps. names: columns of metrics.csv, with their legends."""
    axes = canvas(5.2, 3)
    for (name, legend), colour in zip(names.items(), (GREY, BLUE), strict=True):
        points = np.array([(row["step"], row[name]) for row in metrics if row.get(name)], dtype=float).reshape(-1, 2)
        axes.plot(*_thinned(points).T, "." if len(points) == 1 else "-", color=colour, label=legend)
    if best_step:
        axes.axvline(best_step, color=ORANGE, linestyle=":", label="model kept")
    axes.set(xlabel="step", ylabel=unit)
    axes.legend()
    return axes


def learning(run: Path, names: dict[str, str], unit: str) -> dict[str, Any]:
    """The figure `loss`, of those two columns, and `reward` if the run had one."""
    metrics = read_metrics(run)
    facts = {"loss": curves(metrics, names, unit, RunRecord.load(run).best_step)}
    if any(row["reward"] for row in metrics):
        facts["reward"] = curves(metrics, {"reward": "reward", "reward_average": "average"}, "reward", None)
    return facts


@svg
def roc(classes: dict[str, tuple[np.ndarray, np.ndarray]]) -> Axes:
    """Plot ROC curves. classes: for each, its probabilities and whether each row has it.

    Importing scikit-learn for its `roc_curve` would take a fifth of a small table's `explain`.
    """
    axes = canvas()
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    lines = {}
    for name, (probabilities, truth) in classes.items():
        if truth.any() and not truth.all():  # or else the curve is not defined
            ranks = 1 + np.unique(-probabilities, return_inverse=True)[1]
            rates = [np.bincount(ranks, own).cumsum() / own.sum() for own in (~truth, truth)]
            (lines[name],) = axes.plot(*_thinned(np.column_stack(rates)).T)
    # Matplotlib would leave out a label that starts with an underscore.
    axes.legend(lines.values(), [f" {label(name)}" for name in lines], loc="lower right")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    return axes


@svg
def calibration(predicted: np.ndarray, truth: np.ndarray, what: str) -> Axes:
    """The mean truth in bins of the predictions. truth: values, or whether each row has a class.

    For a class, bins are even in the mean of their shares of the rows and of the expected positives, so that neither
    class is all in one. scikit-learn's `calibration_curve` has only bins of equal width or of equal rows.
    """
    is_class = truth.dtype == bool
    order = np.argsort(predicted, kind="stable")
    masses = predicted[order] + predicted.mean() if is_class else np.ones(len(order))
    ends = np.searchsorted(masses.cumsum(), masses.sum() * np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS)
    points = []
    for rows in filter(len, np.split(order, ends)):
        mean = predicted[rows].mean()
        variance = mean * (1 - mean) if is_class else (truth[rows] - predicted[rows]).var()
        points.append((mean, truth[rows].mean(), (variance / len(rows)) ** 0.5))
    means, observed, errors = np.array(points).T
    bars = np.minimum(2 * errors, [observed, 1 - observed]) if is_class else 2 * errors
    axes = canvas()
    axes.plot(means, means, color=GREY, linestyle=":")
    axes.errorbar(means, observed, bars, fmt="o-", color=BLUE, markersize=4)
    axes.set(xlabel=f"predicted {'probability of ' * is_class}{label(what)}", ylabel="observed mean")
    return axes


@svg
def residuals(predicted: np.ndarray, truth: np.ndarray, name: str) -> Axes:
    axes = canvas()
    axes.hexbin(predicted, truth - predicted, gridsize=40, mincnt=1, cmap="Blues", bins="log", vmin=0.4, linewidths=0)
    axes.axhline(0, color=ORANGE, linewidth=1)
    axes.set(xlabel=f"predicted {label(name)}", ylabel="actual less predicted")
    return axes


class HeldOut(NamedTuple):
    """A model's outputs for some rows of a split, and the targets of those rows."""

    split: str
    outputs: np.ndarray
    truth: np.ndarray


def fill(package: str, template: str, facts: dict[str, Any]) -> str:
    """Render a template of `package`, which may extend frame.html or run.html of this one."""
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader(__package__, ".")])
    pages = Environment(loader=loader, autoescape=True)
    wordings = {each.__name__: each for each in (evidence, interval, p_value, stability)}
    return pages.get_template(template).render(facts, **wordings)


def describe_test_scores(run: Path) -> str | None:
    record = RunRecord.load(run)
    return f"test {describe_scores(record.test, record.split)}" if record.test else None


def run_facts(run: Path, target: Target, held_out: HeldOut) -> dict[str, Any]:
    """What run.html needs, except for `model` and `verdict`."""
    split, outputs, truth = held_out
    task = task_of(target)
    facts = {
        "target": target.name,
        "unit": task.unit,
        "scores": describe_test_scores(run),
        "warnings": read_warnings(run),
        "rows": len(truth),
        "split": "test" if split == "test" else "validation",
    }
    if not isinstance(task, Classification):
        predicted = task.predictions(torch.from_numpy(outputs)).numpy()
        facts["residuals"] = residuals(predicted, truth, target.name)
        return facts | {"calibration": calibration(predicted, truth, target.name)}
    probabilities = task.probabilities(outputs)
    names = [f"{target.name} = {each}" for each in target.classes]
    if task.outputs == 1:
        shown_classes = [1]
        reliability = calibration(probabilities[:, 1], truth == 1, names[1])
    else:
        shown_classes = sorted(np.argsort(target.counts)[-MAX_CLASSES:])
        is_right = truth == probabilities.argmax(axis=1)
        reliability = calibration(probabilities.max(axis=1), is_right, "the likeliest class")
    curves = {names[index]: (probabilities[:, index], truth == index) for index in shown_classes}
    return facts | {"roc": roc(curves), "calibration": reliability}
