"""The scan of many rows for the pairs that explain their labels."""

import numpy as np
import pytest

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, Feature, Schema
from t2g.explain.additive_fit import AdditiveFit, Projection, gram
from t2g.explain.entities import between_entities
from t2g.explain.pair_scan import ProductScan
from tests.t2g.explain.formulas import TARGETS, labels_of, ranking_of, those


def categories(columns, labels, task):
    features = (Feature(f"x{i}", f"x{i}", "text", values=own.max() + 1) for i, own in enumerate(columns))
    codes = FIRST_VALUE + np.column_stack(columns)
    nothing = np.empty((len(labels), 0), np.float32)
    return Schema(tuple(features), TARGETS[task]), Rows(codes, nothing, labels, np.arange(len(labels)), nothing)


def picked(columns, labels, task="binary"):
    scan = ProductScan(*categories(columns, labels, task), range(len(columns)))
    scan.search()
    return scan.rivals()


def with_near_copy(random, rows=12_000):
    a, c, d, e = random.normal(size=(4, rows))
    return np.array([a, a + 0.25 * random.normal(size=rows), c, d, e])


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("seed", range(3))
def test_a_pair_that_the_model_spreads_over_a_near_copy_is_confirmed_alone(task, seed):
    random = np.random.default_rng(seed)
    x = with_near_copy(random, 30_000)
    y = labels_of(np.sin(2 * x[0]) * x[2] + x[3] / 2, task, 1, random)
    ranking = ranking_of(lambda x: (np.sin(x[0]) + np.sin(x[1])) * x[2] / 4 + x[3] / 2, x, y, task)
    assert those(ranking) == {"ac"}


def test_a_pair_that_the_model_lacks_is_confirmed_with_the_strength_that_the_rows_show():
    random = np.random.default_rng(0)
    x = with_near_copy(random)
    first, *others = ranking_of(lambda x: x[0], x, labels_of(x[0] + x[3] * x[4] / 2, "regression", 1, random)).pairs
    assert (first["left"], first["right"], first["confirmed"]) == ("d", "e", True)
    assert 0.4 < first["strength"] < 0.5 and not any(pair["confirmed"] for pair in others)


@pytest.mark.parametrize("differing", [0, 3])
def test_a_pair_is_withheld_if_another_fits_as_well_unless_that_is_an_exact_copy(differing):
    random = np.random.default_rng(0)
    x = with_near_copy(random)
    x[0] = np.sign(x[0]) * random.integers(1, 4, x.shape[1])
    x[1] = x[0]
    x[1, :differing] = np.sign(x[0, :differing]) * (np.abs(x[0, :differing]) % 3 + 1)
    y = labels_of(x[3] + np.sign(x[0]) * x[2], "regression", 1, random)
    first, *others = ranking_of(lambda x: x[3], x, y).pairs
    copy = {"a": "b", "b": "a"}[first["left"]]
    assert (first["right"], first["confirmed"]) == ("c", not differing)
    assert first["withheld"] == (f"the rows do not tell it from {copy} x c" if differing else None)
    assert not any(pair["confirmed"] for pair in others)


