import numpy as np
import pytest

from data_pipeline.dataset.order import RowOrder, worker_share
from data_pipeline.loading.loader import BatchLoader
from data_pipeline.preparation import shards
from tests.tables import all_rows, prepared, split_rows, write_csv


@pytest.fixture(scope="module")
def sorted_by_label(tmp_path_factory):
    rows = np.arange(5003)
    path = write_csv(tmp_path_factory.mktemp("sorted") / "t.csv", {"x": rows / 7, "y": (rows > 2500).astype(int)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 20_000)
        dataset = prepared(path, target="y")
    assert len(dataset.shards["train"]) > 5
    return dataset


def global_batches(dataset, workers, epoch=0, size=100):
    loaders = [BatchLoader(dataset, "train", size, seed=3, rank=rank, workers=workers) for rank in range(workers)]
    for loader in loaders:
        loader.set_epoch(epoch)
    return [np.concatenate([batch.row for batch in batches]).tolist() for batches in zip(*loaders, strict=True)]


@pytest.mark.parametrize("workers", [2, 3, 7, 64])
def test_every_row_is_seen_once_an_epoch_in_the_same_batch_whatever_the_worker_count(sorted_by_label, workers):
    batches = global_batches(sorted_by_label, workers)
    assert batches == global_batches(sorted_by_label, 1)
    assert sorted(np.concatenate(batches)) == sorted(split_rows(sorted_by_label, "train").row)


def test_epochs_differ(sorted_by_label):
    first, second = (global_batches(sorted_by_label, 1, epoch)[0] for epoch in (0, 1))
    assert len(set(first) & set(second)) < 40


def test_batches_of_a_source_sorted_by_label_are_as_mixed_as_a_full_shuffle(sorted_by_label):
    shares = np.array([(np.array(batch) > 2500).mean() for batch in global_batches(sorted_by_label, 1)[:-1]])
    assert shares.std() < 1.4 * np.sqrt(0.25 / 100)


def test_a_batch_holds_its_rows_own_values(sorted_by_label):
    truth = all_rows(sorted_by_label)
    for batch in BatchLoader(sorted_by_label, "train", 999, seed=0, rank=1, workers=2):
        for found, expected in zip(batch[:5], truth.take(batch.row.numpy()), strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(20))
def test_any_shards_batches_and_workers_cover_an_epoch_once(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 30_000, random.integers(1, 5)).tolist()
    batch, workers = random.integers(500, 5000), random.integers(1, 9)
    order, seen = RowOrder(sizes, seed, epoch=1), [np.zeros(size, dtype=int) for size in sizes]
    for first in range(0, sum(sizes), batch):
        for rank in range(workers):
            start, stop = worker_share(min(batch, sum(sizes) - first), rank, workers)
            for shard, rows in order.locate(first + start, first + stop):
                np.add.at(seen[shard], rows, 1)
    assert all((counts == 1).all() for counts in seen)
