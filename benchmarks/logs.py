"""Scores on the rows that come after the training file: the last 15% of each large real table."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks import tables
from benchmarks.harness import header, row, scratch, spread, t2g
from benchmarks.tree_aggregates import chosen_keys, with_aggregates

PAST_SHARE = 0.85
LIGHTGBM = {
    "learning_rate": 0.05,
    "num_leaves": 127,
    "min_child_samples": 50,
    "colsample_bytree": 0.6,
    "cat_smooth": 50,
    "reg_lambda": 5,
    "verbose": -1,
}
SMALL_TABLES = ("Avazu", "Frappe", "Bank", "Covertype", "Housing", "IEDB A*02:06", "IEDB A*24:02")


class Table(NamedTuple):
    target: str
    time: str | None = None
    left_out: tuple[str, ...] = ()


TABLES = {
    "ieee_fraud": Table("isFraud", "time"),
    "online_retail": Table("cancelled", "time"),
    "tennis": Table("a_won", "date"),
    "census_kdd": Table("income_gt_50k", left_out=("instance_weight",)),
    "bemtpl97": Table("claim", left_out=("nclaims", "amount")),
}


def past_and_future(data: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table without a time is shuffled first."""
    table = TABLES[name]
    frame = pd.read_parquet(data / "large" / f"{name}.parquet").drop(columns=list(table.left_out))
    if not table.time:
        frame = frame.sample(frac=1, random_state=0)
    cut = int(PAST_SHARE * len(frame))
    return frame[:cut], frame[cut:]


def scores(labels: pd.Series, predictions: np.ndarray) -> dict[str, float]:
    return {"auc": roc_auc_score(labels, predictions), "logloss": log_loss(labels, predictions)}


def future_scores(run: Path, future: Path, target: str, flags: Sequence[str] = ()) -> dict[str, float]:
    """By `t2g predict` and scikit-learn. flags: those of training, of which a model's class has to be named again."""
    predictions = run.with_suffix(".parquet")
    own_model = [f"--model={value}" for name, value in pairwise(flags) if name == "--model" and ":" in value]
    t2g("predict", run, future, *own_model, "--out", predictions)
    return scores(pd.read_parquet(future)[target], pd.read_parquet(predictions)["prediction"].to_numpy())


def written(folder: Path, **frames: pd.DataFrame) -> Iterator[Path]:
    for name, frame in frames.items():
        frame.to_parquet(folder / f"{name}.parquet", index=False)
        yield folder / f"{name}.parquet"


def tree_inputs(frames: Sequence[pd.DataFrame], table: Table, with_moment: bool) -> list[pd.DataFrame]:
    """Text as categories, which are those of the first frame, and a time's weekday and hour."""
    inputs = [frame.drop(columns=table.target) for frame in frames]
    for rows in inputs:
        if table.time:
            times = pd.to_datetime(rows.pop(table.time))
            rows[["weekday", "hour"]] = np.column_stack([times.dt.day_of_week, times.dt.hour])
            if with_moment:
                rows["moment"] = times.astype("int64")
    for name in inputs[0].select_dtypes(exclude=["number", "bool"]):
        known = pd.Index(inputs[0][name].dropna().unique())
        for rows in inputs:
            rows[name] = pd.Categorical.from_codes(known.get_indexer(rows[name]), known)
    return inputs


def lightgbm(past: pd.DataFrame, labels: pd.Series, later: pd.DataFrame, seed: int) -> np.ndarray:
    """It stops early on the last tenth of the rows, and is then refitted on all of them."""
    import lightgbm as lgb

    cut = int(0.9 * len(past))
    stopped = lgb.LGBMClassifier(n_estimators=5000, random_state=seed, **LIGHTGBM)
    stop = lgb.early_stopping(40, verbose=False)
    stopped.fit(past[:cut], labels[:cut], eval_X=past[cut:], eval_y=labels[cut:], callbacks=[stop])
    refitted = lgb.LGBMClassifier(n_estimators=stopped.best_iteration_, random_state=seed, **LIGHTGBM)
    return refitted.fit(past, labels).predict_proba(later)[:, 1]


def catboost(past: pd.DataFrame, labels: pd.Series, later: pd.DataFrame, seed: int) -> np.ndarray:
    """Up to 400 trees, stopped on the last tenth of the rows, and not refitted."""
    from catboost import CatBoostClassifier

    names = list(past.select_dtypes("category"))
    past, later = (rows.assign(**{name: rows[name].cat.codes for name in names}) for rows in (past, later))
    cut = int(0.9 * len(past))
    model = CatBoostClassifier(400, cat_features=names, random_seed=seed, verbose=0, allow_writing_files=False)
    model.fit(past[:cut], labels[:cut], eval_set=(past[cut:], labels[cut:]), early_stopping_rounds=40)
    return model.predict_proba(later)[:, 1]


