"""Find the few pairs that explain the labels of many rows.

A network spreads an interaction over the near copies of its columns, so its terms do not tell which of them interact.
This scan adds one product at a time to an additive model, which leaves nothing for the copies.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import Schema
from t2g.explain.additive_fit import AdditiveFit, Features, Product, gram
from t2g.explain.column_views import levels_of
from t2g.explain.probe import Pair
from t2g.graph import heaviest_pairs

SCREENED_ROWS = 100_000
CANDIDATES = 30
RIVALS = 12
"""The other partners that are tried for each feature of the best candidate, and the near copies in its place."""
FINALISTS = 8
MAX_PICKS = 8
MIN_GAIN = 10.0
RELATED = 0.02
"""A correlation of two terms."""
MIN_UNEXPLAINED = 0.4
"""Where single columns all but separate two classes, an additive fit that is too flat passes for a pair."""


class Rival(NamedTuple):
    """The pair that comes closest to explaining what a picked one does."""

    columns: Pair
    p_value: float
    """Its likelihood ratio times the number of rivals. A real pair falls so far behind any of them no more often."""


class Pick(NamedTuple):
    """A product that has been added to the fit."""

    term: Product
    residuals: np.ndarray
    """What it adds to the additive fit, on each row."""
    rival: Rival | None


class ProductScan(AdditiveFit):
    """An additive fit, and the products that have been added to it."""

    def __init__(self, schema: Schema, rows: Rows, columns: Iterable[int]) -> None:
        super().__init__(schema, rows, columns)
        self.picks: list[Pick] = []

    def search(self) -> None:
        """Pick the best product, for as long as one gains enough."""
        labels = self.rows.target
        if self.task.classes and np.square(labels - expit(self.outputs)).mean() < MIN_UNEXPLAINED * labels.var():
            return
        while len(self.picks) < MAX_PICKS and (finalists := self._finalists()):
            self._add(self._leader(finalists), finalists)
            self._refit(self.picks[-1])
        # An early pick may have stood in for later ones, so each is chosen again beside all the others.
        for _ in range(len(self.picks) if len(self.picks) > 1 else 0):
            del self.picks[0]
            if finalists := self._finalists():
                self._add(finalists[0], finalists)

    def _add(self, term: Product, finalists: list[Product]) -> None:
        self.picks.append(self._pick(term, self._rival(term, [each for each in finalists if each is not term])))

    def _leader(self, finalists: list[Product]) -> Product:
        """The better of the two products that gain most together. The best one alone may be a blend of those."""
        projection = self.projection.beside(pick.residuals for pick in self.picks)
        terms = np.array([self.on_rows(term) for term in finalists])
        shared = np.array(
            [projection.of_cells(pair, self.cells(pair), len(values)) @ values for _, pair, values in finalists]
        )
        products = (terms * self.weights) @ terms.T - shared @ shared.T
        scores = terms @ (self.weights * projection.beyond_terms(self.response))
        penalties = scores**2 / products.diagonal().clip(1e-9) / 2 - [term.gain for term in finalists]

        def gain(some: list[int]) -> float:
            slopes = np.linalg.lstsq(products[np.ix_(some, some)], scores[some], rcond=1e-4)[0]
            return float(slopes @ scores[some] / 2 - penalties[some].sum() - MIN_GAIN * len(some))

        return finalists[max([[0], *map(list, combinations(range(len(finalists)), 2))], key=gain)[0]]

    def _refit(self, new: Pick) -> None:
        """Fit again the picks that had taken over some of a new one. Else further picks would make up for that."""
        for i, pick in enumerate(self.picks[:-1]):
            if abs(np.corrcoef(pick.residuals, new.residuals)[0, 1]) > RELATED:
                projection = self.projection.beside(other.residuals for other in self.picks if other is not pick)
                term = self.product(
                    pick.term.features, projection.beyond_terms(self.response), self.weights, projection
                )
                self.picks[i] = self._pick(term, pick.rival)

    def _pick(self, term: Product, rival: Rival | None) -> Pick:
        return Pick(term, self.projection.residuals(self.on_rows(term)), rival)

    @cached_property
    def _noise(self) -> np.ndarray:
        return gram(np.square(self.functions[:SCREENED_ROWS]), self.weights[:SCREENED_ROWS]) + 1e-2

    @cached_property
    def _near_copies(self) -> dict[int, list[int]]:
        """For each feature, the others whose functions correlate most with its own."""
        closest = np.argsort(-self._screen(np.ones(len(self.weights))), kind="stable")[:, :RIVALS]
        return dict(zip(self.features, np.take(self.features, closest).tolist(), strict=True))

    def _screen(self, response: np.ndarray) -> np.ndarray:
        """How far the response correlates with the products of two features' functions, (features, features)."""
        sums = gram(self.functions[:SCREENED_ROWS], (self.weights * response)[:SCREENED_ROWS])
        excess = np.add.reduceat(np.add.reduceat(sums**2 / self._noise - 1, self.starts), self.starts, axis=1)[:-1, :-1]
        counts = np.diff(self.starts)
        columns = self.column_of[self.features]
        return excess / np.sqrt(np.outer(counts, counts)) * (columns[:, None] != columns)

    def _likeliest(self, screen: np.ndarray, count: int) -> list[Features]:
        pairs = zip(*heaviest_pairs(screen, count), strict=True)
        return [(self.features[i], self.features[j]) for i, j, score in pairs if score > 0]

    def _finalists(self) -> list[Product]:
        """The products that add most to the picked ones, the best first. None if that gains too little."""
        projection = self.projection.beside(pick.residuals for pick in self.picks)
        response = projection.beyond_terms(self.response)
        screen = self._screen(response)
        candidates = self._likeliest(screen, CANDIDATES)
        taken = {pick.term.features for pick in self.picks}
        tried: dict[Features, Product] = {}
        while new := [pair for pair in dict.fromkeys(candidates) if pair not in tried and pair not in taken]:
            tried |= {pair: self.product(pair, response, self.weights) for pair in new}
            for kept, replaced in permutations(max(tried.values()).features):
                is_own = np.equal(self.features, kept)
                candidates += self._likeliest(screen * (is_own[:, None] | is_own), RIVALS)
                copies = (i for i in self._near_copies[replaced] if self.column_of[i] != self.column_of[kept])
                candidates += [(min(i, kept), max(i, kept)) for i in copies]
        ranked = sorted(tried.values(), reverse=True)[:FINALISTS]
        finalists = [each.features for each in ranked if each.gain > max(0, ranked[0].gain / 4)]
        exact = sorted((self.product(pair, response, self.weights, projection) for pair in finalists), reverse=True)
        return exact if exact and exact[0].gain >= MIN_GAIN else []

    def _rival(self, best: Product, others: list[Product]) -> Rival | None:
        """A pair that only recodes the best one's cells, or joins some, is no rival: if it interacts, then both do."""
        cells = levels_of(self.cells(best.features))
        for other in others:
            is_implied = levels_of(cells, self.cells(other.features)).max() == cells.max()
            if not is_implied and self.columns_of(other) != self.columns_of(best):
                return Rival(self.columns_of(other), min(1.0, len(others) * math.exp(min(0, other.gain - best.gain))))
        return None

    def columns_of(self, term: Product) -> Pair:
        left, right = sorted(self.column_of[list(term.features)].tolist())
        return left, right

    def rivals(self) -> dict[Pair, Rival | None]:
        """Each picked pair of columns, the last pick first, with the rival of its first product."""
        return {self.columns_of(term): rival for term, _, rival in reversed(self.picks)}

    def terms(self, rows: Rows) -> dict[Pair, np.ndarray]:
        """Each picked pair of columns, with its term on other rows."""
        terms: dict[Pair, np.ndarray] = {}
        for term, *_ in self.picks:
            columns = self.columns_of(term)
            terms[columns] = terms.get(columns, 0) + self.on_rows(term, rows)
        return terms
