"""The scan for pairs and triples of columns whose product explains the additive model's residuals.

Each feature gives a few functions. For two features, the residuals' correlation with each product of their functions
is about normal, and the sum of those squares screens the pair.

Sum the residuals in each cell of two features, in units of their noise. Without an interaction that table's largest
singular value is about sqrt(its rows) + sqrt(its columns). A pair's score is how far it lies above that.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from t2g.discovery.additive import AdditiveModel, NewtonFit, NodeEffect, Term
from t2g.discovery.sample import Sample

MULTIPLICATIONS = 1.2e11
MAX_FUNCTIONS = 4
FEATURES_AT_ONCE = 256
LEVELS = 32
"""A category's levels are its commonest codes, and one level for the rest."""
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
MAX_FEATURES = 64
MULTIPLICATIONS_FOR_TRIPLES = 2e9
"""Rows times the features cubed."""
MIN_DEVIATIONS = 8.0
MIN_CORRELATION = 0.1
"""A product that correlates less with the residuals is not worth three heavy edges."""
MAX_TRIPLES = 3
Products = dict[tuple[int, int], list[np.ndarray]]
"""Each pair's two factors, by the levels of its features' codes. Both have deviation 1 over the rows."""


def screen_pairs(sample: Sample, fit: NewtonFit, coarse: Sequence[np.ndarray], most: int) -> np.ndarray:
    """The `most` likeliest pairs of features, (most, 2). coarse: each feature's levels."""
    features = len(coarse)
    affordable = (MULTIPLICATIONS / fit.residuals.size) ** 0.5 / features
    count = int(np.clip(affordable, 1, MAX_FUNCTIONS))
    outputs = max(1, min(len(fit.residuals), int(MULTIPLICATIONS / sample.count / (count * features) ** 2)))
    functions = np.concatenate([_functions(sample, i, levels, count) for i, levels in enumerate(coarse)])

    scores = np.zeros((features, features), np.float32)
    for residuals in fit.residuals[:outputs].astype(np.float32):
        # Each function is scaled so that its product with the residuals has norm 1.
        noise = np.sqrt(np.square(functions) @ np.square(residuals)) + 1e-12
        scaled = functions / noise[:, None]
        for start in range(0, features, FEATURES_AT_ONCE):
            stop = min(features, start + FEATURES_AT_ONCE)
            sums = (scaled[start * count : stop * count] * residuals) @ scaled[start * count :].T
            squares = np.square(sums).reshape(stop - start, count, features - start, count)
            scores[start:stop, start:] += squares.sum(axis=(1, 3))

    scores[np.tri(features, dtype=bool)] = -1
    best = np.argpartition(scores.ravel(), -most)[-most:]
    return np.stack(np.divmod(np.sort(best), features), axis=1)


def _functions(sample: Sample, feature: int, levels: np.ndarray, count: int) -> np.ndarray:
    """(count, rows) with mean 0: powers of a number, or whether a category has each of its commonest values."""
    if feature in sample.numbers:
        numbers = sample.numbers[feature]
        functions = np.stack([numbers, np.abs(numbers), np.sin(2 * numbers), np.cos(2 * numbers)][:count])
    else:
        functions = (levels == np.arange(count)[:, None]).astype(np.float32)
    return functions - functions.mean(axis=1, keepdims=True)


class ScannedPairs(NamedTuple):
    """The pairs that were scanned, best first."""

    features: np.ndarray
    """(pairs, 2)."""
    scores: np.ndarray
    """Each pair's score, in standard deviations."""
    excess: np.ndarray
    """A like score for the table's sum of squares, which also sees patterns of high rank."""


