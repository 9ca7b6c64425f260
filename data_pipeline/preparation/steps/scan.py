"""Cut the files into file splits, and count the lines of each, so that any task can name the line of a row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise

from data_pipeline.preparation.inputs import Inputs, Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.readers.file_splits import boundaries_of, count_lines, cut_file, group_splits
from data_pipeline.readers.source_file import SourceFile
from data_pipeline.readers.table import FileSplit


@dataclass(frozen=True)
class TaskInput:
    """What one task reads: a file split of a large file, or several small files."""

    number: int
    table: int
    """Its table's key in `Inputs.tables`."""
    file_splits: Sequence[FileSplit]

    @property
    def files(self) -> list[SourceFile]:
        return [split.file.source for split in self.file_splits]

    @property
    def bytes(self) -> int:
        return sum(split.bytes for split in self.file_splits)


def cut_into_tasks(job: Job, journal: Journal, inputs: Inputs, read_whole: Collection[str]) -> list[TaskInput]:
    """In the order of the rows, with the main source first. read_whole: the paths of files that must not be cut."""
    split_bytes = int(job.options.split_megabytes * 1e6)
    files = [(key, file) for key, table in inputs.tables.items() for file in table.files]
    boundaries = boundaries_of([file for _, file in files], split_bytes)

    # These tasks do not depend on `read_whole`, so a second call finds their results in the journal.
    tasks = [
        partial(_count_lines, file.source, start, stop)
        for (_, file), own in zip(files, boundaries, strict=True)
        for start, stop in pairwise(own)
    ]
    line_counts = iter(list(journal.run("scan", tasks)))

    file_splits: dict[int, list[FileSplit]] = {key: [] for key in inputs.tables}
    for (key, file), own in zip(files, boundaries, strict=True):
        own_counts = list(islice(line_counts, max(0, len(own) - 1)))
        file_splits[key] += [FileSplit.whole(file)] if str(file.path) in read_whole else cut_file(file, own, own_counts)

    groups = [(key, group) for key, splits in file_splits.items() for group in group_splits(splits, split_bytes)]
    return [TaskInput(number, key, group) for number, (key, group) in enumerate(groups)]


def _count_lines(file: SourceFile, start: int, stop: int, advance: Advance) -> int:
    return count_lines(file, start, stop)
