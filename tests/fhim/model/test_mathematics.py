import functools
import operator
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.nn.functional import cross_entropy, normalize

from fhim import GroupFHIMClassifier, GroupFHIMRegressor
from fhim.dataset.terms import GroupTerms, chosen_pairs
from fhim.model.coding import Coding, Groups, interaction_matrix
from fhim.model.fit import CORNER, LOSSES, Fit, loss_of
from fhim.model.problem import Labelled, pose
from fhim.solvers import scan

FIELDS = np.array([0, 1, 2, 3, 4, 4, 4, 5, 5])
OVERLAPPING = [[0, 1, 2], [2, 3], [4, 5, 6], [3, 7, 8]]
TORCH_LOSSES = {
    "logistic": lambda f, y: torch.nn.functional.softplus(-y * f, threshold=100),
    "hinge": lambda f, y: torch.nn.functional.smooth_l1_loss((1 - y * f).relu(), 0 * f, reduction="none", beta=CORNER),
    "squared-hinge": lambda f, y: (1 - y * f).relu().square() / 2,
    "squared": lambda f, y: (f - y).square() / 2,
}


def example(seed, layout, loss="logistic"):
    """Numbers with zeros, and two categories. Returns the problem, a fit, and the standardised columns."""
    random = np.random.default_rng(seed)
    numbers = random.normal(1, 2, (60, 4)) * (random.random((60, 4)) < 0.6)
    X = np.hstack([numbers, np.eye(3)[random.integers(3, size=60)], np.eye(2)[random.integers(2, size=60)]])
    rows = Labelled(layout(X), random.choice([-1.0, 1.0], 60), random.random(60))
    problem = pose(rows, LOSSES[loss], Groups.of(OVERLAPPING, 9), Coding.of(rows.X, rows.weights, FIELDS))
    fit = Fit(0.3, 0.3 * random.normal(size=(11, 3)), np.array([1.0, -1.0]))
    return problem, fit, (X - np.average(X, axis=0, weights=rows.weights)) * problem.coding.unit


def explicit_scores(Z, intercept, weights, signs):
    members = torch.tensor(np.concatenate(OVERLAPPING))
    summed = torch.zeros(9, 3, dtype=torch.float64).index_add(0, members, weights)
    matrix = (summed[:, 1:] * torch.tensor(signs)) @ summed[:, 1:].T * torch.tensor(FIELDS[:, None] != FIELDS)
    return intercept + Z @ summed[:, 0] + torch.einsum("ni,ij,nj->n", Z, matrix, Z)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("seed", "loss"), list(enumerate(LOSSES)))
def test_the_score_and_its_gradient_are_those_of_explicit_products_under_autograd(layout, seed, loss):
    problem, fit, Z = example(seed, layout, loss)
    intercept, weights = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.3, fit.weights))
    scores = explicit_scores(torch.tensor(Z), intercept, weights, fit.signs)
    value = TORCH_LOSSES[loss](scores, torch.tensor(problem.rows.targets)) @ torch.tensor(problem.rows.weights)
    value.backward()
    assert problem.form(fit).scores(problem.rows.X) == pytest.approx(scores.detach().numpy(), abs=1e-12)
    for each in (problem, problem.within(np.arange(4), np.ones(4, dtype=bool))):
        found = each.evaluate(fit)
        for ours, theirs in zip(found, (value.detach(), intercept.grad, weights.grad), strict=True):
            assert np.squeeze(ours) == pytest.approx(theirs.numpy(), abs=1e-12)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("loss", ["logistic", "squared-hinge"])
def test_many_classes_and_asymmetric_factors_have_the_gradient_of_explicit_products_too(layout, loss):
    problem, _, Z = example(5, layout)
    random = np.random.default_rng(5)
    labels = random.integers(4, size=60)
    problem = replace(problem, loss=loss_of(loss, 4), rows=problem.rows._replace(targets=labels.astype(float)))
    signs = np.linalg.qr(random.normal(size=(4, 2)))[0].T
    fit = Fit(random.normal(size=4), 0.3 * random.normal(size=(11, 7)), signs[[0, 0, 1]], sides=np.array([1, -1, 0]))

    intercept, weights, signs = (torch.tensor(x, requires_grad=True) for x in (fit.intercept, fit.weights, signs))
    summed = torch.zeros(9, 7, dtype=torch.float64).index_add(0, torch.tensor(problem.groups.members), weights)
    a, b, c = summed[:, 4:].T
    terms = torch.stack([a.outer(b) + b.outer(a), c.outer(c)]) * torch.tensor(FIELDS[:, None] != FIELDS)
    Z = torch.tensor(Z)
    scores = intercept + Z @ summed[:, :4] + torch.einsum("ni,kij,nj->nk", Z, terms, Z) @ normalize(signs)
    if loss == "logistic":
        losses = cross_entropy(scores, torch.tensor(labels), reduction="none")
    else:
        losses = TORCH_LOSSES[loss](scores, torch.tensor(2 * np.eye(4)[labels] - 1)).sum(dim=1)
    value = losses @ torch.tensor(problem.rows.weights)
    value.backward()

    by_signs = signs.grad.numpy()[[0, 0, 1]] * [[0.5], [0.5], [1]]
    expected = (value.item(), np.r_[intercept.grad, by_signs.ravel()], weights.grad.numpy())
    for ours, theirs in zip(problem.evaluate(fit), expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-12)


