"""Choose the penalties on held-out rows, along two warm-started paths: the linear part's, then the factors'."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from fhim.model.coding import EXCLUDED, Groups
from fhim.model.fit import LOSSES, Fit
from fhim.model.problem import Labelled, Problem
from fhim.options import SolverOptions
from fhim.solvers.greedy import NoiseLevel, Penalties, grow, refit_on_support, reweight
from fhim.solvers.proximal import Limits, solve
from fhim.solvers.starts import Residuals, Start

POINTS = 16
"""The most penalties on one path."""
RATIO = 0.62
"""Each penalty on a path is this share of the one before."""
PATIENCE = 3
"""A path ends after this many penalties bring no gain."""
MARGIN = 2.0
"""Factors are kept only if they lower the held-out loss by this many standard errors."""
USUAL_LINEAR = 0.8
USUAL_FACTORS = 0.5
"""The default penalties, as multiples of the gradient's noise."""
MIN_SHARE = 0.35
"""Below this share of their usual penalty, factors fit the noise of two classes' labels."""

Step = Callable[[str, Callable[[], list[Fit]]], list[Fit]]
"""Does a named unit of work, or returns its result from a checkpoint."""


def at_once(name: str, work: Callable[[], list[Fit]]) -> list[Fit]:
    """The `Step` that keeps no checkpoints."""
    return work()


class Fold(NamedTuple):
    """Rows to fit, and held-out rows to score the fit on."""

    problem: Problem
    held: Labelled


def fold_of(problem: Problem, counts: np.ndarray, training: np.ndarray, held: np.ndarray) -> Fold:
    """Make a fold without copying its training rows. counts: all rows' weights. training, held: positions or masks."""
    weights = np.bincount(np.arange(len(counts))[training], counts[training], len(counts))
    X, targets, _ = problem.rows
    own = replace(problem, rows=Labelled(X, targets, weights / weights.sum()), count=float(weights.sum()))
    return Fold(own, Labelled(X[held], targets[held], counts[held]))


@dataclass(frozen=True)
class Candidate:
    """One point of a path, with its held-out loss."""

    penalties: Penalties
    reweighted: bool
    fits: Sequence[Fit]
    """A fit for each of the search's `problems`."""
    plain: Fit
    """The first of `fits`, before any reweighting."""
    loss: float
    scores: np.ndarray
    """The scores of the held-out rows."""
    point: dict[str, Any]
    """Its row of the search's `path`."""

    @property
    def fit(self) -> Fit:
        return self.fits[0]


def outline(groups: Groups, penalties: Penalties, fit: Fit) -> dict[str, Any]:
    """What run.json and metrics.csv tell of a fit."""
    return {
        "lambda_linear": penalties.linear,
        "lambda_factors": penalties.factors,
        "rank": fit.rank,
        "groups": int(groups.norms(fit.weights).any(axis=1).sum()),
        "converged": fit.converged,
    }


def _intercept_alone(problem: Problem) -> Fit:
    thresholds = np.full((len(problem.groups), problem.loss.outputs), EXCLUDED)
    return solve(problem, problem.empty(), thresholds, Limits(1e-9, 100))[0]


def usual_penalties(problem: Problem, options: SolverOptions) -> Penalties:
    """The penalties that are given, and for the others a multiple of the gradient's noise."""
    noise = float(NoiseLevel.of(problem, _intercept_alone(problem)).covariance.diagonal().mean() ** 0.5)
    return Penalties(USUAL_LINEAR, USUAL_FACTORS if options.max_rank else None).times(noise).unless_given(options)


def fit_at(problem: Problem, penalties: Penalties, options: SolverOptions, start: Fit | None = None) -> Fit:
    """The fit before any reweighting. A cold start begins at larger penalties, which find the clearest factors."""
    multiples = (4, 2, 1) if options.solver == "joint" and penalties.factors and not start else (1,)
    fit = start or problem.empty()
    for multiple in multiples:
        fit = grow(problem, fit, penalties.times(multiple), options)
    return fit


