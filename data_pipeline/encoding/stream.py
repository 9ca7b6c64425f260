"""Read and encode new rows for a trained model: for `evaluate`, `predict` and the estimators.

Separate processes may each read a part of a source, with warnings that still speak of the whole.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.drift import Drift
from data_pipeline.dataset.prefetch import prefetched, results_in_order
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.labels import encode_labels, labelled, report_left_out
from data_pipeline.encoding.target_survey import Extremes
from data_pipeline.encoding.values.observations import Observations
from data_pipeline.options import ReadOptions
from data_pipeline.progress import log
from data_pipeline.readers.file_splits import copied, cut_files, find_types, group_splits
from data_pipeline.readers.formats.columnar import batches_in_memory
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch
from data_pipeline.readers.table import FileSplit, Table, match_name, read_splits

MAX_ENCODING_THREADS = 4
"""More would wait for the one thread that parses."""


class Tally(Protocol):
    """Counts what is doubtful in some rows, to warn of it once. It is merged as `Observations` are."""

    def findings(self) -> Any: ...

    def merge(self, findings: Any) -> None: ...

    def report(self) -> None: ...


class EmptyRows(Observations):
    """Counts the rows to predict that have no value at all."""

    def __init__(self) -> None:
        self.count = 0

    def report(self) -> None:
        if self.count:
            log.warning(f"{self.count:,} row(s) are empty. Each has a prediction too, so that rows stay in step.")


@dataclass
class SourcePart:
    """Stands in for a source's paths. Reading it gives the rows of `splits`, and leaves its tallies here."""

    table: Table
    splits: Sequence[FileSplit] = ()
    tallies: list[Tally] = field(default_factory=list)

    def record_batches(self, names: Sequence[str]) -> Generator[RecordBatch, None, None]:
        warnings = CellWarnings()
        yield from read_splits(self.splits, names, lambda _: None, warnings)
        self.tallies.append(warnings)


def conclude(sources: object, *tallies: Tally) -> None:
    """Report the tallies after the last row. A part of a source keeps them instead."""
    if isinstance(sources, SourcePart):
        sources.tallies += tallies
        return
    for tally in tallies:
        tally.report()


def cut_into_parts(table: Table, split_bytes: int, spread: Any) -> list[list[FileSplit]]:
    """Cut a table into parts, in the order of its rows: each split of a large file, or several small files.

    spread: runs tasks, as for `prepare`.
    """
    cuts = cut_files(table.files, split_bytes, lambda tasks: spread(tasks, lambda _: None))
    whole_or_cut = groupby(chain.from_iterable(cuts), key=lambda split: split.within is None)
    return [part for _, splits in whole_or_cut for part in group_splits(splits, split_bytes)]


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
    targets = [target.name for target in encoder.schema.targets]
    if with_labels:
        names += targets
    part = sources if isinstance(sources, SourcePart) else None
    table = sources.table if isinstance(sources, SourcePart) else Table(sources, options, encoder.expected)
    names += [name for name in optional if all(match_name(name, file.names) for file in table.files)]
    names = list(dict.fromkeys(names))
    if not (part and part.splits):  # a source is checked once, before it is cut into parts
        table.require(names, in_every_file=targets)
        find_types(table, copy)
    batches = part.record_batches(names) if part else table.record_batches(names, activity)
    encoded = _encode(encoder, prefetched(batches), options, with_labels, part)
    return (batch._replace(copies=copied(batch.cells, table, copy)) for batch in encoded)


def encode_columns(encoder: Encoder, columns: Sequence[pa.Array | pa.ChunkedArray]) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the numbers of a table in memory, whose columns are in the order of `schema.columns`."""
    batches = batches_in_memory(columns, encoder.schema.columns)
    encoded = list(_encode(encoder, batches, ReadOptions(), with_labels=False, part=None))
    codes = np.concatenate([batch.codes for batch in encoded])
    numbers = np.concatenate([batch.numbers for batch in encoded])
    return codes, numbers


class _Doubts(Observations):
    """All that one pass over new rows gathers for its warnings."""

    def __init__(self, encoder: Encoder) -> None:
        self.target = encoder.schema.target
        self.left_out = Counter[str]()
        self.cells = CellWarnings()
        self.drift = Drift(encoder.schema, encoder.profiles)
        self.extremes = Extremes(self.target.name)

    def report(self) -> None:
        report_left_out(self.left_out)
        self.cells.report()
        self.drift.report()
        self.extremes.report(self.target.mean)


def _encode(
    encoder: Encoder, batches: Iterator[RecordBatch], options: ReadOptions, with_labels: bool, part: SourcePart | None
) -> Iterator[EncodedBatch]:
    """Several batches are encoded at once, while the caller scores the last. The warnings follow the last batch."""
    schema = encoder.schema
    missing = (*schema.missing, *options.missing)
    doubts = _Doubts(encoder)
    if with_labels:
        names = [target.name for target in schema.targets]
        batches = labelled(batches, names, schema.target.weight, missing, options, doubts.left_out)

    def encode(batch: RecordBatch) -> tuple[EncodedBatch, CellWarnings]:
        warnings = CellWarnings()
        codes, numbers = encoder.encode(batch.dictionary_encoded(), options, warnings)
        labels = encode_labels(batch, schema, missing, options) if with_labels else None
        return EncodedBatch(batch, codes, numbers, labels), warnings

    def tallied() -> Generator[EncodedBatch, None, None]:
        threads = min(-(-pa.cpu_count() // 4), MAX_ENCODING_THREADS)  # the model takes most of the time
        with ThreadPoolExecutor(threads) as pool:
            for encoded, warnings in results_in_order((pool.submit(encode, batch) for batch in batches), threads):
                doubts.cells.merge(warnings.findings())
                doubts.drift.add(encoded.codes, encoded.numbers)
                if encoded.target is not None and not (schema.further or schema.target.classes):
                    doubts.extremes.add(encoded.cells, encoded.target)
                yield encoded

    yield from prefetched(tallied())
    conclude(part, doubts)
