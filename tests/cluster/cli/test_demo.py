from cluster.api.signatures import COMMANDS
from tests.tables import read_csv


def test_the_demo_goes_from_nothing_to_a_report(t2g, tmp_path, monkeypatch):
    monkeypatch.setattr("t2g.explain.probe.WORK", 1e9)
    demo = t2g("demo", "--rows", 20_000, "--out", tmp_path / "demo", "--json").json
    assert (demo["state"], demo["workers"]) == ("finished", 2) and demo["test"]["auc"] > 0.6
    assert len(read_csv(tmp_path / "demo" / "predictions.csv")["prediction"]) == 1000
    assert len(demo["pairs"]) >= 100 and (tmp_path / "demo/run/report.html").exists()
    printed = COMMANDS["demo"].describe(demo)
    assert "split at random" in printed and "the test rows confirm" in printed and "planted pairs" in printed
