"""Several targets, histories, exposures, monotone columns and quantiles, through the commands and the export."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import mean_poisson_deviance, roc_auc_score

import cluster
import t2g as library
from data_pipeline.errors import InputError
from tests.processes import record


def shop(rows, seed):
    """A purchase is known only after a click. A click is likelier if the item is among the latest three."""
    random = np.random.default_rng(seed)
    histories = [random.integers(60, size=random.integers(0, 90)) for _ in range(rows)]
    item = np.array([random.choice(each[-8:]) if len(each) else 0 for each in histories])
    is_recent = np.array([own in each[-3:] for own, each in zip(item, histories, strict=True)])
    price = random.normal(size=rows).round(3)
    odds = expit(3 * is_recent - 1 - price / 2)
    click = random.random(rows) < odds
    bought = random.random(rows) < expit(-2 * price)
    table = {"item": [f"i{each}" for each in item], "price": price, "click": click.astype(int)}
    table["seen"] = ["|".join(f"i{value}" for value in each) for each in histories]
    table["bought"] = np.where(click, np.where(bought, "yes", "no"), None)
    table["spend"] = (10 + 3 * price + random.normal(size=rows)).round(2)
    return pd.DataFrame(table), odds


def policies(rows, seed):
    """The true rate falls with `bm` in one stretch, so only the constraint can make the predictions monotone."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"bm": random.integers(0, 22, rows), "age": random.uniform(18, 80, rows).round(1)})
    table["zone"] = random.choice(list("abc"), rows)
    table["years"] = random.uniform(0.05, 1, rows).round(3)
    effect = table.bm / 12 - 0.6 * table.bm.between(8, 11)
    rate = np.exp(effect * (1 + (table.zone == "a") / 2) - table.age / 60)
    table["claims"] = random.poisson(rate * table.years)
    return table


def noisy(rows, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(0, 1, (rows, 2)).round(4)
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": 4 * x[:, 0] + (0.1 + x[:, 1]) * random.normal(size=rows)})


def trained(folder, table, **options):
    table.to_csv(folder / "table.csv", index=False)
    cluster.train(folder / "table.csv", out=folder / "run", **options)
    cluster.export(folder / "run", out=folder / "export")
    return folder / "run"


def predicted(run, table, **options):
    return pd.DataFrame(cluster.predict(run, table, **options).predictions)


def exported(run, table):
    table.to_csv(run.parent / "new.csv", index=False)
    command = [sys.executable, run.parent / "export" / "score.py", run.parent / "new.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        return pd.read_csv(process.stdout)


SHOP = {"target": ["click", "bought", "spend"], "sequence": ["seen:item"]}
POLICIES = {"target": "claims", "exposure": "years", "increasing": ["bm"], "decreasing": ["age"]}


@pytest.fixture(scope="module")
def shop_run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("shop"), shop(4000, 0)[0], **SHOP, workers=2, epochs=6)


@pytest.fixture(scope="module")
def policy_run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("policies"), policies(8000, 0), **POLICIES, workers=2)


@pytest.fixture(scope="module")
def interval_run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("noisy"), noisy(10_000, 0), target="y", quantiles=[0.9, 0.1])


def test_each_target_is_scored_on_the_rows_that_have_its_label(shop_run):
    new, odds = shop(2000, 1)
    found = predicted(shop_run, new[["item", "price", "seen"]])
    scores = cluster.evaluate(shop_run, new).targets
    known = new.bought.notna()
    assert scores["bought"]["rows"] == known.sum() < scores["click"]["rows"]
    auc = roc_auc_score(new.bought[known] == "yes", found.prediction_bought[known])
    assert scores["bought"]["auc"] == pytest.approx(auc, abs=1e-3)
    assert auc > 0.8
    assert scores["spend"]["rmse"] == pytest.approx(np.sqrt(np.mean((found.prediction_spend - new.spend) ** 2)))
    assert scores["spend"]["rmse"] < 1.2
    assert scores["click"]["auc"] > roc_auc_score(new.click, odds) - 0.03


def test_a_long_history_keeps_its_latest_values(shop_run):
    old = "|".join(f"i{value % 50 + 5}" for value in range(200))
    rows = pd.DataFrame({"item": "i1", "price": 0.0, "seen": [f"{old}|i1", f"i1|{old}", old]})
    latest, oldest, never = predicted(shop_run, rows).prediction_click
    assert oldest == pytest.approx(never)
    assert latest > never + 0.25


