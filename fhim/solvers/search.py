"""Choose the penalties on held-out rows, along two warm-started paths: the linear part's, then the factors'."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fhim.model.losses import LOSSES
from fhim.model.penalty import SHUT
from fhim.model.problem import Fit, Labelled, Problem
from fhim.options import SolverOptions
from fhim.solvers.greedy import Penalties, Spread, grow, reweight, reweightings
from fhim.solvers.proximal import Limits, solve
from fhim.solvers.starts import best_start

POINTS, RATIO, PATIENCE = 16, 0.62, 3
"""A path has this many penalties at most, each this share of the last, and ends after so many bring no gain."""
MARGIN = 2.0
"""Factors are kept only if they lower the held-out loss by this many standard errors."""
USUAL_LINEAR, USUAL_FACTORS = 0.8, 0.5
LEAST_SHARE = 0.35
"""Below this share of their usual penalty, factors fit the noise of two classes' labels."""

Step = Callable[[str, Callable[[], list[Fit]]], list[Fit]]
"""Does a named piece of work, or returns what it gave in an earlier job."""


def at_once(name: str, work: Callable[[], list[Fit]]) -> list[Fit]:
    return work()


class Fold(NamedTuple):
    problem: Problem
    held: Labelled


def fold_of(problem: Problem, training: np.ndarray, held: np.ndarray) -> Fold:
    """Both give each row's weight in that part, as a count."""
    rows = np.flatnonzero(held)
    return Fold(problem.reweighed(training), Labelled(problem.rows.X[rows], problem.rows.targets[rows], held[rows]))


@dataclass(frozen=True)
class Candidate:
    penalties: Penalties
    reweighted: bool
    fits: Sequence[Fit]
    """On all training rows, then on each fold's."""
    loss: float
    """On the held-out ones, which have these `scores`."""
    scores: np.ndarray

    @property
    def fit(self) -> Fit:
        return self.fits[0]


def _intercept_alone(problem: Problem) -> Fit:
    return solve(problem, problem.empty(), np.full((len(problem.groups), 1), SHUT), Limits(1e-9, 100))[0]


def usual_penalties(problem: Problem, options: SolverOptions) -> Penalties:
    """Those given, and otherwise a multiple of the gradient's noise."""
    noise = Spread.of(problem, _intercept_alone(problem)).noise
    linear = USUAL_LINEAR * noise if options.lambda_linear is None else options.lambda_linear
    factors = USUAL_FACTORS * noise if options.lambda_factors is None else options.lambda_factors
    return Penalties(linear, factors if options.max_rank else None)


def fit_at(problem: Problem, penalties: Penalties, options: SolverOptions) -> Fit:
    """Before any reweighting. It comes down from larger penalties, under which the clearest factors are found first."""
    fit = problem.empty()
    for times in (4, 2, 1) if options.solver == "joint" and penalties.factors else (1,):
        larger = Penalties(times * penalties.linear, penalties.factors and times * penalties.factors)
        fit = grow(problem, fit, larger, options)
    return fit


