import gzip

import pytest

from tests.tables import floats


def test_real_criteo_rows_reach_their_auc_and_the_unlabelled_ones_get_predictions(t2g, real_data, tmp_path):
    train, unlabelled = real_data / "criteo/train.txt.gz", real_data / "criteo/test_unlabelled.txt.gz"
    run = t2g(
        "train", train, "--format", "criteo", "--workers", 2, "--device", "cpu", "--out", tmp_path / "run", "--json"
    )
    assert run.json["test"]["auc"] >= 0.745
    t2g("predict", tmp_path / "run", unlabelled, "--out", tmp_path / "p.csv")
    chances = floats(tmp_path / "p.csv")
    assert len(chances) == len(gzip.decompress(unlabelled.read_bytes()).splitlines())
    assert chances.mean() == pytest.approx(0.24, abs=0.05)


def test_adults_two_files_train_and_score_as_they_are_saved(t2g, real_data, tmp_path):
    train, test = real_data / "adult/adult.data.gz", real_data / "adult/adult.test.gz"
    assert t2g("train", train, "--target", "last", "--epochs", 3, "--out", tmp_path / "run").status == 0
    scores = t2g("evaluate", tmp_path / "run", test, "--json").json
    assert scores["rows"] == 16_281 and scores["auc"] > 0.9
