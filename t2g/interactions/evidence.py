"""Whether held-out labels bear a pair's interaction out.

The labels are regressed on the model's term for the pair, beside everything that could stand in for it: a flexible
function of each single column, the other pairs' terms, and the rest of the model. Where the columns do not interact,
the term's slope is 0; where the model has it right, 1. See docs/interactions.md.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from data_pipeline.core.progress import progress_bar
from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import Schema
from t2g.interactions.basis import additive_basis
from t2g.interactions.probe import Pair, Probe
from t2g.interactions.regression import Regression, linearised
from t2g.interactions.terms import Terms, first_rows
from t2g.tasks import regression_derivatives

ANCHORS = 3
FEWEST_TESTED = 15
MOST_TESTED = 40
FEWEST_ROWS = 1500
MOST_ROWS = 20_000
MOST_FUNCTIONS = 1000
MOST_FUNCTIONS_FOR_CLASSES = 400
MOST_CLASSES = 8
LEAST_ROWS = 40
"""In effect: of two classes, four times the rarer one's rows count at most."""
PURE_MARGIN = 0.1
TOTAL_MARGIN = 0.5
"""The slopes to exceed. They allow for what the regression cannot express, which is more for terms of higher order."""
STEEP = 1.0
"""A deviation in log-odds."""


class Claim(NamedTuple):
    """That one pair interacts. Each array has a number for each row."""

    place: int
    """Among the pairs tested."""
    total: np.ndarray
    """Its term, with those of higher order."""
    apart: list[np.ndarray]
    """The rest of the model."""
    covered: np.ndarray | np.bool
    """A value that is too rare for an effect of its own could pass that effect off as an interaction."""


def holm(p_values: dict[Pair, float]) -> dict[Pair, float]:
    """Corrected so that the chance of any false one below a level is at most that level."""
    ordered = sorted(p_values, key=p_values.__getitem__)
    raised = [min(1.0, (len(ordered) - rank) * p_values[pair]) for rank, pair in enumerate(ordered)]
    return dict(zip(ordered, np.maximum.accumulate(raised).tolist(), strict=True))


