"""`t2g explain` for Group FHIM: the chosen groups, their pairs, and the strongest pairs of columns."""

from pathlib import Path
from typing import Any

import numpy as np

from cluster.core.options import ExplainOptions
from cluster.core.run_folder import read_groups
from cluster.families.group_fhim.evidence import resample
from cluster.families.group_fhim.page import render
from cluster.report.layout import HeldOut
from cluster.scoring.trained import Explanation
from data_pipeline.dataset.folder import Dataset
from fhim.dataset.fitting import search_rows
from fhim.dataset.model import Model
from fhim.dataset.terms import Terms, pair_strengths, regrouped, some_rows
from fhim.model.problem import Problem
from fhim.solvers.threads import own_threads

COLUMN_PAIRS = 100
MEASURED_CELLS = 2_000_000
"""Strengths and figures are computed from about this many cells of the table."""


def explain(run: Path, model: Model, dataset: Dataset, options: ExplainOptions) -> Explanation:
    measured_rows = MEASURED_CELLS // model.columns.entries
    resamples = options.resamples if model.fit.rank else 0
    rows = dataset.sample("train", search_rows(model.options, model.columns), options.seed)
    with own_threads() as threads:
        problem = model.problem(rows.take(np.arange(min(len(rows.row), measured_rows))))
        strengths = pair_strengths(problem, model.fit)
        shares, p_values = resample(model, rows, list(strengths), resamples, options.seed, threads)
        column_pairs = _column_pairs(model, problem)

    names = list(model.named)
    slope = model.calibration[0]
    pairs = [
        {
            "left": names[pair[0]],
            "right": names[pair[1]],
            "strength": slope * strength,
            "confirmed": p_values.get(pair, 1) <= options.error_rate,
            "p_value": p_values.get(pair),
            "frequency": shares.get(pair, 0.0) if resamples else None,
        }
        for pair, strength in strengths.items()
    ]
    result = {
        "error_rate": options.error_rate,
        "resamples": resamples,
        "groups": _chosen_groups(model, problem),
        "pairs": pairs,
        "column_pairs": column_pairs,
        "lacking": read_groups(run)["lacking"],
    }
    frequencies = {(names[left], names[right]): share for (left, right), share in shares.items()}
    held_out = _held_out(model, dataset, measured_rows, options.seed)
    return Explanation(result, render(run, dataset.schema.target, result, frequencies, held_out))


def _column_pairs(model: Model, problem: Problem) -> list[dict[str, Any]]:
    """The strongest pairs when each column counts as a group of its own."""
    columns = model.columns.schema.columns
    slope = model.calibration[0]
    singletons = model.columns.groups([index] for index in range(len(columns)))
    column_problem, column_fit = regrouped(problem, model.fit, singletons)
    strengths = pair_strengths(column_problem, column_fit, COLUMN_PAIRS)
    return [
        {"left": columns[left], "right": columns[right], "strength": slope * strength}
        for (left, right), strength in strengths.items()
    ]


def _chosen_groups(model: Model, problem: Problem) -> list[dict[str, Any]]:
    """Those in the model, each with the deviation of its main effect and of the products of its own columns."""
    terms = Terms(problem, model.fit, some_rows(problem))
    slope = model.calibration[0]
    columns = model.columns.schema.columns
    norms = model.groups.norms(model.fit.weights)
    groups: list[dict[str, Any]] = [
        {
            "name": name,
            "columns": [columns[member] for member in members],
            "factors": np.flatnonzero(norms[group, 1:]).tolist(),
            "main_effect": slope * float(terms.main(group).std()),
            "within": slope * float(terms.within(group).std()),
        }
        for group, (name, members) in enumerate(model.named.items())
        if norms[group].any()
    ]
    return sorted(groups, key=lambda group: -group["main_effect"])


def _held_out(model: Model, dataset: Dataset, count: int, seed: int) -> HeldOut:
    split = "test" if dataset.rows["test"] else "valid"
    rows = dataset.sample(split, count, seed)
    outputs = model.form().scores(model.columns.matrix(rows))
    return HeldOut(split, outputs[:, None], rows.target)
