"""A source in parts that separate processes read, with warnings that still speak of the whole."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from typing import Any, Protocol

from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.file_splits import boundaries_of, count_lines, cut_file, group_splits
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.table import FileSplit, Table, read_splits


class Tally(Protocol):
    """Counts what is doubtful in some rows, to warn of it once."""

    def findings(self) -> Any:
        """Its state, as plain JSON values."""

    def merge(self, findings: Any) -> None:
        """Take in the `findings` of the rows that come next."""

    def report(self) -> None: ...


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
    """After the last row: warn, unless the rows were only a part."""
    if isinstance(sources, SourcePart):
        sources.tallies += tallies
        return
    for tally in tallies:
        tally.report()


def cut_into_parts(table: Table, split_bytes: int, spread: Any) -> list[list[FileSplit]]:
    """In the order of the rows: each split of a large file, or several small files. spread: as for `prepare`."""
    boundaries = boundaries_of(table.files, split_bytes)
    tasks = [
        partial(_count_lines, file.source, start, stop)
        for file, own in zip(table.files, boundaries, strict=True)
        for start, stop in pairwise(own)
    ]
    line_counts: Iterator[int] = iter(list(spread(tasks, lambda _: None)))
    parts: list[list[FileSplit]] = []
    small_files: list[FileSplit] = []
    for file, own in zip(table.files, boundaries, strict=True):
        if not own:
            small_files.append(FileSplit.whole(file))
            continue
        parts += group_splits(small_files, split_bytes)
        parts += [[split] for split in cut_file(file, own, list(islice(line_counts, len(own) - 1)))]
        small_files = []
    return parts + group_splits(small_files, split_bytes)


def _count_lines(file: Any, start: int, stop: int, advance: object) -> int:
    return count_lines(file, start, stop)
