"""Whether held-out labels bear a pair's interaction out.

The labels are regressed on the model's term for the pair, beside everything that could stand in for it: a flexible
function of each single column, the other pairs' terms, and the rest of the model. Where the columns do not interact,
the term's slope is 0; where the model has it right, 1. See docs/interactions.md.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from data_pipeline.dataset import Rows
from data_pipeline.progress import progress_bar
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


def holm(p_values: dict[Pair, float]) -> dict[Pair, float]:
    """Corrected so that the chance of any false one below a level is at most that level."""
    ordered = sorted(p_values, key=p_values.__getitem__)
    raised = [min(1.0, (len(ordered) - rank) * p_values[pair]) for rank, pair in enumerate(ordered)]
    return dict(zip(ordered, np.maximum.accumulate(raised).tolist(), strict=True))


def effective_rows(labels: np.ndarray, classes: bool) -> int:
    return int(4 * len(labels) * labels.var()) if classes and len(labels) else len(labels)


def corrected_p_values(probe: Probe, rows: Rows, anchors: Rows, ranked: list[Pair]) -> dict[Pair, float]:
    """For the first of the ranked pairs. The rows, in random order, had no part in the model or the ranking."""
    passes = 4 * ANCHORS
    count = int(np.clip(2 * probe.affordable_rows // (passes * FEWEST_ROWS), FEWEST_TESTED, MOST_TESTED))
    pairs = ranked[: min(count, len(rows.row) // 20)]
    if not pairs or len(rows.row) < LEAST_ROWS:
        return {}
    rows = _most_telling(
        probe, rows, int(np.clip(2 * probe.affordable_rows // (passes * len(pairs)), FEWEST_ROWS, MOST_ROWS))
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


def _most_telling(probe: Probe, rows: Rows, count: int) -> Rows:
    """With a rare class, its rows come first. Choosing rows by class shifts the log-odds by a constant, and no more."""
    turn = np.arange(len(rows.row))
    if probe.schema.target.classes:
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
    if (effective := effective_rows(labels, classes)) < LEAST_ROWS:
        return {}
    room = min(MOST_FUNCTIONS_FOR_CLASSES if classes else MOST_FUNCTIONS, effective // 4)
    effects = {group[0]: flat(each) for group, each in terms.only.items() if len(group) == 1}
    basis, covered = additive_basis(probe, rows, effects, room)
    whole, pure = flat(terms.whole), np.column_stack([flat(terms.pure(pair)) for pair in pairs])
    shared = Regression(basis, *(linearised(np.column_stack([basis, pure]), whole, labels) if classes else [labels]))
    found = {}
    for pair in own:
        place, regression = pairs.index(pair), shared
        others = np.column_stack([np.delete(pure, place, axis=1), *map(flat, terms.apart(pair))])
        both = np.column_stack([pure[:, place], flat(terms.total(pair))])
        both -= both.mean(axis=0)
        if classes and (sizes := both.std(axis=0)).max() > STEEP:
            # Such a term may separate the classes, and a fit that includes it then has nothing left to learn from.
            regression = Regression(basis, *linearised(np.column_stack([basis, others]), whole - both[:, 1], labels))
            both /= np.maximum(sizes / STEEP, 1)
        # A value that is too seldom for an effect of its own could pass that effect off as an interaction.
        witnesses = both * covered[:, pair].all(axis=1, keepdims=True)
        found[pair] = min(1.0, 2 * min(regression.p_values(others, both, witnesses, [PURE_MARGIN, TOTAL_MARGIN])))
    return found