class Search:
    """A penalty that `options` gives stays fixed. A fold may be the whole problem, with rows from elsewhere."""

    def __init__(self, problem: Problem, folds: Sequence[Fold], options: SolverOptions, step: Step = at_once) -> None:
        self.problem, self.folds, self.options, self.step = problem, folds, options, step
        self.problems = [problem, *(fold.problem for fold in folds if fold.problem is not problem)]
        self.targets = np.concatenate([fold.held.targets for fold in folds])
        weights = np.concatenate([fold.held.weights for fold in folds])
        self.weights = weights / (weights.sum() or 1)
        self.path: list[dict[str, Any]] = []

    def run(self, through: Sequence[float] = ()) -> Candidate:
        """through: where both penalties are given, those of the factors on the way to theirs."""
        options, given = self.options, self.options.lambda_linear
        afresh = [None] * len(self.problems)
        if given is not None and (options.lambda_factors is not None or not options.max_rank):
            penalties = usual_penalties(self.problem, options)
            first = self._come_down(penalties, through if options.max_rank else ())
            return self._point("fit", penalties, [first, *afresh[1:]])[-1]
        tried = self._walk("linear", [Penalties(x) for x in self._linear_penalties()], afresh)
        linear, plain = _lowest(tried), _lowest([each for each in tried if not each.reweighted])
        if not options.max_rank or self._separates(linear.loss):
            return linear
        if options.lambda_factors is not None:
            path = [Penalties(plain.penalties.linear * RATIO**i, options.lambda_factors) for i in range(POINTS)]
            return _lowest(self._walk("factors", path, afresh))
        scanned, start = best_start(self.problem, self.step("scan", partial(self._scanned, plain.fit))[0], 0)
        if start is None:
            return linear
        factors = (1.3 * start.survival * RATIO ** np.arange(POINTS)).tolist()
        if self.problem.loss is not LOSSES["squared"]:
            least = LEAST_SHARE * (usual_penalties(self.problem, options).factors or 0)
            factors = [x for x in factors if x >= least] or [least]
        # What the factors explain is no longer noise, so the linear penalty falls with the held-out loss.
        left = (min(row["valid_loss"] for row in self.path) / (linear.loss + 1e-300) for _ in factors)
        fades = (share**0.5 if given is None else 1 for share in left)
        following = (Penalties(fade * plain.penalties.linear, x) for fade, x in zip(fades, factors, strict=True))
        best = _lowest(tried := self._walk("factors", following, [scanned, *plain.fits[1:]]))
        if not best.fit.rank or not self._better(best, linear, MARGIN):
            return linear
        near = [each for each in tried if each.fit.rank and not self._better(best, each, 1)]
        return min(near, key=lambda each: (np.count_nonzero(each.fit.weights[:, 1:]), each.loss))

    def _come_down(self, penalties: Penalties, through: Sequence[float]) -> Fit | None:
        def work() -> list[Fit]:
            own = Penalties(penalties.linear, max(through[-1], penalties.factors or 0))
            return [self._grow(self.problem, self._come_down(penalties, through[:-1]), own)]

        return self.step(f"through{len(through)}", work)[0] if through else None

    def _grow(self, problem: Problem, fit: Fit | None, penalties: Penalties) -> Fit:
        return grow(problem, fit, penalties, self.options) if fit else fit_at(problem, penalties, self.options)

    def _scanned(self, fit: Fit) -> list[Fit]:
        return [best_start(self.problem, fit, 0)[0]]

    def _linear_penalties(self) -> list[float]:
        if self.options.lambda_linear is not None:
            return [self.options.lambda_linear]
        problem, empty = self.problem, _intercept_alone(self.problem)
        gradient = problem.evaluate(empty.intercept, empty.weights, empty.signs)[2]
        return ((problem.groups.norms(gradient)[:, 0] / problem.sizes).max() * RATIO ** np.arange(POINTS)).tolist()

    def _walk(self, name: str, path: Iterable[Penalties], fits: Sequence[Fit | None]) -> list[Candidate]:
        """Ends once the held-out loss has stood still or risen for a while, or next to none is left."""
        tried: list[Candidate] = []
        least, waited = np.inf, 0
        for i, penalties in enumerate(path):
            tried += (candidates := self._point(f"{name}{i}", penalties, fits))
            fits, losses = candidates[0].fits, np.array([each.loss for each in candidates])
            waited = 0 if (losses < least * (1 - 5e-4)).any() else waited + 1 + int((losses > 1.02 * least).all())
            least = np.minimum(least, losses)
            overfits = candidates[0].fit.rank and losses.min() > 1.03 * min(row["valid_loss"] for row in self.path)
            if waited >= PATIENCE or overfits or self._separates(losses.min()):
                break
        return tried

    def _separates(self, loss: float) -> bool:
        """Classes that a model tells apart without fault would only drive its weights up."""
        return loss < (1e-6 if self.problem.loss is LOSSES["squared"] else 0.05) * self.path[0]["valid_loss"]

    def _point(self, name: str, penalties: Penalties, fits: Sequence[Fit | None]) -> list[Candidate]:
        def work(problem: Problem, fit: Fit | None) -> list[Fit]:
            fit = self._grow(problem, fit, penalties)
            return [fit, reweight(problem, fit, penalties, self.options)] if reweightings(self.options) else [fit]

        starts = enumerate(zip(self.problems, fits, strict=True))
        forms = list(zip(*(self.step(f"{name}.{i}", partial(work, *each)) for i, each in starts), strict=True))
        return [self._judge(penalties, bool(i), each) for i, each in enumerate(forms)]

    def _judge(self, penalties: Penalties, reweighted: bool, fits: Sequence[Fit]) -> Candidate:
        own = zip(self.folds, fits[-len(self.folds) :], strict=True)
        scores = np.concatenate([self.problem.form(fit).scores(fold.held.X) for fold, fit in own])
        loss, fit = float(self._losses(scores) @ self.weights), fits[0]
        row = {"lambda_linear": penalties.linear, "lambda_factors": penalties.factors, "reweighted": reweighted}
        row |= {"rank": fit.rank, "groups": int(self.problem.groups.norms(fit.weights).any(axis=1).sum())}
        self.path.append(row | {"converged": fit.converged, "valid_loss": loss})
        return Candidate(penalties, reweighted, fits, loss, scores)

    def _losses(self, scores: np.ndarray) -> np.ndarray:
        return self.problem.loss.terms(scores, self.targets)[0]

    def _better(self, one: Candidate, other: Candidate, errors: float) -> bool:
        """By more than so many standard errors."""
        gains = self._losses(other.scores) - self._losses(one.scores)
        gain = gains @ self.weights
        return bool(gain > errors * np.linalg.norm((gains - gain) * self.weights))


def _lowest(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda each: each.loss)
