"""Delta tables, through deltalake, which says which files and rows are live."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from data_pipeline.core.errors import InputError
from data_pipeline.core.lazy import import_extra
from data_pipeline.readers.formats.cells import as_cells
from data_pipeline.readers.formats.row_groups import RowGroups
from data_pipeline.readers.source_file import SourceFile, TableVersion
from data_pipeline.storage.locations import absolute, is_url, location

LOG_FOLDER = "_delta_log"
PLAIN_FEATURES = {"timestampNtz", "vacuumProtocolCheck", "v2Checkpoint"}
"""With no features but these, a table's rows are those of its live files."""


@contextmanager
def _opened(folder: Path, version: int | None) -> Iterator[Any]:
    deltalake = import_extra("deltalake", "delta", f"{folder} is a Delta table")
    options = None
    if is_url(folder):
        from data_pipeline.storage.s3 import object_store_options

        options = object_store_options(folder)
    try:
        yield deltalake.DeltaTable(absolute(folder), version, options)
    except (deltalake.exceptions.DeltaError, pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{folder} cannot be read as a Delta table: {cause}") from None


def delta_files(folder: Path) -> list[SourceFile]:
    """The live files of the latest version, which tasks can share. A table that has more to it is one source file."""
    with _opened(folder, None) as table:
        version = TableVersion(absolute(folder), "Delta", table.version())
        actions = pa.table(table.get_add_actions(flatten=True))
        protocol = table.protocol()
        keys = table.metadata().partition_columns
    if not actions.num_rows:
        raise InputError(f"{folder} has no rows at version {version.version}.")
    sizes = actions["size_bytes"].to_pylist()
    if protocol.min_reader_version == 2 or not PLAIN_FEATURES.issuperset(protocol.reader_features or ()):
        return [SourceFile(folder, "delta", sum(sizes), 0.0, {}, table=version)]

    values = {key: as_cells(actions[f"partition.{key}"]).cast(pl.String).to_list() for key in keys}
    files = []
    for i, name in enumerate(actions["path"].to_pylist()):
        path = location(unquote(name).removeprefix("file://")) if is_url(name) else folder / unquote(name)
        if not path.is_file():
            raise InputError(f"{path} is missing, though version {version.version} of its table holds it. Restore it.")
        partition = {key: values[key][i] for key in keys}
        files.append(SourceFile(path, "parquet", sizes[i], 0.0, partition, table=version))
    # In the order in which they were written, which a checkpoint of the log does not keep.
    written = actions["modification_time"].to_pylist()
    return [files[i] for i in sorted(range(len(files)), key=lambda i: (written[i], str(files[i].path)))]


@contextmanager
def open_delta(file: SourceFile) -> Iterator[RowGroups]:
    """The library's own scan, which applies deletion vectors and renamed columns."""
    assert file.table is not None
    with _opened(file.path, file.table.version) as table:
        from deltalake import QueryBuilder

        # With several partitions, the order of the rows would differ from one reading to the next.
        query = QueryBuilder({"datafusion.execution.target_partitions": "1"}).register("source", table)
        reader = pa.RecordBatchReader.from_stream(query.execute("select * from source"))
        yield RowGroups(reader.schema, lambda *_: iter(reader))
