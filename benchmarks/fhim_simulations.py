"""Group FHIM on its paper's simulations: test AUC and the F1 of the interactions' support, beside other models."""

import argparse
import warnings
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from benchmarks import fhim_rivals
from benchmarks.harness import header, row
from benchmarks.simulations import simulate, simulate_classes, simulate_products, support_f1
from fhim import GroupFHIMClassifier, GroupFHIMClassifierCV

TEST_ROWS = 10_000


def all_pairs_lasso(X, y, new):
    """The penalty is chosen on a fifth of the rows. Returns the scores of `new`, and W."""
    left, right = np.triu_indices(X.shape[1], 1)
    products = np.hstack([X, X[:, left] * X[:, right]])
    cut = len(X) * 4 // 5

    def fitted(c, rows):
        return LogisticRegression(C=c, l1_ratio=1, solver="liblinear", tol=1e-2).fit(products[:rows], y[:rows])

    best = min(
        (0.03, 0.1, 0.3, 1),
        key=lambda c: log_loss(y[cut:], fitted(c, cut).predict_proba(products[cut:]), labels=[0, 1]),
    )
    weights = fitted(best, len(X)).coef_[0]
    matrix = np.zeros((X.shape[1],) * 2)
    matrix[left, right] = matrix[right, left] = weights[X.shape[1] :] / 2
    return new @ weights[: X.shape[1]] + ((new @ matrix) * new).sum(axis=1), matrix


def estimator(kind, grouped=True, **settings):
    def fit(X, y, new, groups, loss):
        model = kind(groups if grouped else None, **{"loss": loss} | settings).fit(X, y)
        return model.decision_function(new), model.interaction_matrix()

    return fit


LINEAR = {"max_rank": 0, "reweights": 0, "loss": "auto"}
MODELS = {
    "CV": estimator(GroupFHIMClassifierCV),
    "Without CV": estimator(GroupFHIMClassifier),
    "Asymmetric": estimator(GroupFHIMClassifierCV, asymmetric=True),
    "Algorithm 1": estimator(GroupFHIMClassifier, solver="paper"),
    "FHIM": estimator(GroupFHIMClassifier, grouped=False),
    "Group lasso": estimator(GroupFHIMClassifierCV, **LINEAR),
    "Lasso": estimator(GroupFHIMClassifierCV, grouped=False, **LINEAR),
    "All-pairs lasso": lambda X, y, new, groups, loss: all_pairs_lasso(X, y, new),
    "Hierarchical lasso": lambda X, y, new, groups, loss: fhim_rivals.fit(X, y, new, fhim_rivals.hierarchical_prox),
    "Trace norm": lambda X, y, new, groups, loss: fhim_rivals.fit(X, y, new, fhim_rivals.trace_norm_prox(groups)),
}
PEERS = [name for name in MODELS if name != "Asymmetric"]

# Each part has its models, its number of seeds, and for each table the training rows and the simulation.
PARTS = {
    "paper": (
        PEERS,
        10,
        {
            **{f"K = {k}": (800, partial(simulate, rank=k)) for k in (1, 3, 5)},
            "Overlap, hinge loss": (800, partial(simulate, overlap=True)),
        },
    ),
    "wide": (PEERS, 20, {"p > n": (100, partial(simulate, columns=250, rank=1))}),
    "wide-linear": (["CV", "Without CV"], 10, {"p > n, linear": (100, partial(simulate, columns=250, rank=0))}),
    "awkward": (
        ["CV", "Without CV"],
        5,
        {
            **{f"K = {k}": (800, partial(simulate, rank=k, awkward=True)) for k in (1, 3, 5)},
            "Overlap": (800, partial(simulate, overlap=True, awkward=True)),
            "Linear": (800, partial(simulate, rank=0)),
        },
    ),
    "asymmetric": (
        ["CV", "Asymmetric"],
        5,
        {
            "Symmetric, K = 3": (800, simulate),
            "Symmetric, p > n": (100, partial(simulate, columns=250, rank=1)),
            "Asymmetric, K = 3": (800, simulate_products),
            "Asymmetric, K = 3, 400 rows": (400, simulate_products),
            "Asymmetric, K = 1, groups of 20": (400, partial(simulate_products, rank=1, size=20)),
        },
    ),
    "classes": (
        ["CV", "Group lasso"],
        3,
        {f"4 classes, K = {k}": (1500, partial(simulate_classes, rank=k)) for k in (0, 3)},
    ),
}


def cell(model, rows, simulation, seeds, loss):
    """The mean test AUC, or accuracy for many classes; the mean F1 of the support; and the fits with any product."""
    results = []
    for seed in seeds:
        X, y, groups, truth = simulation(rows + TEST_ROWS, seed=seed)
        scores, matrix = model(X[:rows], y[:rows], X[rows:], groups, loss)
        if scores.ndim > 1:
            quality = accuracy_score(y[rows:], scores.argmax(axis=1))
            matrix, truth = matrix.any(axis=0), truth.any(axis=0)
        else:
            quality = roc_auc_score(y[rows:], scores)
        results.append((quality, support_f1(matrix, truth), matrix.any()))
    qualities, f1s, has_products = np.array(results).T
    return f"{qualities.mean():.3f} ({f1s.mean():.2f}), {has_products.sum():.0f} of {len(results)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS, nargs="?", default="paper")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: from 100 on")
    parser.add_argument("--models", choices=MODELS, nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    models, count, tables = PARTS[options.part]
    models = options.models or models
    seeds = options.seeds or range(100, 100 + count)
    header("Table", *models)
    for name, (rows, simulation) in tables.items():
        loss = "hinge" if "hinge" in name else "auto"
        row(name, *(cell(MODELS[model], rows, simulation, seeds, loss) for model in models))


if __name__ == "__main__":
    main()
