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
from t2g.interactions.terms import Terms

ANCHORS = 3
FEWEST_TESTED, MOST_TESTED = 15, 40
FEWEST_ROWS, MOST_ROWS = 1500, 20_000
MOST_FUNCTIONS, MOST_FUNCTIONS_FOR_CLASSES = 1000, 400
MOST_CLASSES = 8
LEAST_ROWS = 40
"""In effect: of two classes, four times the rarer one's rows count at most."""
PURE_MARGIN, TOTAL_MARGIN = 0.1, 0.5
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
    """A value that is too seldom for an effect of its own could pass that effect off as an interaction."""


def holm(p_values: dict[Pair, float]) -> dict[Pair, float]:
    """Corrected so that the chance of any false one below a level is at most that level."""
    ordered = sorted(p_values, key=p_values.__getitem__)
    raised = [min(1.0, (len(ordered) - rank) * p_values[pair]) for rank, pair in enumerate(ordered)]
    return dict(zip(ordered, np.maximum.accumulate(raised).tolist(), strict=True))


def room_for(labels: np.ndarray, classes: bool) -> int:
    """The functions that an additive basis may have on these rows: 0 if they are too few to test anything."""
    effective = int(4 * len(labels) * labels.var()) if classes and len(labels) else len(labels)
    return (
        0 if effective < LEAST_ROWS else min(MOST_FUNCTIONS_FOR_CLASSES if classes else MOST_FUNCTIONS, effective // 4)
    )


def corrected_p_values(probe: Probe, rows: Rows, anchors: Rows, ranked: list[Pair]) -> dict[Pair, float]:
    """For the first of the ranked pairs. The rows, in random order, had no part in the model or the ranking."""
    passes = 4 * ANCHORS
    count = int(np.clip(2 * probe.affordable_rows // (passes * FEWEST_ROWS), FEWEST_TESTED, MOST_TESTED))
    pairs = ranked[: min(count, len(rows.row) // 20)]
    if not pairs or len(rows.row) < LEAST_ROWS:
        return {}
    rows = most_telling(
        probe.schema, rows, int(np.clip(2 * probe.affordable_rows // (passes * len(pairs)), FEWEST_ROWS, MOST_ROWS))
    )
    with progress_bar("confirm", 1 + len(pairs)) as bar:
        terms = Terms.of(probe, rows, anchors.take(np.arange(min(ANCHORS, len(anchors.row)))), pairs)
        bar.update()
        if probe.schema.target.task == "regression":
            target = probe.schema.target
            standard = rows._replace(target=(rows.target - target.mean) / target.deviation)
            found = _test(probe, standard, terms, lambda values: values[:, 0], pairs, pairs)
        else:
            found = {}
            for classes, own in _by_classes(probe, terms, pairs).items():
                kept = np.flatnonzero(np.isin(rows.target, classes))
                two = rows.take(kept)._replace(target=(rows.target[kept] == classes[1]).astype(float))
                found |= _test(probe, two, terms, partial(_log_odds, probe, kept, classes), pairs, own)
        bar.update(len(pairs))
    return holm(found)


def most_telling(schema: Schema, rows: Rows, count: int) -> Rows:
    """With a rare class, its rows come first. Choosing rows by class shifts the log-odds by a constant, and no more."""
    turn = np.arange(len(rows.row))
    if schema.target.classes:
        for label in np.unique(rows.target):
            turn[rows.target == label] = np.arange((rows.target == label).sum())
    return rows.take(np.argsort(turn, kind="stable")[:count])


def _log_odds(probe: Probe, kept: np.ndarray, classes: tuple[int, int], values: np.ndarray) -> np.ndarray:
    logits = probe.logits(values[kept])
    return logits[:, classes[1]] - logits[:, classes[0]]


def _by_classes(probe: Probe, terms: Terms, pairs: list[Pair]) -> dict[tuple[int, int], list[Pair]]:
    """Each pair is tested between the two classes that, by the model, it does most to tell apart."""
    common = np.sort(np.argsort(probe.schema.target.counts)[-MOST_CLASSES:])
    first, second = (common[each] for each in np.triu_indices(len(common), 1))
    chances, groups = probe.chances(terms.whole) + 1e-300, defaultdict(list)
    weights = chances[:, first] * chances[:, second] / (chances[:, first] + chances[:, second])
    for pair in pairs:
        logits = probe.logits(terms.total(pair))
        best = (weights * np.square(logits[:, first] - logits[:, second])).sum(axis=0).argmax()
        groups[int(first[best]), int(second[best])].append(pair)
    return groups


def _test(
    probe: Probe, rows: Rows, terms: Terms, flat: Callable[[np.ndarray], np.ndarray], pairs: list[Pair], own: list[Pair]
) -> dict[Pair, float]:
    """P-values of `own`. flat: turns a term into one number for each of these rows."""
    classes, labels = bool(probe.schema.target.classes), rows.target
    if not (room := room_for(labels, classes)):
        return {}
    effects = {group[0]: flat(each) for group, each in terms.only.items() if len(group) == 1}
    basis, covered = additive_basis(probe.schema, rows, effects, room)
    pure = np.column_stack([flat(terms.pure(pair)) for pair in pairs])
    claims = (
        Claim(
            pairs.index(pair), flat(terms.total(pair)), list(map(flat, terms.apart(pair))), covered[:, pair].all(axis=1)
        )
        for pair in own
    )
    return dict(zip(own, slope_tests(basis, labels, classes, flat(terms.whole), pure, claims), strict=True))


def slope_tests(
    basis: np.ndarray, labels: np.ndarray, classes: bool, whole: np.ndarray, pure: np.ndarray, claims: Iterable[Claim]
) -> Iterator[float]:
    """A p-value for each claim. whole: the model's output. pure: (rows, pairs), every tested pair's own term."""
    shared = Regression(basis, *(linearised(np.column_stack([basis, pure]), whole, labels) if classes else [labels]))
    for claim in claims:
        regression, others = shared, np.column_stack([np.delete(pure, claim.place, axis=1), *claim.apart])
        both = np.column_stack([pure[:, claim.place], claim.total])
        both -= both.mean(axis=0)
        if classes and (sizes := both.std(axis=0)).max() > STEEP:
            # Such a term may separate the classes, and a fit that includes it then has nothing left to learn from.
            regression = Regression(basis, *linearised(np.column_stack([basis, others]), whole - both[:, 1], labels))
            both /= np.maximum(sizes / STEEP, 1)
        witnesses = (both.T * claim.covered).T
        yield min(1.0, 2 * min(regression.p_values(others, both, witnesses, [PURE_MARGIN, TOTAL_MARGIN])))
