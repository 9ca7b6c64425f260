"""A warm start grows with the data, begins at the former predictions, and unlearns nothing that a day lacks."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import cluster
from data_pipeline.dataset.folder import shipped
from data_pipeline.dataset.schema import Schema
from tests.events import events, labelled

STANDING_STILL = {"learning_rate": 0, "embedding_learning_rate": 0, "max_steps": 1, "refit": False}


def shop_log(rows, first_day, days, seed, longest=10):
    random = np.random.default_rng(seed)
    late, fee, extra = random.normal(size=(3, rows)).round(3)
    coupon = random.choice(list("ABC"), rows)
    tags = ["|".join(random.choice(list("abcdefghijkl"), n, replace=False)) for n in random.integers(1, longest, rows)]
    frame = events(rows, first_day, days, seed, late=late, fee=20 * fee, coupon=coupon, tags=tags, extra=extra)
    frame["plan"] = random.choice(["basic", "plus"], rows)
    planted = [frame["time"].dt.day_of_week >= 5, abs(fee) > 0.75, abs(late) > 0.7, coupon == "A", extra > 0]
    return labelled(frame, frame["score"] + 2 * sum(planted) + 2 * (frame["plan"] == "plus") - 5, seed)


def first_day(rows=3000):
    frame = shop_log(rows, 0, 1, 0, longest=3).assign(late=np.nan, coupon=None, fee=0.0, plan="basic")
    return labelled(frame.drop(columns="extra"), frame["score"])


MONTH = shop_log(9000, 1, 28, 1)


def predicted(run, frame):
    return cluster.predict(run, frame).predictions["prediction"].to_numpy()


def test_what_the_first_day_lacked_is_learned_as_from_scratch(tmp_path):
    monday = cluster.train(first_day(), target="y", out=tmp_path / "monday")
    warm = cluster.train(MONTH, init=monday, out=tmp_path / "warm")
    scratch = cluster.train(MONTH, target="y", out=tmp_path / "scratch")
    future = shop_log(4000, 29, 14, 2)
    aucs = [roc_auc_score(future["y"], predicted(run, future)) for run in (warm, scratch)]
    assert aucs[0] > aucs[1] - 0.005 > 0.88
    features = {each.name: each for each in Schema.load(shipped(tmp_path / "warm")).features}
    assert features["late"].kind == "numeric" and features["tags"].length > 9
    assert features["time"].high > MONTH["time"].quantile(0.7).timestamp()


@pytest.mark.parametrize(
    "options",
    [{}, {"hidden": 0, "knots": 0, "frequencies": 0}, {"knots": 0}, {"model": "mlp"}, {"model": "lr"}],
    ids=str,
)
def test_the_grown_network_begins_at_the_former_predictions(tmp_path, options):
    monday = cluster.train(first_day(), target="y", epochs=5, blend=False, out=tmp_path / "monday", **options)
    start = cluster.train(labelled(MONTH, MONTH["score"]), init=monday, out=tmp_path / "start", **STANDING_STILL)
    short_lists = MONTH[MONTH["tags"].str.len() < 4].assign(score=lambda rows: rows["score"].clip(-2, 2))
    for frame in (short_lists, first_day().assign(extra=0.0)):
        assert predicted(start, frame) == pytest.approx(predicted(monday, frame), abs=0.01)


def test_a_chain_of_single_days_gains_the_weekday_and_loses_no_held_out_rows(tmp_path):
    run = None
    for day in range(8):
        frame = events(300, day, 1, day)
        frame.loc[250:, "shop"] = f"opened on day {day}"
        run = cluster.train(frame, target="y", init=run, epochs=1, out=tmp_path / str(day))
    encoder = cluster.load(run).encoder_
    assert {f"opened on day {day}" for day in range(8)} <= set(encoder.vocabulary["value"])
    assert encoder.schema.rows == 8 * 300 and "weekday" in {each.form for each in encoder.schema.features}
    assert "trained on about 100%" in cluster.evaluate(run, events(300, 0, 1, 0)[:250]).warnings[-1]["message"]


def animals(rows, classes, seed):
    random = np.random.default_rng(seed)
    labels = random.choice(classes, rows)
    size = pd.Series(labels).map({"ant": -2, "bee": 0, "cat": 2, "dog": 4}) + 0.6 * random.normal(size=rows)
    return pd.DataFrame({"size": size.round(3), "x": random.normal(size=rows).round(3), "y": labels})


def test_classes_that_a_day_lacks_are_named_and_kept_and_a_new_one_is_learned(tmp_path):
    everything = ["ant", "bee", "cat", "dog"]
    new = animals(1000, everything, 0)
    monday = cluster.train(animals(2000, everything[1:], 1), target="y", out=tmp_path / "monday")
    tuesday = cluster.train(animals(2000, everything, 2), init=monday, out=tmp_path / "tuesday")
    wednesday = cluster.train(animals(2000, ["bee", "dog"], 3), init=tuesday, out=tmp_path / "wednesday")
    accuracies = [cluster.evaluate(run, new).accuracy for run in (tuesday, wednesday)]
    assert accuracies[1] > accuracies[0] - 0.01 > 0.9
    assert any("'cat', 'ant' of 'y' have no training rows" in each["message"] for each in wednesday.warnings)
