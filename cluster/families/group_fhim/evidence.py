"""Which pairs of groups can be trusted: refit on random halves of the rows, and test each fit on the other half.

Twice the median of a pair's corrected p-values is again one (Meinshausen, Meier and Buhlmann 2009).
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.stats import entropy

from data_pipeline.core.progress import progress_bar
from data_pipeline.core.randomness import permutation
from data_pipeline.dataset.folder import Rows
from fhim.dataset.contrasts import between, by_classes
from fhim.dataset.fitting import above_noise
from fhim.dataset.model import Model
from fhim.dataset.terms import Pair, Terms, chosen_pairs, pair_strengths
from fhim.model.losses import logistic
from fhim.solvers.greedy import reweight
from fhim.solvers.search import fit_at
from t2g.interactions.basis import additive_basis
from t2g.interactions.evidence import MOST_TESTED, Claim, affordable_functions, most_informative, slope_tests

TESTING_ROWS = 4000
MOST_BASIS_FUNCTIONS = 300
LEAST_BASIS_SHARE = 0.15
ROWS_PER_TEST = 20


def resample(
    model: Model, rows: Rows, pairs: list[Pair], times: int, seed: int, threads: int
) -> tuple[dict[Pair, float], dict[Pair, float]]:
    """The share of the halves in which each pair was chosen, and the p-values of those of `pairs` that were tested."""
    times_chosen = Counter[Pair]()
    p_values_by_half = []
    fit_and_test = partial(_fit_and_test, model, rows, set(pairs), seed)
    with ThreadPoolExecutor(threads) as pool, progress_bar("resample", times) as bar:
        for chosen, half_p_values in pool.map(fit_and_test, range(times)):
            times_chosen.update(chosen)
            p_values_by_half.append(half_p_values)
            bar.update()
    p_values = {}
    for pair in pairs:
        if any(pair in half for half in p_values_by_half):
            median = sorted(half.get(pair, 1.0) for half in p_values_by_half)[times // 2]
            p_values[pair] = min(1.0, 2 * median)
    shares = {pair: count / times for pair, count in times_chosen.items()}
    return shares, p_values


def _fit_and_test(
    model: Model, rows: Rows, wanted: set[Pair], seed: int, turn: int
) -> tuple[list[Pair], dict[Pair, float]]:
    """The pairs that a fit on one half chooses, and the corrected p-values of the wanted ones on the other half.

    Turns 2n and 2n + 1 use the same halves, each the other way round.
    """
    halves = np.array_split(permutation(len(rows.row), seed, "halves", turn // 2), 2)
    problem = model.problem(rows.take(halves[turn % 2]))
    penalties = above_noise(problem, model.penalties)
    fit = fit_at(problem, penalties, model.options)
    fit = reweight(problem, fit, penalties, model.options)

    held_out = most_informative(model.columns.schema, rows.take(halves[1 - turn % 2]), TESTING_ROWS)
    most_tests = min(MOST_TESTED, len(held_out.row) // ROWS_PER_TEST)
    candidates = list(pair_strengths(problem, fit, 2 * MOST_TESTED))[:most_tests]
    tested = [pair for pair in candidates if pair in wanted]
    refitted = replace(model, fit=fit)
    if fit.has_many_classes:
        p_values = {}
        for classes, own in by_classes(problem, fit, tested).items():
            p_values |= _test(*between(refitted, held_out, classes), candidates, own)
    else:
        p_values = _test(refitted, held_out, candidates, tested)
    corrected = {pair: min(1.0, len(candidates) * value) for pair, value in p_values.items()}
    return chosen_pairs(problem, fit), corrected


def _test(model: Model, rows: Rows, candidates: list[Pair], tested: list[Pair]) -> dict[Pair, float]:
    """Whether each tested pair's term adds to the other candidates' terms and to curves of single columns."""
    schema = model.columns.schema
    problem = model.problem(rows)
    has_classes = bool(schema.target.classes)
    labels = rows.target if has_classes else problem.rows.targets
    if not tested:
        return {}
    basis_size = min(MOST_BASIS_FUNCTIONS, affordable_functions(labels, has_classes))
    if not basis_size:
        return {}
    form = model.form()
    scores = form.scores(problem.rows.X)
    if has_classes:
        # Only rows that are in doubt carry evidence, and a large basis would fit those few by itself.
        doubt = logistic(scores, problem.rows.targets)[0].mean() / entropy([labels.mean(), 1 - labels.mean()])
        basis_size = int(basis_size * np.clip(2 * doubt, LEAST_BASIS_SHARE, 1))

    members = list(model.named.values())
    columns = sorted({column for pair in candidates for group in pair for column in members[group]})
    linear_effects = {
        column: problem.rows.X @ (form.linear * (model.columns.sources == column))
        for column in columns[: basis_size // 2]
    }
    basis, covered = additive_basis(schema, rows, linear_effects, basis_size)
    terms = Terms(problem, model.fit, np.arange(len(labels)))
    joint = model.calibration[0] * np.column_stack([terms.between(pair) for pair in candidates])

    def claim(pair: Pair) -> Claim:
        index = candidates.index(pair)
        term = joint[:, index]
        apart = [scores - term]
        for group in pair:
            apart += [terms.main(group), terms.within(group)]
        pair_columns = members[pair[0]] + members[pair[1]]
        return Claim(index, term, apart, covered[:, pair_columns].all(axis=1))

    p_values = slope_tests(basis, labels, has_classes, scores, joint, map(claim, tested))
    return dict(zip(tested, p_values, strict=True))
