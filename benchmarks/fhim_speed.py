"""The CPU time and memory of Group FHIM's whole path, beside skglm's lasso on all products, on one thread."""

import argparse
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.harness import header, row
from benchmarks.simulations import simulate
from fhim import GroupFHIMClassifierCV

TEST_ROWS = 2000
LASSO_POINTS = 8
SIZES = [(4000, 500), (40_000, 500), (4000, 5000)]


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


def measure(models, rows, columns, seed):
    """Each model's seconds and test AUC, and the peak memory of all."""
    warnings.simplefilter("ignore")
    X, y, groups, _ = simulate(rows + TEST_ROWS, columns, seed=seed)
    results = []
    with threadpool_limits(1):
        for model in models:
            model(*(small := simulate(200, 20))[:3], small.X)  # libraries load and compile outside the timing
            start = time.process_time()
            scores = model(X[:rows], y[:rows], groups, X[rows:])
            results.append((time.process_time() - start, roc_auc_score(y[rows:], scores)))
    return results, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def against_the_lasso(seeds):
    header("Seed", "Group FHIM", "Test AUC", "All-pairs lasso", "Test AUC", "Ratio")
    for seed in seeds:
        (ours, theirs), _ = measure([group_fhim, all_pairs_lasso], *SIZES[0], seed)
        cells = (cell for seconds, auc in (ours, theirs) for cell in (f"{seconds:.2f} s", f"{auc:.3f}"))
        row(seed, *cells, f"{theirs[0] / ours[0]:.1f}")


def by_size(seeds):
    header("Rows", "Columns", "CPU time", "Test AUC", "Peak memory")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for size in SIZES:
            ((seconds, auc),), peak = pool.submit(measure, [group_fhim], *size, seeds[0]).result()
            row(*(f"{x:,}" for x in size), f"{seconds:.1f} s", f"{auc:.3f}", f"{peak:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["lasso", "sizes"], nargs="?", default="lasso")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    options = parser.parse_args()
    {"lasso": against_the_lasso, "sizes": by_size}[options.part](options.seeds)


if __name__ == "__main__":
    main()
