"""How large an interaction has to be for Group FHIM to find it among real columns.

The labels are drawn again from the real labels' group lasso, plus a product of random sums over two random groups.
Its size is its standard deviation in log-odds. It counts as found if that pair is the model's strongest.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.fhim_tables import pathways, peptides
from benchmarks.harness import header, row
from data_pipeline.core.progress import log
from fhim import GroupFHIMClassifierCV


def planted_term(X: np.ndarray, groups: dict, seed: int) -> tuple[set, np.ndarray]:
    """Two groups that share no column, and a product of theirs with a deviation of 1."""
    random = np.random.default_rng(seed)
    names = list(groups)
    pairs = ([names[i] for i in random.choice(len(names), 2, replace=False)] for _ in range(1000))
    pair = next(pair for pair in pairs if set(groups[pair[0]]).isdisjoint(groups[pair[1]]))
    Z = (X - X.mean(axis=0)) / X.std(axis=0)
    left, right = (Z[:, groups[name]] @ random.normal(size=len(groups[name])) for name in pair)
    term = left * right
    return set(pair), (term - term.mean()) / term.std()


def is_found(X: np.ndarray, y: np.ndarray, groups: dict, pair: set, asymmetric: bool) -> bool:
    found = GroupFHIMClassifierCV(groups, asymmetric=asymmetric, cv=3).fit(X, y).pairs_
    return bool(found) and {found[0]["left"], found[0]["right"]} == pair


def on_their_own(X: np.ndarray, groups: dict, pair: set) -> tuple[np.ndarray, dict]:
    """The columns of the two groups alone, which leaves no pair to search for."""
    left, right = pair
    columns = groups[left] + groups[right]
    cut = len(groups[left])
    return X[:, columns], {left: range(cut), right: range(cut, len(columns))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the real tables")
    parser.add_argument("table", choices=["A*02:01", "A*02:06", "A*24:02", "p53"])
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.5, 1, 2])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 104))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    log.setLevel("ERROR")
    X, y, groups = pathways(options.data) if options.table == "p53" else peptides(options.data, options.table)
    additive = GroupFHIMClassifierCV(groups, max_rank=0, reweights=0).fit(X, y)
    logits = additive.decision_function(X)
    X = X.to_numpy()
    named = {name: additive.groups_[name] for name in groups if name in additive.groups_}

    header("Size", "Found", "With asymmetric factors", "Given the two groups alone")
    for size in options.sizes:
        found = []
        for seed in options.seeds:
            pair, term = planted_term(X, named, seed)
            labels = np.random.default_rng([seed, 1]).random(len(X)) < expit(logits + size * term)
            own, own_groups = on_their_own(X, named, pair)
            searches = [is_found(X, labels, named, pair, asymmetric) for asymmetric in (False, True)]
            found.append([*searches, is_found(own, labels, own_groups, pair, asymmetric=True)])
        row(size, *(f"{count} of {len(found)}" for count in np.sum(found, axis=0)))


if __name__ == "__main__":
    main()
