"""`predict` on CPUs, for a model that scores NumPy's arrays. This module does not import torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from cluster.core.options import PredictOptions
from cluster.scoring.columns import kept_names, prediction_columns, prediction_names
from cluster.scoring.rows import batch_rows, new_rows
from data_pipeline.core.options import ReadOptions
from data_pipeline.dataset.schema import Schema
from data_pipeline.readers.writing import write_tables


class ArrayModel(Protocol):
    """As the module of a `TableModel`."""

    schema: Schema

    def __call__(self, codes: np.ndarray, numbers: np.ndarray) -> np.ndarray: ...


class ArrayPredictor:
    """Writes what `TableModel.predict` writes, but gives no reasons."""

    def __init__(self, run: Path, model: ArrayModel) -> None:
        self.run = run
        self.model = model

    def predict(self, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
        schema = self.model.schema
        stream = new_rows(self.run, sources, reading, kept_names(options, prediction_names(schema.target)))

        def tables() -> Iterator[pa.Table]:
            for rows in stream:
                for start in range(0, len(rows.codes), batch_rows(schema)):
                    batch = slice(start, start + batch_rows(schema))
                    outputs = self.model(np.asarray(rows.codes[batch]), np.asarray(rows.numbers[batch]))
                    kept = {name: values[batch] for name, values in rows.columns.items()}
                    yield pa.table(kept | prediction_columns(outputs, schema.target))

        return write_tables(out, tables())
