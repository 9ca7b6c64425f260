"""Rank a network's pairs of columns, and test the strongest on held-out rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from data_pipeline.dataset.records import Rows
from data_pipeline.progress import progress_bar
from t2g.crosses import View
from t2g.discovery.sample import cell_keys
from t2g.explain.column_views import Facet, levels_of
from t2g.explain.entities import EvidenceGroups
from t2g.explain.pair_scan import ProductScan, Rival
from t2g.explain.probe import Columns, Pair, Probe, Terms, first_rows
from t2g.explain.significance import (
    MAX_TESTED,
    MIN_ROWS,
    PURE_MARGIN,
    SEEMING,
    TOTAL_MARGIN,
    Claim,
    Examination,
    Outputs,
    Verdict,
    affordable_functions,
    evidence_facts,
    most_informative,
    warn_of_entities,
)
from t2g.explain.statistics import holm
from t2g.explain.strength import MAX_PAIRS, measure, pairs_to_measure, triple_strength
from t2g.graph import heaviest_pairs
from t2g.tasks import Classification

ANCHORS = 3
PASSES_FOR_A_PAIR = 4 * ANCHORS
MIN_TESTED = 12
MIN_SAMPLE = 1500
MAX_ROWS = 20_000
MAX_CLASSES = 8
Triples = dict[Columns, tuple[View, ...]]
"""The columns of some crosses, with their views."""
Flat = Callable[[np.ndarray], np.ndarray]
"""Turns a term into one number for each of the rows that are tested."""


def corrected_verdicts(
    probe: Probe,
    rows: Rows,
    groups: EvidenceGroups | None,
    anchors: Rows,
    ranked: list[Pair],
    triples: Triples,
    scan: ProductScan | None,
) -> dict[Columns, Verdict]:
    """Test the scan's pairs, the first ranked ones, and the triples. The rows had no part in choosing those."""
    row_count = int(np.clip(5 * probe.affordable_rows // (PASSES_FOR_A_PAIR * MIN_TESTED), MIN_SAMPLE, MAX_ROWS))
    affordable = probe.affordable_rows // (PASSES_FOR_A_PAIR * min(row_count, len(rows.row)))
    picked = list(scan.rivals()) if scan else []
    count = int(np.clip(affordable, MIN_TESTED + len(picked) // 2, MAX_TESTED))
    pairs = list(dict.fromkeys([*picked, *ranked]))[: min(count, len(rows.row) // 20)]
    if not pairs or len(rows.row) < MIN_ROWS:
        return {}
    chosen = most_informative(probe.schema, rows, row_count)
    rows = rows.take(chosen)
    claimed: list[Columns] = [*pairs, *triples]
    tested: list[tuple[Columns, Verdict]] = []
    with progress_bar("confirm", 1 + len(claimed)) as bar:
        terms = Terms.of(probe, rows, first_rows(anchors, ANCHORS), pairs, list(triples))
        bar.update()
        for kept, labels, flat, own in _responses(probe, rows, terms, claimed):
            own_groups = groups.take(chosen[kept]) if groups else None
            own_rows = rows.take(kept)._replace(target=labels)
            views = {each: triples.get(each) for each in own}
            tested += _test(probe, own_rows, own_groups, terms, flat, pairs, views, scan)
            bar.update(len(own))

    by_columns = defaultdict(list)
    for (columns, verdict), p_value in zip(tested, holm([verdict.p_value for _, verdict in tested]), strict=True):
        is_tied = p_value <= SEEMING and p_value < verdict.doubt
        by_columns[columns].append(verdict._replace(p_value=p_value, rival=verdict.rival if is_tied else None))
    return {
        columns: min(own, key=lambda each: (each.final_p_value, each.p_value)) for columns, own in by_columns.items()
    }


def _responses(
    probe: Probe, rows: Rows, terms: Terms, claimed: list[Columns]
) -> Iterator[tuple[np.ndarray, np.ndarray, Flat, list[Columns]]]:
    """Rows, their labels as a number or as 0 and 1, the output that goes with those, and the claims to test there."""
    task = probe.task
    if not isinstance(task, Classification):
        # The response is where Newton's step would take each row's output. For least squares that is its label.
        slopes, curvatures = task.derivatives(terms.whole, rows.target)
        responses = terms.whole - slopes / curvatures
        yield np.arange(len(responses)), responses[:, 0], lambda values: values[:, 0], claimed
        return
    chances = task.probabilities(terms.whole)
    by_classes = defaultdict(list)
    for columns in claimed:
        term = terms.total(columns) if len(columns) == 2 else terms.pure(columns)
        by_classes[classes_told_apart(task.counts, chances, task.logits(term))].append(columns)
    for classes, own in by_classes.items():
        kept = np.flatnonzero(np.isin(rows.target, classes))
        yield kept, (rows.target[kept] == classes[1]).astype(float), partial(_log_odds, task, kept, classes), own


def _log_odds(task: Classification, kept: np.ndarray, classes: tuple[int, int], values: np.ndarray) -> np.ndarray:
    logits = task.logits(values[kept])
    return logits[:, classes[1]] - logits[:, classes[0]]


def classes_told_apart(counts: tuple[int, ...], chances: np.ndarray, term: np.ndarray) -> tuple[int, int]:
    """The two of the commonest classes that a term does most to tell apart. Both arrays are (rows, classes)."""
    common = np.sort(np.argsort(counts)[-MAX_CLASSES:])
    first, second = (common[places] for places in np.triu_indices(len(common), 1))
    weights = chances[:, first] * chances[:, second] / (chances[:, first] + chances[:, second] + 1e-300)
    best = (weights * np.square(term[:, first] - term[:, second])).sum(axis=0).argmax()
    return int(first[best]), int(second[best])


def _test(
    probe: Probe,
    rows: Rows,
    groups: EvidenceGroups | None,
    terms: Terms,
    flat: Flat,
    pairs: list[Pair],
    own: dict[Columns, tuple[View, ...] | None],
    scan: ProductScan | None,
) -> list[tuple[Columns, Verdict]]:
    """Test the claims in `own`, which has some of the `pairs`, and triples with their views."""
    size = affordable_functions(rows.target, bool(probe.schema.target.classes))
    if not size:
        return []
    effects = {group[0]: flat(term) for group, term in terms.only.items() if len(group) == 1}
    scanned: dict[Any, np.ndarray] = scan.terms(rows) if scan else {}
    pure = [(pair, flat(terms.pure(pair))) for pair in pairs]
    outputs = Outputs(flat(terms.whole), effects, [*pure, *scanned.items()])
    examination = Examination(probe.schema, rows, groups, outputs, size)

    def of_scan(pair: Columns, apart: list[np.ndarray]) -> Claim:
        return Claim(pair, [(scanned[pair], PURE_MARGIN)], apart)

    def rest(pair: Columns) -> list[np.ndarray]:
        return list(map(flat, terms.apart(pair)))

    # The network's other terms may explain a scanned pair away.
    found = [pair for pair in own if pair in scanned and not examination.rules_out(of_scan(pair, rest(pair)))]

    def of_pair(pair: Columns) -> Iterator[Claim]:
        """The claims of the network and of the scan. Each is tested beside the scan's other pairs."""
        others = [scanned[other] for other in found if other != pair]
        tested = [(flat(terms.pure(pair)), PURE_MARGIN), (flat(terms.total(pair)), TOTAL_MARGIN)]
        yield Claim(pair, tested, [*others, *rest(pair)])
        if pair in found:
            yield of_scan(pair, others)

    def of_triple(triple: Columns, views: tuple[View, ...]) -> Claim:
        """A triple's claim. Its term is averaged in the cross's cells, so its pairs' cells hold all they explain."""
        keys = [cell_keys(probe.schema, (view,), rows) for view in views]
        cells = levels_of(*keys)
        term = (np.bincount(cells, flat(terms.pure(triple))) / np.bincount(cells))[cells]
        apart = [flat(terms.pure(pair)) for pair in combinations(triple, 2)]
        lower_order = [Facet("level", levels_of(*two)) for two in combinations(keys, 2)]
        return Claim(triple, [(term, PURE_MARGIN)], apart, lower_order)

    claims: list[Claim] = []
    for columns, views in own.items():
        claims += [of_triple(columns, views)] if views else of_pair(columns)
    rivals: dict[Any, Rival | None] = scan.rivals() if scan else {}
    tested = []
    for claim, verdict in zip(claims, examination.verdicts(claims, scan), strict=True):
        # A pick that the rows rule out casts no doubt on what the network has found.
        rival = rivals[claim.columns] if claim.columns in found else None
        if rival and rival.p_value > verdict.doubt:
            verdict = verdict._replace(doubt=rival.p_value, rival=rival.columns)
        tested.append((claim.columns, verdict))
    return tested


@dataclass(frozen=True)
class Ranking:
    """What `t2g explain` tells of a model's columns."""

    pairs: list[dict[str, Any]]
    """The pairs, strongest first. `p_value` is corrected for all that were tested, and None for one that was not."""
    triples: list[dict[str, Any]]
    """The model's crosses of three columns, listed as the pairs are."""
    importance: dict[str, float]
    """Each column's importance, largest first."""
    graph: np.ndarray | None
    """(columns, columns), for a model that learns one."""


def column_graph(probe: Probe) -> np.ndarray | None:
    """The graph by column: (A_ij + A_ji) / 2, or the heaviest such edge between columns of several features."""
    graph = probe.network.feature_graph()
    if graph is None:
        return None
    adjacency = graph.cpu().numpy()
    symmetric = (adjacency + adjacency.T) / 2
    heaviest = np.zeros((len(probe.columns), len(probe.columns)))
    np.maximum.at(heaviest, np.ix_(probe.column_of, probe.column_of), symmetric)
    return heaviest


def _crossed_pairs(probe: Probe) -> list[Pair]:
    pairs: list[Pair] = []
    for cross in probe.network.crossed:
        columns = sorted(map(probe.columns.index, cross.columns(probe.schema)))
        pairs += combinations(columns, 2)
    return pairs


def _crossed_triples(probe: Probe) -> Triples:
    """The triples of columns that the model crosses, each with the views of its first cross."""
    triples: Triples = {}
    for cross in probe.network.crossed:
        columns = tuple(sorted(map(probe.columns.index, cross.columns(probe.schema))))
        if len(columns) == 3 and not cross.memory:
            triples.setdefault(columns, cross.views)
    return triples


def rank_pairs(
    probe: Probe,
    measuring: Rows,
    confirming: Rows,
    error_rate: float,
    groups: EvidenceGroups | None = None,
    training: Callable[[], Rows] | None = None,
) -> Ranking:
    """Rank the pairs of columns on the measuring rows, and test the strongest on the confirming rows.

    Both sets of rows are held out, apart from each other, and in random order. groups: of the confirming rows.
    training: reads the rows to scan, in random order, if there is a scan. Without it the measuring rows are scanned.
    """
    graph = column_graph(probe)
    proposed = _crossed_pairs(probe)
    if graph is not None:
        left, right, _ = heaviest_pairs(graph, MAX_PAIRS)
        proposed += zip(left.tolist(), right.tolist(), strict=True)
    importance, strengths = measure(probe, measuring, pairs_to_measure(probe, measuring, proposed))
    by_importance = sorted(importance, key=lambda column: -importance[column])
    scan = None
    if probe.task.outputs == 1 and len(confirming.row) >= MIN_ROWS:
        rows = training() if training else measuring
        rows = rows.take(most_informative(probe.schema, rows, len(rows.row)))
        scan = ProductScan(probe.schema, rows, by_importance)
        scan.search()
    ranked = sorted(strengths, key=lambda pair: -strengths[pair])
    crossed = _crossed_triples(probe)
    verdicts = corrected_verdicts(probe, confirming, groups, measuring, ranked, crossed, scan)

    names = probe.columns
    warn_of_entities(verdicts.values(), names)
    pairs = []
    for i, j in dict.fromkeys([*ranked, *(columns for columns in verdicts if len(columns) == 2)]):
        pair: dict[str, Any] = {"left": names[i], "right": names[j], "strength": strengths.get((i, j), 0.0)}
        pair |= evidence_facts(verdicts.get((i, j)), error_rate, names)
        # The network may have given much of the term to near copies.
        if pair["confirmed"] or (pair["withheld"] and verdicts[i, j].rival):
            pair["strength"] = max(pair["strength"], pair["strength_low"] or 0.0)
        if graph is not None:
            pair["graph_weight"] = float(graph[i, j])
        pairs.append(pair)
    pairs.sort(key=lambda pair: -pair["strength"])
    triples: list[dict[str, Any]] = [
        {"columns": [names[i] for i in triple], "strength": triple_strength(probe, measuring, triple)}
        | evidence_facts(verdicts.get(triple), error_rate, names)
        for triple in crossed
    ]
    triples.sort(key=lambda triple: -triple["strength"])
    return Ranking(pairs, triples, {names[column]: importance[column] for column in by_importance}, graph)