def test_reasons_and_pairs_are_of_the_target_that_is_named(shop_run):
    new = shop(50, 2)[0]
    found = predicted(shop_run, new, reasons=3, of_target="spend")
    assert found.base_value.add(found.filter(like="contribution").sum(axis=1)).to_numpy() == pytest.approx(
        found.prediction_spend, abs=1e-4
    )
    of_price = found.reason_1 == "price"
    assert of_price.mean() > 0.7
    assert found.value_1[of_price].astype(float).tolist() == new.price[of_price].tolist()
    assert cluster.explain(shop_run, of_target="bought")["target"] == "bought"
    assert library.load(shop_run, target="spend").predict(new) == pytest.approx(found.prediction_spend)
    with pytest.raises(InputError, match="no target 'price'"):
        cluster.explain(shop_run, of_target="price")


@pytest.mark.parametrize("name", ["shop_run", "policy_run", "interval_run"])
def test_the_export_gives_the_same_outputs(name, request):
    run = request.getfixturevalue(name)
    new = {"shop_run": shop(300, 3)[0], "policy_run": policies(300, 3), "interval_run": noisy(300, 3)}[name]
    theirs = exported(run, new)
    assert theirs.to_numpy() == pytest.approx(predicted(run, new)[theirs.columns].to_numpy(), abs=1e-4)


def test_the_export_holds_the_chosen_thresholds(tmp_path):
    table = noisy(3000, 0)
    run = trained(tmp_path, table.assign(y=table.y > 4.2), target="y", epochs=2)
    metadata = onnxruntime.InferenceSession(tmp_path / "export" / "pipeline.onnx").get_modelmeta().custom_metadata_map
    chosen = json.loads((run / "run.json").read_text())["valid"]["thresholds"]
    assert chosen
    assert json.loads(metadata["thresholds"]) == {"y": chosen}


def test_an_exposure_multiplies_the_mean(policy_run):
    new = policies(4000, 1)
    yearly = predicted(policy_run, new.assign(years=1.0)).prediction
    found = predicted(policy_run, new).prediction
    assert found.to_numpy() == pytest.approx(yearly * new.years, rel=1e-5)
    assert predicted(policy_run, new.assign(years=1000.0)).prediction.to_numpy() == pytest.approx(1000 * yearly, 1e-5)
    scores = cluster.evaluate(policy_run, new)
    assert scores.deviance == pytest.approx(mean_poisson_deviance(new.claims, found))
    assert scores.actual_over_expected == pytest.approx(new.claims.sum() / found.sum())
    assert 0.9 < scores.actual_over_expected < 1.1
    by_claim = roc_auc_score(
        np.repeat([1, 0], len(new)), [*found, *found], sample_weight=[*new.claims, *[1] * len(new)]
    )
    assert scores.gini == pytest.approx(2 * by_claim - 1, abs=1e-3)


@pytest.mark.parametrize(("column", "sign"), [("bm", 1), ("age", -1)])
@pytest.mark.parametrize("score", [predicted, exported])
def test_a_monotone_column_never_moves_a_prediction_the_other_way(policy_run, column, sign, score):
    values = np.sort([*np.random.default_rng(4).uniform(-20, 120, 40), *range(25)])
    grid = policies(40, 4).loc[np.repeat(range(40), len(values))].assign(**{column: np.tile(values, 40)})
    curves = score(policy_run, grid).prediction.to_numpy().reshape(40, -1)
    assert (sign * np.diff(curves) >= 0).all()
    assert (curves.max(axis=1) > 1.5 * curves.min(axis=1)).all()


