import json
import shutil
import subprocess
import sys
import time

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from data_pipeline import InputError, PrepareOptions, prepare
from data_pipeline.dataset.folder import MANIFEST_FILE, Dataset
from data_pipeline.storage.atomic import SCRATCH, new_folder
from data_pipeline.synthetic import generate

OPTIONS = PrepareOptions(target="bought")


def test_a_folder_with_the_users_files_is_left_alone(mixed_csv, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match=r"in use|in its way"):
            prepare(mixed_csv, out, OPTIONS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_two_jobs_cannot_write_one_folder(mixed_csv, tmp_path):
    with new_folder(tmp_path / "out"), pytest.raises(InputError, match="in use by another job"):
        prepare(mixed_csv, tmp_path / "out", OPTIONS)


def test_a_killed_prepare_leaves_no_dataset_and_the_same_command_works_again(tmp_path, t2g):
    generate("clicks", 20_000, tmp_path / "clicks.txt")
    out = tmp_path / "out"
    arguments = ["prepare", tmp_path / "clicks.txt", "--format", "criteo", "--out", out]
    with subprocess.Popen([sys.executable, "-m", "cluster", *arguments]) as process:
        while not (out / SCRATCH).exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    refused = t2g("train", out, "--out", tmp_path / "run", "--device", "cpu")
    assert refused.status == 2 and "whole" in refused.err
    assert t2g(*arguments, "--json").json["rows"]["train"] == 16_000


def test_a_dataset_with_a_cut_off_shard_or_from_a_later_release_is_refused(mixed_dataset, tmp_path):
    copy = shutil.copytree(mixed_dataset.folder, tmp_path / "copy")
    shard = copy / mixed_dataset.shards["valid"][0].file
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut off"):
        Dataset(copy)
    (copy / MANIFEST_FILE).write_text(json.dumps(json.loads((copy / MANIFEST_FILE).read_text()) | {"version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        Dataset(copy)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, dict, lambda x: [pa.table(x)]])
def test_prepare_says_that_it_takes_files_and_not_a_table_in_memory(tmp_path, make):
    with pytest.raises(InputError, match=r"takes the paths of files, not a \w+\. Save a table in memory as Parquet"):
        prepare(make({"x": [1, 2], "bought": [0, 1]}), tmp_path / "out", OPTIONS)
