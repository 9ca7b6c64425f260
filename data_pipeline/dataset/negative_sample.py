"""`--negative-rate`: a dataset whose training split has all positive rows, and a share of the negative ones."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.records import taken
from data_pipeline.errors import InputError
from data_pipeline.randomness import uniform

NEGATIVE = 0
REMEMBERED_SHARDS = 64
"""More shards are remembered than a loader reads side by side."""


def with_sampled_negatives(dataset: Dataset, rate: float | None, seed: int) -> Dataset:
    return dataset.stored if rate is None or rate == 1 else NegativeSample(dataset.stored, rate, seed)


class NegativeSample(Dataset):
    """A view of a dataset. Its other splits and its schema are those of the whole.

    Training rows are shuffled across the shards, so each shard keeps the same share of its rows: its positive ones,
    and as many negative ones as fill that share. The row order is then known without reading a shard.
    """

    def __init__(self, whole: Dataset, rate: float, seed: int) -> None:
        target = whole.schema.target
        if target.task != "binary":
            raise InputError(f"--negative-rate needs two classes, but {target.name!r} is a {target.task} target.")
        negatives, positives = target.counts
        kept_negatives = round(rate * negatives)
        if not kept_negatives:
            raise InputError(f"--negative-rate {rate:g} keeps none of the {negatives:,} negative training rows.")
        vars(self).update(vars(whole))
        self._whole = whole
        self.rate = rate
        self.seed = seed
        self.share = (positives + kept_negatives) / (positives + negatives)

        shards = whole.shards["train"]
        ends = np.rint(self.share * np.cumsum([shard.rows for shard in shards])).astype(int)
        sizes = np.diff(ends, prepend=0).tolist()
        kept = [replace(shard, rows=size) for shard, size in zip(shards, sizes, strict=True)]
        self.shards = whole.shards | {"train": kept}
        self.rows = whole.rows | {"train": sum(sizes)}
        self._kept_rows = lru_cache(maxsize=REMEMBERED_SHARDS)(self._draw_rows)

    @property
    def stored(self) -> Dataset:
        return self._whole

    def stored_rows(self, split: str, index: int, rows: np.ndarray) -> np.ndarray:
        return self._kept_rows(index)[rows] if split == "train" else rows

    def records(self, split: str, index: int) -> np.ndarray:
        records = self.stored.records(split, index)
        return taken(records, self._kept_rows(index)) if split == "train" else records

    def _draw_rows(self, index: int) -> np.ndarray:
        records = self.stored.records("train", index)
        size = self.shards["train"][index].rows
        is_negative = records["target"] == NEGATIVE
        if (~is_negative).sum() > size:
            raise InputError(f"--negative-rate {self.rate:g} leaves a shard with no negative row. Raise the rate.")
        draws = np.where(is_negative, uniform(records["row"], self.seed, "negatives"), -1)
        return np.sort(np.argpartition(draws, size - 1)[:size])

    def code_counts(self) -> np.ndarray:
        """The counts that are expected in the sample."""
        return super().code_counts() * np.float32(self.share)
