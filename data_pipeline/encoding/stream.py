"""The one loop that reads and encodes new rows for a trained model: for `evaluate`, `predict` and the estimators."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_pipeline.core.options import ReadOptions
from data_pipeline.core.prefetch import prefetched
from data_pipeline.dataset.drift import Drift
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.labels import encode_target, labelled, report_left_out
from data_pipeline.encoding.outliers import Extremes
from data_pipeline.encoding.parts import SourcePart, conclude
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.copying import copied, find_types
from data_pipeline.readers.formats.columnar import batches_in_memory
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.table import Table, match_name


class EncodedBatch(NamedTuple):
    """A record batch, and what the model takes of it."""

    cells: RecordBatch
    codes: np.ndarray
    """(rows, entries) int32."""
    numbers: np.ndarray
    """(rows, numeric features) float32."""
    target: np.ndarray | None
    """(rows,) float64, if labels were asked for: the value, or the index of the class."""
    copies: Mapping[str, pa.Array] = {}


def encode_source(
    encoder: Encoder,
    sources: Sequence[str | Path] | SourcePart,
    options: ReadOptions,
    activity: str,
    *,
    keep: Sequence[str] = (),
    copy: Sequence[str] = (),
    optional: Sequence[str] = (),
    with_labels: bool = False,
) -> Iterator[EncodedBatch]:
    """The rows of some files, in order. A missing file or column is an error at once, before any row is read.

    activity: what the progress bar is called.
    keep: more columns to read, which `cells` then holds.
    copy: the same, for those that `copies` holds in their own types.
    optional: the same, for those that are read only if every file has them.
    with_labels: also encode the target. Rows without a label are then an error, or left out if the options say so.
    """
    names = [*encoder.schema.columns, *keep, *copy]
    if with_labels:
        names.append(encoder.schema.target.name)
    part = sources if isinstance(sources, SourcePart) else None
    table = sources.table if isinstance(sources, SourcePart) else Table(sources, options, encoder.expected)
    names += [name for name in optional if all(match_name(name, file.names) for file in table.files)]
    names = list(dict.fromkeys(names))
    if not (part and part.splits):  # a source is checked once, before it is cut into parts
        table.require(names, in_every_file=[encoder.schema.target.name])
        find_types(table, copy)
    batches = part.record_batches(names) if part else table.record_batches(names, activity)
    encoded = _Encoding(encoder, options, with_labels).run(prefetched(batches), part)
    return (batch._replace(copies=copied(batch.cells, table, copy)) for batch in encoded)


def encode_columns(encoder: Encoder, columns: Sequence[pa.Array | pa.ChunkedArray]) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the numbers of a table in memory, whose columns are in the order of `schema.columns`."""
    batches = batches_in_memory(columns, encoder.schema.columns)
    encoded = list(_Encoding(encoder, ReadOptions(), with_labels=False).run(batches))
    codes = np.concatenate([batch.codes for batch in encoded])
    numbers = np.concatenate([batch.numbers for batch in encoded])
    return codes, numbers


class _Encoding:
    """One pass over new rows, with all that it gathers for its warnings."""

    def __init__(self, encoder: Encoder, options: ReadOptions, with_labels: bool) -> None:
        self.encoder = encoder
        self.options = options
        self.with_labels = with_labels
        self.target = encoder.schema.target
        self.missing = (*encoder.schema.missing, *options.missing)
        self.left_out = Counter[str]()
        self.cell_warnings = CellWarnings()
        self.drift = Drift(encoder.schema, encoder.profiles)
        self.extremes = Extremes(self.target.name)

    def run(self, batches: Iterator[RecordBatch], part: SourcePart | None = None) -> Iterator[EncodedBatch]:
        """The next batch is encoded while the caller scores the last. The warnings follow the last batch."""
        if self.with_labels:
            batches = labelled(batches, self.target.name, self.target.weight, self.missing, self.options, self.left_out)
        yield from prefetched(self._encode(batches))
        conclude(part, self)

    def findings(self) -> list[Any]:
        return [self.left_out, self.cell_warnings.findings(), self.drift.findings(), self.extremes.findings()]

    def merge(self, findings: list[Any]) -> None:
        left_out, of_cells, drift, extremes = findings
        self.left_out.update(left_out)
        self.cell_warnings.merge(of_cells)
        self.drift.merge(drift)
        self.extremes.merge(extremes)

    def report(self) -> None:
        report_left_out(self.left_out)
        self.cell_warnings.report()
        self.drift.report()
        self.extremes.report(self.target.mean)

    def _encode(self, batches: Iterable[RecordBatch]) -> Generator[EncodedBatch, None, None]:
        for batch in batches:
            codes, numbers = self.encoder.encode(batch.dictionary_encoded(), self.options, self.cell_warnings)
            self.drift.add(codes, numbers)
            target = self._encode_target(batch) if self.with_labels else None
            yield EncodedBatch(batch, codes, numbers, target)

    def _encode_target(self, batch: RecordBatch) -> np.ndarray:
        values = encode_target(batch, self.target, self.missing, self.options)
        if not self.target.classes:
            self.extremes.add(batch, values)
        return values