def affordable_functions(labels: np.ndarray, classes: bool) -> int:
    """The functions that an additive basis may have on these rows: 0 if they are too few to test anything."""
    effective = int(4 * len(labels) * labels.var()) if classes and len(labels) else len(labels)
    if effective < LEAST_ROWS:
        return 0
    return min(MOST_FUNCTIONS_FOR_CLASSES if classes else MOST_FUNCTIONS, effective // 4)


def corrected_p_values(probe: Probe, rows: Rows, anchors: Rows, ranked: list[Pair]) -> dict[Pair, float]:
    """For the first of the ranked pairs. The rows, in random order, had no part in the model or the ranking."""
    passes_per_pair = 4 * ANCHORS
    budget = 2 * probe.affordable_rows
    pair_count = int(np.clip(budget // (passes_per_pair * FEWEST_ROWS), FEWEST_TESTED, MOST_TESTED))
    pairs = ranked[: min(pair_count, len(rows.row) // 20)]
    if not pairs or len(rows.row) < LEAST_ROWS:
        return {}
    row_count = int(np.clip(budget // (passes_per_pair * len(pairs)), FEWEST_ROWS, MOST_ROWS))
    rows = most_informative(probe.schema, rows, row_count)
    with progress_bar("confirm", 1 + len(pairs)) as bar:
        terms = Terms.of(probe, rows, first_rows(anchors, ANCHORS), pairs)
        bar.update()
        test = _test_values if probe.schema.target.task == "regression" else _test_classes
        p_values = test(probe, rows, terms, pairs)
        bar.update(len(pairs))
    return holm(p_values)


def most_informative(schema: Schema, rows: Rows, count: int) -> Rows:
    """With a rare class, its rows come first. Choosing rows by class shifts the log-odds by a constant, and no more."""
    place_in_class = np.arange(len(rows.row))
    if schema.target.classes:
        for label in np.unique(rows.target):
            in_class = rows.target == label
            place_in_class[in_class] = np.arange(in_class.sum())
    return rows.take(np.argsort(place_in_class, kind="stable")[:count])


def _test_values(probe: Probe, rows: Rows, terms: Terms, pairs: list[Pair]) -> dict[Pair, float]:
    """The response is where Newton's step would take each row's output. For least squares that is its label."""
    outputs = terms.whole[:, 0]
    slopes, curvatures = regression_derivatives(outputs, rows.target, probe.schema.target)
    responses = rows._replace(target=outputs - slopes / curvatures)
    return _test(probe, responses, terms, lambda values: values[:, 0], pairs, pairs)


def _test_classes(probe: Probe, rows: Rows, terms: Terms, pairs: list[Pair]) -> dict[Pair, float]:
    p_values: dict[Pair, float] = {}
    for classes, own_pairs in _by_classes(probe, terms, pairs).items():
        kept = np.flatnonzero(np.isin(rows.target, classes))
        is_second = rows.target[kept] == classes[1]
        two_classes = rows.take(kept)._replace(target=is_second.astype(float))
        p_values |= _test(probe, two_classes, terms, partial(_log_odds, probe, kept, classes), pairs, own_pairs)
    return p_values


def _log_odds(probe: Probe, kept: np.ndarray, classes: tuple[int, int], values: np.ndarray) -> np.ndarray:
    logits = probe.logits(values[kept])
    return logits[:, classes[1]] - logits[:, classes[0]]


def _by_classes(probe: Probe, terms: Terms, pairs: list[Pair]) -> dict[tuple[int, int], list[Pair]]:
    """Each pair is tested between the two classes that, by the model, it does most to tell apart."""
    common = np.sort(np.argsort(probe.schema.target.counts)[-MOST_CLASSES:])
    first, second = (common[places] for places in np.triu_indices(len(common), 1))
    chances = probe.chances(terms.whole) + 1e-300
    weights = chances[:, first] * chances[:, second] / (chances[:, first] + chances[:, second])
    groups = defaultdict(list)
    for pair in pairs:
        logits = probe.logits(terms.total(pair))
        separation = (weights * np.square(logits[:, first] - logits[:, second])).sum(axis=0)
        best = separation.argmax()
        groups[int(first[best]), int(second[best])].append(pair)
    return groups


def _test(
    probe: Probe, rows: Rows, terms: Terms, flat: Callable[[np.ndarray], np.ndarray], pairs: list[Pair], own: list[Pair]
) -> dict[Pair, float]:
    """P-values of `own`, which are among the `pairs`. flat: turns a term into one number for each of these rows."""
    classes = bool(probe.schema.target.classes)
    size = affordable_functions(rows.target, classes)
    if not size:
        return {}
    effects = {group[0]: flat(term) for group, term in terms.only.items() if len(group) == 1}
    basis, covered = additive_basis(probe.schema, rows, effects, size)
    pure = np.column_stack([flat(terms.pure(pair)) for pair in pairs])

    def claim(pair: Pair) -> Claim:
        apart = [flat(term) for term in terms.apart(pair)]
        return Claim(pairs.index(pair), flat(terms.total(pair)), apart, covered[:, pair].all(axis=1))

    p_values = slope_tests(basis, rows.target, classes, flat(terms.whole), pure, map(claim, own))
    return dict(zip(own, p_values, strict=True))


def slope_tests(
    basis: np.ndarray, labels: np.ndarray, classes: bool, whole: np.ndarray, pure: np.ndarray, claims: Iterable[Claim]
) -> Iterator[float]:
    """A p-value for each claim. whole: the model's output. pure: (rows, pairs), every tested pair's own term."""
    if classes:
        shared = Regression(basis, *linearised(np.column_stack([basis, pure]), whole, labels))
    else:
        shared = Regression(basis, labels)
    for claim in claims:
        others = np.column_stack([np.delete(pure, claim.place, axis=1), *claim.apart])
        tested = np.column_stack([pure[:, claim.place], claim.total])
        tested -= tested.mean(axis=0)
        deviations = tested.std(axis=0)
        regression = shared
        if classes and deviations.max() > STEEP:
            # Such a term may separate the classes, and a fit that includes it then has nothing left to learn from.
            without_term = whole - tested[:, 1]
            regression = Regression(basis, *linearised(np.column_stack([basis, others]), without_term, labels))
            tested /= np.maximum(deviations / STEEP, 1)
        witnesses = (tested.T * claim.covered).T
        p_values = regression.p_values(others, tested, witnesses, [PURE_MARGIN, TOTAL_MARGIN])
        # Either of two tests may confirm the pair, so Bonferroni's correction doubles the smaller p-value.
        yield min(1.0, 2 * min(p_values))
