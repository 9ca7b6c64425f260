"""An output is whole or absent."""

from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

from cluster.outcomes import outcome_of
from data_pipeline import InputError
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.atomic import copy_all_or_none, new_folder, replacing


def test_a_table_that_fails_half_way_leaves_no_file(tmp_path):
    def tables():
        yield pa.table({"a": [1]})
        raise InputError("half-way")

    with pytest.raises(InputError, match="half-way"):
        write_tables(tmp_path / "new/folder/out.csv", tables())
    assert not list(tmp_path.iterdir())


def test_a_failed_copy_of_several_files_leaves_none_of_them(tmp_path):
    (tmp_path / "first").write_text("1")
    with pytest.raises(FileNotFoundError), new_folder(tmp_path / "new/out"):
        copy_all_or_none([tmp_path / "first", tmp_path / "absent"], tmp_path / "new/out")
    assert [path.name for path in tmp_path.iterdir()] == ["first"]


@pytest.mark.parametrize(
    "write", [lambda: Path("/dev/full").write_text("x"), lambda: pl.DataFrame([1]).write_ipc("/dev/full")]
)
def test_a_full_disk_is_named_by_the_folder_that_was_being_written(tmp_path, write):
    with pytest.raises(OSError, match="No space") as raised, replacing(tmp_path / "file"):
        write()
    assert f"no room to write in {tmp_path}:" in outcome_of(raised.value).message
