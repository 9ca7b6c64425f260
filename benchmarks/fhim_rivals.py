"""Small reference versions of two convex models that the Group FHIM paper is compared with, for two classes.

Both score b + z.beta + z' W z on standardised columns, with no diagonal, and differ in their penalties.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit
from sklearn.metrics import roc_auc_score

POINTS = 8
RATIO = 0.55
ITERATIONS = 200
TOLERANCE = 1e-3
Prox = Callable[[np.ndarray, np.ndarray, float], tuple[np.ndarray, np.ndarray]]


def soft(values: np.ndarray, threshold: np.ndarray | float) -> np.ndarray:
    return values - values.clip(-threshold, threshold)


def hierarchical_prox(linear: np.ndarray, matrix: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """The weak hierarchical lasso (Bien, Taylor and Tibshirani 2013): sum_j max(|beta_j|, |W_j|_1) + |W|_1 / 2.

    The maximum splits the penalty between beta_j and its row of W. The split is found from the row's sorted sizes.
    """
    sizes = -np.sort(-np.abs(matrix), axis=1) - penalty / 2
    balanced = (sizes.cumsum(axis=1) - np.abs(linear)[:, None] + penalty) / np.arange(2, len(linear) + 2)
    on_linear = np.minimum(penalty - balanced.max(axis=1), np.abs(linear)).clip(0, penalty)
    return soft(linear, on_linear), soft(matrix, 1.5 * penalty - on_linear[:, None])


def trace_norm_prox(groups: list[list[int]]) -> Prox:
    """The trace norm of W, beside a group lasso on beta. Each penalty is in proportion to its gradient's noise.

    Where groups overlap, a column counts in the first.
    """
    owners = {column: i for i, group in reversed(list(enumerate(groups))) for column in group}
    owner = np.array([owners[column] for column in range(len(owners))])
    share = np.sqrt(np.bincount(owner) / len(owner))

    def prox(linear: np.ndarray, matrix: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        norms = np.sqrt(np.bincount(owner, np.square(linear))) + 1e-300
        values, vectors = np.linalg.eigh(matrix)
        shrunk = (vectors * soft(values, penalty)) @ vectors.T
        return linear * np.maximum(1 - penalty * share / norms, 0)[owner], shrunk

    return prox


def scores(Z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """weights: (columns + 2, columns). The rows of W, then beta, then a row that starts with b."""
    matrix = weights[:-2] - np.diag(weights.diagonal())
    return weights[-1, 0] + Z @ weights[-2] + np.einsum("ni,ni->n", Z @ matrix, Z) / 2


def loss_of(Z: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean logistic loss, and its derivative by each row's score."""
    logits = scores(Z, weights)
    return np.mean(np.logaddexp(0, logits) - y * logits), (expit(logits) - y) / len(y)


def gradient_of(Z: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    gradient = np.vstack([(Z.T * slopes) @ Z / 2, slopes @ Z, np.eye(1, Z.shape[1]) * slopes.sum()])
    np.fill_diagonal(gradient[:-2], 0)
    return gradient


def solve(Z: np.ndarray, y: np.ndarray, prox: Prox, penalty: float, weights: np.ndarray) -> np.ndarray:
    """FISTA with backtracking and restarts."""
    ahead = weights
    step = 1.0
    since_restart = 0
    for _ in range(ITERATIONS):
        loss, slopes = loss_of(Z, y, ahead)
        gradient = gradient_of(Z, slopes)
        step *= 1.2
        while step > 1e-12:
            new = ahead - step * gradient
            new[-2], new[:-2] = prox(new[-2], new[:-2], step * penalty)
            move = new - ahead
            if loss_of(Z, y, new)[0] <= loss + np.vdot(gradient, move) + np.vdot(move, move) / (2 * step) + 1e-12:
                break
            step /= 2
        if np.linalg.norm(move) <= TOLERANCE * np.linalg.norm(new):
            return new
        since_restart = 0 if np.vdot(move, new - weights) < 0 else since_restart + 1
        ahead = new + since_restart / (since_restart + 3) * (new - weights)
        weights = new
    return weights


def fit(X: np.ndarray, y: np.ndarray, new: np.ndarray, prox: Prox) -> tuple[np.ndarray, np.ndarray]:
    """The scores of `new`, and W. The AUC on a fifth of the rows chooses the penalty, and all rows are then fitted."""
    Z, new = ((rows - X.mean(axis=0)) / X.std(axis=0) for rows in (X, new))
    cut = len(X) * 4 // 5
    downhill = gradient_of(Z[:cut], (y[:cut] - y[:cut].mean()) / cut)
    ladder = 1e-3 * 1.5 ** np.arange(30)
    largest = next(step for step in ladder if not any(map(np.any, prox(downhill[-2], downhill[:-2], step))))

    path = []
    weights = np.zeros_like(downhill)
    for penalty in largest * RATIO ** np.arange(1, POINTS + 1):
        weights = solve(Z[:cut], y[:cut], prox, penalty, weights)
        path.append((roc_auc_score(y[cut:], scores(Z[cut:], weights)), penalty, weights))
    _, penalty, weights = max(path, key=lambda point: point[:2])
    weights = solve(Z, y, prox, penalty, weights)
    matrix = weights[:-2] + weights[:-2].T
    np.fill_diagonal(matrix, 0)
    return scores(new, weights), matrix / 4
