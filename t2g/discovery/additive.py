"""An additive model of lookup tables, fitted to a sample by shrunken Newton steps: k outputs for n rows."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from t2g.discovery.sample import MAX_OUTPUTS, Levels, Sample
from t2g.tasks import Regression, task_of

LARGEST_STEP = 1.0
"""The limit on a Newton step, in log-odds or deviations of the target. A rare class's would otherwise overshoot far."""
LINEAR_RANGE = 0.3
"""The residuals follow the outputs to first order until those have moved by this much, in root mean square."""
RESOLUTIONS = (3, 9)
"""A number's curve is a line, plus steps at each of these resolutions, plus an effect for each code."""
FIRST_PENALTY = 30.0
PENALTY_RANGE = (0.3, 1e5)
ROWS_FOR_A_TERM = 20
MAX_SWEEPS = 12
MIN_SWEEPS = 2
SWEPT_CELLS = 24_000_000


class NewtonFit:
    """The outputs on the sample's rows, with the first two derivatives of each row's weighted loss."""

    residuals: np.ndarray
    """(k, n): minus the first derivative."""
    curvatures: np.ndarray
    """(k, n): the second derivative."""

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
        self.offsets = rows.numbers @ sample.schema.offset_factors / target.output_unit
        self.values = prior[self.outputs, None] + self.offsets
        self.refresh()

    def refresh(self) -> None:
        """Take the derivatives at the present outputs."""
        self.moved = 0.0
        if isinstance(self.task, Regression):
            slopes, curvatures = (each.T for each in self.task.derivatives(self.values.T, self.labels[0]))
        else:
            odds = np.exp(self.values.clip(-30, 30))
            chances = odds / (self.other_odds + odds.sum(axis=0))
            slopes = chances - self.labels
            curvatures = chances * (1 - chances)
        self.residuals = -self.weights * slopes
        self.curvatures = self.weights * curvatures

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

    def sums(self, levels: np.ndarray, size: int, rows: slice, factor: np.ndarray | None = None) -> list[np.ndarray]:
        """Each level's residuals and curvatures, both (k, size), for effects that add effect[levels] * factor."""
        levels = levels[rows].astype(np.intp, copy=False)
        residuals = self.residuals[:, rows]
        curvatures = self.curvatures[:, rows]
        if factor is not None:
            residuals = residuals * factor[rows]
            curvatures = curvatures * np.square(factor[rows])
        return [np.stack([np.bincount(levels, each, size) for each in values]) for values in (residuals, curvatures)]

    def add(self, change: np.ndarray) -> None:
        """Add a change, (k, n), to the outputs, and update the residuals."""
        self.values += change
        self.moved += np.linalg.norm(change) / change.shape[1] ** 0.5
        if self.moved > LINEAR_RANGE or len(change) > 1:
            self.refresh()
        else:
            self.residuals -= self.curvatures * change


@dataclass
class Term:
    """One additive term, effects[:, level] * factor, under a ridge penalty of its own."""

    levels: Levels
    factor: np.ndarray | None = None
    penalty: float = FIRST_PENALTY
    """1 / the variance of the effects, as MacKay's evidence rule estimates it."""
    effects: np.ndarray = field(default_factory=lambda: np.zeros((1, 1)))
    """(k, levels), once it has been stepped."""

    def step(self, fit: NewtonFit, rows: slice, dispersion: float, caution: float = 1.0) -> None:
        """One Newton step on these rows, and a new penalty. Effects that are under `caution` times noise fade out."""
        residuals, curvatures = fit.sums(self.levels.of_row, len(self.levels), rows, self.factor)
        ridge = self.penalty * dispersion
        change = (residuals - ridge * self.effects) / (curvatures + ridge)
        largest = LARGEST_STEP if self.factor is None else LARGEST_STEP / 2
        change = change.clip(-largest, largest)
        self.effects = self.effects + change
        fit.add(self.on_rows(change))

        determined = (curvatures / (curvatures + ridge)).sum()
        self.penalty = float(np.clip(caution * determined / (np.square(self.effects).sum() + 1e-12), *PENALTY_RANGE))

    def on_rows(self, effects: np.ndarray | None = None) -> np.ndarray:
        """The term's value on each row, (k, n), under its own effects or the given ones."""
        values = (self.effects if effects is None else effects).take(self.levels.of_row, axis=1)
        return values if self.factor is None else values * self.factor


@dataclass
class NodeEffect:
    """The terms that one node adds by itself."""

    by_code: Term
    steps: list[Term] = field(default_factory=list)
    line: Term | None = None

    @classmethod
    def of_feature(cls, sample: Sample, feature: int) -> "NodeEffect":
        codes = sample.codes[feature]
        if feature not in sample.numbers or (len(codes) <= 2 and not sample.schema.features[feature].is_trend):
            return cls(Term(codes))
        steps = [Term(sample.quantiles(feature, bins)) for bins in RESOLUTIONS if len(codes) > 2 * bins]
        return cls(Term(codes), steps, Term(sample.one_level, sample.numbers[feature]))

    @property
    def terms(self) -> list[Term]:
        """The node's terms, coarsest first."""
        return [*([self.line] if self.line else []), *self.steps, self.by_code]

    def code_effects(self) -> np.ndarray:
        """The node's effect without its line, (k, levels of the codes)."""
        codes = self.by_code.levels
        some_row = np.empty(len(codes), np.intp)
        some_row[codes.of_row] = np.arange(len(codes.of_row))
        return self.by_code.effects + sum(step.effects[:, step.levels.of_row[some_row]] for step in self.steps)

    def acts_as_category(self) -> bool:
        """Whether neighbouring numbers have little in common, as with ids."""
        smooth = sum((term.on_rows() for term in self.terms[:-1]), np.zeros(1))
        return bool(self.by_code.on_rows().var() >= smooth.var())


class AdditiveModel:
    """An additive model, fitted by backfitting: each term in turn takes a step on what the others have left."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.fit = NewtonFit(sample)
        self.intercept = Term(sample.one_level)
        self.nodes = [NodeEffect.of_feature(sample, feature) for feature in range(len(sample.codes))]

    def sweep(self, rows: slice) -> Self:
        """Improve the fit on these rows, in as many sweeps as are affordable."""
        # Features with few levels come first, so that ids take only what those cannot explain.
        terms = sorted((term for node in self.nodes for term in node.terms), key=lambda term: len(term.levels))
        cells = len(terms) * max(self.fit.values.size, 4000)  # a step on fewer rows takes no less time
        # Among more terms than the rows can support, many would fit noise.
        terms_per_row = len(terms) / (rows.stop - rows.start)
        caution = 1 + max(0.0, np.log(ROWS_FOR_A_TERM * terms_per_row))
        for term in terms:
            term.penalty = max(term.penalty, len(terms) * (caution - 1))
        for _ in range(int(np.clip(SWEPT_CELLS // cells, MIN_SWEEPS, MAX_SWEEPS))):
            dispersion = self.fit.dispersion(rows)
            self.intercept.penalty = PENALTY_RANGE[0]
            self.intercept.step(self.fit, rows, dispersion)
            for term in terms:
                term.step(self.fit, rows, dispersion, caution)
            self.fit.refresh()
        return self
