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

COLUMN_PAIRS, HELD_CELLS = 100, 2_000_000


def explain(run: Path, model: Model, dataset: Dataset, options: ExplainOptions) -> Explanation:
    schema = dataset.schema
    names, slope = list(model.named), model.calibration[0]
    rows = dataset.sample("train", search_rows(model.options, model.columns), options.seed)
    with own_threads() as threads:
        problem = model.problem(rows.take(np.arange(min(len(rows.row), HELD_CELLS // model.columns.entries))))
        strengths, times = pair_strengths(problem, model.fit), options.resamples * bool(model.fit.rank)
        shares, p_values = resample(model, rows, list(strengths), times, options.seed, threads)
        by_column = regrouped(problem, model.fit, model.columns.groups([i] for i in range(len(schema.columns))))
        columns, column_pairs = schema.columns, pair_strengths(*by_column, COLUMN_PAIRS)
    result: dict[str, Any] = {"error_rate": options.error_rate, "resamples": times, "groups": _groups(model, problem)}
    result["pairs"] = [
        {"left": names[pair[0]], "right": names[pair[1]], "strength": slope * strengths.get(pair, 0.0)}
        | {"confirmed": p_values.get(pair, 1) <= options.error_rate, "p_value": p_values.get(pair)}
        | {"frequency": shares.get(pair, 0.0) if times else None}
        for pair in strengths
    ]
    result["column_pairs"] = [
        {"left": columns[i], "right": columns[j], "strength": slope * value} for (i, j), value in column_pairs.items()
    ]
    result["lacking"] = read_groups(run)["lacking"]
    split = "test" if dataset.rows["test"] else "valid"
    held = dataset.sample(split, HELD_CELLS // model.columns.entries, options.seed)
    frequencies = {(names[i], names[j]): share for (i, j), share in shares.items()}
    outputs = model.form().scores(model.columns.matrix(held))[:, None]
    return Explanation(result, render(run, schema.target, result, frequencies, HeldOut(split, outputs, held.target)))


def _groups(model: Model, problem: Problem) -> list[dict[str, Any]]:
    """Those in the model, each with the deviation of its main effect and of the products of its own columns."""
    terms, slope, columns = (
        Terms(problem, model.fit, some_rows(problem)),
        model.calibration[0],
        model.columns.schema.columns,
    )
    norms = model.groups.norms(model.fit.weights)
    groups = [
        {
            "name": name,
            "columns": [columns[place] for place in places],
            "factors": np.flatnonzero(norms[i, 1:]).tolist(),
        }
        | {"main_effect": slope * float(terms.main(i).std()), "within": slope * float(terms.within(i).std())}
        for i, (name, places) in enumerate(model.named.items())
        if norms[i].any()
    ]
    return sorted(groups, key=lambda group: -group["main_effect"])
