"""Cross-validation of factors whose groups were chosen on all training rows.

With few rows, a fold may miss the groups that all rows find, and be confidently wrong about others. Its held-out loss
then says nothing of the model in question. So the folds refit that model's own groups. As the held-out rows helped to
choose those, the gain has to exceed what the best of all possible choices would show by chance.
"""

from dataclasses import replace

import numpy as np
from scipy.special import gammaln

from fhim.model.fit import Fit
from fhim.model.penalty import EXCLUDED
from fhim.model.problem import Problem
from fhim.options import SolverOptions
from fhim.solvers.greedy import Penalties, reweight
from fhim.solvers.proximal import solve


def log_choices(problem: Problem, fit: Fit) -> float:
    """The logarithm of the number of ways to choose as many groups for each factor, and its sign."""
    groups = len(problem.groups)
    used = np.count_nonzero(problem.groups.norms(fit.factors), axis=0)
    ways = gammaln(groups + 1) - gammaln(used + 1) - gammaln(groups - used + 1)
    return float(ways.sum() + fit.rank * np.log(2))


def chance_errors(log_count: float) -> float:
    """The standard errors that the best of so many worthless models gains, at most."""
    return (2 * max(log_count, 0)) ** 0.5


def refit_on_support(fold: Problem, fit: Fit, penalties: Penalties, options: SolverOptions, reweighted: bool) -> Fit:
    """The fold's fit, with each factor held to the groups that it has in `fit`. The linear part is the fold's own."""
    start = replace(fit, weights=np.hstack([np.zeros((len(fit.weights), fit.outputs)), fit.factors]))
    thresholds = penalties.thresholds(fold, fit.rank)
    thresholds[:, fit.outputs :][fold.groups.norms(fit.factors) == 0] = EXCLUDED
    found = solve(fold, start, thresholds, penalties.limits(options))[0].pruned()
    return reweight(fold, found, penalties, options) if reweighted else found
