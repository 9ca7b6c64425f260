"""Models against each other on real tables, over seeded splits, as in the paper's Table 1."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

from benchmarks.harness import header, row, spread
from benchmarks.tables import TABLES
from t2g import Table2GraphClassifier
from t2g.options import MODELS

TARGETS = {"Credit card": "Class", "Criteo": "label", "Frappe": "label", "Bank": "y"}
TREES = {
    "random forest": lambda seed: RandomForestClassifier(min_samples_leaf=3, random_state=seed),
    "decision tree": lambda seed: DecisionTreeClassifier(min_samples_leaf=20, random_state=seed),
}
ARCHITECTURE_ALONE = {"scan": False, "crosses": 0, "blend": False}
GRAPH_MODELS = ["table2graph", "fixed-gnn", "fi-gnn"]


def splits(data: Path, name: str, seeds: list[int]) -> Iterator[tuple]:
    table = TABLES[name]
    X = pd.concat([pd.read_csv(file, **table.reading or {}) for file in sorted(data.glob(table.files))])
    y = X.pop(TARGETS[name])
    for seed in seeds:
        yield seed, *train_test_split(X, y, test_size=0.2, random_state=seed)


def table1(options: argparse.Namespace) -> None:
    header("Table", "Model", "AUC", "Log loss", "Seconds")
    for name in options.tables or ["Credit card", "Criteo"]:
        for model in options.models:
            results = []
            for seed, X, new, y, truth in splits(options.data, name, options.seeds or [0, 1, 2]):
                if model in TREES:  # a category becomes its count in the training rows
                    counts = {column: X[column].value_counts() for column in X.select_dtypes(exclude="number")}
                    X, new = (x.assign(**{c: x[c].map(counts[c]).astype(float) for c in counts}) for x in (X, new))
                    estimator = TREES[model](seed)
                else:
                    estimator = Table2GraphClassifier(model=model, random_state=seed, **ARCHITECTURE_ALONE)
                start = time.process_time()
                chances = estimator.fit(X, y).predict_proba(new)[:, 1]
                results.append((roc_auc_score(truth, chances), log_loss(truth, chances), time.process_time() - start))
            aucs, losses, seconds = zip(*results, strict=True)
            row(name, model, spread(aucs), spread(losses), f"{np.mean(seconds):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--tables", nargs="+", choices=TARGETS)
    parser.add_argument("--models", nargs="+", default=list(dict.fromkeys([*GRAPH_MODELS, *MODELS, *TREES])))
    parser.add_argument("--seeds", type=int, nargs="+")
    table1(parser.parse_args())


if __name__ == "__main__":
    main()
