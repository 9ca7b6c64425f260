"""A prepared dataset as a LightningDataModule."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import Tensor

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import Batches, BatchLoader, UserLoader
from data_pipeline.dataset.order import VALIDATION_ROWS, default_batch_size

VALIDATION_USERS = 8192
SCORED_ROWS = 4096
SCORED_VALUES = 1 << 20
GPU_SCORED_VALUES = 1 << 23


def global_seed() -> int:
    """The seed that Lightning's `seed_everything` was given, or else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class TableDataModule(LightningDataModule):
    """Serves each worker its share of every global batch.

    batch_size: rows in a step over all workers. By default it follows the size of the table.
    seed: of the rows' order. By default it is that of `seed_everything`, or else 0.
    """

    def __init__(self, folder: str | Path | Dataset, batch_size: int | None = None, seed: int | None = None) -> None:
        super().__init__()
        self.dataset = folder if isinstance(folder, Dataset) else Dataset(folder)
        self.batch_size = batch_size or default_batch_size(self.dataset.rows["train"])
        self.seed = global_seed() if seed is None else seed
        self.interleave = 1
        """The value of `--interleave`. On several nodes that read from S3, set it to a multiple of their number."""
        self.steps: int | None = None
        """The steps that training takes, if known. Shards are then fetched ahead across epochs too."""

    def train_dataloader(self) -> BatchLoader:
        return self._loader("train", self.batch_size, seed=self.seed, interleave=self.interleave, steps=self.steps)

    def val_dataloader(self) -> BatchLoader:
        most_rows = VALIDATION_USERS if self.dataset.schema.is_log else VALIDATION_ROWS
        return self._loader("valid", self._scoring_batch_size(), most_rows=most_rows)

    def test_dataloader(self) -> BatchLoader:
        return self._loader("test", self._scoring_batch_size())

    def predict_dataloader(self) -> BatchLoader:
        return self.test_dataloader()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Pin the batch's memory, so that it travels while a GPU still works on the steps before it."""
        if not self._on_gpu() or isinstance(batch, Batches):
            return batch
        return type(batch)(*(each.pin_memory() if isinstance(each, Tensor) and each.is_cpu else each for each in batch))

    def rank_and_world_size(self) -> tuple[int, int]:
        """Which share of each batch this process gets."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _on_gpu(self) -> bool:
        return self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _scoring_batch_size(self) -> int:
        """The kernels score rows faster than Python can hand them over one small batch at a time."""
        schema = self.dataset.schema
        if schema.is_log:
            return max(self.batch_size, SCORED_ROWS)
        _, workers = self.rank_and_world_size()
        values = GPU_SCORED_VALUES if self._on_gpu() else SCORED_VALUES
        return max(self.batch_size, workers * values // max(len(schema.feature_of), schema.target.outputs))

    def _loader(self, split: str, size: int, **settings: Any) -> BatchLoader:
        rank, world_size = self.rank_and_world_size()
        loader_class = UserLoader if self.dataset.schema.is_log else BatchLoader
        return loader_class(self.dataset, split, size, rank=rank, workers=world_size, **settings)
