"""The time and memory of Group FHIM's whole path, beside skglm's lasso on all products of columns."""

import argparse
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.harness import header, row
from benchmarks.simulations import simulate
from fhim import GroupFHIMClassifierCV

TEST_ROWS = 2000
LASSO_POINTS = 8


def group_fhim(X, y, groups, new):
    cut = len(X) * 4 // 5
    return GroupFHIMClassifierCV(groups, cv=[(np.arange(cut), np.arange(cut, len(X)))]).fit(X, y).decision_function(new)


def all_pairs_lasso(X, y, groups, new):
    """A warm-started path on four fifths of the rows, down to a tenth of the largest penalty. It is not refitted."""
    from skglm import SparseLogisticRegression

    cut = len(X) * 4 // 5
    (left, right) = np.triu_indices(X.shape[1], 1)
    products = np.empty((cut, X.shape[1] + len(left)), order="F")
    own = np.asfortranarray(X[:cut])
    products[:, : X.shape[1]] = own
    start = X.shape[1]
    for i in range(X.shape[1] - 1):
        np.multiply(own[:, i + 1 :], own[:, [i]], out=products[:, start : (start := start + X.shape[1] - i - 1)])

    def scores(weights, rows):
        used = np.flatnonzero(pairs := weights[X.shape[1] :])
        return rows @ weights[: X.shape[1]] + (rows[:, left[used]] * rows[:, right[used]]) @ pairs[used]

    largest = np.abs((y[:cut] - y[:cut].mean()) @ products).max() / cut
    model = SparseLogisticRegression(warm_start=True)
    path = [
        model.set_params(alpha=x).fit(products, y[:cut]).coef_[0].copy()
        for x in np.geomspace(0.9, 0.1, LASSO_POINTS) * largest
    ]
    return scores(max(path, key=lambda weights: roc_auc_score(y[cut:], scores(weights, X[cut:]))), new)


def measure(model, rows, columns):
    warnings.simplefilter("ignore")
    if model is all_pairs_lasso:
        model(*(small := simulate(200, 20))[:3], small.X)  # Numba compiles outside the timing
    X, y, groups, _ = simulate(rows + TEST_ROWS, columns, seed=100)
    start = time.perf_counter()
    scores = model(X[:rows], y[:rows], groups, X[rows:])
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return f"{seconds:.1f} s", f"{roc_auc_score(y[rows:], scores):.3f}", f"{peak:.2f} GB"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    header("Model", "Rows", "Columns", "Time", "Test AUC", "Peak memory")
    sizes = [(4000, 500), (20_000, 500), (40_000, 500), (4000, 5000), (4000, 20_000)]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for model, size in [(all_pairs_lasso, sizes[0]), *((group_fhim, size) for size in sizes)]:
            row(
                model.__name__.replace("_", " "),
                *(f"{x:,}" for x in size),
                *pool.submit(measure, model, *size).result(),
            )


if __name__ == "__main__":
    main()
