"""A changed byte in a stored file is an error that names the file."""

import shutil

import numpy as np
import pytest

from data_pipeline import InputError
from data_pipeline.dataset.catalogue import Catalogue, copy_histories
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import BatchLoader
from tests.logs import events, write_log
from tests.tables import prepared


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture
def folder(clicks, tmp_path):
    return shutil.copytree(clicks.folder, tmp_path / "dataset")


@pytest.mark.parametrize("name", ["train-00000.arrow", "encoder.arrow"])
def test_a_flipped_bit_in_a_dataset_is_named_when_it_is_read(mixed_dataset, tmp_path, name):
    folder = shutil.copytree(mixed_dataset.folder, tmp_path / "dataset")
    flip_a_bit(folder / name)
    with pytest.raises(InputError, match=f"/{name} has changed"):
        Dataset(folder).read("train", 0)


def test_a_damaged_shard_is_refused_every_time(folder):
    flip_a_bit(folder / "train-00001.arrow")
    dataset = Dataset(folder)
    for _ in range(2):
        with pytest.raises(InputError, match="has changed"):
            dataset.read("train", 1)


def test_only_shards_that_have_changed_since_a_time_are_verified_ahead(folder):
    flip_a_bit(damaged := folder / "train-00001.arrow")
    Dataset(folder).verify(changed_since=damaged.stat().st_ctime + 1)
    with pytest.raises(InputError, match=r"train-00001\.arrow has changed"):
        Dataset(folder).verify(changed_since=damaged.stat().st_ctime)


def notices(folder, rank, workers, batch_size):
    dataset = Dataset(folder)
    dataset.share_verification(rank, workers, batch_size)
    try:
        list(BatchLoader(dataset, "train", batch_size, seed=0, rank=rank, workers=workers))
    except InputError as error:
        return "has changed" in str(error)
    return False


@pytest.mark.parametrize("shard", range(3))
def test_some_worker_notices_a_damaged_shard_and_with_usual_batches_only_one_verifies_it(folder, shard):
    flip_a_bit(folder / f"train-0000{shard}.arrow")
    assert [notices(folder, rank, 3, 128) for rank in range(3)] == [rank == shard for rank in range(3)]
    for batch_size in (32, 2500):  # a worker has no rows, or none of some shard
        assert any(notices(folder, rank, 3, batch_size) for rank in range(3))


def test_a_flipped_bit_in_the_histories_is_named(tmp_path):
    dataset = prepared(write_log(tmp_path / "log.csv", events()), user="who", item="what")
    copy_histories(dataset, dataset.folder)
    flip_a_bit(dataset.folder / "histories.arrow")
    with pytest.raises(InputError, match=r"histories\.arrow has changed"):
        Catalogue(dataset.folder).histories(np.arange(2))
