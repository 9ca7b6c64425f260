"""How often a pair is confirmed on tables in which nothing interacts, and how often a planted one is."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import binomtest

import cluster
from benchmarks.harness import header, row, scratch
from benchmarks.null_tables import KINDS, PLANTED, Table, null_table
from data_pipeline.dataset.records import Rows
from data_pipeline.encoding.frames import named_columns
from data_pipeline.encoding.stream import encode_columns
from data_pipeline.progress import log, no_bars
from t2g import Table2GraphClassifier, Table2GraphRegressor
from t2g.explain.entities import EvidenceGroups
from t2g.explain.pair_ranking import rank_pairs
from t2g.explain.probe import Probe

ERROR_RATE = 0.01
ROWS_SEEN = 45_000
"""In training: 15 epochs of most tables."""
Findings = list[dict[str, Any]]


def fitted(table: Table, seed: int) -> Any:
    epochs = ROWS_SEEN // table.fitted
    estimator = Table2GraphClassifier if table.y.dtype == bool else Table2GraphRegressor
    return estimator(epochs=epochs, random_state=seed).fit(table.X[: table.fitted], table.y[: table.fitted])


def of_network(table: Table, seed: int) -> Findings:
    """Pairs and triples. A third of the held-out rows rank them, and the rest test them."""
    model = fitted(table, seed)
    codes, numbers = encode_columns(model.encoder_, named_columns(table.X, model.encoder_.schema.columns))
    labels = table.y.astype(float)
    if table.y.dtype == bool:
        labels = model._labels(table.y)
    rows = Rows(codes, numbers, labels, np.arange(len(codes)), numbers[:, :0])
    random = np.random.default_rng(seed)
    held_out = rows.row[table.fitted :]
    if table.groups is None:
        held_out = random.permutation(held_out)
    # As in a dataset that is split by group, no group has both validation rows and test rows.
    keys = np.arange(len(held_out)) if table.groups is None else table.groups[held_out]
    measuring, confirming = map(
        random.permutation, np.split(held_out, [np.searchsorted(keys, keys[len(keys) // 3], "right")])
    )
    groups = None if table.groups is None else EvidenceGroups("user", table.groups[confirming], are_unseen=True)
    training = partial(rows.take, random.permutation(table.fitted))
    probe = Probe(model.network_)
    ranking = rank_pairs(probe, rows.take(measuring), rows.take(confirming), ERROR_RATE, groups, training)
    return [*ranking.pairs, *ranking.triples]


def of_group_fhim(table: Table, seed: int) -> Findings:
    """Each column is a group of its own."""
    frame = table.X.assign(y=table.y)
    options: dict[str, Any] = {}
    if table.groups is not None:
        frame["group"] = table.groups
        options = {"group_by": "group", "ignore": "group"}
    with scratch() as folder:
        run = cluster.train(frame, target="y", model="group-fhim", seed=seed, out=folder / "run", **options)
        return list(cluster.explain(run).pairs)


def _is_planted(finding: dict[str, Any]) -> bool:
    return {finding.get("left"), finding.get("right")} == set(PLANTED)


def share(count: int, total: int) -> str:
    """With the exact 95% interval."""
    if not total:
        return ""
    interval = binomtest(count, total).proportion_ci()
    return f"{count} of {total} ({interval.low:.1%} to {interval.high:.1%})"


def measure(explained: Callable[[Table, int], Findings], kinds: list[str], nulls: range, planted: range) -> None:
    header("Kind", "Null tables with anything confirmed", "Planted pair confirmed", "Anything else beside it")
    totals: list[list[bool]] = [[], [], []]
    for kind in kinds:
        without = [explained(null_table(kind, seed), seed) for seed in nulls]
        with_pair = [explained(null_table(kind, seed, planted=True), seed) for seed in planted]
        outcomes = [
            [any(each["confirmed"] for each in found) for found in without],
            [any(each["confirmed"] and _is_planted(each) for each in found) for found in with_pair],
            [any(each["confirmed"] and not _is_planted(each) for each in found) for found in with_pair],
        ]
        row(kind, *(share(sum(each), len(each)) for each in outcomes))
        totals = [total + own for total, own in zip(totals, outcomes, strict=True)]
    row("All", *(share(sum(each), len(each)) for each in totals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["table2graph", "group-fhim"], default="table2graph")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--tables", type=int, default=38, help="null tables of each kind")
    parser.add_argument("--planted", type=int, default=8, help="how many of those are also tried with a real pair")
    parser.add_argument("--first-seed", type=int, default=100)
    options = parser.parse_args()
    log.setLevel("ERROR")
    first = options.first_seed
    explained = of_network if options.model == "table2graph" else of_group_fhim
    with no_bars():
        measure(explained, options.kinds, range(first, first + options.tables), range(first, first + options.planted))


if __name__ == "__main__":
    main()
