"""A sum of lookup tables, fitted to a sample by shrunken Newton steps. It has k outputs, and the sample n rows."""

from typing import NamedTuple

import numpy as np
import torch

from t2g.discovery.sample import MAX_OUTPUTS, Sample
from t2g.tasks import Regression, task_of

LARGEST_STEP = 1.0
"""In log-odds, or deviations of the target. A Newton step for a rare class would otherwise overshoot far."""
LINEAR_RANGE = 0.3
"""While the outputs have moved by less than this, in root mean square, the residuals follow them to first order."""


class LevelSums(NamedTuple):
    """Sums over each level's rows, both (k, levels)."""

    residuals: np.ndarray
    curvatures: np.ndarray


class Fit:
    """The outputs on the sample's rows, with the first two derivatives of each row's weighted loss."""

    residuals: np.ndarray
    """(k, n): minus the first derivative."""
    curvatures: np.ndarray
    """(k, n): the second."""

    def __init__(self, sample: Sample) -> None:
        self.task = target = task_of(sample.schema.target)
        rows = sample.rows
        self.weights = rows.weight.prod(axis=1, dtype=np.float64) / target.mean_weight
        prior = target.prior().numpy()
        self.outputs = np.arange(1)
        """Which of the network's outputs are fitted."""
        self.labels = rows.target[None]
        self.other_odds = 1.0
        """The odds of the classes that have no fitted output."""
        if target.outputs > 1:
            self.outputs = np.sort(np.argsort(target.counts, kind="stable")[-MAX_OUTPUTS:])
            self.labels = (rows.target == self.outputs[:, None]).astype(float)
            self.other_odds = np.exp(np.delete(prior, self.outputs)).sum()
        self.values = np.repeat(prior[self.outputs, None], sample.count, axis=1)
        self.refresh()

    def refresh(self) -> None:
        """Take the derivatives at the present outputs."""
        self.moved = 0.0
        if isinstance(self.task, Regression):
            slopes, curvatures = (each.T for each in self.task.derivatives(self.values.T, self.labels[0]))
        else:
            chances = self._chances()
            slopes = chances - self.labels
            curvatures = chances * (1 - chances)
        self.residuals = -self.weights * slopes
        self.curvatures = self.weights * curvatures

    def _chances(self) -> np.ndarray:
        odds = np.exp(self.values.clip(-30, 30))
        return odds / (self.other_odds + odds.sum(axis=0))

    def loss(self, rows: slice) -> float:
        """The sum over these rows, of which `residuals` is the derivative."""
        if isinstance(self.task, Regression):
            losses = self.task.losses(torch.from_numpy(self.values.T), torch.tensor(self.labels[0])).numpy() / 2
        else:
            values = self.values.clip(-30, 30)
            is_other = 1 - self.labels.sum(axis=0)
            own = (self.labels * values).sum(axis=0) + is_other * np.log(max(self.other_odds, 1e-300))
            losses = np.log(self.other_odds + np.exp(values).sum(axis=0)) - own
        return float(self.weights[rows] @ losses[rows])

    def dispersion(self, rows: slice) -> float:
        """The residuals' variance, as a multiple of what the curvature implies: 1 for classes with no weights."""
        variance = np.square(self.residuals[:, rows]).sum()
        return max(1e-6, float(variance / max(self.curvatures[:, rows].sum(), 1e-300)))

    def sums(self, levels: np.ndarray, size: int, rows: slice, factor: np.ndarray | None = None) -> LevelSums:
        """For a table of `size` effects, which add effect[levels] * factor to the outputs. Both arrays are (n,)."""
        levels = levels[rows].astype(np.intp, copy=False)
        residuals = self.residuals[:, rows]
        curvatures = self.curvatures[:, rows]
        if factor is not None:
            residuals = residuals * factor[rows]
            curvatures = curvatures * np.square(factor[rows])
        return LevelSums(
            np.stack([np.bincount(levels, each, size) for each in residuals]),
            np.stack([np.bincount(levels, each, size) for each in curvatures]),
        )

    def add(self, change: np.ndarray) -> None:
        """change: (k, n)."""
        self.values += change
        self.moved += np.linalg.norm(change) / change.shape[1] ** 0.5
        if self.moved > LINEAR_RANGE or len(change) > 1:
            self.refresh()
        else:
            self.residuals -= self.curvatures * change
