"""The pair scan: which pairs of features leave a pattern in the additive model's residuals, and what pattern.

Sum the residuals in each cell of two features, in units of their noise. Without an interaction that table's largest
singular value is about sqrt(its rows) + sqrt(its columns). A pair's score is how far it lies above that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from data_pipeline.dataset.schema import Schema
from t2g.discovery.additive import NodeEffect, Term
from t2g.discovery.newton import Fit
from t2g.discovery.sample import Levels, Sample
from t2g.discovery.screen import screen_pairs

LEVELS = 32
"""Of a category: its commonest codes, and one level for the rest."""
QUANTILES = 8
SCANNED_CELLS = 400_000_000
"""Pairs times rows times outputs. Past this, a screen picks the pairs to scan."""
PAIRS_AT_ONCE = 256
MARGIN_SWEEPS = 2
MIN_SCORE = 3.0
MAX_PRODUCTS = 16
LARGEST_FACTOR = 4.0
SHRINKAGE = 4.0
"""A code's factor stays near that of its coarse level until its rows' curvature reaches this, over the size squared."""


class ScannedPairs(NamedTuple):
    """Best first."""

    features: np.ndarray
    """(pairs, 2)."""
    scores: np.ndarray
    """In standard deviations."""
    excess: np.ndarray
    """The same for the table's sum of squares, which also sees patterns of high rank."""


@dataclass(frozen=True)
class Product:
    """An interaction of rank one: size * left factor * right factor. Both factors have deviation 1 over the rows."""

    features: tuple[int, int]
    factors: tuple[np.ndarray, np.ndarray]
    """For each level of the features' codes."""
    size: float


