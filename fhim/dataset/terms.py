"""A fit's score taken apart: each group's main effect, and each pair of groups' joint effect."""

from dataclasses import replace

import numpy as np

from fhim.dataset.model import Model
from fhim.model.penalty import Groups
from fhim.model.problem import Fit, Problem

MOST_PAIRS = 1000
MOST_ROWS = 4096
Pair = tuple[int, int]


def chosen_pairs(problem: Problem | Model, fit: Fit, most: int = MOST_PAIRS) -> list[Pair]:
    """The pairs of groups that share a factor, by the size of their block of the interaction matrix."""
    groups, factors = (
        problem.groups,
        fit.weights[:, 1:] * np.sqrt(problem.coding.variance[problem.groups.members, None]),
    )
    used = np.flatnonzero(groups.norms(factors).any(axis=1))
    grams = np.array([(own := factors[groups.copies([i])]).T @ own for i in used.tolist()]).reshape(
        len(used), fit.rank**2
    )
    sizes = np.triu((grams * np.outer(fit.signs, fit.signs).ravel()) @ grams.T, 1)
    left, right = np.nonzero(sizes > 0)
    order = np.argsort(-sizes[left, right], kind="stable")[:most]
    return list(zip(used[left[order]].tolist(), used[right[order]].tolist(), strict=True))


class Terms:
    """Each is a value for each of some of the problem's rows."""

    def __init__(self, problem: Problem, fit: Fit, rows: np.ndarray) -> None:
        self.problem, self.fit = problem, fit
        self.X, self.alone = problem.rows.X[rows], dict[int, np.ndarray]()
        self.X = self.X.tocsc() if hasattr(self.X, "tocsc") else self.X

    def _part(self, chosen: list[int], linear: bool) -> np.ndarray:
        groups, columns = self.problem.groups.take(np.array(chosen))
        weights = groups.by_column(self.fit.weights[self.problem.groups.copies(chosen)])
        weights = weights * np.r_[linear, [not linear] * self.fit.rank]
        return self.problem.coding.take(columns).form(0.0, weights, self.fit.signs).scores(self.X[:, columns])

    def main(self, group: int) -> np.ndarray:
        return self._part([group], linear=True)

    def within(self, group: int) -> np.ndarray:
        """The products of a group's own columns with each other."""
        if group not in self.alone:
            self.alone[group] = self._part([group], linear=False)
        return self.alone[group]

    def between(self, pair: Pair) -> np.ndarray:
        return self._part(list(pair), linear=False) - self.within(pair[0]) - self.within(pair[1])


def some_rows(problem: Problem) -> np.ndarray:
    rows = np.flatnonzero(problem.rows.weights)
    return rows[:: -(-len(rows) // MOST_ROWS)]


def pair_strengths(problem: Problem, fit: Fit, most: int = MOST_PAIRS) -> dict[Pair, float]:
    """The deviation of each chosen pair's joint effect, strongest first."""
    terms = Terms(problem, fit, some_rows(problem))
    strengths = {pair: float(terms.between(pair).std()) for pair in chosen_pairs(problem, fit, most)}
    return dict(sorted(strengths.items(), key=lambda item: -item[1]))


def regrouped(problem: Problem, fit: Fit, groups: Groups) -> tuple[Problem, Fit]:
    """The same model, seen through other groups, which hold each column once."""
    return replace(problem, groups=groups), replace(fit, weights=groups.by_copy(problem.groups.by_column(fit.weights)))