def peers(options: argparse.Namespace, flags: list[str]) -> None:
    """Trees on the same rows. On a log they run with the time's moment and without it."""
    header("Table", "Peer", "Moment", "Future AUC", "Its log loss", "Seconds")
    for name in options.tables:
        table = TABLES[name]
        past, later = past_and_future(options.data, name)
        with scratch() as folder:
            keys = chosen_keys(*written(folder, past=past), table.target, folder / "run") if options.our_keys else []
        for peer, with_moment in product(options.peers, (False, True) if table.time else (False,)):
            inputs = tree_inputs([past, later], table, with_moment)
            if keys:
                inputs = with_aggregates(*inputs, past[table.time], past[table.target], keys)
            measured = defaultdict(list)
            for seed in options.seeds:
                started = perf_counter()
                predictions = PEERS[peer](inputs[0], past[table.target], inputs[1], seed)
                measured["seconds"].append(perf_counter() - started)
                for metric, value in scores(later[table.target], predictions).items():
                    measured[metric].append(value)
            cells = [spread(measured[column]) for column in ("auc", "logloss")]
            row(name, peer, with_moment, *cells, spread(measured["seconds"], 0))


PEERS = {"lightgbm": lightgbm, "catboost": catboost}


def future(options: argparse.Namespace, flags: list[str]) -> None:
    header("Table", "Split", "Printed test AUC", "Future AUC", "Its log loss", "The base rate's", "Seconds")
    for name in options.tables:
        target = TABLES[name].target
        past, later = past_and_future(options.data, name)
        base = log_loss(later[target], np.full(len(later), past[target].mean()))
        measured = defaultdict(list)
        for seed in options.seeds:
            with scratch() as folder:
                rows = past.sample(frac=1, random_state=seed) if options.shuffled else past
                source, new = written(folder, past=rows, future=later)
                started = perf_counter()
                result = t2g("train", source, "--target", target, "--seed", seed, *flags, "--out", folder / "run")
                measured["seconds"].append(perf_counter() - started)
                measured["printed"].append(result["test"]["auc"])
                for metric, value in future_scores(folder / "run", new, target, flags).items():
                    measured[metric].append(value)
        cells = [spread(measured[column]) for column in ("printed", "auc", "logloss")]
        row(name, result.get("split", {}).get("kind"), *cells, f"{base:.4f}", spread(measured["seconds"], 0))


def chain(options: argparse.Namespace, flags: list[str]) -> None:
    """The fraud log month by month, each run starting from the one before."""
    past, later = past_and_future(options.data, "ieee_fraud")
    month_of_row = past["time"].dt.to_period("M")
    month_of_row = month_of_row.clip(upper=month_of_row.unique()[-2])  # the last month has only some hours
    months = {str(month): rows for month, rows in past.groupby(month_of_row)}
    measured = defaultdict(list)
    for seed in options.seeds:
        with scratch() as folder:
            whole, new, *sources = written(folder, past=past, future=later, **months)
            start: list[object] = ["--target", "isFraud"]
            t2g("train", whole, *start, "--seed", seed, *flags, "--out", folder / "scratch")
            for source in sources:
                run = folder / f"run-{source.stem}"
                t2g("train", source, *start, "--seed", seed, *flags, "--out", run)
                start = ["--init", run]
            measured["From scratch"].append(future_scores(folder / "scratch", new, "isFraud"))
            measured[f"A chain of {len(sources)} months"].append(future_scores(run, new, "isFraud"))
    header("Run", "Future AUC", "Its log loss")
    for title, runs in measured.items():
        row(title, *(spread([each[metric] for each in runs]) for metric in ("auc", "logloss")))


def refit(options: argparse.Namespace, flags: list[str]) -> None:
    """On small tables that have no time: the score on a further quarter of the rows, before and after the last pass."""
    header("Table", "Metric", "Scored model", "Shipped model", "Seconds without the last pass", "With it")
    for name in SMALL_TABLES:
        table = tables.TABLES[name]
        measured = defaultdict(list)
        for seed in options.seeds:
            with scratch() as folder:
                files = tables.sources(table, options.data, folder)
                frame = pd.concat(pd.read_csv(file, dtype=str, **table.reading or {}) for file in files)
                frame = frame.sample(frac=1, random_state=seed)
                cut = 3 * len(frame) // 4
                source, new = written(folder, past=frame[:cut], future=frame[cut:])
                for flag in ("--no-refit", "--refit"):
                    started = perf_counter()
                    run = folder / flag.lstrip("-")
                    t2g("train", source, *table.flags.split(), "--seed", seed, flag, *flags, "--out", run)
                    measured[flag, "seconds"].append(perf_counter() - started)
                    result = t2g("evaluate", run, new)
                    metric = next(filter(result.__contains__, tables.METRICS.values()))
                    measured[flag, "score"].append(result[metric])
        before, after = (spread(measured[flag, "score"]) for flag in ("--no-refit", "--refit"))
        row(name, metric, before, after, *(spread(measured[flag, "seconds"], 0) for flag in ("--no-refit", "--refit")))


def main() -> None:
    parts = {"future": future, "peers": peers, "chain": chain, "refit": refit}
    parser = argparse.ArgumentParser(description=f"{__doc__} Any other flags go to 't2g train'.")
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--our-keys", action="store_true", help="give the peers our aggregates")
    parser.add_argument("--shuffled", action="store_true", help="train on the rows in random order")
    options, flags = parser.parse_known_args()
    parts[options.part](options, flags)


if __name__ == "__main__":
    main()
