import numpy as np
import pytest

from data_pipeline import InputError
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import BatchLoader
from data_pipeline.dataset.negative_sample import with_sampled_negatives
from tests.tables import prepared, split_rows


@pytest.fixture
def sharded(mixed_csv, monkeypatch):
    monkeypatch.setattr("data_pipeline.preparation.splitters.SHARD_BYTES", 40_000)
    dataset = prepared(mixed_csv, target="bought", ignore=("spend", "tier"))
    assert len(dataset.shards["train"]) == 3
    return dataset


def epoch(dataset: Dataset, workers: int) -> np.ndarray:
    loaders = [BatchLoader(dataset, "train", 128, seed=0, rank=rank, workers=workers) for rank in range(workers)]
    return np.concatenate([batch.row for step in zip(*loaders, strict=True) for batch in step])


def test_an_epoch_has_every_positive_row_and_the_share_of_the_negative_ones_that_the_seed_draws(sharded):
    whole = split_rows(sharded, "train")
    positives, negatives = set(whole.row[whole.target == 1]), set(whole.row[whole.target == 0])
    sample = with_sampled_negatives(sharded, 0.25, seed=0)
    rows = epoch(sample, 1)
    assert len(rows) == len(set(rows)) == sample.rows["train"] and positives < set(rows)
    assert len(negatives & set(rows)) == round(0.25 * len(negatives))
    assert np.array_equal(epoch(with_sampled_negatives(sample, 0.25, seed=0), 3), rows)
    shared = negatives & set(rows) & set(epoch(with_sampled_negatives(sharded, 0.25, seed=1), 1))
    assert len(shared) == pytest.approx(len(negatives) / 16, rel=0.3)
    assert np.array_equal(split_rows(sample, "valid").row, split_rows(sharded, "valid").row)
    assert with_sampled_negatives(sample, 1, seed=0) is sharded


@pytest.mark.parametrize(("rate", "cause"), [(1e-5, "keeps none"), (0.002, "Raise the rate")])
def test_a_rate_that_would_lose_positive_rows_or_keep_no_negative_one_is_refused(sharded, rate, cause):
    with pytest.raises(InputError, match=cause):
        epoch(with_sampled_negatives(sharded, rate, seed=0), 1)
