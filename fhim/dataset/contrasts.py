"""A model of many classes, seen as one of two.

Among the rows of two classes, a multinomial model is a logistic one, whose score is the difference of theirs.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from data_pipeline.dataset.folder import Rows
from fhim.dataset.columns import Columns
from fhim.dataset.model import Model
from fhim.dataset.terms import Pair, Terms, contrast_variances, some_rows
from fhim.model.fit import Fit
from fhim.model.problem import Problem

Classes = tuple[int, int]


def by_classes(problem: Problem, fit: Fit, pairs: Iterable[Pair]) -> dict[Classes, list[Pair]]:
    """The pairs of groups, under the two classes between which each should have the most evidence."""
    rows = problem.rows
    shares = np.bincount(rows.targets.astype(np.intp), rows.weights, fit.outputs)
    effective_rows = np.outer(shares, shares) / (np.add.outer(shares, shares) + 1e-300)
    terms = Terms(problem, fit, some_rows(problem))
    first, second = np.triu_indices(fit.outputs, 1)
    found = defaultdict(list)
    for pair in pairs:
        evidence = effective_rows * contrast_variances(terms.between(pair))
        best = evidence[first, second].argmax()
        found[int(first[best]), int(second[best])].append(pair)
    return found


def between(model: Model, rows: Rows, classes: Classes) -> tuple[Model, Rows]:
    """The model of the second class against the first, and those of the rows that have either."""
    first, second = classes
    schema = model.columns.schema
    target = replace(
        schema.target,
        task="binary",
        classes=tuple(schema.target.classes[i] for i in classes),
        counts=tuple(schema.target.counts[i] for i in classes),
    )
    columns = Columns(replace(schema, target=target), model.options.levels)

    contrast = np.zeros(model.fit.outputs)
    contrast[[first, second]] = -1, 1
    fit = model.fit
    weights = np.column_stack([fit.weights[:, : fit.outputs] @ contrast, fit.factors])
    fit = replace(fit, intercept=float(fit.intercept @ contrast), weights=weights, signs=fit.signs @ contrast)
    slope, offsets = model.calibration
    calibration = (slope, float(np.sum(contrast * offsets)))

    kept = rows.take(np.flatnonzero(np.isin(rows.target, classes)))
    kept = kept._replace(target=(kept.target == second).astype(float))
    return replace(model, columns=columns, fit=fit, calibration=calibration), kept
