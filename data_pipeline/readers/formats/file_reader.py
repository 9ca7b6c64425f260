"""What the reader of a format has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import pyarrow as pa

from data_pipeline.options import ReadOptions
from data_pipeline.readers.layout import Expected, Layout
from data_pipeline.readers.record_batch import Block, CellWarnings
from data_pipeline.readers.source_file import FileRange, SourceFile

BYTES_OF_A_CELL = 8


class FileReader(ABC):
    """Finds the columns of one file when it is made. It keeps nothing open, since a cluster sends it with a task."""

    def __init__(self, source: SourceFile, options: ReadOptions, expected: Expected) -> None:
        self.source = source
        self.options = options
        self.names: list[str] = []
        """The columns in order. One without a name is ''."""
        self.layout: Layout | None = None
        """For a format whose header has to be found."""
        self.unreadable: dict[str, str] = {}
        """The columns that cannot be read, each with its type."""
        self.types: dict[str, pa.DataType] = {}
        """Those of the columns, in a format that has types."""
        self.is_empty = False
        """Whether the file is known to have no rows."""
        self.form: Any = None
        """It is equal for files that `joined` can read together, and None for one that it cannot take."""
        self.cells = 0
        """About how many a file with a form holds. A long text counts as one for each BYTES_OF_A_CELL."""
        self.find_columns(expected)

    @abstractmethod
    def find_columns(self, expected: Expected) -> None:
        """Set `names`, and whichever of the attributes after it apply."""

    @abstractmethod
    def blocks(self, wanted: list[int], within: FileRange | None, warnings: CellWarnings) -> Iterator[Block]:
        """The columns at the wanted positions, of the file or of a range of it. With a layout, all columns."""

    def joined(self, readers: Sequence[Self], wanted: list[int]) -> Block | None:
        """Small files of this one's form as one block, or None if they have to be read one by one."""
        return None
