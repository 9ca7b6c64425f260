"""Scores, the choice of the best model and comparisons, through whole runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import cluster
from cluster.inference.comparison import difference
from cluster.scoring.table_model import resample
from data_pipeline import InputError
from data_pipeline.dataset.folder import SPLITS, Dataset
from data_pipeline.dataset.schema import Target
from tests.tables import prepared, split_rows

pytestmark = pytest.mark.usefixtures("one_worker_in_process")


@pytest.fixture(scope="module")
def run(train_on_clicks, one_worker_in_process):
    return train_on_clicks(best_by="group_auc", refit=False)


def rows_of(run, frame, split):
    rows = frame.iloc[np.sort(split_rows(Dataset(Path(run.run) / "dataset"), split).row)]
    return rows.join(cluster.predict(run.run, rows).predictions)


def by_scikit_learn(rows, group="user"):
    pair, by_weight = (rows.clicked, rows.prediction), {"sample_weight": rows.w}
    share = np.average(rows.clicked, weights=rows.w)
    entropy = metrics.log_loss(rows.clicked, np.full(len(rows), share), **by_weight)
    mixed = [own for _, own in rows.groupby(group) if own.clicked.nunique() == 2]
    aucs = [metrics.roc_auc_score(own.clicked, own.prediction, sample_weight=own.w) for own in mixed]
    return {
        "rows": len(rows),
        "auc": metrics.roc_auc_score(*pair),
        "weighted_auc": metrics.roc_auc_score(*pair, **by_weight),
        "pr_auc": metrics.average_precision_score(*pair, **by_weight),
        "normalized_entropy": metrics.log_loss(*pair, **by_weight) / entropy,
        "calibration": np.average(rows.prediction, weights=rows.w) / share,
        "group_auc": np.average(aucs, weights=[own.w.sum() for own in mixed]),
        "groups": len(mixed),
    }


def assert_agrees(scores, rows, group="user"):
    expected = by_scikit_learn(rows, group)
    # Among 150 positive rows, one that shares its bin with a negative row moves the average precision by about 1e-4.
    assert scores.pr_auc == pytest.approx(expected.pop("pr_auc"), abs=5e-4)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert len(scores.thresholds) >= 4
    for each in scores.thresholds:
        pair = rows.clicked, rows.prediction >= each.threshold
        precision = metrics.precision_score(*pair, sample_weight=rows.w, zero_division=np.nan)
        assert each.precision == (None if np.isnan(precision) else pytest.approx(precision))
        assert each.recall == pytest.approx(metrics.recall_score(*pair, sample_weight=rows.w))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_runs_scores_agree_with_scikit_learn_on_any_number_of_workers(run, train_on_clicks, clicks_frame, workers):
    run = run if workers == 1 else train_on_clicks(best_by="group_auc", refit=False, workers=workers)
    assert_agrees(run.valid, rows_of(run, clicks_frame, "valid"))
    assert_agrees(run.test, rows_of(run, clicks_frame, "test"))
    assert [each.threshold for each in run.test.thresholds] == [each.threshold for each in run.valid.thresholds]


def test_the_mean_absolute_error_agrees_with_scikit_learn_on_two_workers(train_on_clicks, clicks_frame):
    run = train_on_clicks(target="x", workers=2, max_steps=10, best_by="mae", refit=False)
    for split in ("valid", "test"):
        rows = rows_of(run, clicks_frame, split)
        expected = metrics.mean_absolute_error(rows.x, rows.prediction, sample_weight=rows.w)
        assert run[split].mae == pytest.approx(expected, rel=1e-5)


def test_evaluate_takes_weights_and_groups_from_new_rows_and_other_groups_from_the_source(run, clicks_frame):
    rows = rows_of(run, clicks_frame, "test")
    assert_agrees(cluster.evaluate(run.run), rows)
    assert_agrees(cluster.evaluate(run.run, rows), rows)
    assert_agrees(cluster.evaluate(run.run, rows, group_by="site"), rows, "site")
    assert_agrees(cluster.evaluate(run.run, group_by="site"), rows, "site")


def test_evaluate_names_rows_without_a_group_and_groups_without_both_classes(run, clicks_frame):
    clicks_frame = clicks_frame.assign(x=clicks_frame.x + 0.01)  # other rows than those of the training
    lacking = cluster.evaluate(run.run, clicks_frame.drop(columns="user"))
    assert lacking.group_auc is None and "lack the column 'user'" in lacking.warnings[0]["message"]
    alone = cluster.evaluate(run.run, clicks_frame.assign(user=None))
    assert alone.group_auc is None and alone.groups == 0
    assert ["no group" in each["message"] for each in alone.warnings] == [True, False]


@pytest.mark.parametrize(("metric", "best"), [("group_auc", np.argmax), ("calibration", lambda x: abs(x - 1).argmin())])
def test_the_named_metric_picks_the_best_model(train_on_clicks, metric, best):
    run = train_on_clicks(best_by=metric, learning_rate=0.3)
    history = pd.read_csv(f"{run.run}/metrics.csv").dropna(subset="valid_loss")
    assert run.best_step == history.step.iloc[best(history[f"valid_{metric}"].to_numpy())]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"group_by": None, "best_by": "group_auc"}, "prepared with --group-by"), ({"best_by": "mae"}, "binary target")],
)
def test_a_metric_that_validation_does_not_give_is_refused(train_on_clicks, options, cause):
    with pytest.raises(InputError, match=cause):
        train_on_clicks(**options)


@pytest.mark.parametrize("options", [{}, {"fold": (1, 3, 0)}, {"split_megabytes": 0.02}])
def test_a_group_stays_within_one_split(clicks_frame, tmp_path, options):
    clicks_frame.to_csv(tmp_path / "t.csv", index=False)
    dataset = prepared(tmp_path / "t.csv", target="clicked", group_by="user", **options)
    users = [set(clicks_frame.user.iloc[split_rows(dataset, split).row]) for split in SPLITS]
    assert sum(map(len, users)) == 200 and sum(dataset.rows.values()) == 6000
    assert dataset.rows["test"] == pytest.approx(600, abs=30)
    assert dataset.rows["valid"] == (pytest.approx(1800, abs=500) if "fold" in options else pytest.approx(600, abs=30))


def test_a_source_that_has_changed_gives_no_groups(train_on_clicks, clicks_frame):
    run = train_on_clicks(max_steps=1)
    (source,) = Path(run.run).glob(".t2g-frames/*")
    clicks_frame[::-1].to_parquet(source)
    with pytest.raises(InputError, match="has changed"):
        cluster.evaluate(run.run, group_by="site")


def test_compare_shows_the_options_that_differ_and_finds_the_worse_run(t2g, run, train_on_clicks):
    worse = train_on_clicks(ignore=["user", "x"], refit=False)
    found = cluster.compare(run.run, worse.run, run.run)
    assert len({source for (source,) in found.options.pop("source")}) == 2  # the second's copy lacks a column
    assert found.options == {
        "ignore": [["user"], ["user", "x"], ["user"]],
        "best_by": ["group_auc", "loss", "group_auc"],
    }
    for scores, own in zip(found.scores, (run, worse, run), strict=True):
        assert scores == pytest.approx({name: own.test[name] for name in scores})
    differences = {(each.run, each.metric): each for each in found.differences}
    for metric in ("auc", "pr_auc", "group_auc"):
        lost = differences[worse.run, metric]
        assert lost.low < lost.difference == pytest.approx(worse.test[metric] - run.test[metric]) and lost.high < 0
        assert differences[run.run, metric].low == differences[run.run, metric].high == 0
    printed = t2g("compare", run.run, worse.run).out
    first, second = (line for line in printed.splitlines() if line.startswith("  AUC"))
    assert second.endswith("*") and not first.endswith("*")
    assert "--ignore user,x" in " ".join(printed.split())


def test_runs_with_other_test_rows_compare_only_on_named_rows(run, train_on_clicks, clicks_frame):
    other = train_on_clicks(seed=1, weight=None, ignore=["user", "w"], max_steps=5)
    with pytest.raises(InputError, match="not tested on the same rows"):
        cluster.compare(run.run, other.run)
    found = cluster.compare(run.run, other.run, on=clicks_frame[:500])
    assert found.rows == 500 and "weighted_auc" not in found.scores[0]
    assert found.scores[1].pr_auc == pytest.approx(cluster.evaluate(other.run, clicks_frame[:500]).pr_auc)


def test_the_interval_of_a_difference_covers_the_truth_as_often_as_it_says():
    import torch

    target, random = Target("y", "regression"), np.random.default_rng(0)
    truth = np.sqrt(2 / np.pi) * (np.sqrt(1.25) - 1)  # of the mean absolute errors, with and without more noise
    covered = []
    for _ in range(60):
        labels = {"label": torch.tensor(random.normal(size=400))}
        outputs = (torch.zeros(400, 1).double(), torch.tensor(0.5 * random.normal(size=(400, 1))))
        change = difference(*(resample([(each, labels)], target, ()) for each in outputs), "mae", 0.8)
        covered.append(change["low"] < truth < change["high"])
    assert 0.67 < np.mean(covered) < 0.93
