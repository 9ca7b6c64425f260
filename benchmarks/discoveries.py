"""False discoveries on tables in which nothing interacts, and true ones on generated clicks."""

import argparse
import time
from statistics import mean
from typing import Any

from sklearn.metrics import roc_auc_score

from benchmarks.functions import additive_table
from benchmarks.harness import header, row, scratch, t2g
from t2g import Table2GraphClassifier, Table2GraphRegressor

TARGETS = {"numeric": 0, "two classes": 2, "three classes": 3}


def score(model: Any, X: Any, y: Any) -> float:
    """R², or the AUC of each class against the rest."""
    if not hasattr(model, "classes_"):
        return model.score(X, y)
    chances = model.predict_proba(X)
    return roc_auc_score(y, chances[:, 1] if chances.shape[1] == 2 else chances, multi_class="ovr")


def additive(tables: int, rows: int, first_seed: int) -> None:
    """A loss is the score without the pair scan and the crosses, less that with them."""
    least: dict[str, list[float]] = {target: [] for target in TARGETS}
    losses: dict[str, list[float]] = {target: [] for target in TARGETS}
    for i in range(tables):
        target = ["numeric", "two classes", "numeric", "two classes", "three classes"][i % 5]
        (X, y) = additive_table(rows, first_seed + i, TARGETS[target])
        held = rows // 3
        estimator = Table2GraphClassifier if TARGETS[target] else Table2GraphRegressor
        model = estimator().fit(X[held:], y[held:])
        without = estimator(scan=False, crosses=0).fit(X[held:], y[held:])
        losses[target].append(score(without, X[:held], y[:held]) - score(model, X[:held], y[:held]))
        least[target].append(
            min(x["p_value"] for x in model.interactions(X[:held], y[:held]) if x["p_value"] is not None)
        )
    header("Target", "Additive tables", "With a confirmed pair", "Smallest corrected p", "Mean loss", "Largest loss")
    for target, values in least.items():
        lost = (f"{summary(losses[target] or [0]):.4f}" for summary in (mean, max))
        row(target, len(values), sum(value <= 0.01 for value in values), f"{min(values, default=1):.2g}", *lost)


def clicks(rows: int, seeds: list[int]) -> None:
    header("Seed", "Test AUC", "Planted pairs in the top ten", "Confirmed: planted", "Confirmed: others", "`explain`")
    for seed in seeds:
        with scratch() as folder:
            table = t2g("generate", "clicks", "--rows", rows, "--seed", seed, "--out", folder / "clicks.parquet")
            run = t2g("train", table["out"], "--target", "label", "--seed", seed, "--out", folder / "run")
            start = time.perf_counter()
            pairs = t2g("explain", run["run"])["pairs"]
        planted = [[pair["left"], pair["right"]] in table["pairs"] for pair in pairs]
        confirmed = [true for pair, true in zip(pairs, planted, strict=True) if pair["confirmed"]]
        counts = f"{sum(planted[:10])} of {len(table['pairs'])}", sum(confirmed), len(confirmed) - sum(confirmed)
        row(seed, f"{run['test']['auc']:.3f}", *counts, f"{time.perf_counter() - start:.0f} s")


def demo(seeds: list[int]) -> None:
    header("Seed", "Test AUC", "Confirmed: planted", "Confirmed: others")
    for seed in seeds:
        with scratch() as folder:
            result = t2g("demo", "--seed", seed, "--out", folder / "demo")
        confirmed = [
            [pair["left"], pair["right"]] in result["planted"] for pair in result["pairs"] if pair["confirmed"]
        ]
        row(seed, f"{result['test']['auc']:.3f}", sum(confirmed), len(confirmed) - sum(confirmed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["additive", "clicks", "demo"])
    parser.add_argument("--tables", type=int, default=20)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101])
    options = parser.parse_args()
    if options.part == "additive":
        additive(options.tables, options.rows or 9000, options.seeds[0])
    elif options.part == "demo":
        demo(options.seeds)
    else:
        clicks(options.rows or 1_000_000, options.seeds)


if __name__ == "__main__":
    main()
