"""How a source is cut into file splits, and when the work on them is interrupted, never shows in the dataset."""

import gzip
import os
import pickle
import time
from functools import partial

import numpy as np
import polars as pl
import pytest

from data_pipeline import InputError, PrepareOptions, prepare
from data_pipeline.dataset.folder import Dataset
from data_pipeline.preparation.journal import in_processes, in_turn
from data_pipeline.readers import table as reading
from tests.tables import mixed_table, prepared, write_csv

TABLE = mixed_table(900) | {"day": [f"2024-01-{1 + n * 7 % 28:02}" for n in range(900)]}
SMALL = 0.011


@pytest.fixture(scope="module")
def uncut(tmp_path_factory):
    """The dataset of TABLE, read in one file split."""
    return prepared(write_csv(tmp_path_factory.mktemp("uncut") / "table.csv", TABLE), target="bought")


def columnar(path, write, **options):
    write(pl.read_csv(write_csv(path.with_suffix(".csv"), TABLE)), path, **options)
    return path


SOURCES = {
    "plain.csv": partial(write_csv, columns=TABLE),
    "windows.csv": partial(write_csv, columns=TABLE, lineterminator="\r\n", delimiter=";"),
    "quoted.csv": partial(write_csv, columns=TABLE | {"city": [f"{x}\n,\n{x}\n" for x in TABLE["city"]]}),
    "groups.parquet": partial(columnar, write=pl.DataFrame.write_parquet, row_group_size=150),
    "batches.arrow": partial(columnar, write=pl.DataFrame.write_ipc, record_batch_size=150),
}


def count_encoding_tasks(source, out, options):
    counts = []

    def counting(tasks, advance):
        counts.append(sum(task.args[1].name.startswith("encode-") for task in tasks))
        return in_turn(tasks, advance)

    prepare(source, out, options, counting)
    return max(counts)


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in SOURCES]
    + [("plain.csv", split) for split in ({"split": "stratified"}, {"time_column": "day"}, {"max_vocabulary": 5})],
)
def test_the_size_of_file_splits_does_not_change_the_dataset(tmp_path, name, options):
    source = SOURCES[name](tmp_path / name)
    tasks = count_encoding_tasks(
        source, tmp_path / "cut", PrepareOptions(target="bought", split_megabytes=SMALL, **options)
    )
    assert tasks == 1 if name == "quoted.csv" else tasks > 2
    assert Dataset(tmp_path / "cut").fingerprint == prepared(source, target="bought", **options).fingerprint


