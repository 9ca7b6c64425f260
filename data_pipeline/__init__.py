"""From a user's files to shuffled batches: schema, encoder, shards, row order and the DataModule."""

from typing import TYPE_CHECKING

from data_pipeline.errors import InputError, exports
from data_pipeline.options import PrepareOptions

if TYPE_CHECKING:
    from data_pipeline.dataset.datamodule import TableDataModule
    from data_pipeline.preparation.pipeline import prepare

__all__ = ["InputError", "PrepareOptions", "TableDataModule", "prepare"]
__getattr__ = exports(__name__, TableDataModule="dataset.datamodule", prepare="preparation.pipeline")
