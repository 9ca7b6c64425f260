"""A fitted model's terms, and the contrasts between the classes of its target.

Among the rows of two classes, a multinomial model is a logistic one, whose score is the difference of theirs.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from math import ceil
from typing import Any

import numpy as np
from scipy import sparse

from data_pipeline.dataset.records import Rows
from fhim.dataset.stored_model import Columns, Model
from fhim.model.fit import Fit
from fhim.model.problem import Problem

MAX_PAIRS = 1000
MAX_ROWS = 4096
Pair = tuple[int, int]
Classes = tuple[int, int]


def contrast_variances(term: np.ndarray) -> np.ndarray:
    """The variance of what a term (rows, classes) adds to the log-odds between each two classes: (classes, classes)."""
    covariance = np.cov(term, rowvar=False, ddof=0)
    return np.add.outer(covariance.diagonal(), covariance.diagonal()) - 2 * covariance


def strength(term: np.ndarray) -> float:
    """A term's standard deviation. For many classes, that between the two which it does most to tell apart."""
    return float(term.std() if term.ndim == 1 else contrast_variances(term).max() ** 0.5)


def chosen_by_name(model: Model) -> dict[str, Any]:
    """The groups and the pairs of groups that a model has kept, and the number of its factors."""
    names = list(model.named)
    return {
        "groups": [names[i] for i in np.flatnonzero(model.groups.norms(model.fit.weights).any(axis=1))],
        "pairs": [(names[left], names[right]) for left, right in chosen_pairs(model, model.fit)],
        "factors": model.fit.rank,
        "candidates": len(names),
    }


def chosen_pairs(problem: Problem | Model, fit: Fit, most: int = MAX_PAIRS) -> list[Pair]:
    """The pairs of groups that share a factor, by the size of their block of equation 4.7's matrix."""
    groups = problem.groups
    factors = fit.factors * np.sqrt(problem.coding.variance[groups.members, None])
    used = np.flatnonzero(groups.norms(factors).any(axis=1))
    # A block's squared norm is an inner product of its two groups' Gram matrices, so no block is built.
    by_group = [factors[groups.copies([group])] for group in used.tolist()]
    grams = np.array([rows.T @ rows for rows in by_group]).reshape(len(used), fit.rank, fit.rank)
    signs = fit.signs.reshape(fit.rank, fit.outputs)
    of_partners = grams[:, fit.partners][:, :, fit.partners]
    sizes = np.triu(np.tensordot(grams * (signs @ signs.T), of_partners, axes=([1, 2], [1, 2])), 1)
    left, right = np.nonzero(sizes > 0)
    order = np.argsort(-sizes[left, right], kind="stable")[:most]
    return list(zip(used[left[order]].tolist(), used[right[order]].tolist(), strict=True))


class GroupTerms:
    """The terms of a fit's score. Each has a value, or one for each class, for each of the given rows."""

    def __init__(self, problem: Problem, fit: Fit, rows: np.ndarray | None = None) -> None:
        """rows: by default evenly spaced ones that have a weight, at most `MAX_ROWS`."""
        if rows is None:
            weighted = np.flatnonzero(problem.rows.weights)
            rows = weighted[:: ceil(len(weighted) / MAX_ROWS)]
        self.problem = problem
        self.fit = fit.symmetric()
        X = problem.rows.X[rows]
        self.X = X.tocsc() if sparse.issparse(X) else X
        self.within = cache(lambda group: self._scores([group], linear=False))
        """Gives the products of a group's own columns with each other."""

    def _scores(self, chosen: list[int], linear: bool) -> np.ndarray:
        """The score from these groups alone: from their linear weights, or else from their factors."""
        groups, columns = self.problem.groups.take(np.array(chosen))
        weights = groups.by_column(self.fit.weights[self.problem.groups.copies(chosen)])
        kept_parts = np.repeat([linear, not linear], [self.fit.outputs, self.fit.rank])
        form = self.problem.coding.take(columns).form(0.0, weights * kept_parts, self.fit.signs)
        return form.scores(self.X[:, columns])

    def main(self, group: int) -> np.ndarray:
        """A group's main effect."""
        return self._scores([group], linear=True)

    def between(self, pair: Pair) -> np.ndarray:
        """The products of one group's columns with another's."""
        return self._scores(list(pair), linear=False) - self.within(pair[0]) - self.within(pair[1])


def pair_strengths(problem: Problem, fit: Fit, most: int = MAX_PAIRS) -> dict[Pair, float]:
    """The `strength` of each chosen pair's joint effect, strongest first."""
    terms = GroupTerms(problem, fit)
    strengths = {pair: strength(terms.between(pair)) for pair in chosen_pairs(problem, fit, most)}
    return dict(sorted(strengths.items(), key=lambda item: -item[1]))


def by_classes(problem: Problem, fit: Fit, pairs: Iterable[Pair]) -> dict[Classes, list[Pair]]:
    """The pairs of groups, under the two classes between which each should have the most evidence."""
    rows = problem.rows
    shares = np.bincount(rows.targets.astype(np.intp), rows.weights, fit.outputs)
    effective_rows = np.outer(shares, shares) / (np.add.outer(shares, shares) + 1e-300)
    terms = GroupTerms(problem, fit)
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
