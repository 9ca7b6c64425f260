"""How strongly each pair and triple of columns interacts in a model."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
from scipy.special import erfcx

from data_pipeline.dataset.records import Rows
from data_pipeline.progress import progress_bar
from t2g.explain.probe import Columns, Pair, Probe, subsets
from t2g.graph import heaviest_pairs

MIN_ROWS = 256
MAX_ROWS = 4096
MIN_PAIRS = 100
MAX_PAIRS = 3000
SCREENING_ROWS = 128
MIN_SCREENED = 20
MAX_SCREENED = 1000
DOUBT = 0.5
"""The prior deviation of the share of a term that is real."""


def with_donors(rows: Rows, count: int) -> tuple[Rows, Rows]:
    """Up to `count` distinct pairings of a row with another. The rows must be in random order."""
    total = len(rows.row)
    pairings = min(count, max(1, total * (total - 1)))
    shift, index = np.divmod(np.arange(pairings), total)
    return rows.take(index), rows.take((index + shift + 1) % total)


def pairs_to_measure(probe: Probe, rows: Rows, proposed: Iterable[Pair]) -> list[Pair]:
    """All pairs if that is affordable. Otherwise those that a screen picks, and some that the graph proposes."""
    columns = len(probe.columns)
    most = int(np.clip(probe.affordable_rows // MIN_ROWS, MIN_PAIRS, MAX_PAIRS))
    if columns * (columns - 1) // 2 <= most:
        return list(combinations(range(columns), 2))
    left, right, _ = heaviest_pairs(screen(probe, rows), most)
    chosen = [*list(proposed)[: most // 4], *zip(left.tolist(), right.tolist(), strict=True)]
    return list(dict.fromkeys(chosen))[:most]


def screen(probe: Probe, rows: Rows) -> np.ndarray:
    """Second differences (columns, columns), to first order in the second column. One pass gives a row of them."""
    rows, donors = with_donors(rows, SCREENING_ROWS)
    direction = np.random.default_rng(0).normal(size=probe.task.outputs)
    if len(direction) > 1:
        direction -= direction.mean()  # a shift of all logits changes nothing
    nodes, gradient = probe.slopes(rows, direction)
    donor_nodes, _ = probe.slopes(donors, direction)
    moves = (donor_nodes - nodes).cpu().numpy()

    def by_column(slopes: np.ndarray) -> np.ndarray:
        changes = np.square((slopes * moves).sum(axis=2)).mean(axis=1)
        return np.bincount(probe.column_of, changes)

    count = int(np.clip(2 * probe.affordable_rows // len(rows.row), MIN_SCREENED, MAX_SCREENED))
    scores = np.zeros((len(probe.columns),) * 2, dtype=np.float32)
    chosen = np.argsort(-by_column(gradient.cpu().numpy()), kind="stable")[:count]
    with progress_bar("screen", len(chosen), unit=" columns") as bar:
        for column in chosen:
            _, moved = probe.slopes(probe.swapped(rows, donors, [column]), direction)
            scores[column] = by_column((moved - gradient).cpu().numpy())
            bar.update()
    return scores


def measure(
    probe: Probe, rows: Rows, pairs: list[Pair], columns: Sequence[int] | None = None
) -> tuple[dict[int, float], dict[Pair, float]]:
    """Each column's importance and each pair's strength, with x' another row:

        importance = rms(f(x) - f(x with x_i from x')) / sqrt(2)
        strength   = rms(f(x) - f(x with x_i from x') - f(x with x_j from x') + f(x with both from x')) / 2

    For independent columns each is the deviation of all the terms of f that hold the column, or both columns.
    A strength is then cut to the share that the rows' labels bear out.
    columns: those to measure, which include the pairs' own. By default all, unless there are too many.
    """
    if columns is None:
        columns = range(len(probe.columns)) if len(probe.columns) <= MAX_SCREENED else sorted(set().union(*pairs))
    passes = len(pairs) + len(columns)
    rows, donors = with_donors(rows, int(np.clip(probe.affordable_rows // passes, MIN_ROWS, MAX_ROWS)))
    plain = probe.outputs(rows)
    residuals = -probe.task.derivatives(plain, rows.target)[0]
    singles = probe.each_swap(rows, donors, [(column,) for column in columns])
    single = {column: (own - plain).astype(np.float32) for column, own in zip(columns, singles, strict=True)}
    importance = {column: probe.task.size(change, plain) / 2**0.5 for column, change in single.items()}
    strengths = {}
    with progress_bar("measure", len(pairs)) as bar:
        for (i, j), both in zip(pairs, probe.each_swap(rows, donors, pairs), strict=True):
            difference = both - plain - single[i] - single[j]
            share = _share_borne_out(difference, residuals, probe.task.curvature(difference, plain))
            strengths[i, j] = share * probe.task.size(difference, plain) / 2
            bar.update()
    return importance, strengths


def _share_borne_out(difference: np.ndarray, residuals: np.ndarray, curvature: float) -> float:
    """The slope of the labels on a pair's term, from 0 to 1, shrunk towards 1 as far as it is uncertain.

    A term that is only the model's own error comes back in the residuals with the opposite sign. Without this, such
    errors around the strong columns outrank the faint terms that are real.
    """
    products = (difference * residuals).sum(axis=1)
    # The second difference is the term at the row itself, plus three more of its size at other points.
    size = curvature / 4 + 1e-300
    slope = 1 + products.mean() / size
    error = products.std() / np.sqrt(len(products)) / size
    if not np.isfinite(slope) or error > 1e6:
        return 1.0
    trust = DOUBT**2 / (DOUBT**2 + error**2)
    mean = 1 + trust * (slope - 1)
    deviation = max(1e-9, error * np.sqrt(trust))
    # The mean of that normal belief above 0. It stays positive, so contradicted pairs keep an order.
    above_zero = mean + deviation * np.sqrt(2 / np.pi) / erfcx(-mean / deviation / np.sqrt(2))
    return float(np.clip(above_zero, 0, 1))


def triple_strength(probe: Probe, rows: Rows, triple: Columns) -> float:
    """A triple's strength, measured as a pair's is, from the third difference."""
    rows, donors = with_donors(rows, int(np.clip(probe.affordable_rows // MIN_PAIRS, MIN_ROWS, MAX_ROWS)))
    plain = probe.outputs(rows)
    difference = plain + sum((-1) ** len(part) * probe.outputs(rows, donors, part) for part in subsets(triple))
    return probe.task.size(difference, plain) / 8**0.5