class PairScan:
    """Scans the residuals that `fit` holds at the time of each call."""

    def __init__(self, sample: Sample, fit: Fit, effects: Sequence[NodeEffect]) -> None:
        self.sample = sample
        self.fit = fit
        self.coarse = [_coarse_levels(sample, feature, effect) for feature, effect in enumerate(effects)]
        """For each feature, (rows,) uint16 below LEVELS."""

    def rank(self) -> ScannedPairs:
        pairs = self._pairs_to_scan()
        variances = np.square(self.fit.residuals)
        margins = np.array([[np.bincount(levels, each, LEVELS) for each in variances] for levels in self.coarse])
        scores = np.zeros(len(pairs))
        excess = np.zeros(len(pairs))
        for start in range(0, len(pairs), PAIRS_AT_ONCE):
            chunk = slice(start, start + PAIRS_AT_ONCE)
            sums = np.stack([self._cell_sums(pair, self.fit.residuals) for pair in pairs[chunk]])
            noise = _if_independent(*margins[pairs[chunk].T])
            tables = _in_deviations(_without_margins(sums, noise), noise)
            scores[chunk] = _score(tables).max(axis=1)
            excess[chunk] = _excess(tables).max(axis=1)

        # Columns that go together put more noise into some cells than independent ones would.
        for place in np.argsort(-scores, kind="stable")[: min(PAIRS_AT_ONCE, (scores > 0).sum())]:
            tables, _ = self._exact_tables(pairs[place], variances)
            scores[place] = _score(tables).max()
            excess[place] = _excess(tables).max()
        order = np.argsort(-scores, kind="stable")
        return ScannedPairs(pairs[order], scores[order], excess[order])

    def _pairs_to_scan(self) -> np.ndarray:
        schema = self.sample.schema
        features = len(self.coarse)
        most = SCANNED_CELLS // max(self.fit.residuals.size, 100_000)
        if features * (features - 1) // 2 <= most:
            pairs = np.array(list(combinations(range(features), 2)), np.intp).reshape(-1, 2)
        else:
            pairs = screen_pairs(self.sample, self.fit, self.coarse, most)
        return _between_columns(schema, pairs)

    def _cell_sums(self, pair: Sequence[int], values: np.ndarray) -> np.ndarray:
        """values: (k, n). Returns (k, LEVELS, LEVELS)."""
        cells = (self.coarse[pair[0]] * np.uint16(LEVELS) + self.coarse[pair[1]]).astype(np.intp)
        return np.stack([np.bincount(cells, each, LEVELS**2) for each in values]).reshape(-1, LEVELS, LEVELS)

    def _exact_tables(self, pair: Sequence[int], variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's sum in deviations of its own rows' noise, and that noise's variance."""
        noise = self._cell_sums(pair, variances)
        at_least_independent = np.maximum(noise, _if_independent(noise.sum(axis=2), noise.sum(axis=1)))
        sums = _without_margins(self._cell_sums(pair, self.fit.residuals), noise)
        return _in_deviations(sums, at_least_independent), noise

    def fit_products(self, scanned: ScannedPairs) -> list[Product]:
        """Add the best pairs' products to the fit, in turn. A pair that only repeats an earlier one is passed over."""
        products = []
        for left, right in scanned.features[scanned.scores > MIN_SCORE][: 2 * MAX_PRODUCTS].tolist():
            tables, noise = self._exact_tables((left, right), np.square(self.fit.residuals))
            scores = _score(tables)
            output = int(scores.argmax())
            if scores[output] > MIN_SCORE:
                products.append(self._fit_product((left, right), tables[output], noise[output], output))
            if len(products) == MAX_PRODUCTS:
                break
        return products

    def _fit_product(self, pair: tuple[int, int], table: np.ndarray, noise: np.ndarray, output: int) -> Product:
        """The singular vectors give each coarse level a factor. Each code's own rows then refine it."""
        fit = self.fit
        residuals = fit.residuals[output]
        curvatures = fit.curvatures[output]
        left_vectors, _, right_vectors = np.linalg.svd(table)
        sign = np.sign(left_vectors[:, 0].sum() + 1e-9)  # libraries differ in it
        left = _in_deviations(sign * left_vectors[:, 0], noise.sum(axis=1))[self.coarse[pair[0]]]
        right = _in_deviations(sign * right_vectors[0], noise.sum(axis=0))[self.coarse[pair[1]]]
        on_rows = [_standardised(left), _standardised(right)]

        ridge = SHRINKAGE * fit.dispersion(self.sample.whole)
        product = on_rows[0] * on_rows[1]
        size = float(residuals @ product / (curvatures @ np.square(product) + ridge))
        factors = []
        for side, feature in enumerate(pair):
            codes = self.sample.codes[feature]
            partner = size * on_rows[1 - side]
            prior = codes.means(on_rows[side])
            slope = np.bincount(codes.of_row, residuals * partner)
            curvature = np.bincount(codes.of_row, curvatures * np.square(partner))
            refined = (slope + ridge * prior) / (curvature + ridge)
            on_rows[side] = _standardised(refined[codes.of_row])
            factors.append(codes.means(on_rows[side]))

        product = on_rows[0] * on_rows[1]
        Term(self.sample.one_level, product, penalty=1.0).step(fit, self.sample.fitted, 1.0)
        fit.refresh()
        return Product(pair, (factors[0], factors[1]), abs(size))


def _coarse_levels(sample: Sample, feature: int, effect: NodeEffect) -> np.ndarray:
    codes = sample.codes[feature]
    if feature in sample.numbers and len(codes) > QUANTILES:
        has_bins = sample.schema.features[feature].buckets > 0
        if has_bins or not effect.acts_as_category():
            return sample.quantiles(feature, QUANTILES).of_row.astype(np.uint16)
    return _commonest(codes)


def _commonest(codes: Levels) -> np.ndarray:
    ranks = np.empty(len(codes), np.intp)
    ranks[np.argsort(-np.bincount(codes.of_row), kind="stable")] = np.arange(len(codes))
    return np.minimum(ranks, LEVELS - 1).astype(np.uint16)[codes.of_row]


def _between_columns(schema: Schema, pairs: np.ndarray) -> np.ndarray:
    """The features of one date do not count as a pair."""
    left, right = schema.column_of[pairs.T]
    return pairs[left != right]


def _if_independent(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each cell's share of the margins (..., levels)."""
    totals = np.maximum(left.sum(axis=-1), 1e-300)
    return left[..., :, None] * right[..., None, :] / totals[..., None, None]


def _without_margins(sums: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Less whatever either feature explains by itself, which an additive fit may have left."""
    for axis in (-1, -2) * MARGIN_SWEEPS:
        totals = np.maximum(noise.sum(axis=axis, keepdims=True), 1e-300)
        sums = sums - noise / totals * sums.sum(axis=axis, keepdims=True)
    return sums


def _in_deviations(sums: np.ndarray, variances: np.ndarray) -> np.ndarray:
    return sums / np.sqrt(np.maximum(variances, 1e-300))


def _standardised(values: np.ndarray) -> np.ndarray:
    return ((values - values.mean()) / max(values.std(), 1e-12)).clip(-LARGEST_FACTOR, LARGEST_FACTOR)


def _used_levels(tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_used = tables != 0
    return is_used.any(axis=-1).sum(axis=-1), is_used.any(axis=-2).sum(axis=-1)


def _score(tables: np.ndarray) -> np.ndarray:
    """tables: (..., LEVELS, LEVELS)."""
    rows, columns = _used_levels(tables)
    used = tables[..., : _last_used(tables, -1), : _last_used(tables, -2)]
    return np.linalg.svd(used, compute_uv=False)[..., 0] - np.sqrt(rows) - np.sqrt(columns)


def _last_used(tables: np.ndarray, other_axis: int) -> int:
    """Most features have far fewer levels than LEVELS, and a singular value costs their cube."""
    is_used = (tables != 0).any(axis=other_axis).reshape(-1, LEVELS).any(axis=0)
    return int(np.flatnonzero(is_used).max(initial=0)) + 1


def _excess(tables: np.ndarray) -> np.ndarray:
    freedom = np.maximum((tables != 0).sum(axis=(-1, -2)) - sum(_used_levels(tables)) + 1, 1)
    return (np.square(tables).sum(axis=(-1, -2)) - freedom) / np.sqrt(2 * freedom)
