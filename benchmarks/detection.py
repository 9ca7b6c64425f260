"""How well true pairs are ranked on known functions: by strength, by the graph, and by EBM and RuleFit."""

import argparse
import re
from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.functions import FAINT_FUNCTIONS, FUNCTIONS, function_table
from benchmarks.harness import header, row
from t2g import Table2GraphRegressor

Scores = dict[tuple[str, str], float]
HELD_OUT = 3000


def fitted(X: pd.DataFrame, y: np.ndarray, seed: int) -> Table2GraphRegressor:
    return Table2GraphRegressor(random_state=seed).fit(X[HELD_OUT:], y[HELD_OUT:])


def ebm(X: pd.DataFrame, y: np.ndarray, seed: int) -> Scores:
    """FAST, which EBM chooses its pairs by, on the residuals of an additive EBM."""
    from interpret.glassbox import ExplainableBoostingRegressor
    from interpret.utils import measure_interactions

    additive = ExplainableBoostingRegressor(interactions=0, outer_bags=1, n_jobs=1, random_state=seed).fit(X, y)
    return {tuple(X.columns[sorted(pair)]): score for pair, score in measure_interactions(X, y, init_score=additive)}


def rulefit(X: pd.DataFrame, y: np.ndarray, seed: int) -> Scores:
    """A pair gets the importance of every rule that holds both columns."""
    from imodels import RuleFitRegressor

    model = RuleFitRegressor(max_rules=300, alpha=1e-3, random_state=seed).fit(X, y)
    scores = Counter()
    for rule, importance in model._get_rules()[["rule", "importance"]].itertuples(index=False):
        for pair in combinations([name for name in X if name in re.findall(r"x\d+", rule)], 2):
            scores[pair] += importance
    return scores


def measure(name: str, rows: int, seeds: list[int], with_peers: bool) -> None:
    aucs = []
    confirmed: Counter[bool] = Counter()
    for seed in seeds:
        X, y, truth = function_table(name, rows, seed)
        pairs = list(combinations(X, 2))
        found = {(x["left"], x["right"]): x for x in fitted(X, y, seed).interactions(X[:HELD_OUT], y[:HELD_OUT])}
        rankings = [{pair: found[pair][key] for pair in pairs} for key in ("strength", "graph_weight")]
        if with_peers:
            rankings += [ebm(X, y, seed), rulefit(X, y, seed)]
        aucs.append([roc_auc_score([x in truth for x in pairs], [each.get(x, 0) for x in pairs]) for each in rankings])
        confirmed.update(pair in truth for pair in pairs if found[pair]["confirmed"])
    means = (f"{auc:.3f}" for auc in np.mean(aucs, axis=0))
    lowest = f"{np.min(aucs, axis=0)[0]:.3f}"
    row(name, lowest, *means, f"{confirmed[True]} of {len(truth) * len(seeds)}", confirmed[False])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--functions", nargs="+", choices=[*FUNCTIONS, *FAINT_FUNCTIONS], default=list(FUNCTIONS))
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    measures = ["Strength, lowest", "Strength", "Graph weight", *["EBM", "RuleFit"] * options.peers]
    header("Function", *measures, "True pairs confirmed", "False pairs confirmed")
    for name in options.functions:
        measure(name, options.rows, options.seeds, options.peers)


if __name__ == "__main__":
    main()
