"""Models whose terms stand in for something else, and the parts of the test that sees through them."""

import numpy as np
import pytest
from scipy import sparse

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, Feature, Scale, Schema
from t2g.crosses import Cross, View
from t2g.explain.additive_fit import AdditiveFit
from t2g.explain.column_views import DAY, Facet, steps
from t2g.explain.entities import Entity, EvidenceGroups, between_entities, find_entities
from t2g.explain.significance import PURE_MARGIN, Claim, Examination, Outputs, most_informative
from t2g.explain.statistics import LeastSquares, slope_by_groups, slope_by_rows, sums_by
from tests.t2g.explain.formulas import TARGETS, labels_of, ranking_of, those

ROWS = 4000


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("wave", [np.sin, lambda angle: np.sin(angle) > 0.3], ids=["sine", "square"])
def test_a_cycle_in_one_column_is_not_credited_to_its_pair_with_a_neighbour(task, wave):
    random = np.random.default_rng(0)
    start, c, d = random.uniform(-2, 2, (3, ROWS))
    x = np.array([start, start + random.exponential(0.01, ROWS), c, d])
    y = labels_of(3 * wave(40 * start) + c * d, task, 0.2, random)
    assert those(ranking_of(lambda x: 3 * wave(20 * x[0] + 20 * x[1]) + x[2] * x[3], x, y, task)) == {"cd"}


def test_a_fine_effect_of_a_sum_is_not_credited_to_its_parts():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, ROWS))
    y = labels_of(0.5 * np.sin(25 * (a + b)), "regression", 1, random)

    def model(x):
        return 0.5 * np.sin(25 * (x[0] + x[1]))

    beside_the_sum = ranking_of(model, np.array([a, b, a + b]), y)
    assert those(beside_the_sum) == set() and all((pair["strength_low"] or 0) < 0.1 for pair in beside_the_sum.pairs)
    assert those(ranking_of(model, np.array([a, b]), y)) == {"ab"}


