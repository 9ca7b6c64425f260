"""Tables as they lie in a lake give the dataset of one plain file, or a message that names the cause."""

import gzip
import json
import sys
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from deltalake import DeltaTable, write_deltalake

from data_pipeline import InputError
from data_pipeline.dataset.schema import MISSING
from data_pipeline.options import ReadOptions
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.table import Table
from tests.lakes import events, iceberg_table, write_partitioned
from tests.tables import all_rows, kinds, prepared


def cells(source, names=None, **options):
    """Each column's text, as the readers give it."""
    table = Table(source if isinstance(source, list) else [source], ReadOptions(**options), Expected())
    names = names or table.names
    table.require(names)
    batches = list(table.record_batches(names, ""))
    return {name: [cell for batch in batches for cell in batch.row_text(name)] for name in names}


def rows_of(source, names=("id", "region", "y")):
    return sorted(zip(*cells(source, names).values(), strict=True), key=lambda row: int(row[0]))


def expected_rows(table):
    return [(str(row["id"]), row["region"], str(row["y"])) for row in table.sort_by("id").to_pylist()]


@pytest.mark.parametrize("features", [{}, {"delta.enableDeletionVectors": "true"}], ids=["files", "scan"])
def test_a_delta_table_gives_its_live_rows_and_its_version(tmp_path, features):
    table, folder = events(300), tmp_path / "a table"
    write_deltalake(folder, table[:200], partition_by=["region"], configuration=features)
    write_deltalake(
        folder, table[200:].append_column("later", pa.array([1.5] * 100)), mode="append", schema_mode="merge"
    )
    DeltaTable(folder).delete("id < 50")
    assert rows_of(folder) == expected_rows(table[50:])
    dataset = prepared(folder, target="y")
    assert sum(dataset.rows.values()) == 250 and set(kinds(dataset)) == {"region", "x", "later"}
    assert dataset.tables == [{"table": str(folder), "format": "Delta", "version": 2}]
    assert prepared(folder, target="y", split_megabytes=0.001).fingerprint == dataset.fingerprint
    for part in (folder / "region=north", folder / "*" / "*.parquet"):
        with pytest.raises(InputError, match=r"part of the table .*a table"):
            cells(part)
    for path in folder.glob("region=north/*"):
        path.unlink()
    with pytest.raises(InputError, match="region=north"):
        cells(folder)


def test_an_iceberg_table_gives_its_live_rows_under_their_present_names(tmp_path):
    table = events(300)
    lake = iceberg_table(tmp_path, table.rename_columns({"region": "area"}))
    lake.update_schema().rename_column("area", "region").commit()
    lake.append(table.set_column(0, "id", pc.add(table["id"], 300)))
    lake.delete("id < 50")
    folder = tmp_path / "shop" / "events"
    assert rows_of(folder)[:250] == rows_of(lake.metadata_location.removeprefix("file://"))[:250]
    assert rows_of(folder)[:250] == expected_rows(table[50:])
    dataset = prepared(folder, target="y", split_megabytes=0.001)
    assert np.array_equal(all_rows(dataset).row, np.arange(550))
    assert dataset.tables[0]["version"] == lake.current_snapshot().snapshot_id
    with pytest.raises(InputError, match="part of the table"):
        cells(folder / "data")


