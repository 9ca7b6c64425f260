"""Files as other programs and people leave them give the dataset of a clean one."""

import json
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from data_pipeline import InputError
from data_pipeline.dataset.schema import MISSING
from data_pipeline.progress import collected_warnings
from tests.data_pipeline.readers.test_sources import cells
from tests.lakes import events, iceberg_table
from tests.tables import all_rows, kinds, prepared


def clean(rows=300):
    random = np.random.default_rng(0)
    columns = {"x": random.normal(size=rows).round(2), "tier": random.choice(["low", "top"], rows)}
    return pd.DataFrame(columns | {"score": random.normal(size=rows).round(2), "y": random.integers(2, size=rows)})


def fingerprint_of(frame, folder, **options):
    frame.to_csv(folder / "clean.csv", index=False)
    return prepared(folder / "clean.csv", **options).fingerprint


@pytest.mark.parametrize(
    "title", ["Export,,,\n,,,\n", "sep=,\n", "Export\n\n", "Export, March\n", "Made on,2024-01-01,,\n", ",,,\n"]
)
@pytest.mark.parametrize("header", ["auto", "yes"])
def test_a_title_is_passed_over_though_the_target_has_no_name_to_find(tmp_path, title, header):
    (tmp_path / "t.csv").write_text(title + clean().to_csv(index=False))
    found = prepared(tmp_path / "t.csv", target="last", header=header)
    assert found.fingerprint == fingerprint_of(clean(), tmp_path, target="y")


def test_a_first_row_of_mostly_gaps_is_no_title(tmp_path):
    (tmp_path / "t.csv").write_text("0.5,,,1\n" + clean().to_csv(index=False, header=False))
    assert sum(prepared(tmp_path / "t.csv", target="last").rows.values()) == 301


@pytest.mark.parametrize(("spelling", "hours"), [("%d%b%Y:%H:%M:%S", 7), ("%d%b%y:%H:%M:%S", 7), ("%d%b%Y", 24)])
def test_the_dates_of_sas_are_times_and_its_dot_is_a_missing_label(tmp_path, spelling, hours):
    frame = clean().assign(seen=[datetime(2024, 1, 1) + timedelta(hours=hours * i) for i in range(300)])
    unlabelled = frame[:20].assign(y=".")
    exported = pd.concat([frame, unlabelled]).assign(seen=lambda x: x["seen"].dt.strftime(spelling).str.upper())
    exported.to_csv(tmp_path / "sas.csv", index=False)
    found = prepared(tmp_path / "sas.csv", target="y", drop_unlabelled=True)
    assert found.fingerprint == fingerprint_of(frame, tmp_path, target="y") and found.split["column"] == "seen"


def test_the_text_files_of_hive_are_a_table(tmp_path):
    tags = ["\x02".join(np.random.default_rng(i).permutation(list("abcdef"))[: 1 + i % 4]) for i in range(300)]
    frame = clean().assign(tags=tags)[["x", "tier", "tags", "y"]]
    frame.loc[:29, ["x", "tier", "tags"]] = None
    (tmp_path / "table").mkdir()
    for name, rows in {"000000_0": frame[:200], "000001_0_copy_1": frame[200:]}.items():
        rows.to_csv(tmp_path / "table" / name, sep="\x01", na_rep=r"\N", header=False, index=False)
    dataset = prepared(tmp_path / "table", target="y", columns=tuple(frame))
    assert kinds(dataset) == {"x": "numeric", "tier": "categorical", "tags": "list"}
    assert (all_rows(dataset).codes[:30] == MISSING).all() and (all_rows(dataset).codes[30:, :3] != MISSING).all()


@pytest.mark.parametrize("pattern", ["*.csv", "[ab].csv", "../export [eu]/*.csv", "../../*/export [eu]/**/*.csv"])
def test_a_folders_name_is_no_pattern(tmp_path, monkeypatch, pattern):
    for name in ("export [eu]/a.csv", "export [eu]/b.csv", "export e/a.csv"):
        (tmp_path / "all" / name).parent.mkdir(parents=True, exist_ok=True)
        clean().to_csv(tmp_path / "all" / name, index=False)
    monkeypatch.chdir(tmp_path / "all/export [eu]")
    for source in (pattern, tmp_path / "all/export [eu]" / pattern):
        assert len(cells(source)["y"]) == 600


def test_a_stray_cell_far_from_a_sheets_table_is_left_out_and_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="xlsxwriter") as writer:
        clean().to_excel(writer, index=False)
        writer.sheets["Sheet1"].write("XFD1000000", " ")
    with collected_warnings() as warnings:
        found = prepared(tmp_path / "t.xlsx", target="y")
    assert found.fingerprint == fingerprint_of(clean(), tmp_path, target="y") and "XFD1000000" in warnings[0]["message"]


def test_a_sheet_of_many_columns_keeps_them_all(tmp_path):
    pd.DataFrame(np.ones((3, 800))).add_prefix("c").to_excel(tmp_path / "t.xlsx", index=False, engine="xlsxwriter")
    assert len(cells(tmp_path / "t.xlsx")) == 800


def test_a_json_key_of_many_dots_is_one_column(tmp_path):
    key = "." * 300_000
    (tmp_path / "t.jsonl").write_text(json.dumps({key: 1, "a": None, "a-": None}) + '\n{"a": {"b": 2}}\n')
    assert cells(tmp_path / "t.jsonl") == {key: ["1", None], "a-": [None, None], "a.b": [None, "2"]}


def test_a_row_number_is_left_out_unless_it_is_named(tmp_path):
    clean().assign(n=np.arange(300) + 1).to_csv(tmp_path / "t.csv", index=False)
    with collected_warnings() as warnings:
        assert list(kinds(prepared(tmp_path / "t.csv", target="y"))) == ["x", "tier", "score"]
    assert [warning["column"] for warning in warnings] == ["n"]
    assert "n" in kinds(prepared(tmp_path / "t.csv", target="y", numeric=("n",)))


def test_an_iceberg_hint_is_walked_forward_from(tmp_path):
    iceberg_table(tmp_path, events(100)).append(events(50))
    (tmp_path / "shop/events/metadata/version-hint.text").write_text("1")
    assert len(cells(tmp_path / "shop/events")["id"]) == 150


def test_a_dropped_iceberg_table_is_not_taken_for_the_one_in_its_place(tmp_path):
    dropped = iceberg_table(tmp_path, events(100))
    dropped.append(events(50))
    dropped.catalog.drop_table("shop.events")
    present = dropped.catalog.create_table("shop.events", events(10).schema)
    present.append(events(10))
    with pytest.raises(InputError, match="more than one table"):
        cells(tmp_path / "shop/events")
    assert len(cells(present.metadata_location.removeprefix("file://"))["id"]) == 10


@pytest.mark.parametrize("within", ["", "*/*.parquet"])
def test_only_the_files_that_a_spark_stream_has_committed_are_read(tmp_path, within):
    (tmp_path / "day=1").mkdir()
    (tmp_path / "_spark_metadata").mkdir()
    for part in range(4):
        pq.write_table(events(4)[part : part + 1], tmp_path / f"day=1/part {part}.parquet")
    for batch, parts in {"0": [0], "1.compact": [0, 1], "2": [3], ".3.tmp": [2]}.items():
        lines = [json.dumps({"path": f"s3a://lake/day=1/part%20{part}.parquet", "action": "add"}) for part in parts]
        (tmp_path / "_spark_metadata" / batch).write_text("\n".join(["v1", *lines]))
    assert cells(tmp_path / within)["id"] == ["0", "1", "3"]