@pytest.mark.parametrize("is_fine", [False, True])
def test_of_two_nested_columns_the_one_that_interacts_is_picked(is_fine):
    random = np.random.default_rng(0)
    city, device, other = random.integers([[24], [6], [10]], size=(3, 40_000))
    place = city if is_fine else city // 6
    term = random.choice([-0.7, 0.7], 24)[place] * (place % 2 + 1) * (device % 2 - 0.5) + (place % 2) * (device % 2)
    picks = picked([city, city // 6, device, other], labels_of(term, "binary", 1, random))
    (rival,) = picks.values()
    assert list(picks) == [(0, 2) if is_fine else (1, 2)] and (rival is None or rival.p_value < 0.01)


@pytest.mark.parametrize("steepness", [0.5, 100])
def test_effects_of_single_columns_give_no_pick_however_steep(steepness):
    random = np.random.default_rng(0)
    columns = np.digitize(random.normal(size=(4, 60_000)) + random.normal(size=60_000), np.linspace(-3, 3, 20))
    signal = sum(random.normal(size=21)[own] for own in columns)
    assert picked(list(columns), labels_of(steepness * signal, "binary", 1, random)) == {}


def test_p_values_between_entities_are_not_too_small_when_each_has_an_effect_of_its_own():
    random = np.random.default_rng(0)
    p_values = []
    for _ in range(200):
        activity = random.lognormal(size=300)
        user = random.choice(300, 3000, p=activity / activity.sum())
        columns = [random.integers(levels, size=300)[user] for levels in (3, 6, 100)]
        labels = random.normal(size=300)[user] + columns[1] + random.normal(size=3000)
        fit = AdditiveFit(*categories(columns, labels, "regression"), range(2))
        p_values.append(between_entities(fit, frozenset({0, 1, 2}), (0, 1), []))
    assert np.mean(np.array(p_values) < 0.05) < 0.08 and min(p_values) > 1e-3


def test_the_projection_agrees_with_plain_least_squares():
    random = np.random.default_rng(0)
    functions = random.normal(size=(20_000, 6)).astype(np.float32)
    term, noise, signed = random.normal(size=(3, 20_000))
    weights = random.uniform(0, 1, 20_000)
    values = functions[:, 0] + term + noise
    design = np.column_stack([functions, term])
    slopes = np.linalg.lstsq(design * weights[:, None] ** 0.5, values * weights**0.5)[0]
    projection = Projection.of(functions, weights)
    residuals = projection.beside([projection.residuals(term)]).residuals(values)
    assert residuals == pytest.approx(values - design @ slopes, abs=0.005)
    assert gram(functions, signed) == pytest.approx(functions.T @ (functions * signed[:, None]), abs=0.05)


@pytest.mark.parametrize("users", [300, 1000])
def test_attributes_that_sometimes_change_do_not_make_many_entities_of_one_user(users):
    random = np.random.default_rng(0)
    user = random.integers(users, size=60_000)
    columns = [random.integers(levels, size=users)[user] for levels in (50, 12, 4, 5, 30)]
    for column in columns[3:]:
        changed = random.random(len(user)) < 0.15
        column[changed] = random.integers(column.max() + 1, size=changed.sum())
    fit = AdditiveFit(
        *categories(columns, labels_of(random.normal(size=users)[user], "binary", 1, random), "binary"), range(5)
    )
    assert min(between_entities(fit, frozenset(range(5)), pair, []) for pair in [(0, 1), (0, 2), (1, 2)]) > 0.001


def test_few_users_in_a_cell_are_not_cut_by_an_attribute_that_changes():
    p_values = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        activity = random.lognormal(0, 0.7, 300)
        user = random.choice(300, 40_000, p=activity / activity.sum())
        columns = [random.integers(levels, size=300)[user] for levels in (12, 4, 50, 5)]
        changed = random.random(len(user)) < 0.15
        columns[3][changed] = random.integers(5, size=changed.sum())
        fit = AdditiveFit(
            *categories(columns, labels_of(random.normal(size=300)[user], "binary", 1, random), "binary"), range(4)
        )
        p_values.append(between_entities(fit, frozenset(range(4)), (0, 1), []))
    assert min(p_values) > 0.005


def skewed(levels, size, random):
    shares = np.arange(1, levels + 1) ** -1.3
    return random.choice(levels, size, p=shares / shares.sum())


def test_guests_without_attributes_do_not_hide_that_those_of_users_change():
    p_values = []
    for seed in range(8):
        random = np.random.default_rng(seed)
        user = random.integers(300, size=60_000)
        is_guest = random.random(len(user)) < 0.5
        columns = [skewed(levels, 300, random)[user] for levels in (50, 12, 4, 5, 30)]
        for column in columns[3:]:
            changed = random.random(len(user)) < 0.25
            column[changed] = skewed(column.max() + 1, changed.sum(), random)
        labels = labels_of(random.normal(size=300)[user] * ~is_guest, "binary", 1, random)
        fit = AdditiveFit(*categories([column * ~is_guest for column in columns], labels, "binary"), range(5))
        p_values.append(between_entities(fit, frozenset(range(5)), (0, 1), []))
    assert min(p_values) > 0.001


def test_many_small_clusters_do_not_spare_the_few_that_hold_most_entities():
    random = np.random.default_rng(0)
    job, town, age = random.integers([[12], [200], [60]], size=(3, 20_000))
    savings = random.integers(1, 200, 20_000) * (random.random(20_000) < 0.1)
    user = random.integers(20_000, size=60_000)
    labels = labels_of(((job % 2 - 0.5) * (savings > 0) * 2)[user], "regression", 1, random)
    columns = [column[user] for column in (job, savings, town, age)]
    fit = AdditiveFit(*categories(columns, labels, "regression"), range(4))
    assert between_entities(fit, frozenset(range(4)), (0, 1), []) < 1e-10


def test_a_blend_of_two_real_pairs_is_not_picked_in_their_place():
    random = np.random.default_rng(0)
    (a, b), (c, d) = random.normal(size=(2, 1, 60_000)) + 0.7 * random.normal(size=(2, 2, 60_000))
    columns = np.digitize([a, b, (a + b) / 2, c, (c + d) / 2], np.linspace(-2, 2, 9))
    a, b, _, c, e = columns - 4.5
    labels = labels_of((a * c + b * e) / 8, "regression", 1, random)
    assert set(picked(list(columns), labels, "regression")) == {(0, 3), (1, 4)}


@pytest.mark.parametrize("seed", range(3))
def test_a_pair_that_the_screen_cannot_see_is_found_from_its_near_copy(seed):
    random = np.random.default_rng(seed)
    town = random.integers(60, size=20_000) * (random.random(20_000) < 0.7) + random.integers(4, size=20_000)
    device = random.integers(2, size=20_000)
    effects = np.r_[np.zeros(4), np.repeat([1, -1], 30) + random.normal(size=60)]
    columns = [town, (town + 26) // 30, device, *random.integers(8, size=(120, 20_000))]
    labels = labels_of(effects[town] * (device - 0.5), "regression", 1, random)
    assert list(picked(columns, labels, "regression")) == [(0, 2)]


def test_two_related_pairs_need_no_third_to_make_up_for_the_first():
    random = np.random.default_rng(0)
    shared = random.normal(size=(2, 1, 60_000))
    (a, c), (b, d) = np.digitize(shared + random.normal(size=(2, 2, 60_000)), np.linspace(-2, 2, 7))
    e = np.where(random.random(len(a)) < 0.002, 0, a)
    signal = (a - 3.5) * (b - 3.5) / 8 + (c % 4 - 1.5) * (d - 3.5) / 4 + (c - 3.5) * (d - 3.5) / 8
    scan = ProductScan(*categories([a, b, c, d, e], labels_of(signal, "regression", 1, random), "regression"), range(5))
    scan.search()
    assert sorted(pick.term.features for pick in scan.picks) == [(0, 1), (2, 3)]


def test_a_pair_is_confirmed_under_a_rare_class():
    random = np.random.default_rng(0)
    x = with_near_copy(random, 200_000)
    y = labels_of(x[3] + np.tanh(x[0]) * x[2] - 4.5, "binary", 1, random)
    assert those(ranking_of(lambda x: x[3] - 4.5, x, y, "binary")) == {"ac"}
