"""The additive fit and the pair scan."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder
from threadpoolctl import threadpool_limits

from data_pipeline import TableDataModule
from data_pipeline.synthetic import PLANTED, generate
from t2g import ModelOptions, Table2GraphModule
from t2g.discovery.findings import Findings
from tests.t2g.discovery.tables import findings_of, named
from tests.tables import prepared, split_rows, write_csv


def found_pairs(dataset, findings):
    names = [feature.name for feature in dataset.schema.features]
    return {(names[left], names[right]) for left, right in findings.factors.pairs} if findings.factors else set()


def correlated_table(rows, seed, product=0.0):
    """Its columns go together. Only `a` and `b` interact, and only by `product`."""
    random = np.random.default_rng(seed)
    latent = 0.7 * random.normal(size=(rows, 1)) + 0.7 * random.normal(size=(rows, 3))
    a, b = random.integers(20, size=(2, rows))
    c = np.digitize(latent[:, 2], np.linspace(-2, 2, 15))
    signal = np.sin(2 * latent[:, 0]) + 0.5 * latent[:, 1] + 0.5 * random.normal(size=16)[c] + 0.03 * a
    signal = signal + product * (1 - 2 * (a % 2)) * (1 - 2 * (b % 2))
    logits = signal[:, None] * [1, 0, -0.5]
    targets = {
        "binary": (signal + random.logistic(size=rows) > 0).astype(int),
        "classes": named("k", (logits + random.gumbel(size=logits.shape)).argmax(axis=1)),
        "value": signal + random.normal(size=rows) * (1 + abs(latent[:, 0])) / 2,
        "count": random.poisson(np.exp(signal / 2)),
    }
    return {"x": latent[:, 0], "z": latent[:, 1], "a": named("a", a), "b": named("b", b), "c": named("c", c)}, targets


@pytest.mark.parametrize("target", ["binary", "classes", "value", "count"])
@pytest.mark.parametrize("product", [0.0, 0.6])
def test_the_scan_finds_a_product_of_two_categories_and_nothing_else(tmp_path, target, product):
    columns, targets = correlated_table(8000, 1, product)
    task = "regression" if target == "count" else "auto"
    dataset = prepared(write_csv(tmp_path / "t.csv", columns | {"y": targets[target]}), target="y", task=task)
    findings = findings_of(dataset)
    assert found_pairs(dataset, findings) == ({("a", "b")} if product else set())
    assert product or not findings.crosses


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    source = tmp_path_factory.mktemp("clicks") / "t.parquet"
    generate("clicks", 30_000, source)
    dataset = prepared(source, target="label")
    return dataset, findings_of(dataset, crosses=0, blend=False)


def test_the_scan_finds_all_planted_pairs_of_the_clicks_and_starts_their_edges(clicks):
    dataset, findings = clicks
    assert found_pairs(dataset, findings) == set(PLANTED)
    options = ModelOptions(crosses=0, blend=False)
    graph = Table2GraphModule(TableDataModule(dataset), options, findings=findings).adjacency()
    assert all(graph[left].argmax() == right for left, right in findings.factors.pairs)


def test_a_factor_has_the_planted_sign_for_values_past_the_commonest(clicks):
    dataset, findings = clicks
    pair = [feature.name for feature in dataset.schema.features].index("C2")
    is_own = findings.factors.owners == findings.factors.pairs.ravel().tolist().index(pair)
    assert np.abs(findings.factors.values[is_own][40:80]).mean() > 0.3  # the scan's own levels end at 31


def test_findings_depend_on_the_seed_and_not_on_the_threads_and_come_back_from_their_file(tmp_path):
    columns, targets = correlated_table(3000, 2, 1.0)
    dataset = prepared(write_csv(tmp_path / "t.csv", columns | {"y": targets["value"]}), target="y")
    threads = torch.get_num_threads()
    for name, count, seed in (("first", 1, 0), ("again", 3, 0), ("other", 1, 1)):
        torch.set_num_threads(count)
        with threadpool_limits(count):
            findings_of(dataset, seed=seed, cross=("a:c",)).save(tmp_path / f"{name}.npz")
    torch.set_num_threads(threads)
    Findings.load(tmp_path / "first.npz").save(tmp_path / "loaded.npz")
    first, again, loaded, other = (np.load(tmp_path / f"{x}.npz") for x in ("first", "again", "loaded", "other"))
    assert first.files == loaded.files and len(first.files) > 10
    assert all(np.array_equal(first[name], each[name]) for name in first for each in (again, loaded))
    assert not np.array_equal(first["Factors.values"], other["Factors.values"])


def test_past_what_can_be_scanned_a_screen_still_finds_the_pair(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(520, 1200)).round(2)
    table = {f"x{i}": values for i, values in enumerate(x)} | {"y": x[7] * x[400] + x[0] + random.normal(size=1200)}
    dataset = prepared(write_csv(tmp_path / "t.csv", table), target="y")
    findings = findings_of(dataset, crosses=0, blend=False)
    assert found_pairs(dataset, findings) == {("x7", "x400")}
    graph = Table2GraphModule(TableDataModule(dataset), ModelOptions(blend=False), findings=findings).adjacency()
    assert graph[7].argmax() == 400 and graph[7, 400] > 0.1


def test_the_additive_model_is_as_good_as_the_best_tuned_logistic_regression(tmp_path):
    random = np.random.default_rng(0)
    codes = {name: random.integers(size, size=6000) for name, size in (("a", 5), ("b", 300), ("noise", 300))}
    odds = random.normal(size=5)[codes["a"]] + 0.7 * random.normal(size=300)[codes["b"]]
    table = {name: named(name, values) for name, values in codes.items()}
    table["y"] = (odds + random.logistic(size=6000) > 0).astype(int)
    dataset = prepared(write_csv(tmp_path / "t.csv", table), target="y", fractions=(6, 4, 0))
    training, valid = (split_rows(dataset, split) for split in ("train", "valid"))
    additive = Table2GraphModule(TableDataModule(dataset)).network.additive
    numbers = torch.tensor(valid.numbers)
    ours = log_loss(valid.target, additive(torch.tensor(valid.codes), numbers, numbers).sigmoid())

    coding = OneHotEncoder(handle_unknown="ignore").fit(training.codes)
    fits = [LogisticRegression(C=c).fit(coding.transform(training.codes), training.target) for c in (0.03, 0.1, 0.3, 1)]
    assert ours <= min(log_loss(valid.target, fit.predict_proba(coding.transform(valid.codes))) for fit in fits)


def test_a_product_of_three_whose_pairs_show_nothing_starts_with_its_three_edges(tmp_path):
    random = np.random.default_rng(0)
    x, z, other = random.uniform(-1, 1, size=(3, 3000))
    side, shop = random.integers(2, size=3000), random.integers(9, size=3000)
    target = 2 * x * z * (2 * side - 1) + other + random.normal(size=3000)
    columns = {"x": x, "other": other, "side": named("s", side), "shop": named("a", shop), "z": z, "y": target}
    dataset = prepared(write_csv(tmp_path / "table.csv", columns), target="y")
    assert found_pairs(dataset, findings_of(dataset)) == {("x", "side"), ("x", "z"), ("side", "z")}
