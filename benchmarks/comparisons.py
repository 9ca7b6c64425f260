"""Models against each other on real tables, over seeded splits: the paper's Table 1, and the reward's ablation."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

from benchmarks.flights import late_flights
from benchmarks.harness import header, row, spread
from benchmarks.tables import TABLES
from t2g import Table2GraphClassifier, Table2GraphRegressor
from t2g.options import MODELS

TARGETS = {"Credit card": "Class", "Criteo": "label", "Housing": "median_house_value", "Frappe": "label", "Bank": "y"}
TARGETS["Flights"] = "late"
FLIGHTS = 300_000
"""The first ones, of 18 days. That makes a large table, whose network is the graph alone."""
TREES = {
    "random forest": lambda seed: RandomForestClassifier(min_samples_leaf=3, random_state=seed),
    "decision tree": lambda seed: DecisionTreeClassifier(min_samples_leaf=20, random_state=seed),
}
ARCHITECTURE_ALONE = {"scan": False, "crosses": 0, "blend": False}
GRAPH_MODELS = ["table2graph", "fixed-gnn", "fi-gnn"]


def splits(data: Path, name: str, seeds: list[int]) -> Iterator[tuple]:
    if name == "Flights":
        X = late_flights(data)[:FLIGHTS]
    else:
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


def keep_top_links(network: torch.nn.Module, links: int = 3) -> None:
    """The graph becomes one such as training samples: a few links a row, of equal weight."""
    adjacency = network.log_adjacency().exp().float()
    sparse = torch.zeros_like(adjacency).scatter_(1, adjacency.topk(links).indices, 1 / links)
    network.graph = lambda: network.with_loops(sparse)


def reward(options: argparse.Namespace) -> None:
    """Without the additive blend, which has no graph and would hide the effect."""
    header("Table", "λ1", "Whole graph", "Top 3 edges", "Agreement of the graphs")
    for name in options.tables or ["Housing", "Flights"]:
        kind = Table2GraphRegressor if name == "Housing" else Table2GraphClassifier

        def score(model, X, y):
            return (
                roc_auc_score(y, model.predict_proba(X)[:, 1])
                if hasattr(model, "classes_")
                else r2_score(y, model.predict(X))
            )

        for weight in (0.0, None, 0.1):
            whole = []
            sparse = []
            graphs = []
            for seed, X, new, y, truth in splits(options.data, name, options.seeds or list(range(5))):
                model = kind(lambda1=weight, blend=False, split="random", epochs=options.epochs, random_state=seed)
                model.fit(X, y)
                whole.append(score(model, new, truth))
                graphs.append(model.graph_[np.triu_indices(len(model.graph_), 1)])
                keep_top_links(model.network_)
                sparse.append(score(model, new, truth))
            agreement = pd.DataFrame(graphs).T.corr("spearman").to_numpy()[np.triu_indices(len(graphs), 1)].mean()
            row(name, "default" if weight is None else weight, spread(whole), spread(sparse), f"{agreement:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["table1", "reward"])
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--tables", nargs="+", choices=TARGETS)
    parser.add_argument("--models", nargs="+", default=list(dict.fromkeys([*GRAPH_MODELS, *MODELS, *TREES])))
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args()
    (table1 if options.part == "table1" else reward)(options)


if __name__ == "__main__":
    main()