def test_an_asymmetric_factor_has_no_products_within_a_half():
    problem, _, _ = example(0, np.asarray)
    halves = np.zeros((11, 2))
    halves[:3, 0], halves[5:, 1] = np.split(np.random.default_rng(0).normal(size=9), [3])
    fit = problem.empty().with_factor(halves, 1.0)
    form = problem.form(fit)
    matrix = interaction_matrix(form.factors, form.signs, fit.sides)
    assert matrix[:3, 3:].all() and not matrix[:3, :3].any() and not matrix[3:, 3:].any()
    assert sorted(chosen_pairs(problem, fit)) == [(0, 2), (0, 3)]


def test_the_terms_of_groups_add_up_to_the_score():
    problem, fit, _ = example(0, sparse.csr_array)
    terms = GroupTerms(problem, fit, np.arange(60))
    alone = sum(terms.main(i) + terms.within(i) for i in range(4))
    joint = sum(terms.between((i, j)) for j in range(4) for i in range(j))
    assert 0.3 + alone + joint == pytest.approx(problem.form(fit).scores(problem.rows.X))


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_the_scan_ranks_pairs_as_the_whole_matrix_does_whatever_its_tiles(layout, monkeypatch):
    problem, _, Z = example(1, layout)
    slopes = np.random.default_rng(0).normal(size=60)
    whole = (Z.T * slopes) @ Z * (FIELDS[:, None] != FIELDS) / np.linalg.norm(slopes)
    pairs = [(i, j) for j in range(4) for i in range(j)]
    sizes = {(i, j): np.linalg.norm(whole[np.ix_(OVERLAPPING[i], OVERLAPPING[j])]) for i, j in pairs}
    expected = sorted(pairs, key=lambda pair: problem.sizes[list(pair)].prod() - sizes[pair])
    for width in (3, 100):
        monkeypatch.setattr(scan, "TILE_COLUMNS", width)
        found = scan.promising_pairs(replace(problem, threads=2), slopes[:, None], 10).tolist()
        assert [(i, j) for i, j in found if i != j] == expected


@pytest.fixture
def skglm():
    return pytest.importorskip("skglm")


def test_the_proximal_step_is_skglms(skglm):
    random, groups = np.random.default_rng(0), Groups.of([[0], [1, 2, 3], [4, 5]], 6)
    theirs = skglm.penalties.WeightedGroupL2(
        1.0, sizes := np.array([1.0, 2.0, 1.3]), np.r_[groups.starts, 6], groups.members
    )
    for weights in random.normal(size=(20, 6)):
        expected = [theirs.prox_1group(weights[groups.copies([i])], 0.8, i) for i in range(3)]
        assert groups.shrink(weights, 0.8 * sizes)[0] == pytest.approx(np.concatenate(expected))


def standardised(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(150, 12)) + random.normal(size=(150, 1))
    y = X[:, :4] @ [1, -1, 0.5, 0.2] + random.normal(size=150)
    return (X - X.mean(axis=0)) / X.std(axis=0), (y - y.mean()) / y.std()


CONVEX = {"max_rank": 0, "reweights": 0, "tolerance": 1e-7}


@pytest.mark.parametrize("groups", [[[0, 1, 2], [3, 4], [5], list(range(6, 12))], [[0, 1, 2, 3], list(range(2, 12))]])
def test_without_factors_it_is_skglms_group_lasso_on_copied_columns(skglm, groups):
    X, y = standardised(0)
    members, sizes = functools.reduce(operator.iadd, groups, []), list(map(len, groups))
    theirs = skglm.GroupLasso(sizes, alpha=0.05, weights=np.sqrt(sizes), tol=1e-12).fit(X[:, members], y)
    ours = GroupFHIMRegressor(groups, lambda_linear=0.05, **CONVEX).fit(X, y)
    assert ours.coef_ == pytest.approx(np.bincount(members, theirs.coef_), abs=1e-6) and ours.coef_.any()


def test_without_groups_and_factors_it_is_scikit_learns_logistic_lasso():
    from sklearn.linear_model import LogisticRegression

    X, y = standardised(1)
    theirs = LogisticRegression(C=1 / (150 * 0.02), l1_ratio=1, solver="saga", tol=1e-10, max_iter=10**5).fit(
        X, y > 0.3
    )
    ours = GroupFHIMClassifier(lambda_linear=0.02, **CONVEX).fit(X, y > 0.3)
    assert ours.coef_ == pytest.approx(theirs.coef_[0], abs=1e-6) and 0 < np.count_nonzero(ours.coef_) < 12
    assert ours.intercept_ == pytest.approx(theirs.intercept_[0], abs=1e-6)


def test_with_many_classes_it_is_scikit_learns_multinomial_lasso():
    from sklearn.linear_model import LogisticRegression

    X, y = standardised(1)
    labels = np.digitize(y, [-0.5, 0.6])
    theirs = LogisticRegression(C=1 / (150 * 0.02), l1_ratio=1, solver="saga", tol=1e-10, max_iter=10**5).fit(X, labels)
    ours = GroupFHIMClassifier(lambda_linear=0.02, **CONVEX).fit(X, labels)
    assert ours.coef_ == pytest.approx(theirs.coef_, abs=1e-5) and 0 < np.count_nonzero(ours.coef_) < 24
    assert ours.predict_proba(X) == pytest.approx(theirs.predict_proba(X), abs=1e-5)
