"""The least-squares fits and the test statistics behind a pair's evidence."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve
from scipy.special import ndtr, stdtr

from t2g.explain.column_views import Facet, levels_of

RIDGE = 4.0
NEWTON_STEPS = 12
JITTER = 1e-9
"""The jitter lets functions repeat one another."""
PROBES = 48
MIN_FREEDOM = 0.05
ROWS_PER_KNOT = 8
MAX_FINE_KNOTS = 400
MAX_FINE_LEVELS = 800
MIN_ROWS = 20
MIN_TELLING = 3.5
"""The threshold of `telling`, in standard errors."""
MAX_TELLING = 3


def sums_by(levels: np.ndarray, factors: np.ndarray) -> sparse.csr_array:
    """The (levels, rows) matrix that sums rows by their level, each times its factor."""
    return sparse.csr_array((factors, (levels, np.arange(len(levels)))))


class LeastSquares:
    """Weighted least squares. Columns go in and come out multiplied by `root`, the square root of the rows' weights."""

    def __init__(
        self,
        functions: np.ndarray,
        weights: np.ndarray,
        blocks: Sequence[sparse.csr_array] = (),
        absorbed: np.ndarray | None = None,
    ) -> None:
        """functions, blocks: (rows, any), dense and sparse. absorbed: levels, however many, with an effect for each."""
        self.root = np.sqrt(weights)
        self.dense = functions * self.root[:, None]
        self.dense /= np.sqrt(np.einsum("ij,ij->j", self.dense, self.dense).clip(1e-18))
        stacked = sparse.hstack([sparse.csr_array((len(weights), 0)), *blocks], format="csr")
        norms = np.sqrt((weights @ stacked**2).clip(1e-18))
        self.sparse = sparse.diags_array(self.root) @ stacked @ sparse.diags_array(1 / norms)
        levels = np.zeros(len(weights), dtype=int) if absorbed is None else absorbed
        self.absorbed = sums_by(levels, self.root / np.sqrt(np.bincount(levels, weights)[levels]))
        """The absorbed levels as orthonormal rows. Without levels this is the intercept."""
        self.factor = cho_factor(self._gram().T, overwrite_a=True, check_finite=False)

    def _gram(self) -> np.ndarray:
        """The lower triangle of the functions' products within levels. It is large, so it is filled in place."""
        dense, block = self.absorbed @ self.dense, self.absorbed @ self.sparse
        count = dense.shape[1]
        of_sparse = self.sparse.T @ self.sparse - block.T @ block
        gram = sparse.block_diag([sparse.coo_array((count, count)), of_sparse]).toarray()
        gram[:count, :count] = self.dense.T @ self.dense - dense.T @ dense
        gram[count:, :count] = self.sparse.T @ self.dense - block.T @ dense
        gram[np.diag_indices_from(gram)] += JITTER
        return gram

    def _within_levels(self, columns: np.ndarray) -> np.ndarray:
        return columns - self.absorbed.T @ (self.absorbed @ columns)

    def residuals(self, columns: np.ndarray) -> np.ndarray:
        """The residuals of some columns, (rows, any)."""
        columns = self._within_levels(columns)
        products = np.vstack([self.dense.T @ columns, self.sparse.T @ columns])
        slopes = cho_solve(self.factor, products, check_finite=False)
        of_dense, of_sparse = np.split(slopes, [self.dense.shape[1]])
        return columns - self._within_levels(self.dense @ of_dense + self.sparse @ of_sparse)

    @cached_property
    def _probes(self) -> tuple[np.ndarray, np.ndarray]:
        noise = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.root), PROBES))
        left = self.residuals(noise)
        return left, noise - left

    def freedom(self, directions: sparse.csr_array) -> np.ndarray:
        """The share of noise that the fit leaves in each of some directions, (any, rows): 1 - its leverage.

        It is estimated from random columns, since the exact figure takes the inverse of all the functions' products.
        """
        left, fitted = (np.square(directions @ each).sum(axis=1) for each in self._probes)
        return left / np.maximum(left + fitted, 1e-300)


