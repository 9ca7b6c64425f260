"""`t2g explain` for Group FHIM: the chosen groups, their pairs, and the strongest pairs of columns."""

from pathlib import Path
from typing import Any, cast

import numpy as np

from cluster.core.run_folder import read_groups
from cluster.families.group_fhim.evidence import resample
from cluster.families.group_fhim.page import render
from cluster.report.column_cards import column_facts
from cluster.report.layout import HeldOut
from cluster.report.pairs import with_stability
from cluster.scoring.evidence_rows import sample_with_groups
from cluster.scoring.trained import ExplainRequest, Explanation
from data_pipeline.dataset.folder import Dataset, Rows
from fhim.dataset.fitting import search_rows
from fhim.dataset.model import Model
from fhim.dataset.scoring import Scorer
from fhim.dataset.terms import Terms, pair_strengths, regrouped, some_rows, strength
from fhim.model.problem import Problem
from fhim.solvers.threads import own_threads
from t2g.interactions.curves import effect_curves
from t2g.interactions.evidence.wording import evidence_facts, warn_of_entities
from t2g.interactions.probe import Probe
from t2g.interactions.strength import MAX_SCREENED, measure
from t2g.nn.network import Network

COLUMN_PAIRS = 100
MEASURED_CELLS = 2_000_000
"""Strengths and figures are computed from about this many cells of the table."""
WORK_PER_ENTRY = 500
"""Moving a cell through memory takes as long as so many of a network's multiplications."""


def explain(run: Path, model: Model, request: ExplainRequest) -> Explanation:
    options = request.options
    dataset = request.find_dataset()
    measured_rows = MEASURED_CELLS // model.columns.entries
    resamples = options.resamples if model.fit.rank else 0
    count = search_rows(model.options, model.columns)
    rows, row_groups = sample_with_groups(dataset, "train", count, options.seed, options.group_by)
    with own_threads() as threads:
        problem = model.problem(rows.take(np.arange(min(len(rows.row), measured_rows))))
        strengths = pair_strengths(problem, model.fit)
        shares, verdicts = resample(model, rows, row_groups, list(strengths), resamples, options.seed, threads)
        column_pairs = _column_pairs(model, problem)

    warn_of_entities(verdicts.values(), dataset.schema.columns)
    names = list(model.named)
    slope = model.calibration[0]
    pairs = [
        {
            "left": names[pair[0]],
            "right": names[pair[1]],
            "strength": slope * size,
            **evidence_facts(verdicts.get(pair), options.error_rate, dataset.schema.columns),
            "frequency": shares.get(pair, 0.0) if resamples else None,
        }
        for pair, size in strengths.items()
    ]
    groups = _chosen_groups(model, problem)
    result = {
        "error_rate": options.error_rate,
        "resamples": resamples,
        "group_by": row_groups.name if row_groups else None,
        "groups": groups,
        "columns": _columns(model, groups, rows, dataset),
        "pairs": pairs,
        "column_pairs": column_pairs,
        "lacking": read_groups(run)["lacking"],
    }
    result = with_stability(result, request.others)
    frequencies = {(names[left], names[right]): share for (left, right), share in shares.items()}
    held_out = _held_out(model, dataset, measured_rows, options.seed)
    return Explanation(result, render(run, dataset.schema.target, result, frequencies, held_out))


def _columns(model: Model, groups: list[dict[str, Any]], rows: Rows, dataset: Dataset) -> list[dict[str, Any]]:
    """The importance and the effect of the chosen groups' columns. No other column has any."""
    names = list(dict.fromkeys(name for group in groups for name in group["columns"]))[:MAX_SCREENED]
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