class PairScan:
    """Scans the residuals that an additive model leaves at the time of each call."""

    def __init__(self, model: AdditiveModel) -> None:
        self.sample = model.sample
        self.fit = model.fit
        self.coarse = [_coarse_levels(model.sample, feature, effect) for feature, effect in enumerate(model.nodes)]
        """Each feature's coarse levels, (rows,) uint16 below LEVELS."""

    def rank(self) -> ScannedPairs:
        features = len(self.coarse)
        most = SCANNED_CELLS // max(self.fit.residuals.size, 100_000)
        if features * (features - 1) // 2 <= most:
            pairs = np.transpose(np.triu_indices(features, 1))
        else:
            pairs = screen_pairs(self.sample, self.fit, self.coarse, most)
        left, right = self.sample.schema.column_of[pairs.T]
        pairs = pairs[left != right]  # the features of one date do not count as a pair

        variances = np.square(self.fit.residuals)
        margins = np.array([[np.bincount(levels, each, LEVELS) for each in variances] for levels in self.coarse])
        scores = np.zeros(len(pairs))
        excess = np.zeros(len(pairs))
        for start in range(0, len(pairs), PAIRS_AT_ONCE):
            chunk = slice(start, start + PAIRS_AT_ONCE)
            sums = np.stack(self.sample.map(lambda pair: self._cell_sums(pair, self.fit.residuals), pairs[chunk]))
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

    def _cell_sums(self, pair: Sequence[int], values: np.ndarray) -> np.ndarray:
        """Sum the values, (k, n), in each cell of a pair. Returns (k, LEVELS, LEVELS)."""
        cells = (self.coarse[pair[0]] * np.uint16(LEVELS) + self.coarse[pair[1]]).astype(np.intp)
        return np.stack([np.bincount(cells, each, LEVELS**2) for each in values]).reshape(-1, LEVELS, LEVELS)

    def _exact_tables(self, pair: Sequence[int], variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's sum in deviations of its own rows' noise, and that noise's variance."""
        noise = self._cell_sums(pair, variances)
        at_least_independent = np.maximum(noise, _if_independent(noise.sum(axis=2), noise.sum(axis=1)))
        sums = _without_margins(self._cell_sums(pair, self.fit.residuals), noise)
        return _in_deviations(sums, at_least_independent), noise

    def fit_products(self, scanned: ScannedPairs) -> Products:
        """Add the best pairs' products to the fit, in turn. A pair that only repeats an earlier one is passed over."""
        products = {}
        for left, right in scanned.features[scanned.scores > MIN_SCORE][: 2 * MAX_PRODUCTS].tolist():
            tables, noise = self._exact_tables((left, right), np.square(self.fit.residuals))
            scores = _score(tables)
            output = int(scores.argmax())
            if scores[output] > MIN_SCORE:
                products[left, right] = self._factors((left, right), tables[output], noise[output], output)
            if len(products) == MAX_PRODUCTS:
                break
        return products

    def _factors(self, pair: tuple[int, int], table: np.ndarray, noise: np.ndarray, output: int) -> list[np.ndarray]:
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
        return factors


def _coarse_levels(sample: Sample, feature: int, effect: NodeEffect) -> np.ndarray:
    codes = sample.codes[feature]
    if feature in sample.numbers and len(codes) > QUANTILES:
        has_bins = sample.schema.features[feature].buckets > 0
        if has_bins or not effect.acts_as_category():
            return sample.quantiles(feature, QUANTILES).of_row.astype(np.uint16)
    ranks = np.empty(len(codes), np.intp)
    ranks[np.argsort(-np.bincount(codes.of_row), kind="stable")] = np.arange(len(codes))
    return np.minimum(ranks, LEVELS - 1).astype(np.uint16)[codes.of_row]


def _if_independent(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each cell's share of the margins (..., levels)."""
    totals = np.maximum(left.sum(axis=-1), 1e-300)
    return left[..., :, None] * right[..., None, :] / totals[..., None, None]


def _without_margins(sums: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The cell sums less whatever either feature explains by itself, which an additive fit may have left."""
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
    """How far the largest singular value of each table, (..., LEVELS, LEVELS), lies above that of noise."""
    rows, columns = _used_levels(tables)
    # Most features have far fewer levels than LEVELS, and a singular value costs their cube.
    used_rows, used_columns = np.nonzero(tables.reshape(-1, LEVELS, LEVELS).any(axis=0))
    used = tables[..., : used_rows.max(initial=0) + 1, : used_columns.max(initial=0) + 1]
    return np.linalg.svd(used, compute_uv=False)[..., 0] - np.sqrt(rows) - np.sqrt(columns)


def _excess(tables: np.ndarray) -> np.ndarray:
    freedom = np.maximum((tables != 0).sum(axis=(-1, -2)) - sum(_used_levels(tables)) + 1, 1)
    return (np.square(tables).sum(axis=(-1, -2)) - freedom) / np.sqrt(2 * freedom)


def hidden_triples(scan: PairScan, scanned: ScannedPairs) -> Products:
    """Scan for products of three features, and return the three pairs of each."""
    sample = scan.sample
    features = len(scan.coarse)
    if not 3 <= features <= MAX_FEATURES:
        return {}
    rows = slice(int(MULTIPLICATIONS_FOR_TRIPLES / features**3 / len(scan.fit.residuals)))
    functions = np.stack([_function(sample, feature, levels) for feature, levels in enumerate(scan.coarse)])
    is_free = np.triu(sample.schema.column_of[:, None] != sample.schema.column_of)
    is_free[tuple(scanned.features[scanned.scores > MIN_SCORE].T)] = False

    deviations = np.max([_deviations(functions[:, rows], each[rows]) for each in scan.fit.residuals], axis=0)
    deviations *= is_free[:, :, None] & is_free[:, None, :] & is_free[None, :, :]
    least = max(MIN_DEVIATIONS, MIN_CORRELATION * functions[:, rows].shape[1] ** 0.5)
    best = np.argsort(-deviations, axis=None, kind="stable")[:MAX_TRIPLES]
    triples = np.transpose(np.unravel_index(best[deviations.ravel()[best] > least], deviations.shape)).tolist()
    pairs = [(left, right) for triple in triples for left, right in combinations(triple, 2)]
    return {pair: [sample.codes[feature].means(functions[feature]) for feature in pair] for pair in pairs}


def _function(sample: Sample, feature: int, levels: np.ndarray) -> np.ndarray:
    """A feature's one standardised function: its number, or whether a category has its commonest value."""
    values = sample.numbers[feature] if feature in sample.numbers else (levels == 0).astype(np.float32)
    return (values - values.mean()) / max(values.std(), 1e-6)


def _deviations(functions: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """(features,) * 3: the residuals' correlation with each product, in standard errors."""
    squares = np.square(functions)
    deviations = []
    for weights in functions * residuals.astype(np.float32):
        sums = (functions * weights) @ functions.T
        variances = (squares * np.square(weights)) @ squares.T
        deviations.append(np.abs(sums) / np.sqrt(variances + 1e-12))
    return np.stack(deviations)