@pytest.mark.parametrize(
    ("module", "extra", "file"),
    [
        ("deltalake", "delta", "_delta_log/0.json"),
        ("pyiceberg", "iceberg", "metadata/v1.metadata.json"),
        ("python_calamine", "excel", "book.xlsx"),
    ],
)
def test_a_damaged_source_is_named_and_so_is_a_missing_extra(tmp_path, monkeypatch, module, extra, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_bytes(b"{}" if file.endswith(".json") else b"PK\x03\x04 and no more")
    with pytest.raises(InputError, match="cannot be read as"):
        cells(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"needs {module}.*\[{extra}\] extra"):
        cells(tmp_path)


@pytest.mark.parametrize("pattern", ["", "*", "*/*", "**", "**/part-*", "by the shell"])
def test_partitions_are_columns_however_the_files_are_named(tmp_path, pattern):
    table, folder = events(200), tmp_path / "run=3" / "events"
    write_partitioned(table, folder)
    pq.write_table(pa.table({"other": pa.array([], pa.int8())}), folder / "region=north" / "part-8")
    (folder / "region=north" / "part-9.csv.gz").write_bytes(gzip.compress(b""))
    source = sorted(folder.glob("*/*")) if pattern == "by the shell" else folder / pattern
    assert rows_of(source) == expected_rows(table)
    dataset = prepared(source, out=tmp_path / "dataset", target="y")
    assert list(kinds(dataset)) == ["x", "region"]
    assert set(cells(folder / "region=north", ["region"])["region"]) == {"north"}


def test_files_may_differ_in_the_order_types_and_presence_of_columns(tmp_path, notes):
    pq.write_table(pa.table({"y": [0, 1] * 20, "n": [1, 2] * 20, "old": ["a", "b"] * 20}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"N": ["1", "2.5"] * 20, "new": [3.0, 4.0] * 20, "y": [0, 1] * 20}), tmp_path / "2.parquet")
    dataset = prepared(tmp_path / "*.parquet", target="y")
    assert kinds(dataset) == {"n": "numeric", "old": "categorical", "new": "numeric"}
    is_missing = all_rows(dataset).codes[[0, 40], 1:] == MISSING
    assert is_missing.tolist() == [[False, True], [True, False]]
    assert "column 'new' is not in 1 of 2 file(s)" in notes()
    pq.write_table(pa.table({"n": [1]}), tmp_path / "3.parquet")
    with pytest.raises(InputError, match=r"3\.parquet has no column 'y'"):
        prepared(tmp_path / "*.parquet", target="y")


def test_json_lines_keep_every_key_and_name_a_bad_line(tmp_path):
    lines = [
        '{"a": 1, "d": null}',
        "",
        '{"a": "x", "d": {"os": " ios"}, "t": [1, "b"], "n": NaN}',
        '{"n": 1e3, "f": true}',
    ]
    path = tmp_path / "part-0.json.gz"
    path.write_bytes(gzip.compress("\ufeff".encode() + "\r\n".join(lines).encode()))
    assert cells(path) == {
        "a": ["1", "x", None],
        "d.os": [None, "ios", None],
        "t": [None, '["1","b"]', None],
        "n": [None, None, "1e3"],
        "f": [None, None, "true"],
    }
    path.write_bytes(gzip.compress("\n".join(lines)[:-3].encode()))
    with pytest.raises(InputError, match="line 4: this is not a whole JSON object"):
        cells(path)


def test_json_lines_and_a_workbook_give_the_dataset_of_parquet(tmp_path, notes):
    table = events(200).append_column("at", pa.array([datetime(2024, 1, 1) + timedelta(hours=i) for i in range(200)]))
    pq.write_table(table, tmp_path / "t.parquet")
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist()))
    with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        book.add_worksheet("notes").write(0, 0, "See the next sheet")
        sheet = book.add_worksheet("rows")
        sheet.write(1, 0, "Events of\nJanuary")
        for i, row in enumerate([table.column_names, *map(dict.values, table.to_pylist())]):
            sheet.write_row(3 + i, 0, row)
    expected = all_rows(prepared(tmp_path / "t.parquet", target="y"))
    for name in ("t.jsonl", "t.xlsx"):
        found = all_rows(prepared(tmp_path / name, target="y", sheet="rows", split_megabytes=0.005))
        assert all(map(np.array_equal, found, expected)), name
    with pytest.raises(InputError, match="no column 'y'"):
        prepared(tmp_path / "t.xlsx", target="y")
    assert "read the sheet 'notes', and not 'rows'" in notes()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("1 1:0.5 7:-2e-3\n", "libsvm"),
        ("# rows\n-1 qid:3 12:1\n", "libsvm"),
        ("0\n1,4 2:1 5:1\n", "libsvm"),
        ("0 0:0:1 1:17:0.25\n", "libffm"),
        ("1\t3:41:1\t4:7:1\n", "libffm"),
        ('[\n {"a": 1}]', "one JSON array"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, content, name):
    (tmp_path / "rows.txt").write_text(content)
    with pytest.raises(InputError, match=name):
        cells(tmp_path / "rows.txt")


