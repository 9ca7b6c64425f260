"""Group FHIM on its paper's simulations: test AUC and the F1 of the interactions' support, beside other models."""

import argparse
import warnings
from statistics import mean

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.harness import header, row
from benchmarks.simulations import simulate, support_f1
from fhim import GroupFHIMClassifier, GroupFHIMClassifierCV

SETTINGS = {
    **{f"K = {k}": {"rank": k} for k in (1, 3, 5)},
    "Overlap, hinge loss": {"overlap": True},
    "p > n": {"rank": 1, "columns": 250},
    **{f"Awkward, K = {k}": {"rank": k, "awkward": True} for k in (1, 3, 5)},
    "Awkward, overlap": {"overlap": True, "awkward": True},
    "Linear": {"rank": 0},
}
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


def models(groups, loss, peers):
    yield "Group FHIM", GroupFHIMClassifierCV(groups, loss=loss)
    yield "without the search", GroupFHIMClassifier(groups, loss=loss)
    if peers:
        yield "Algorithm 1", GroupFHIMClassifier(groups, loss=loss, solver="paper")
        yield "FHIM", GroupFHIMClassifier(loss=loss)
        yield "Group lasso", GroupFHIMClassifierCV(groups, max_rank=0, reweights=0)
        yield "Lasso", GroupFHIMClassifierCV(max_rank=0, reweights=0)
        yield "All-pairs lasso", None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(100, 110)))
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    header("Table", "Fits with a factor", *(name for name, _ in models([], "auto", peers=True)))
    for name, setting in SETTINGS.items():
        rows = 100 if name == "p > n" else 800
        results = {}
        ranks = []
        for seed in options.seeds:
            X, y, groups, truth = simulate(rows + TEST_ROWS, seed=seed, **setting)
            for label, model in models(
                groups, "hinge" if "overlap" in setting else "auto", "Awkward" not in name and name != "Linear"
            ):
                if model is None:
                    scores, matrix = all_pairs_lasso(X[:rows], y[:rows], X[rows:])
                else:
                    scores = model.fit(X[:rows], y[:rows]).decision_function(X[rows:])
                    matrix = model.interaction_matrix()
                results.setdefault(label, []).append((roc_auc_score(y[rows:], scores), support_f1(matrix, truth)))
                ranks += [model.rank_] if label == "Group FHIM" else []
        cells = ("{:.3f} ({:.2f})".format(*map(mean, zip(*each, strict=True))) for each in results.values())
        row(name, np.count_nonzero(ranks), *cells)


if __name__ == "__main__":
    main()