def test_the_hour_of_the_week_belongs_to_its_own_column():
    random = np.random.default_rng(0)
    hours = random.uniform(0, 24 * 700, 2000) + np.array([[0], [1]]) * random.exponential(1, 2000)
    hour, weekday = (hours % 24).astype(int), (hours // 24 % 7).astype(int)
    features = [
        Feature(f"{name}:{form}", name, form, values=24 * (form != "time"), scale=Scale(0, 100 * DAY))
        for name in ("start", "end")
        for form in ("time", "weekday", "hour")
    ]
    codes = np.stack([0 * hour, weekday, hour], axis=1).reshape(6, -1).T + FIRST_VALUE
    y = ((hour[0] > 8) & (weekday[0] < 5)) + 0.2 * random.normal(size=2000)
    rows = Rows(codes, (hours.T / 2400).astype(np.float32), y, np.arange(2000), codes[:, :0])
    term = 1.0 * ((hour[0] > 8) & (weekday[1] < 5))
    outputs = Outputs(term, {}, [((0, 1), term)])
    examination = Examination(Schema(tuple(features), TARGETS["regression"]), rows, None, outputs, 100)
    assert examination.verdicts([Claim((0, 1), [(term, PURE_MARGIN)], [])])[0].p_value > 0.05


def users(count, random, rows=ROWS):
    """Each row's user, and its age, country and device beside two numbers of the row's own."""
    user = random.integers(count, size=rows)
    attributes = [random.integers(levels, size=count)[user] for levels in (50, 8, 4)]
    return user, np.array([*attributes, *random.normal(size=(2, rows))])


def recalling(x, values):
    """A model that has learned the mean of the values in each cell of the first two columns."""

    def cells(x):
        return (8 * x[0] + x[1]).astype(int)

    means = np.bincount(cells(x), values, 400) / np.bincount(cells(x), minlength=400).clip(1)
    return lambda x: means[cells(x)] + x[3] * x[4]


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("is_named", [False, True])
def test_attributes_that_only_identify_a_user_are_withheld_and_a_real_pair_is_not(task, is_named):
    random = np.random.default_rng(0)
    user, x = users(200, random)
    own = random.normal(size=200)[user]
    groups = EvidenceGroups("user", user, are_unseen=False) if is_named else None
    ranking = ranking_of(recalling(x, own), x, labels_of(own + x[3] * x[4], task, 0.5, random), task, groups)
    assert those(ranking) == {"de"} and {"ab"} <= those(ranking, "withheld") <= {"ab", "ac", "bc"}


def test_a_real_pair_of_attributes_is_confirmed_between_users():
    random = np.random.default_rng(0)
    user, x = users(300, random)
    signal = random.normal(size=300)[user] + (x[0] / 25 - 1) * np.where(x[1] % 2, 2, -2)
    ranking = ranking_of(recalling(x, signal), x, labels_of(signal + x[3] * x[4], "regression", 0.5, random))
    assert those(ranking) == {"ab", "de"}


@pytest.mark.parametrize("interacts", [False, True])
def test_a_pair_with_a_number_that_hardly_moves_within_a_user_is_tested_between_users(interacts):
    random = np.random.default_rng(0)
    user, x = users(300, random)
    level = random.integers(8, size=300)[user]
    x[3] = level + random.uniform(0, 0.1, ROWS)
    signal = random.normal(size=300)[user] + interacts * (x[0] / 25 - 1) * (level - 3.5)
    by_age_and_level = recalling(x[[0, 3]], signal)

    def model(x):
        return by_age_and_level([x[0], x[3], 0, 0, 0])

    ranking = ranking_of(model, x, labels_of(signal, "regression", 0.5, random))
    assert those(ranking) == ({"ad"} if interacts else set())
    assert ("ad" in those(ranking, "withheld")) != interacts


def test_an_attribute_is_not_confirmed_in_place_of_the_one_that_the_model_uses():
    random = np.random.default_rng(0)
    user, x = users(300, random)
    x[4] = x[1] // 4
    x[3] = random.integers(40, size=300)[user]

    def function(x):
        return (x[0] / 25 - 1) * np.where(x[1] // 4, 2, -2)

    y = labels_of(function(x) + random.normal(size=300)[user], "regression", 0.5, random)
    assert those(ranking_of(function, x, y)) == {"ab"}


def test_a_sample_that_prefers_a_rare_class_has_it_evenly_throughout():
    labels = (np.random.default_rng(0).random(20_000) < 0.1).astype(float)
    rows = Rows(labels, labels, labels, np.arange(len(labels)), labels)
    chosen = labels[most_informative(Schema((), TARGETS["binary"]), rows, 8000)]
    assert chosen.sum() == labels.sum() and chosen.reshape(4, -1).mean(axis=1) == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize(("counts", "kept"), [((50_000, 2000), 12_000), ((50_000, 100), 8000), ((9000, 6000), 15_000)])
def test_a_class_that_far_outnumbers_the_other_is_thinned(counts, kept):
    labels = np.repeat([0.0, 1.0], counts)
    rows = Rows(labels, labels, labels, np.arange(len(labels)), labels)
    chosen = labels[most_informative(Schema((), TARGETS["binary"]), rows, 20_000)]
    assert (len(chosen), chosen.sum()) == (kept, counts[1])


def test_an_entity_does_not_fix_a_term_that_is_merely_small_in_its_commonest_rows():
    random = np.random.default_rng(0)
    is_rare = random.random(ROWS) < 0.2
    identity = np.where(is_rare, np.arange(ROWS), 0)
    entity = Entity(frozenset(), Facet("level", identity))
    assert not entity.fixes(random.normal(size=ROWS) * np.where(is_rare, 1, 0.1))
    assert Entity(frozenset(), Facet("level", identity % 50)).fixes(random.normal(size=50)[identity % 50])


def test_copies_of_a_row_are_not_further_evidence():
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 400))
    noise = random.normal(size=400)
    copies = random.integers(400, size=ROWS)

    def model(rows):
        nearest = np.abs(rows[0, :, None] - x[0]).argmin(axis=1)
        return noise[nearest] * (np.abs(rows[1] - x[1, nearest]) < 1e-4) + rows[0] * rows[2]

    assert those(ranking_of(model, x[:, copies], (noise + x[0] * x[2])[copies])) == {"ac"}