def test_nor_does_it_change_the_sample_of_a_logs_last_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("data_pipeline.preparation.steps.fit_encoder.SAMPLE_ROWS", 200)
    random = np.random.default_rng(0)
    moments = np.arange(4000)
    amounts = np.round(random.normal(moments / 400), 1)
    source = write_csv(tmp_path / "log.csv", {"at": moments, "amount": amounts, "y": random.integers(2, size=4000)})
    fingerprints = set()
    for megabytes in (0.005, 64):
        options = PrepareOptions(target="y", time_column="at", split_megabytes=megabytes)
        count_encoding_tasks(source, tmp_path / str(megabytes), options)
        fingerprints.add(Dataset(tmp_path / str(megabytes) / "refit").fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize("split", ["random", "stratified"])
def test_the_steps_after_the_survey_share_out_a_compressed_file(tmp_path, monkeypatch, split):
    plain = write_csv(tmp_path / "table.csv", TABLE)
    expected = prepared(plain, target="bought", split=split)
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    monkeypatch.setattr("data_pipeline.readers.text.BLOCK_CHARACTERS", 10_000)
    options = PrepareOptions(target="bought", split_megabytes=0.005, split=split)
    assert count_encoding_tasks(tmp_path / "table.csv.gz", tmp_path / "cut", options) > 2
    assert Dataset(tmp_path / "cut").fingerprint == expected.fingerprint


def test_processes_give_the_dataset_of_threads(tmp_path, monkeypatch, uncut):
    monkeypatch.setattr("data_pipeline.preparation.pipeline.MIN_CELLS_FOR_PROCESSES", 0)
    source = write_csv(tmp_path / "table.csv", TABLE)
    assert prepared(source, target="bought", split_megabytes=SMALL).fingerprint == uncut.fingerprint


def test_a_task_that_is_sent_to_another_process_reads_a_time_of_plain_decimals(tmp_path):
    def sending(tasks, advance):
        return in_turn(pickle.loads(pickle.dumps(tasks)), advance)

    source = write_csv(tmp_path / "table.csv", TABLE | {"at": [f"1.{n:03}" for n in range(900)]})
    prepare(source, tmp_path / "sent", PrepareOptions(target="bought", time_column="at"), sending)
    assert Dataset(tmp_path / "sent").fingerprint == prepared(source, target="bought", time_column="at").fingerprint


def test_a_process_that_holds_large_vocabularies_is_not_replaced(monkeypatch):
    def hold(size, advance):
        vars(np).setdefault("held", []).append(np.ones(size, np.uint8))
        time.sleep(1.1 if size else 0)  # Loky looks at the memory once a second
        return os.getpid()

    monkeypatch.setattr("pyarrow.cpu_count", lambda: 1)
    with in_processes() as spread:
        (process,) = set(spread([partial(hold, size) for size in (0, 400_000_000, 0)], abs))
    assert process != os.getpid()


def test_the_processes_end_at_once_when_a_task_fails(monkeypatch):
    def work(number, advance):
        if number == 1:
            raise InputError("bad row")
        time.sleep(600 * number)
        return os.getpid()

    monkeypatch.setattr("pyarrow.cpu_count", lambda: 1)
    with pytest.raises(InputError, match="bad row"), in_processes() as spread:
        results = spread([partial(work, number) for number in range(20)], abs)
        process = next(results)
        next(results)
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def small_files(folder, suffix):
    """Nine parts in three folders. They differ in how they spell flags and ids, and one in the order of its columns."""
    rows = pl.read_csv(write_csv(folder.with_name("all.csv"), TABLE))[:180]
    for number, part in enumerate(rows.iter_slices(20)):
        flags = pl.Series("flag", (["true", "false"] if number % 2 else ["N", "Y"]) * 10)
        part = part.with_columns(flags, shop=pl.Series(["x", "7.0" if number % 3 else "7"] * 10))
        part = part.select(reversed(part.columns)) if number == 4 else part
        path = folder / f"k={number // 3}" / f"{number}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        part.write_csv(path) if suffix == ".csv" else part.write_parquet(path)
    return folder


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_small_files_share_record_batches_and_give_the_dataset_of_files_read_apart(tmp_path, monkeypatch, suffix):
    folder = small_files(tmp_path / "parts", suffix)
    table = reading.Table([folder], PrepareOptions(), reading.Expected())
    batches = reading.read_joining(map(reading.FileSplit.whole, table.files), table.names, int, table.warnings)
    assert list(map(len, batches)) == [80, 20, 80]

    joined = prepared(folder, target="bought", ignore=("age",))
    assert {"flag": 2, "shop": 2}.items() <= {each.name: each.values for each in joined.schema.features}.items()
    monkeypatch.setattr(reading, "MAX_JOINED_CELLS", 0)
    assert joined.fingerprint == prepared(folder, target="bought", ignore=("age",)).fingerprint


@pytest.mark.parametrize(
    ("line", "cause"),
    [("1,", "label in column 'y' is missing"), ("1,0,3", "3 fields"), ("Total,9", "totals"), ("x,y", "is repeated")],
)
def test_an_error_among_small_files_names_its_own_file_and_line(tmp_path, line, cause):
    for name, last_line in (("a", "5,1"), ("b", line), ("c", "6,0")):
        (tmp_path / f"{name}.csv").write_text(f"x,y\n1,0\n2,1\n{last_line}\n")
    with pytest.raises(InputError, match=rf"b\.csv, line 4: .*{cause}"):
        prepared(tmp_path / "*.csv", target="y")


def test_an_ignored_parquet_column_is_not_decoded(tmp_path):
    path = tmp_path / "table.parquet"
    pl.read_csv(write_csv(tmp_path / "table.csv", TABLE)).write_parquet(path)
    expected = prepared(path, target="bought", ignore=("age",))
    path.write_bytes(b"PAR1" + bytes(100) + path.read_bytes()[104:])  # the first column's first page
    assert prepared(path, target="bought", ignore=("age",)).fingerprint == expected.fingerprint
    with pytest.raises(InputError, match="damaged"):
        prepared(path, target="bought")


def test_threads_give_the_same_dataset_and_the_first_error(tmp_path, monkeypatch, uncut):
    source = write_csv(tmp_path / "table.csv", TABLE)
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 4)
    assert prepared(source, target="bought", split_megabytes=SMALL).fingerprint == uncut.fingerprint
    write_csv(source, TABLE | {"bought": [x if i not in (400, 800) else "" for i, x in enumerate(TABLE["bought"])]})
    with pytest.raises(InputError, match="line 402"):
        prepare(source, tmp_path / "out", PrepareOptions(target="bought", split_megabytes=SMALL))
    assert not (tmp_path / "out").exists()


def test_an_error_in_a_later_file_split_names_its_line_in_the_file(tmp_path):
    source = write_csv(tmp_path / "table.csv", TABLE)
    lines = source.read_text().splitlines(keepends=True)
    lines[776] = lines[776].rstrip() + ",1,2\n"
    source.write_text("".join(lines))
    with pytest.raises(InputError, match="line 777"):
        prepared(source, target="bought", split_megabytes=SMALL)
    assert list(tmp_path.iterdir()) == [source]


class Interrupting:
    def __init__(self, after=None):
        self.after, self.done = after, 0

    def __call__(self, tasks, advance):
        for task in tasks:
            if self.done == self.after:
                raise KeyboardInterrupt
            result = task(advance)
            self.done += 1
            yield result


def test_a_preparation_interrupted_again_and_again_does_each_task_once(tmp_path):
    source, options = write_csv(tmp_path / "table.csv", TABLE), PrepareOptions(target="bought", split_megabytes=SMALL)
    prepare(source, tmp_path / "whole", options, whole := Interrupting())
    for _ in range((whole.done - 1) // 4):
        with pytest.raises(KeyboardInterrupt):
            prepare(source, tmp_path / "broken", options, Interrupting(after=4))
        with pytest.raises(InputError, match="not a whole dataset"):
            Dataset(tmp_path / "broken")
    prepare(source, tmp_path / "broken", options, last := Interrupting())
    assert 1 <= last.done <= 4
    whole, broken = (
        {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*.*")}
        for folder in (tmp_path / "whole", tmp_path / "broken")
    )
    assert whole == broken


def test_work_on_a_source_that_has_changed_since_is_not_used(tmp_path, notes):
    source, options = write_csv(tmp_path / "table.csv", TABLE), PrepareOptions(target="bought", split_megabytes=SMALL)
    with pytest.raises(KeyboardInterrupt):
        prepare(source, tmp_path / "out", options, Interrupting(after=18))
    write_csv(source, mixed_table(900, seed=1))
    prepare(source, tmp_path / "out", options)
    assert "starts afresh" in notes()
    assert Dataset(tmp_path / "out").fingerprint == prepared(source, target="bought").fingerprint