def test_text_parts_need_no_suffix_unless_they_are_compressed(tmp_path):
    (tmp_path / "part-00000").write_text("x,y\n1,0\n")
    assert cells(tmp_path) == {"x": ["1"], "y": ["0"]}
    (tmp_path / "part-00000").write_bytes(gzip.compress(b"x,y\n1,0\n"))
    with pytest.raises(InputError, match=r"End it in \.gz"):
        cells(tmp_path)


SPARSE = {"type": 0, "size": 3, "indices": [2], "values": [7.0]}
DENSE = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.5]}
TYPES = {
    "wide decimal": (pa.array([Decimal("12.5")], pa.decimal256(50, 2)), "12.50"),
    "uuid": (pa.array([uuid.UUID(int=255).bytes], pa.uuid()), "00000000-0000-0000-0000-0000000000ff"),
    "binary id": (pa.array([b"\xff\x00"], pa.binary(2)), "ff00"),
    "text as bytes": (pa.array([b"abc"]).dictionary_encode(), "abc"),
    "duration": (pa.array([timedelta(minutes=2)]), "120"),
    "time of day": (pa.array([time(7, 30)], pa.time32("ms")), "07:30:00"),
    "half float": (pa.array([np.float16(1.5)]), "1.5"),
    "nothing": (pa.array([None]), None),
    "odd offset": (pa.array([0], pa.timestamp("ms", "+05:30")), "1970-01-01 05:30:00.000+05:30"),
    "never": (pa.array([2**63 - 1], pa.timestamp("us")), "9999-12-31 23:59:59.999999"),
    "no day": (pa.array([1 - 2**31], pa.date32()), "0001-01-01"),
    "json": (pa.array(["{}"], pa.json_()), "{}"),
    "list": (pa.array([['a "b"', None, "c|d"]]), r'["a \"b\"",null,"c|d"]'),
    "list of dates": (pa.array([[date(2024, 1, 2)]], pa.large_list(pa.date32())), '["2024-01-02"]'),
    "empty list": (pa.array([[]], pa.list_(pa.int8())), "[]"),
    "fixed list": (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), '["1.0","2.0"]'),
    "map": (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), '["k=1"]'),
    "sparse vector": (pa.array([SPARSE]), '["0.0","0.0","7.0"]'),
    "dense vector": (pa.array([DENSE, SPARSE])[:1], '["1.0","2.0","3.5"]'),
}


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_every_ordinary_type_is_read_and_the_others_are_left_out_by_name(tmp_path, notes, suffix):
    columns = {name: values for name, (values, _) in TYPES.items()}
    columns |= {"s": pa.array([{"a": {"b": 1}, "c": [{"d": 1}]}]), "deep": pa.array([[[1]]])}
    table = pa.table({name: values.take([0, None, 0] * 10) for name, values in columns.items()} | {"y": [0, 1] * 15})
    table = table.drop_columns("fixed list") if suffix == "parquet" else table  # PyArrow cannot read its nulls back
    path = tmp_path / "t"
    with (pq.ParquetWriter if suffix == "parquet" else pa.ipc.new_file)(path, table.schema) as writer:
        writer.write_table(table)
    expected = {name: text for name, (_, text) in TYPES.items() if name in table.column_names} | {"s.a.b": "1"}
    assert cells(path, list(expected)) == {name: [text, None, text] * 10 for name, text in expected.items()}
    assert prepared(path, target="y").schema.columns == list(expected)
    warnings = notes()
    assert "left out column 's.c'" in warnings and "left out column 'deep'" in warnings
    assert "s.a.b" not in kinds(prepared(path, target="y", ignore=("s",)))


def test_parquet_columns_that_share_a_name_are_read_if_their_leaves_do_not(tmp_path):
    columns = [[1], [{"a": 2}], [3], [{"b": 4}], [5]]
    pq.write_table(pa.table(columns, names=["", "s", "", "s", "y"]), tmp_path / "t.parquet")
    assert cells(tmp_path / "t.parquet") == {"s.a": ["2"], "s.b": ["4"], "y": ["5"]}
    assert cells(tmp_path / "t.parquet", ["s.b"]) == {"s.b": ["4"]}
