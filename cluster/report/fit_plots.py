"""Figures of how a model learned, and how well it predicts."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cluster.core.run_folder import RunRecord, read_metrics
from cluster.report.figures import BLUE, GREY, ORANGE, canvas, label, svg

MOST_POINTS = 400
GROUPS = 10


def _thinned(length: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, min(length, MOST_POINTS)).astype(int))


@svg
def curves(metrics: list[dict[str, str]], names: dict[str, str], unit: str, best_step: int | None) -> Axes:
    """names: columns of metrics.csv, with their legends."""
    axes = canvas(5.2, 3)
    for (name, legend), colour in zip(names.items(), (GREY, BLUE), strict=True):
        points = np.array([(row["step"], row[name]) for row in metrics if row.get(name)], dtype=float).reshape(-1, 2)
        axes.plot(*points[_thinned(len(points))].T, "." if len(points) == 1 else "-", color=colour, label=legend)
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


def roc_points(chances: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(points, 2): false and true positive rates, from the highest threshold to the lowest."""
    _, level = np.unique(-chances, return_inverse=True)
    counts = np.column_stack([np.bincount(level, each) for each in (~truth, truth)]).cumsum(axis=0)
    return np.vstack([[0, 0], counts / np.maximum(counts[-1], 1)])


@svg
def roc(classes: dict[str, tuple[np.ndarray, np.ndarray]]) -> Axes:
    """For each class, its probabilities and whether each row has it."""
    axes = canvas()
    axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    lines = [axes.plot(*points[_thinned(len(points))].T)[0] for points in (roc_points(*x) for x in classes.values())]
    axes.legend(lines, [f" {label(name)}" for name in classes], loc="lower right")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    return axes


def calibration_points(chances: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(groups, 3): mean probability, share of positives, and its standard error.

    Each group holds about a tenth of the expected positives, so that a rare class is not all in one.
    """
    order = np.argsort(chances, kind="stable")
    mass = chances[order].cumsum()
    groups = np.split(order, np.unique(np.searchsorted(mass, mass[-1] * np.arange(1, GROUPS) / GROUPS)))
    means = [(chances[group].mean(), truth[group].mean(), len(group)) for group in groups if len(group)]
    return np.array([(said, seen, (said * (1 - said) / rows) ** 0.5) for said, seen, rows in means])


@svg
def calibration(chances: np.ndarray, truth: np.ndarray, what: str) -> Axes:
    axes, (said, seen, error) = canvas(), calibration_points(chances, truth).T
    axes.plot([0, said.max()], [0, said.max()], color=GREY, linestyle=":")
    axes.errorbar(said, seen, 2 * error, fmt="o-", color=BLUE, markersize=4)
    axes.set(xlabel=f"predicted probability of {label(what)}", ylabel="observed share")
    return axes


@svg
def residuals(predicted: np.ndarray, truth: np.ndarray, name: str) -> Axes:
    axes = canvas()
    axes.hexbin(predicted, truth - predicted, gridsize=40, mincnt=1, cmap="Blues", bins="log", vmin=0.4, linewidths=0)
    axes.axhline(0, color=ORANGE, linewidth=1)
    axes.set(xlabel=f"predicted {label(name)}", ylabel="actual less predicted")
    return axes
