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
from fhim.dataset.fitting import above_noise
from fhim.dataset.model import Model
from fhim.dataset.terms import Pair, Terms, chosen_pairs, pair_strengths
from fhim.model.losses import logistic
from fhim.solvers.greedy import reweight
from fhim.solvers.search import fit_at
from t2g.interactions.basis import additive_basis
from t2g.interactions.evidence import MOST_TESTED, Claim, affordable_functions, most_informative, slope_tests

TESTING_ROWS, MOST_FUNCTIONS, LEAST_ROOM = 4000, 300, 0.15


def resample(
    model: Model, rows: Rows, pairs: list[Pair], times: int, seed: int, threads: int
) -> tuple[dict[Pair, float], dict[Pair, float]]:
    """The share of the halves in which any pair was chosen; and the p-values of those of `pairs` that were tested."""
    chosen, found = Counter[Pair](), []
    with ThreadPoolExecutor(threads) as pool, progress_bar("resample", times) as bar:
        for own, p_values in pool.map(partial(_one_split, model, rows, set(pairs), seed), range(times)):
            chosen.update(own)
            found.append(p_values)
            bar.update()
    tested = (pair for pair in pairs if any(pair in each for each in found))
    p_values = {pair: min(1.0, 2 * sorted(x.get(pair, 1.0) for x in found)[times // 2]) for pair in tested}
    return {pair: count / times for pair, count in chosen.items()}, p_values


def _one_split(
    model: Model, rows: Rows, wanted: set[Pair], seed: int, turn: int
) -> tuple[list[Pair], dict[Pair, float]]:
    halves = np.array_split(permutation(len(rows.row), seed, "halves", turn // 2), 2)
    problem, options = model.problem(rows.take(halves[turn % 2])), model.options
    penalties = above_noise(problem, model.penalties)
    fit = reweight(problem, fit_at(problem, penalties, options), penalties, options)
    held = most_informative(model.columns.schema, rows.take(halves[1 - turn % 2]), TESTING_ROWS)
    tested = list(pair_strengths(problem, fit, 2 * MOST_TESTED))[: min(MOST_TESTED, len(held.row) // 20)]
    p_values = _test(replace(model, fit=fit), held, tested, [pair for pair in tested if pair in wanted])
    return chosen_pairs(problem, fit), {pair: min(1.0, len(tested) * value) for pair, value in p_values.items()}


def _test(model: Model, rows: Rows, pairs: list[Pair], own: list[Pair]) -> dict[Pair, float]:
    schema, problem, sources = model.columns.schema, model.problem(rows), list(model.named.values())
    classes, X = bool(schema.target.classes), problem.rows.X
    labels = rows.target if classes else problem.rows.targets
    if not own or not (room := min(MOST_FUNCTIONS, affordable_functions(labels, classes))):
        return {}
    terms, form, groups = Terms(problem, model.fit, np.arange(len(labels))), model.form(), sorted(set().union(*pairs))
    slope, whole = model.calibration[0], form.scores(X)
    if classes:
        # Only rows that are in doubt carry evidence, and a large basis would fit those few by itself.
        doubt = logistic(whole, problem.rows.targets)[0].mean() / entropy([labels.mean(), 1 - labels.mean()])
        room = int(room * np.clip(2 * doubt, LEAST_ROOM, 1))
    columns = sorted({column for group in groups for column in sources[group]})
    effects = {i: X @ (form.linear * (model.columns.sources == i)) for i in columns[: room // 2]}
    basis, covered = additive_basis(schema, rows, effects, room)
    joint = slope * np.column_stack([terms.between(pair) for pair in pairs])

    def claim(pair: Pair) -> Claim:
        term = joint[:, pairs.index(pair)]
        apart = [whole - term, *(part(group) for group in pair for part in (terms.main, terms.within))]
        return Claim(pairs.index(pair), term, apart, covered[:, sources[pair[0]] + sources[pair[1]]].all(axis=1))

    return dict(zip(own, slope_tests(basis, labels, classes, whole, joint, map(claim, own)), strict=True))
