"""The items that a step scores for all of its users. They depend on the seed and the step, and not on the worker."""

import numpy as np

from data_pipeline.core.randomness import permutation, uniform


class TargetSampler:
    """All items if they are few enough. Otherwise each with a chance that grows as the root of its count."""

    def __init__(self, counts: np.ndarray, size: int, seed: int) -> None:
        self.size = min(size, len(counts))
        self.seed = seed
        self.order = permutation(len(counts), seed, "targets")
        roots = np.sqrt(counts + 1.0)
        # The k commonest are certain, and the rest share what is left.
        falling = np.sort(roots)[::-1]
        factors = (self.size - np.arange(len(roots))) / falling[::-1].cumsum()[::-1]
        certain = np.argmax(factors * falling <= 1 + 1e-12)
        self.chances = np.minimum(1, roots * factors[certain])
        self.bounds = self.chances[self.order].cumsum()

    def draw(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Ascending items, and the weights that make a sum over them stand for the sum over all."""
        if self.size == len(self.order):
            return np.arange(self.size), np.ones(self.size)
        points = uniform(np.array([step]), self.seed, "targets") + np.arange(self.size)  # systematic sampling
        items = np.unique(self.order[np.searchsorted(self.bounds[:-1], points, side="right")])
        return items, 1 / self.chances[items]
