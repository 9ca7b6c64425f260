"""`t2g explain` for Group FHIM: the chosen groups, their pairs, and the strongest pairs of columns."""

from pathlib import Path
from typing import Any, cast

import numpy as np

from cluster.core.options import ExplainOptions
from cluster.core.run_folder import read_groups
from cluster.families.group_fhim.evidence import resample
from cluster.families.group_fhim.page import render
from cluster.report.column_cards import column_facts
from cluster.report.layout import HeldOut
from cluster.scoring.trained import Explanation
from data_pipeline.dataset.folder import Dataset, Rows
from fhim.dataset.fitting import search_rows
from fhim.dataset.model import Model
from fhim.dataset.scoring import Scorer
from fhim.dataset.terms import Terms, pair_strengths, regrouped, some_rows, strength
from fhim.model.problem import Problem
from fhim.solvers.threads import own_threads
from t2g.interactions.curves import effect_curves
from t2g.interactions.probe import Probe
from t2g.interactions.strength import MOST_SCREENED, measure
from t2g.nn.network import Network

COLUMN_PAIRS = 100
MEASURED_CELLS = 2_000_000
"""Strengths and figures are computed from about this many cells of the table."""
WORK_PER_ENTRY = 500
"""Moving a cell through memory takes as long as so many of a network's multiplications."""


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
            "strength": slope * size,
            "confirmed": p_values.get(pair, 1) <= options.error_rate,
            "p_value": p_values.get(pair),
            "frequency": shares.get(pair, 0.0) if resamples else None,
        }
        for pair, size in strengths.items()
    ]
    groups = _chosen_groups(model, problem)
    result = {
        "error_rate": options.error_rate,
        "resamples": resamples,
        "groups": groups,
        "columns": _columns(model, groups, rows, dataset),
        "pairs": pairs,
        "column_pairs": column_pairs,
        "lacking": read_groups(run)["lacking"],
    }
    frequencies = {(names[left], names[right]): share for (left, right), share in shares.items()}
    held_out = _held_out(model, dataset, measured_rows, options.seed)
    return Explanation(result, render(run, dataset.schema.target, result, frequencies, held_out))


def _columns(model: Model, groups: list[dict[str, Any]], rows: Rows, dataset: Dataset) -> list[dict[str, Any]]:
    """The importance and the effect of the chosen groups' columns. No other column has any."""
    names = list(dict.fromkeys(name for group in groups for name in group["columns"]))[:MOST_SCREENED]
    if not names:
        return []
    probe = Probe(cast(Network, Scorer(model)), WORK_PER_ENTRY * model.columns.entries)
    positions = list(map(probe.columns.index, names))
    by_position, _ = measure(probe, rows, [], positions)
    importance = {probe.columns[i]: by_position[i] for i in sorted(positions, key=lambda i: -by_position[i])}
    return column_facts(importance, effect_curves(probe, rows, importance, dataset.vocabulary()["value"]))


def _column_pairs(model: Model, problem: Problem) -> list[dict[str, Any]]:
    """The strongest pairs when each column counts as a group of its own."""
    columns = model.columns.schema.columns
    slope = model.calibration[0]
    singletons = model.columns.groups([index] for index in range(len(columns)))
    column_problem, column_fit = regrouped(problem, model.fit, singletons)
    strengths = pair_strengths(column_problem, column_fit, COLUMN_PAIRS)
    return [
        {"left": columns[left], "right": columns[right], "strength": slope * size}
        for (left, right), size in strengths.items()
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
            "factors": np.flatnonzero(norms[group, model.fit.outputs :]).tolist(),
            "main_effect": slope * strength(terms.main(group)),
            "within": slope * strength(terms.within(group)),
        }
        for group, (name, members) in enumerate(model.named.items())
        if norms[group].any()
    ]
    return sorted(groups, key=lambda group: -group["main_effect"])


def _held_out(model: Model, dataset: Dataset, count: int, seed: int) -> HeldOut:
    split = "test" if dataset.rows["test"] else "valid"
    rows = dataset.sample(split, count, seed)
    outputs = model.form().scores(model.columns.matrix(rows))
    return HeldOut(split, outputs.reshape(len(outputs), -1), rows.target)
