"""Rows as a model takes them, and those of files that are to be predicted. This module does not import torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import log
from data_pipeline.dataset.schema import Schema

if TYPE_CHECKING:
    from torch import Tensor

    from data_pipeline.encoding.stream import SourcePart

Files: TypeAlias = "Sequence[str] | SourcePart"
VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class EncodedRows:
    """Any number of rows, as a model takes them."""

    codes: np.ndarray | Tensor
    numbers: np.ndarray | Tensor
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Arrays with a value for each row, to be written beside the predictions."""


def batch_rows(schema: Schema) -> int:
    """How many rows are scored at once: fewer for a table with many columns or classes."""
    return max(1, VALUES_AT_ONCE // max(len(schema.feature_of), schema.target.outputs, 32))


class EmptyRows:
    """Counts the rows that have no value at all."""

    def __init__(self) -> None:
        self.count = 0

    def findings(self) -> int:
        return self.count

    def merge(self, findings: int) -> None:
        self.count += findings

    def report(self) -> None:
        if self.count:
            log.warning(f"{self.count:,} row(s) are empty. Each has a prediction too, so that rows stay in step.")


def new_rows(run: Path, sources: Files, reading: ReadOptions, keep: Sequence[str]) -> Iterator[EncodedRows]:
    """Every row of the files, with the columns in `keep`. A missing file or column is refused at once."""
    from data_pipeline.encoding.encoder import Encoder
    from data_pipeline.encoding.stream import conclude, encode_source

    batches = encode_source(Encoder.load(run), sources, reading, "predict", copy=keep)

    def rows() -> Iterator[EncodedRows]:
        empty_rows = EmptyRows()
        for batch in batches:
            empty_rows.count += int(batch.cells.blank().sum())
            yield EncodedRows(batch.codes, batch.numbers, columns=batch.copies)
        conclude(sources, empty_rows)

    return rows()
