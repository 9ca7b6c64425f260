"""`predict` and `evaluate` on several workers give what one process gives, warnings and errors included."""

import gzip

import numpy as np
import pytest

from tests.tables import floats, mixed_table, read_csv, write_csv


@pytest.fixture(autouse=True)
def small_splits(monkeypatch):
    monkeypatch.setattr("cluster.inference.distributed_predict.SMALLEST_SPLIT_BYTES", 1000)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A file to cut, small ones to group, a compressed one, and one whose values hold line breaks."""
    folder = tmp_path_factory.mktemp("sources")
    for name, rows in {"a": 1500, "b": 20, "c": 30, "d": 400, "e": 700}.items():
        table = mixed_table(rows, seed=rows)
        table["city"] = np.where(np.arange(rows) % 3, table["city"], "Atlantis")
        table["age"] = np.where(np.arange(rows) % 97 == 96, "inf", np.array(table["age"], str))
        table["note"] = [f"{name}{row}" + ",\n" * 30 * (name == "e") for row in range(rows)]
        write_csv(folder / f"{name}.csv", table)
    (folder / "d.csv.gz").write_bytes(gzip.compress((folder / "d.csv").read_bytes()))
    (folder / "d.csv").unlink()
    return folder


def messages(result):
    return [warning["message"] for warning in result["warnings"] if "line breaks" not in warning["message"]]


def test_predictions_come_in_order_with_the_warnings_of_the_whole_source(t2g, mixed_run, sources, tmp_path):
    command = ["predict", mixed_run, sources, "--keep", "note", "--json"]
    alone = t2g(*command, "--out", tmp_path / "alone.csv").json
    spread = t2g(*command, "--out", tmp_path / "spread.csv", "--workers", 3)
    assert "with 3 CPU worker(s)" in spread.err and "e.csv has line breaks within quotes" in spread.err
    assert read_csv(tmp_path / "spread.csv")["note"] == read_csv(tmp_path / "alone.csv")["note"]
    assert floats(tmp_path / "spread.csv") == pytest.approx(floats(tmp_path / "alone.csv"), abs=1e-12)
    assert spread.json["rows"] == 2650 and messages(spread.json) == messages(alone) and len(messages(alone)) >= 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone.csv", "spread.csv"]


def test_the_scores_are_those_of_one_process(t2g, mixed_run, sources):
    command = ["evaluate", mixed_run, sources, "--group-by", "user", "--json"]
    alone, spread = t2g(*command).json, t2g(*command, "--workers", 2).json
    assert messages(spread) == messages(alone) and spread["group_auc"] > 0.5
    numbers = {name: x for name, x in alone.items() if isinstance(x, int | float)}
    assert {name: spread[name] for name in numbers} == pytest.approx(numbers, abs=1e-12)
    assert not list(mixed_run.glob(".t2g-job*"))


def test_a_bad_row_in_a_later_split_is_named_by_its_line_and_nothing_is_left(t2g, mixed_run, tmp_path):
    lines = write_csv(tmp_path / "t.csv", mixed_table(900)).read_text().splitlines()
    lines[700] += ",one,two"
    (tmp_path / "t.csv").write_text("\n".join(lines))
    outcome = t2g("predict", mixed_run, tmp_path / "t.csv", "--out", tmp_path / "p.csv", "--workers", 2)
    assert outcome.status == 2 and "t.csv, line 701" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]
