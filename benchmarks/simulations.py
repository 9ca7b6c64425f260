"""The Group FHIM paper's simulated tables, and harder ones."""

from typing import NamedTuple

import numpy as np


class Simulation(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    groups: list[list[int]]
    interactions: np.ndarray
    """The true W, in the columns' order and before any rescaling."""


def true_weights(groups, columns, rank, random) -> np.ndarray:
    """The linear part, and then each factor. They are a plain simulation's first draws."""
    weights = np.zeros((1 + rank, columns))
    for part in weights:
        for group in random.choice(len(groups), 2, replace=False):
            part[groups[group]] = random.normal(size=len(groups[group]))
    return weights


def simulate(rows, columns=100, rank=3, seed=0, *, overlap=False, awkward=False) -> Simulation:
    """The linear part and each factor lie on two random groups, with N(0, 1) weights; y = sign(f + 0.01 noise).

    overlap: each group of 4 also takes the next two columns.
    awkward: groups of 2 to 8, columns shuffled, shifted and rescaled by up to 1,000, and a negative first factor.
    """
    random = np.random.default_rng(seed)
    if awkward:
        ends = random.integers(2, 9, columns).cumsum()
        groups = np.split(np.arange(columns), ends[ends < columns - 1])
        groups = [np.arange(group[0], min(columns, group[-1] + 1 + 2 * overlap)) for group in groups]
    else:
        groups = [np.arange(i, min(columns, i + (6 if overlap else 4))) for i in range(0, columns - 2 * overlap, 4)]
    weights = true_weights(groups, columns, rank, random)
    signs = np.where(np.arange(rank) == 0, -1 if awkward else 1, 1)
    X = random.normal(size=(rows, columns))
    factors = weights[1:]
    used = np.flatnonzero(factors.any(axis=0))
    scores = X @ weights[0] + (np.square(X @ factors.T) - np.square(X[:, used]) @ np.square(factors.T[used])) @ signs
    matrix = (factors.T * signs) @ factors if columns <= 5000 else np.zeros((0, 0))
    np.fill_diagonal(matrix, 0)
    if awkward:
        order = random.permutation(columns)
        X = (X[:, order] + random.normal(0, 3, columns)) * 10 ** random.uniform(-3, 3, columns)
        matrix = matrix[np.ix_(order, order)]
        groups = [np.argsort(order)[group] for group in groups]
    labels = (scores + 0.01 * random.normal(size=rows) > 0).astype(int)
    return Simulation(X, labels, [group.tolist() for group in groups], matrix)


def simulate_products(rows, columns=100, rank=3, seed=0, *, size=4) -> Simulation:
    """As `simulate`, but each factor is asymmetric: a sum over one group of `size` times a sum over another."""
    random = np.random.default_rng(seed)
    groups = np.arange(columns).reshape(-1, size)
    linear = np.zeros(columns)
    linear[groups[random.choice(len(groups), 2, replace=False)]] = random.normal(size=(2, size))
    matrix = np.zeros((columns, columns))
    for _ in range(rank):
        left, right = groups[random.choice(len(groups), 2, replace=False)]
        matrix[np.ix_(left, right)] += np.outer(*random.normal(size=(2, size)))
    matrix += matrix.T
    X = random.normal(size=(rows, columns))
    scores = X @ linear + ((X @ matrix) * X).sum(axis=1)
    return Simulation(X, (scores + 0.01 * random.normal(size=rows) > 0).astype(int), groups.tolist(), matrix)


def simulate_classes(rows, columns=100, rank=3, seed=0, *, classes=4) -> Simulation:
    """Labels are drawn from a softmax. Each class has a linear part on one group, and a random share in each factor.

    `interactions` is (classes, columns, columns).
    """
    random = np.random.default_rng(seed)
    groups = np.arange(columns).reshape(-1, 4)
    linear = np.zeros((classes, columns))
    for part in linear:
        part[random.choice(groups)] = random.normal(size=4)
    factors = np.zeros((rank, columns))
    for factor in factors:
        factor[random.choice(groups, 2, replace=False)] = random.normal(size=(2, 4))
    shares = random.normal(size=(rank, classes))
    shares -= shares.mean(axis=1, keepdims=True)
    shares /= np.linalg.norm(shares, axis=1, keepdims=True)
    X = random.normal(size=(rows, columns))
    logits = X @ linear.T + (np.square(X @ factors.T) - np.square(X) @ np.square(factors.T)) @ shares
    matrices = np.einsum("kc,ki,kj->cij", shares, factors, factors) * (1 - np.eye(columns))
    return Simulation(X, (logits + random.gumbel(size=logits.shape)).argmax(axis=1), groups.tolist(), matrices)


def support_f1(found: np.ndarray, true: np.ndarray) -> float:
    """Over the entries of W that are not zero."""
    found = found != 0
    true = true != 0
    return 2 * (found & true).sum() / (found.sum() + true.sum()) if found.any() or true.any() else 1.0
