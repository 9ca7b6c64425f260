import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from cluster.cli.entry import main
from cluster.report.figures import joint_effect
from cluster.report.run_page import roc
from data_pipeline.dataset.folder import Dataset
from fhim import read_gmt
from t2g.explain.effects import Axis, Effect, pair_effect
from t2g.explain.probe import Probe
from t2g.model_file import load_network
from tests.browser import opened_page
from tests.tables import mixed_table, read_csv, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
NAME, VALUE = "<img src=x onerror=alert(1)>", "</svg><script>$a_$&amp;北"


@pytest.fixture(scope="module")
def awkward_run(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("report"), mixed_table(4000)
    table = {NAME: table["age"], "=city()": np.where(table["city"] == "north", VALUE, table["city"])} | {
        "day": np.datetime64("2024-01-01") + np.arange(4000) % 300,
        "income": table["income"],
        "{{ spend }}": table["spend"],
    }
    flags = ["--target", "last", "--split", "random", "--epochs", "10", "--device", "cpu", "--out", str(folder / "run")]
    assert main(["train", str(write_csv(folder / "t.csv", table)), *flags]) == 0
    return folder / "run"


def test_explain_ranks_every_pair_and_confirms_the_true_one(t2g, mixed_run, tmp_path):
    run = shutil.copytree(mixed_run, tmp_path / "run")
    first, *others = pairs = t2g("explain", run, "--json").json["pairs"]
    assert (first["left"], first["right"], first["confirmed"]) == ("age", "city", True) and first["graph_weight"] > 0
    assert len(others) == 5 and not any(pair["confirmed"] for pair in others)
    assert [pair["strength"] for pair in pairs] == sorted((pair["strength"] for pair in pairs), reverse=True)
    assert read_csv(run / "interactions.csv")["left"][0] == "age"
    groups = read_gmt(run / "communities.gmt").values()
    assert any({"age", "city"} <= set(own) for own in groups) and sum(map(len, groups)) == 4
    assert all(f'id="{name}"' in (run / "report.html").read_text() for name in ("roc", "calibration", "reward"))


def test_the_roc_curve_is_scikit_learns():
    random = np.random.default_rng(0)
    probabilities = random.random(300)
    truth = random.random(300) < probabilities
    _, curve = roc.__wrapped__({"y = 1": (probabilities, truth)}).lines
    assert np.allclose(curve.get_data(), roc_curve(truth, probabilities, drop_intermediate=False)[:2])


def test_tied_scores_give_a_straight_roc_curve_and_an_absent_class_gives_none():
    probabilities = np.array([0.8, 0.8, 0.8, 0.2, 0.2, 0.2])
    truth = np.array([True, True, False, True, False, False])
    axes = roc.__wrapped__({"absent": (probabilities, np.zeros(6, bool)), "present": (probabilities, truth)})
    _, curve = axes.lines
    assert np.allclose(curve.get_data(), [[0, 1 / 3, 1], [0, 2 / 3, 1]])
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [" present"]


def test_a_cell_of_one_row_does_not_set_the_range_of_colours():
    left = Axis("hour", ["day", "night"], np.array([0] * 20 + [1]))
    effect = Effect(left, Axis("origin", ["ORD"], np.zeros(21, dtype=int)), np.array([[0.2], [-3.0]]), "log-odds")
    assert joint_effect.__wrapped__(effect).collections[0].get_clim() == (-0.2, 0.2)


def test_a_pairs_effect_is_shown_in_the_users_own_values(awkward_run):
    dataset = Dataset(awkward_run / "dataset")
    probe = Probe(load_network(awkward_run / "model.npz", dataset.schema))
    effect = pair_effect(probe, dataset.sample("train", 3000, 0), (0, 1), dataset.vocabulary()["value"])
    ages = np.array([label.split(" to ") for label in effect.left.labels], dtype=float)
    assert ages[4, 0] == pytest.approx(40, abs=1) and set(effect.right.labels) == {VALUE, "south", "east", "west"}
    # In the north, a year adds 300 more than elsewhere, which is 225 more than on average.
    north = effect.values[1:-1, effect.right.labels.index(VALUE)]
    assert np.polyfit(ages[1:-1].mean(axis=1), north, 1)[0] == pytest.approx(225, rel=0.15)


def test_the_report_works_offline_in_a_browser_and_names_stay_text(t2g, awkward_run):
    assert "confirm 1" in t2g("explain", awkward_run).out
    assert read_csv(awkward_run / "interactions.csv")["right"][0] == "'=city()"
    with opened_page(awkward_run / "report.html") as page:
        assert page.inner_text("h1") == "Interactions for {{ spend }}"
        assert page.locator("#pairs .confirmed td").all_inner_texts()[1:3] == [NAME, "=city()"]
        assert {NAME, VALUE} <= set(page.locator("#effect-1 text").all_text_contents())
        table, learned_graph = (page.locator(name).bounding_box()["y"] for name in ("#pairs", "#adjacency"))
        assert table < learned_graph and "Too few rows:" in page.inner_text("body")
        for name in ("graph", "adjacency", "effect-1", "importance", "loss", "reward", "residuals"):
            assert page.locator(f"#{name} > svg").bounding_box()["height"] > 80


@pytest.mark.parametrize(("columns", "verdict"), [(["age"], "nothing can interact"), (["age", "city"], "too few")])
def test_a_tiny_table_gets_a_plain_answer(t2g, tmp_path, columns, verdict):
    source = write_csv(tmp_path / "t.csv", {name: mixed_table(60)[name] for name in [*columns, "tier"]})
    flags = ["--target", "tier", "--fractions", "8,2,0", "--model", "fm", "--max-steps", 3, "--device", "cpu"]
    assert t2g("train", source, *flags, "--out", tmp_path / "run").status == 0
    assert verdict in t2g("explain", tmp_path / "run").out and verdict in (tmp_path / "run/report.html").read_text()


def test_a_columns_curve_is_its_effect_in_the_targets_units(t2g, awkward_run):
    columns = {column["name"]: column["curves"] for column in t2g("explain", awkward_run, "--json").json["columns"]}
    assert [curve["feature"] for curve in columns["day"]] == ["day", "day:month", "day:day", "day:weekday"]
    (income,) = columns["income"]
    assert income["labels"][-1] == "(missing)" and income["unit"] == "{{ spend }}"
    bounds = np.array([label.replace(",", "").split(" to ") for label in income["labels"][1:-2]], dtype=float)
    assert np.polyfit(np.log(bounds).mean(axis=1), income["effects"][1:-2], 1)[0] == pytest.approx(1000, rel=0.1)


OVERLAPS = """texts => {
    const boxes = texts.map(text => text.getBoundingClientRect());
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return boxes.filter((a, i) => boxes.slice(0, i).some(b => meet(a, b))).length;
}"""


def test_a_wide_report_has_the_warnings_a_card_for_each_column_and_legible_labels(t2g, tmp_path, monkeypatch):
    monkeypatch.setattr("t2g.explain.probe.WORK", 1e8)
    values = np.random.default_rng(0).normal(size=(70, 400))
    table = {f"the long name of column {i}": own for i, own in enumerate(values)}
    source = write_csv(
        tmp_path / "t.csv", table | {NAME: 2.0**60 * (1 + np.arange(400) % 20 / 100), "y": values[0] > 0}
    )
    flags = ["--target", "y", "--max-steps", 2, "--device", "cpu", "--json"]
    warnings = t2g("train", source, *flags, "--out", tmp_path / "run").json["warnings"]
    assert {warning["column"] for warning in warnings} >= {NAME, "the long name of column 0"}
    assert t2g("explain", tmp_path / "run").status == 0
    with opened_page(tmp_path / "run/report.html") as page:
        page.set_viewport_size({"width": 1280, "height": 800})
        assert page.locator("#warnings li").all_inner_texts() == [warning["message"] for warning in warnings]
        assert set(page.locator("#effects b").all_inner_texts()) == {*table, NAME}
        labels = page.locator("#adjacency text")
        assert labels.count() > 50 and labels.evaluate_all(OVERLAPS) == 0
        assert page.locator("#effects text").evaluate_all(OVERLAPS) == 0