class Search:
    """The search for the penalties that `options` leaves open.

    A fold may be the whole problem, with held-out rows from elsewhere. With several folds, all training rows follow the
    path beside them. A single split follows it alone, and only the chosen point is then refitted on all rows.
    """

    def __init__(self, problem: Problem, folds: Sequence[Fold], options: SolverOptions, step: Step = at_once) -> None:
        self.problem = problem
        self.folds = folds
        self.options = options
        self.step = step
        self.problems = [fold.problem for fold in folds]
        if len(folds) > 1:
            self.problems.insert(0, problem)
        self.targets = np.concatenate([fold.held.targets for fold in folds])
        weights = np.concatenate([fold.held.weights for fold in folds])
        self.weights = weights / (weights.sum() or 1)
        self.path: list[dict[str, Any]] = []
        """A row for each candidate, in the order in which they were tried."""

    def run(self, through: Sequence[float] = ()) -> Candidate:
        """Run the search. through: where both penalties are given, larger ones on the factors to warm-start from."""
        best = self._choose(through)
        if self.problems[0] is self.problem:
            return best

        def on_all_rows() -> list[Fit]:
            fit = grow(self.problem, replace(best.plain, scanned=-1), best.penalties, self.options)
            return [reweight(self.problem, fit, best.penalties, self.options) if best.reweighted else fit]

        return replace(best, fits=self.step("all", on_all_rows))

    def _choose(self, through: Sequence[float]) -> Candidate:
        options = self.options
        cold_starts = [None] * len(self.problems)
        if options.fixes_penalties:
            penalties = usual_penalties(self.problem, options)
            start = self._warm_start(penalties, through if options.max_rank else ())
            return self._candidates("fit", penalties, [start, *cold_starts[1:]])[-1]

        tried = self._walk("linear", self._linear_path(), cold_starts)
        best_linear = _lowest(tried)
        if not options.max_rank or self._separates(best_linear.loss):
            return best_linear

        unweighted = _lowest([each for each in tried if not each.reweighted])
        if options.lambda_factors is not None:
            path = [Penalties(unweighted.penalties.linear * RATIO**i, options.lambda_factors) for i in range(POINTS)]
            return _lowest(self._walk("factors", path, cold_starts))
        return self._add_factors(unweighted, best_linear)

    def _add_factors(self, unweighted: Candidate, best_linear: Candidate) -> Candidate:
        """Walk the factors' path, and take the sparsest model that is about as good as the best."""
        residuals = Residuals(self.problems[0], unweighted.fit)
        (scanned,) = self.step("scan", lambda: [residuals.scanned()])
        start = residuals.among(scanned.promising, self.options)
        if start is None:
            return best_linear
        path = self._factor_path(start, unweighted.penalties.linear, best_linear.loss)
        tried = self._walk("factors", path, [scanned, *unweighted.fits[1:]])
        best = _lowest(tried)
        if not best.fit.rank or not self._better(best, best_linear, MARGIN):
            return self._on_fixed_groups(tried, best_linear) if len(self.folds) > 1 else best_linear
        near = [each for each in tried if each.fit.rank and not self._better(best, each, 1)]
        return min(near, key=lambda each: (np.count_nonzero(each.fit.factors), each.loss))

    def _on_fixed_groups(self, tried: list[Candidate], best_linear: Candidate) -> Candidate:
        """Judge the path's factors again, with the folds held to their groups.

        With few rows, a fold may miss the groups that all rows find, and be confidently wrong about others. Its held-
        out loss then says nothing of the model in question. So the folds refit that model's own groups. As the held-out
        rows helped to choose those, the gain has to exceed what the best of all possible choices would show by chance.
        """

        def refits(candidate: Candidate) -> list[Fit]:
            settings = (candidate.fit, candidate.penalties, self.options, candidate.reweighted)
            return [refit_on_support(fold.problem, *settings) for fold in self.folds]

        best = best_linear
        choices = [_log_choices(self.problem, each.fit) for each in tried]
        for i in np.argsort(choices, kind="stable"):
            if not tried[i].fit.rank:
                continue
            scores, loss = self._held_out(self.step(f"fixed{i}", partial(refits, tried[i])))
            tried[i].point["fixed_groups_loss"] = loss
            candidate = replace(tried[i], scores=scores, loss=loss)
            # The best of n worthless models gains at most sqrt(2 log n) standard errors.
            errors = (2 * max(choices[i] - _log_choices(self.problem, best.fit), 0)) ** 0.5
            if self._better(candidate, best, max(errors, MARGIN) if best is best_linear else errors):
                best = candidate
        return best

    def _linear_path(self) -> list[Penalties]:
        """The path down from the least penalty that keeps every group out, unless one is given."""
        if self.options.lambda_linear is not None:
            return [Penalties(self.options.lambda_linear)]
        _, _, gradient = self.problem.evaluate(_intercept_alone(self.problem))
        largest = float((self.problem.groups.norms(gradient).max(axis=1) / self.problem.sizes).max())
        return [Penalties(largest * RATIO**i) for i in range(POINTS)]

    def _factor_path(self, start: Start, linear: float, linear_loss: float) -> Iterator[Penalties]:
        """Yield the penalties of the factors' path lazily, since each depends on the held-out losses before it."""
        penalties = (1.3 * start.survival * RATIO ** np.arange(POINTS)).tolist()
        if self.problem.loss is not LOSSES["squared"]:
            least = MIN_SHARE * (usual_penalties(self.problem, self.options).factors or 0)
            penalties = [penalty for penalty in penalties if penalty >= least] or [least]
        for penalty in penalties:
            # What the factors explain is no longer noise, so the linear penalty falls with the held-out loss.
            unexplained = self._lowest_loss() / (linear_loss + 1e-300)
            decay = unexplained**0.5 if self.options.lambda_linear is None else 1
            yield Penalties(decay * linear, penalty)

    def _warm_start(self, penalties: Penalties, through: Sequence[float]) -> Fit | None:
        """The fit at the last of `through`, each started from the one before it."""
        if not through:
            return None

        def work() -> list[Fit]:
            start = self._warm_start(penalties, through[:-1])
            larger = Penalties(penalties.linear, max(through[-1], penalties.factors or 0))
            return [fit_at(self.problems[0], larger, self.options, start)]

        return self.step(f"through{len(through)}", work)[0]

    def _walk(self, name: str, path: Iterable[Penalties], starts: Sequence[Fit | None]) -> list[Candidate]:
        """Follow a path until the held-out loss has stood still or risen for a while, or next to none is left."""
        tried: list[Candidate] = []
        lowest = np.inf
        waited = 0
        for i, penalties in enumerate(path):
            candidates = self._candidates(f"{name}{i}", penalties, starts)
            tried += candidates
            starts = candidates[0].fits
            losses = np.array([each.loss for each in candidates])
            if (losses < lowest * (1 - 5e-4)).any():
                waited = 0
            elif (losses > 1.02 * lowest).all():
                waited += 2
            else:
                waited += 1
            lowest = np.minimum(lowest, losses)
            overfits = candidates[0].fit.rank and losses.min() > 1.03 * self._lowest_loss()
            if waited >= PATIENCE or overfits or self._separates(losses.min()):
                break
        return tried

    def _lowest_loss(self) -> float:
        return min(row["valid_loss"] for row in self.path)

    def _separates(self, loss: float) -> bool:
        """Whether a model tells the classes apart without fault. Going on would only drive its weights up."""
        share = 1e-6 if self.problem.loss is LOSSES["squared"] else 0.05
        return loss < share * self.path[0]["valid_loss"]

    def _candidates(self, name: str, penalties: Penalties, starts: Sequence[Fit | None]) -> list[Candidate]:
        """Fit every problem at these penalties. Returns the plain candidate, then the reweighted one if any."""

        def work(problem: Problem, start: Fit | None) -> list[Fit]:
            fit = fit_at(problem, penalties, self.options, start)
            if not self.options.reweightings:
                return [fit]
            return [fit, reweight(problem, fit, penalties, self.options)]

        by_problem = [
            self.step(f"{name}.{i}", partial(work, problem, start))
            for i, (problem, start) in enumerate(zip(self.problems, starts, strict=True))
        ]
        tried = []
        for kind, fits in enumerate(zip(*by_problem, strict=True)):
            scores, loss = self._held_out(fits[-len(self.folds) :])
            point = outline(self.problem.groups, penalties, fits[0])
            point |= {"reweighted": kind > 0, "valid_loss": loss, "fixed_groups_loss": None}
            self.path.append(point)
            tried.append(Candidate(penalties, kind > 0, fits, by_problem[0][0], loss, scores, point))
        return tried

    def _held_out(self, fits: Sequence[Fit]) -> tuple[np.ndarray, float]:
        """The held-out rows' scores and their mean loss, from a fit for each fold."""
        by_fold = zip(self.folds, fits, strict=True)
        scores = np.concatenate([self.problem.form(fit).scores(fold.held.X) for fold, fit in by_fold])
        return scores, float(self._losses(scores) @ self.weights)

    def _losses(self, scores: np.ndarray) -> np.ndarray:
        return self.problem.loss.terms(scores, self.targets)[0]

    def _better(self, one: Candidate, other: Candidate, errors: float) -> bool:
        """Whether `one` has the lower held-out loss by more than so many standard errors."""
        gains = self._losses(other.scores) - self._losses(one.scores)
        mean_gain = gains @ self.weights
        standard_error = np.linalg.norm((gains - mean_gain) * self.weights)
        return bool(mean_gain > errors * standard_error)


def _log_choices(problem: Problem, fit: Fit) -> float:
    """The logarithm of the number of ways to choose as many groups for each factor, and its sign."""
    groups = len(problem.groups)
    used = np.count_nonzero(problem.groups.norms(fit.factors), axis=0)
    ways = gammaln(groups + 1) - gammaln(used + 1) - gammaln(groups - used + 1)
    return float(ways.sum() + fit.rank * np.log(2))


def _lowest(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda each: each.loss)
