"""Which pairs of groups can be trusted: refit on random halves of the rows, and test each fit on the other half.

Twice the median of a pair's corrected p-values is again one (Meinshausen, Meier and Buhlmann 2009).
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import entropy

from data_pipeline.dataset.records import Rows
from data_pipeline.progress import progress_bar
from data_pipeline.randomness import permutation
from fhim.dataset.fitting import above_noise
from fhim.dataset.stored_model import Model
from fhim.dataset.terms import GroupTerms, Pair, between, by_classes, chosen_by_name, pair_strengths
from fhim.model.fit import logistic
from fhim.solvers.greedy import reweight
from fhim.solvers.search import fit_at
from t2g.explain.column_views import levels_of
from t2g.explain.entities import EvidenceGroups
from t2g.explain.significance import (
    MAX_TESTED,
    PURE_MARGIN,
    Claim,
    Examination,
    Outputs,
    Verdict,
    affordable_functions,
    most_informative,
)

TESTING_ROWS = 4000
MAX_BASIS_FUNCTIONS = 300
MIN_BASIS_SHARE = 0.15
ROWS_PER_TEST = 20


def resample(
    model: Model, rows: Rows, groups: EvidenceGroups | None, pairs: list[Pair], times: int, seed: int, threads: int
) -> tuple[list[dict[str, Any]], dict[Pair, Verdict]]:
    """What the fit on each half has chosen, and the verdicts on those of `pairs` that were tested.

    groups: of the rows, as `--group-by` gives them.
    """
    fits = []
    verdicts_by_half = []
    fit_and_test = partial(_fit_and_test, model, rows, groups, set(pairs), seed)
    with ThreadPoolExecutor(threads) as pool, progress_bar("resample", times) as bar:
        for chosen, half_verdicts in pool.map(fit_and_test, range(times)):
            fits.append(chosen)
            verdicts_by_half.append(half_verdicts)
            bar.update()
    verdicts = {}
    for pair in pairs:
        tested = [half[pair] for half in verdicts_by_half if pair in half]
        if tested:
            p_values = sorted([verdict.p_value for verdict in tested] + [1.0] * (times - len(tested)))
            entity = next((verdict.entity for verdict in tested if verdict.entity), None)
            typical = sorted(tested, key=lambda verdict: verdict.p_value)[len(tested) // 2]
            verdicts[pair] = typical._replace(p_value=min(1.0, 2 * p_values[times // 2]), entity=entity)
    return fits, verdicts


def _halves(count: int, groups: EvidenceGroups | None, seed: int, draw: int) -> list[np.ndarray]:
    """Split the rows into two random halves, each in random order. A group's rows stay in one half."""
    order = permutation(count, seed, "halves", draw)
    if groups is None:
        return np.array_split(order, 2)
    levels = levels_of(groups.keys)[order]
    is_first = permutation(int(levels.max()) + 1, seed, "groups", draw)[levels] % 2 == 0
    return [order[is_first], order[~is_first]]


def _fit_and_test(
    model: Model, rows: Rows, groups: EvidenceGroups | None, wanted: set[Pair], seed: int, turn: int
) -> tuple[dict[str, Any], dict[Pair, Verdict]]:
    """What a fit on one half chooses, and the corrected verdicts on the wanted pairs from the other half.

    Turns 2n and 2n + 1 use the same halves, each the other way round.
    """
    halves = _halves(len(rows.row), groups, seed, turn // 2)
    if not all(map(len, halves)):
        return {"groups": [], "pairs": []}, {}
    problem = model.problem(rows.take(halves[turn % 2]))
    penalties = above_noise(problem, model.penalties)
    fit = fit_at(problem, penalties, model.options)
    fit = reweight(problem, fit, penalties, model.options)

    other_half = halves[1 - turn % 2]
    places = other_half[most_informative(model.columns.schema, rows.take(other_half), TESTING_ROWS)]
    held_out = rows.take(places)._replace(row=places)
    most_tests = min(MAX_TESTED, len(places) // ROWS_PER_TEST)
    candidates = list(pair_strengths(problem, fit, 2 * MAX_TESTED))[:most_tests]
    tested = [pair for pair in candidates if pair in wanted]
    refitted = replace(model, fit=fit)

    def test(own_model: Model, own_rows: Rows, own: list[Pair]) -> dict[Pair, Verdict]:
        own_groups = groups.take(own_rows.row)._replace(are_unseen=True) if groups else None
        return _test(own_model, own_rows, own_groups, candidates, own)

    if fit.has_many_classes:
        verdicts: dict[Pair, Verdict] = {}
        for classes, own in by_classes(problem, fit, tested).items():
            verdicts |= test(*between(refitted, held_out, classes), own)
    else:
        verdicts = test(refitted, held_out, tested)
    corrected = {
        pair: verdict._replace(p_value=min(1.0, max(len(candidates) * verdict.p_value, verdict.doubt)), doubt=0.0)
        for pair, verdict in verdicts.items()
    }
    return chosen_by_name(refitted), corrected


def _test(
    model: Model, rows: Rows, groups: EvidenceGroups | None, candidates: list[Pair], tested: list[Pair]
) -> dict[Pair, Verdict]:
    """Whether each tested pair's term adds to the other candidates' terms and to curves of single columns."""
    schema = model.columns.schema
    problem = model.problem(rows)
    has_classes = bool(schema.target.classes)
    labels = rows.target if has_classes else problem.rows.targets
    if not tested:
        return {}
    basis_size = min(MAX_BASIS_FUNCTIONS, affordable_functions(labels, has_classes))
    if not basis_size:
        return {}
    form = model.form()
    scores = form.scores(problem.rows.X)
    if has_classes:
        # Only rows that are in doubt carry evidence, and a large basis would fit those few by itself.
        doubt = logistic(scores, problem.rows.targets)[0].mean() / entropy([labels.mean(), 1 - labels.mean()])
        basis_size = int(basis_size * np.clip(2 * doubt, MIN_BASIS_SHARE, 1))

    members = list(model.named.values())
    columns = sorted({column for pair in candidates for group in pair for column in members[group]})
    linear_effects = {
        column: problem.rows.X @ (form.linear * (model.columns.sources == column))
        for column in columns[: basis_size // 2]
    }
    terms = GroupTerms(problem, model.fit, np.arange(len(labels)))
    joint = [
        (tuple(dict.fromkeys(members[pair[0]] + members[pair[1]])), model.calibration[0] * terms.between(pair))
        for pair in candidates
    ]

    def claim(pair: Pair) -> Claim:
        index = candidates.index(pair)
        pair_columns, term = joint[index]
        apart = [scores - term]
        for group in pair:
            apart += [terms.main(group), terms.within(group)]
        return Claim(pair_columns, [(term, PURE_MARGIN)], apart)

    outputs = Outputs(scores, linear_effects, joint)
    examination = Examination(schema, rows._replace(target=labels), groups, outputs, basis_size)
    return dict(zip(tested, examination.verdicts(list(map(claim, tested))), strict=True))
