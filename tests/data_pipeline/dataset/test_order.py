import numpy as np
import pytest

from data_pipeline.dataset.loader import BatchLoader
from data_pipeline.dataset.order import Lanes, RowOrder, worker_share
from data_pipeline.preparation import splitters as shards
from data_pipeline.randomness import permutation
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


def global_batches(dataset, workers, epoch=0, size=100, interleave=1):
    shared = {"seed": 3, "workers": workers, "interleave": interleave}
    loaders = [BatchLoader(dataset, "train", size, rank=rank, **shared) for rank in range(workers)]
    for loader in loaders:
        loader.set_epoch(epoch)
    return [np.concatenate([batch.row for batch in batches]).tolist() for batches in zip(*loaders, strict=True)]


@pytest.mark.parametrize("workers", [2, 3, 7, 64])
@pytest.mark.parametrize("interleave", [1, 3, 16])
def test_every_row_is_seen_once_an_epoch_in_the_same_batch_whatever_the_worker_count(
    sorted_by_label, workers, interleave
):
    batches = global_batches(sorted_by_label, workers, interleave=interleave)
    assert batches == global_batches(sorted_by_label, 1, interleave=interleave)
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
    lanes = Lanes(sum(sizes), batch, random.choice([1, 2, 5, 16, 256]))
    for index in range(-(-sum(sizes) // batch)):
        for rank in range(workers):
            for row_range in lanes.row_ranges(index, *worker_share(lanes.size(index), rank, workers)):
                for shard, rows in order.locate(*row_range):
                    np.add.at(seen[shard], rows, 1)
    assert all((counts == 1).all() for counts in seen)


@pytest.mark.parametrize("size", [1, 16_383, 50_001, 5_000_003])
def test_a_shard_comes_in_shuffled_blocks_as_stored_runs_were_trained(size):
    order = RowOrder([size], seed=5, epoch=2)
    blocks = permutation(-(-size // order.block), 5, "blocks", 2, 0)
    expected = (blocks[:, None] * order.block + np.arange(order.block)).ravel()
    ((_, rows),) = order.locate(0, size)
    assert np.array_equal(rows, expected[expected < size])


@pytest.mark.parametrize("seed", range(5))
def test_a_node_needs_its_share_of_the_shards_and_two_more_at_most(seed):
    random = np.random.default_rng(seed)
    sizes = [int(random.integers(2000, 3000))] * 48
    nodes, workers = random.choice([2, 4, 8]), random.choice([1, 2, 8])
    order, lanes = RowOrder(sizes, seed, epoch=0), Lanes(sum(sizes), 4096, 16)
    needed = [set() for _ in range(nodes)]
    for index in range(-(-sum(sizes) // 4096)):
        for rank in range(nodes * workers):
            for row_range in lanes.row_ranges(index, *worker_share(lanes.size(index), rank, nodes * workers)):
                needed[rank // workers].update(shard for shard, _ in order.locate(*row_range))
    assert max(map(len, needed)) <= 48 / nodes + 2
