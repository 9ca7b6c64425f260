"""What every report has: its frame, and the figures of how well a model predicts."""

from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader
from scipy.special import expit, softmax

from cluster.core.run_folder import RunRecord
from cluster.report import fit_plots, summaries
from data_pipeline.dataset.schema import Target

MOST_CLASSES = 8
Held = tuple[str, np.ndarray, np.ndarray]
"""A split's name, the model's outputs for some of its rows, and their targets."""


def fill(package: str, template: str, facts: dict[str, Any]) -> str:
    """Render a template of `package`, which may extend frame.html or run.html of this one."""
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader(__package__, ".")])
    pages = Environment(loader=loader, autoescape=True)
    return pages.get_template(template).render(facts, evidence=summaries.evidence, p_value=summaries.p_value)


def unit_of(target: Target) -> str:
    return "deviations of the target" if target.task == "regression" else "log-odds"


def run_facts(run: Path, target: Target, result: dict[str, Any], held: Held) -> dict[str, Any]:
    """result: what `explain --json` prints."""
    (split, outputs, truth), test = held, RunRecord.load(run).test
    facts: dict[str, Any] = {"target": target.name, "unit": unit_of(target), "verdict": summaries.verdict(result)}
    facts |= {"scores": test and f"test {summaries.describe_scores(test)}", "rows": len(truth)}
    return facts | {"split": "test" if split == "test" else "validation"} | _predictions(outputs, truth, target)


def _predictions(outputs: np.ndarray, truth: np.ndarray, target: Target) -> dict[str, Any]:
    if target.task == "regression":
        return {"residuals": fit_plots.residuals(target.restore(outputs[:, 0]), truth, target.name)}
    if target.task == "binary":
        chances = expit(outputs * [-1, 1])
        shown, calibrated = [1], (chances[:, 1], truth == 1, target.classes[1])
    else:
        chances, shown = softmax(outputs, axis=1), sorted(np.argsort(target.counts)[-MOST_CLASSES:])
        calibrated = (chances.max(axis=1), truth == chances.argmax(axis=1), "the likeliest class")
    curves = {target.classes[i]: (chances[:, i], truth == i) for i in shown}
    return {"roc": fit_plots.roc(curves), "calibration": fit_plots.calibration(*calibrated)}