@pytest.mark.parametrize(("with_triple", "expected"), [(0, False), (1, True)])
def test_a_triple_must_do_more_than_its_pairs(with_triple, expected):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, ROWS)) + random.normal(size=ROWS)
    cross = Cross(tuple(View(name, i, 20, 1.0, 9.0) for i, name in enumerate("abc")), np.arange(1))
    y = labels_of(x[0] ** 2 * x[1] + x[1] * x[2] ** 2 + with_triple * x.prod(axis=0), "regression", 0.5, random)
    (triple,) = ranking_of(lambda x: x.prod(axis=0), x / 2, y, crossed=[cross]).triples
    assert (triple["columns"], triple["confirmed"]) == (["a", "b", "c"], expected)


def entities_of(*columns):
    facets = [[Facet("level", np.unique(column, return_inverse=True)[1])] for column in columns]
    return [entity.columns for entity in find_entities(facets, [], None, 8 * len(columns[0]))]


@pytest.mark.parametrize("count", [30, 200, 2000])
def test_a_users_attributes_are_found_without_its_name(count):
    random = np.random.default_rng(0)
    _, x = users(count, random, 3000)
    assert entities_of(*x, random.integers(5, size=3000)) == [{0, 1, 2}]


def test_skewed_or_correlated_columns_are_no_entity():
    random = np.random.default_rng(0)
    correlated = np.round(random.normal(size=(4, 3000)) + random.normal(size=3000))
    assert entities_of(*random.zipf(1.3, (8, 3000)), *correlated) == []


def test_stumps_are_put_exactly_at_the_jumps():
    random = np.random.default_rng(0)
    x = random.random(2000)
    edges = np.array([0.2, 0.21, 0.7])
    residuals = np.searchsorted(edges, x) % 2 + 0.1 * random.normal(size=2000)
    found = steps([Facet("number", x)], residuals, np.ones(2000), 10)
    assert sorted(stump.sum() for stump in found) == sorted((x > edge).sum() for edge in edges)


def test_the_regression_agrees_with_plain_least_squares():
    random = np.random.default_rng(0)
    dense, columns = random.normal(size=(2, 300, 3))
    weights = random.uniform(0.1, 1, 300)
    levels = random.permutation(300) % 60
    hats = Facet("number", dense[:, 0]).hats(20)
    regression = LeastSquares(dense, weights, [hats], levels)

    design = np.column_stack([dense, hats.toarray(), np.eye(60)[levels]]) * np.sqrt(weights)[:, None]
    leaving = np.eye(300) - design @ np.linalg.pinv(design, rcond=1e-10)
    assert regression.residuals(columns) == pytest.approx(leaving @ columns, abs=1e-5)
    assert np.abs(regression.freedom(sparse.eye_array(300).tocsr()) - leaving.diagonal()).mean() < 0.06


def test_p_values_by_group_are_even_where_those_by_row_are_not():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), random.integers(5, 30, 30))
    regression = LeastSquares(random.normal(size=(30, 8))[groups], np.ones(len(groups)))
    by_rows, by_groups = [], []
    for _ in range(300):
        witness, noise = regression.residuals(sums_by(groups, np.ones(len(groups))).T @ random.normal(size=(30, 2))).T
        by_rows.append(slope_by_rows(regression, witness, noise, classes=False))
        by_groups.append(slope_by_groups(regression, witness, noise, groups))
    assert 0.01 < np.mean(np.array(by_groups) < 0.05) < 0.08 and np.mean(np.array(by_rows) < 0.05) > 0.2


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_in_many_small_cells_is_no_evidence_between_entities(seed):
    random = np.random.default_rng(seed)
    count = 12_000
    codes = FIRST_VALUE + np.column_stack([random.integers(levels, size=count) for levels in (250, 30, count)])
    labels = (random.random(count) < 0.15).astype(float)
    schema = Schema(tuple(Feature(name, name, "text", values=count) for name in "abc"), TARGETS["binary"])
    fit = AdditiveFit(schema, Rows(codes, np.empty((count, 0), np.float32), labels, np.arange(count), labels), [0, 1])
    assert between_entities(fit, frozenset({0, 1, 2}), (0, 1), []) > 0.01
