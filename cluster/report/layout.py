"""What every report has: its frame, and the figures of how well a model predicts."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import ChoiceLoader, Environment, PackageLoader

from cluster.core.run_folder import RunRecord
from cluster.report import fit_plots
from cluster.report.pairs import evidence, p_value, stability
from cluster.report.summaries import describe_scores
from data_pipeline.dataset.schema import Target
from data_pipeline.dataset.warning_file import read_warnings
from t2g.tasks import Classification, task_of

MAX_CLASSES = 8


class HeldOut(NamedTuple):
    """A model's outputs for some rows of a split, and the targets of those rows."""

    split: str
    outputs: np.ndarray
    truth: np.ndarray


def fill(package: str, template: str, facts: dict[str, Any]) -> str:
    """Render a template of `package`, which may extend frame.html or run.html of this one."""
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader(__package__, ".")])
    pages = Environment(loader=loader, autoescape=True)
    return pages.get_template(template).render(facts, evidence=evidence, p_value=p_value, stability=stability)


def describe_test_scores(run: Path) -> str | None:
    record = RunRecord.load(run)
    return f"test {describe_scores(record.test, record.split)}" if record.test else None


def run_facts(run: Path, target: Target, held_out: HeldOut) -> dict[str, Any]:
    """What run.html needs, except for `model` and `verdict`."""
    facts = {
        "target": target.name,
        "unit": task_of(target).unit,
        "scores": describe_test_scores(run),
        "warnings": read_warnings(run),
        "rows": len(held_out.truth),
        "split": "test" if held_out.split == "test" else "validation",
    }
    return facts | _prediction_figures(held_out.outputs, held_out.truth, target)


def _prediction_figures(outputs: np.ndarray, truth: np.ndarray, target: Target) -> dict[str, Any]:
    task = task_of(target)
    if not isinstance(task, Classification):
        predicted = task.predictions(torch.from_numpy(outputs)).numpy()
        return {
            "residuals": fit_plots.residuals(predicted, truth, target.name),
            "calibration": fit_plots.calibration_of_values(predicted, truth, target.name),
        }
    probabilities = task.probabilities(outputs)
    if task.outputs == 1:
        shown_classes = [1]
        calibration = fit_plots.calibration(probabilities[:, 1], truth == 1, target.classes[1])
    else:
        shown_classes = sorted(np.argsort(target.counts)[-MAX_CLASSES:])
        is_right = truth == probabilities.argmax(axis=1)
        calibration = fit_plots.calibration(probabilities.max(axis=1), is_right, "the likeliest class")
    curves = {target.classes[index]: (probabilities[:, index], truth == index) for index in shown_classes}
    return {"roc": fit_plots.roc(curves), "calibration": calibration}
