"""Pairs that are confirmed on real columns, under new labels: additive effects, with and without planted pairs."""

import argparse
from collections import Counter
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit
from scipy.stats import chi2, entropy
from sklearn.metrics import mutual_info_score

import cluster
from benchmarks.error_rates import ERROR_RATE, share
from benchmarks.harness import header, row, scratch
from benchmarks.logs import TABLES
from data_pipeline.progress import no_bars

PLANTED = 3
SIZE = 0.3
EFFECTS = 8
EFFECT_SIZE = 0.35
ID_SIZE = 0.5
"""Deviations in log-odds: of a planted pair, of a column's effect, and of the effect of each of the two largest ids."""
BASE = -1.5
MAX_LEVELS = 60
BINS = 16
Pair = frozenset[str]


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)


def _is_number(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and column.nunique() > BINS


def _levels(column: pd.Series, most: int = BINS) -> np.ndarray:
    """A number's quantile bins, or a category's commonest values and then all others."""
    if _is_number(column):
        return (column.rank(pct=True).fillna(-1 / most) * (most - 1e-9) + 1).astype(int).clip(0).to_numpy()
    codes = pd.factorize(column, use_na_sentinel=False)[0]
    return np.argsort(np.argsort(-np.bincount(codes), kind="stable"))[codes].clip(max=most)


def _effect(column: pd.Series, random: Generator) -> np.ndarray:
    if _is_number(column):
        rank = column.rank(pct=True).fillna(random.random()).to_numpy()
        return _standard(np.sin(random.uniform(1, 6) * rank + random.uniform(0, 6)))
    codes = pd.factorize(column, use_na_sentinel=False)[0]
    return _standard(random.normal(size=codes.max() + 1)[codes])


def _pure(term: np.ndarray, *columns: pd.Series) -> np.ndarray:
    """What is left of a term beside an effect of each of its columns."""
    for levels in [_levels(column, MAX_LEVELS) for column in columns] * 10:
        term = term - (np.bincount(levels, term) / np.bincount(levels).clip(1))[levels]
    return term


def labelled(data: Path, name: str, rows: int, seed: int, planted: int) -> tuple[pd.DataFrame, set[Pair]]:
    """A stretch of a table's rows with the label y. Planted columns are numbers, or categories of few values."""
    table = TABLES[name]
    random = np.random.default_rng([seed, list(TABLES).index(name)])
    frame = pd.read_parquet(data / "large" / f"{name}.parquet").drop(columns=[table.target, *table.left_out])
    frame = frame[random.integers(max(1, len(frame) - rows)) :][:rows].reset_index(drop=True)
    columns = frame.drop(columns=table.time or [])
    counts = columns.nunique()
    is_id = (counts > MAX_LEVELS) & ~columns.apply(_is_number)
    is_varied = columns.apply(lambda column: column.value_counts(normalize=True, dropna=False).max() < 0.9)
    odds = BASE + sum(ID_SIZE * _effect(frame[id_], random) for id_ in counts[is_id].nlargest(2).index)
    for column in random.permutation(counts.index[is_varied])[:EFFECTS]:
        odds += EFFECT_SIZE * _effect(frame[column], random)

    pairs: set[Pair] = set()
    for left, right in random.permutation(list(combinations(counts.index[is_varied & ~is_id], 2))).tolist():
        if len(pairs) == planted:
            break
        term = _effect(frame[left], random) * _effect(frame[right], random)
        pure = _pure(term, frame[left], frame[right])
        if pure.var() > term.var() / 2 > 0 and not any({left, right} & pair for pair in pairs):
            odds += SIZE * _standard(pure)
            pairs.add(frozenset((left, right)))
    return frame.assign(y=(random.random(len(frame)) < expit(odds)).astype(int)), pairs


def has_near_copy(frame: pd.DataFrame, pair: Pair) -> bool:
    """Whether another column tells half of all that one of the pair's columns does, so that it could stand in."""
    levels = {name: _levels(column) for name, column in _peer_columns(frame[::10]).items()}
    return any(
        mutual_info_score(levels[name], other) > entropy(np.bincount(levels[name])) / 2
        for name in pair
        for other_name, other in levels.items()
        if other_name != name
    )


def ours(frame: pd.DataFrame, seed: int) -> list[tuple[Pair, bool]]:
    with scratch() as folder:
        run = cluster.train(frame, target="y", seed=seed, refit=False, out=folder / "run")
        return [(frozenset((pair["left"], pair["right"])), pair["confirmed"]) for pair in cluster.explain(run).pairs]


def _peer_columns(frame: pd.DataFrame) -> pd.DataFrame:
    columns = frame.drop(columns=["y", "time", "date"], errors="ignore")
    return columns.apply(lambda column: column if _is_number(column) else column.astype(str).fillna("missing"))


def ebm(frame: pd.DataFrame, seed: int) -> list[tuple[Pair, bool]]:
    """The ranking by which an explainable boosting machine chooses its pairs (FAST, Lou et al. 2013)."""
    from interpret.utils import measure_interactions

    X = _peer_columns(frame)
    ranked = measure_interactions(X, frame.y, init_score=_additive_odds(frame), objective="log_loss")
    return [(frozenset(X.columns[list(pair)]), False) for pair, _ in ranked]


def _additive_odds(frame: pd.DataFrame) -> np.ndarray:
    """A logistic fit of every column's levels, by backfitting. Ids have a level for each value."""
    columns = frame.drop(columns=["y", "time", "date"], errors="ignore")
    levels = [_levels(column, 4 * BINS if _is_number(column) else len(frame)) for _, column in columns.items()]
    effects = [np.zeros(own.max() + 1) for own in levels]
    odds = np.full(len(frame), BASE)
    for own, effect in list(zip(levels, effects, strict=True)) * 8:
        chances = expit(odds)
        step = (np.bincount(own, frame.y - chances) - 4 * effect) / (np.bincount(own, chances * (1 - chances)) + 4)
        effect += step
        odds += step[own]
    return odds


def score_test(frame: pd.DataFrame, seed: int) -> list[tuple[Pair, bool]]:
    """Rao's score test of each pair's cells beside the additive fit, with Bonferroni's correction. It uses all rows."""
    chances = expit(_additive_odds(frame))
    residuals, weights = frame.y.to_numpy() - chances, chances * (1 - chances)
    levels = {name: _levels(column, 6) for name, column in _peer_columns(frame).items()}
    log_p = {}
    for left, right in combinations(levels, 2):
        cells = 8 * levels[left] + levels[right]
        sums, totals = (np.bincount(cells, each, 64) for each in (residuals, weights))
        kept = totals > 5
        roots = np.sqrt(totals[kept])
        margins = np.hstack([np.repeat(np.eye(8), 8, axis=0), np.tile(np.eye(8), (8, 1))])[kept] * roots[:, None]
        fit, _, rank, _ = np.linalg.lstsq(margins, sums[kept] / roots)
        statistic = np.square(sums[kept] / roots - margins @ fit).sum()
        log_p[frozenset((left, right))] = chi2.logsf(statistic, kept.sum() - rank) if kept.sum() > rank else 0.0
    return [(pair, log_p[pair] < np.log(ERROR_RATE / len(log_p))) for pair in sorted(log_p, key=log_p.__getitem__)]


def main() -> None:
    methods: dict[str, Any] = {method.__name__: method for method in (ours, ebm, score_test)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    parser.add_argument("--rows", type=int, default=250_000)
    parser.add_argument("--draws", type=int, default=3, help="draws of labels for each table")
    parser.add_argument("--first-seed", type=int, default=500)
    parser.add_argument("--null", action="store_true", help="plant no pair")
    options = parser.parse_args()
    counts = {name: Counter[str]() for name in options.methods}
    for table, seed in product(options.tables, range(options.first_seed, options.first_seed + options.draws)):
        frame, planted = labelled(options.data, table, options.rows, seed, 0 if options.null else PLANTED)
        distinct = {pair for pair in planted if not has_near_copy(frame, pair)}
        for name, count in counts.items():
            with no_bars():
                ranked = methods[name](frame, seed)
            confirmed = {pair for pair, is_confirmed in ranked if is_confirmed}
            first = {pair for pair, _ in ranked[: len(planted)]}
            count.update(tables=1, planted=len(planted), first=len(first & planted), found=len(confirmed & planted))
            count.update(
                distinct=len(distinct), distinct_found=len(confirmed & distinct), other=bool(confirmed - planted)
            )
    header(
        "Method",
        "Planted pairs ranked first",
        "Confirmed",
        "Of those with no near copy",
        "Tables with another pair confirmed",
    )
    for name, count in counts.items():
        cells = [share(count[part], count["planted"]) for part in ("first", "found")]
        row(name, *cells, share(count["distinct_found"], count["distinct"]), share(count["other"], count["tables"]))


if __name__ == "__main__":
    main()