def linearised(columns: np.ndarray, model: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A working response and weights, at a ridge logistic fit that is free to rescale the model's own log-odds."""
    design = np.column_stack([model, np.ones(len(model)), columns])
    # The model's own slope and the intercept are all but free.
    penalty = np.r_[1e-2, 1e-6, np.full(design.shape[1] - 2, RIDGE)]
    single = design.astype(np.float32)  # which is enough for the Hessian
    coefficients = np.zeros(design.shape[1])
    for _ in range(NEWTON_STEPS):
        odds = (design @ coefficients).clip(-12, 12)
        chances = 1 / (1 + np.exp(-odds))
        weights = chances * (1 - chances)
        scaled = single * np.sqrt(weights, dtype=np.float32)[:, None]
        hessian = scaled.T @ scaled + np.diag(penalty)
        gradient = design.T @ (labels - chances) - penalty * coefficients
        step = np.linalg.solve(hessian, gradient)
        if step @ gradient < 0.1:
            break
        coefficients += step
    return odds + (labels - chances) / weights, weights


def slope_by_rows(regression: LeastSquares, witness: np.ndarray, excess: np.ndarray, classes: bool) -> float:
    """The one-sided p-value that `excess` has no positive slope on the witness. Both are the regression's residuals."""
    rows = np.arange(len(witness))
    freedom = regression.freedom(sums_by(rows, np.ones(len(rows)))).clip(MIN_FREEDOM)
    observed = (np.square(witness * excess) / freedom).sum()
    binomial = witness @ witness if classes else 0.0
    return float(ndtr(-(witness @ excess) / np.sqrt(max(observed, binomial, 1e-300))))


def slope_by_groups(regression: LeastSquares, witness: np.ndarray, excess: np.ndarray, groups: np.ndarray) -> float:
    """`slope_by_rows` for independent groups. Student's t has as many degrees as groups carry the witness."""
    by_group = sums_by(groups, witness)
    sizes = by_group @ witness
    scores = by_group @ excess
    shares = sizes / sizes.sum()
    degrees = 1 / (shares @ shares) - 1
    if degrees < 1:
        return 1.0
    freedom = (regression.freedom(by_group) - shares).clip(MIN_FREEDOM)
    variance = (np.square(scores - shares * scores.sum()) / freedom).sum()
    return float(stdtr(degrees, -scores.sum() / np.sqrt(max(variance, 1e-300))))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's corrected p-values: the probability of any false one below a level is at most that level."""
    order = np.argsort(p_values, kind="stable")
    raised = np.take(p_values, order) * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(raised).clip(max=1)[np.argsort(order)].tolist()


def finely_fitted(
    functions: np.ndarray, weights: np.ndarray, facets: Sequence[Facet], units: np.ndarray
) -> tuple[LeastSquares, np.ndarray] | None:
    """The regression, and the rows that it holds. None if they are too few.

    A level too rare for an effect of its own could pass that effect off as an interaction, so its rows are left out.
    units: equal for rows that are not independent. Such rows count once where knots are placed.
    """
    by_levels = sorted((facet for facet in facets if facet.kind == "level"), key=lambda facet: len(facet.common))
    absorbed = by_levels.pop() if by_levels else None
    is_kept = np.ones(len(weights), dtype=bool)
    for facet in by_levels:
        is_kept &= np.isin(facet.values, facet.common[:MAX_FINE_LEVELS])
    kept = np.flatnonzero(is_kept)
    if len(kept) < MIN_ROWS:
        return None

    lists = [facet for facet in facets if facet.kind == "list"]
    blocks = [facet.indicators(MAX_FINE_LEVELS) for facet in (*by_levels, *lists)]
    numbers = [facet for facet in facets if facet.kind == "number"]
    for facet in numbers:
        distinct = kept[np.unique(levels_of(units[kept], facet.values[kept]), return_index=True)[1]]
        rows_per_knot = ROWS_PER_KNOT * max(1, len(numbers) / 2)
        blocks.append(facet.hats(int(np.clip(len(distinct) / rows_per_knot, 1, MAX_FINE_KNOTS)), distinct))
    levels = levels_of(absorbed.values[kept]) if absorbed else None
    return LeastSquares(functions[kept], weights[kept], [block[kept] for block in blocks], levels), kept


def telling(facets: Sequence[Facet], witness: np.ndarray, residuals: np.ndarray, units: np.ndarray) -> list[Facet]:
    """The facets whose neighbouring rows foretell a row's witness, by their own witness or by their residual.

    Only through such a facet can an effect that is finer than the basis be taken for the witness's.
    units: equal for rows whose likeness is allowed for already.
    """
    scores = {}
    for facet in facets:
        first, second = facet.neighbours
        differ = units[first] != units[second]
        first, second = first[differ], second[differ]
        alike = witness[first] * witness[second]
        crossed = witness[first] * residuals[second] + witness[second] * residuals[first]
        scores[facet] = max(each.sum() / np.sqrt(each @ each + 1e-300) for each in (alike, crossed))
    strongest = sorted(scores, key=lambda facet: -scores[facet])[:MAX_TELLING]
    return [facet for facet in strongest if scores[facet] >= MIN_TELLING]