def test_an_interval_covers_its_share_and_follows_the_noise(interval_run):
    new = noisy(10_000, 1)
    found = predicted(interval_run, new)
    low, high = found["quantile_0.1"], found["quantile_0.9"]
    is_covered = new.y.between(low, high)
    scores = cluster.evaluate(interval_run, new)
    assert (low <= high).all()
    assert scores.coverage == pytest.approx(is_covered.mean())
    assert scores.interval_width == pytest.approx((high - low).mean())
    for part in (new.b < 0.3, new.b > 0.7):
        assert is_covered[part].mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("name", "table", "options"),
    [
        ("shop_run", shop(1000, 5)[0], {}),
        ("policy_run", policies(1000, 5), {}),
        ("interval_run", noisy(1000, 5), {}),
    ],
)
def test_a_warm_start_keeps_the_heads(name, table, options, request, tmp_path):
    run = request.getfixturevalue(name)
    table.to_csv(tmp_path / "more.csv", index=False)
    cluster.train(tmp_path / "more.csv", out=tmp_path / "run", init=run, epochs=1)
    before, after = predicted(run, table), predicted(tmp_path / "run", table)
    assert list(after) == list(before)
    assert after.corrwith(before).min() > 0.9


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"years": 0.0}, POLICIES, "an exposure is a number above 0"),
        ({"years": -1.0}, POLICIES, "an exposure is a number above 0"),
        ({}, {"target": "claims", "increasing": ["zone"]}, "takes columns of numbers"),
        ({}, {"target": "claims", "increasing": ["bm"], "decreasing": ["BM"]}, "cannot be both"),
        ({}, {"target": "claims", "sequence": ["age:zone"]}, "takes a list"),
        ({}, {"target": "zone", "quantiles": [0.5]}, "is for a regression"),
        ({}, {"target": "zone", "exposure": "years"}, "holds classes"),
        ({}, {"target": ["claims", "zone"], "model": "group-fhim"}, "more than one --target"),
    ],
)
def test_bad_input_is_refused(change, options, message, tmp_path):
    table = policies(500, 0)
    table.loc[7, list(change)] = list(change.values())
    with pytest.raises(InputError, match=message):
        cluster.train(table, out=tmp_path / "run", **options)


def test_an_offset_is_added_to_the_log_odds():
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 3))
    y = random.random(3000) < expit(X[:, 0] + X[:, 1])
    model = library.Table2GraphClassifier(offset=0, epochs=3).fit(X, y)
    before, after = (np.diff(np.log(model.predict_proba(X + np.array([shift, 0, 0])))) for shift in (0, 2))
    assert after - before == pytest.approx(2, abs=1e-4)
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert model.feature_importances_[2] < 0.1 < model.feature_importances_[1]


def test_the_estimators_take_several_targets():
    table = shop(2000, 0)[0]
    X = table[["item", "price"]]
    classifier = library.Table2GraphClassifier(epochs=5).fit(X, table[["click", "bought"]])
    known = table.bought.notna()
    assert [each.tolist() for each in classifier.classes_] == [[0, 1], ["no", "yes"]]
    assert roc_auc_score(table.bought[known], classifier.predict_proba(X)[1][known, 1]) > 0.8
    assert classifier.predict(X).shape == (2000, 2)

    y = np.column_stack([table.spend, -table.spend.where(known)])
    regressor = library.Table2GraphRegressor(quantiles=(0.1, 0.9), epochs=10).fit(X, y)
    assert np.nanmean(np.abs(regressor.predict(X) - y)) < 1
    low, high = regressor.predict_quantiles(X)[1].T
    assert ((low < -table.spend) & (-table.spend < high)).mean() == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        (shop(600, 0)[0], "--target click --target bought --target spend --ignore seen"),
        (policies(600, 0), "--target claims --exposure years --increasing bm"),
        (noisy(600, 0), "--target y --quantiles 0.1,0.9"),
    ],
    ids=["targets", "exposure", "quantiles"],
)
def test_the_kernels_follow_plain_pytorch_and_a_run_resumes_on_other_workers(t2g, table, flags, tmp_path):
    table.to_csv(tmp_path / "table.csv", index=False)
    command = ["train", tmp_path / "table.csv", *flags.split(), "--batch-size", 64, "--max-steps", 12, "--no-refit"]
    command += ["--checkpoint-every", 7, "--device", "cpu", "--json"]
    fused = t2g(*command, "--out", tmp_path / "fused").json
    plain = t2g(*command, "--kernel", "torch", "--out", tmp_path / "plain").json
    assert (fused["kernel"], plain["kernel"]) == ("fused", "torch")
    assert fused["valid"]["loss"] == pytest.approx(plain["valid"]["loss"], rel=0.02)

    run = shutil.copytree(tmp_path / "fused", tmp_path / "resumed")
    max((run / "checkpoints").iterdir()).unlink()
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "stopped"}))
    assert "resuming from step 7" in t2g("resume", run, "--workers", 2).err
    assert record(run)["valid"]["loss"] == pytest.approx(fused["valid"]["loss"], rel=1e-5)
