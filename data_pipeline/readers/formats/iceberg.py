"""Iceberg tables, through PyIceberg, from a metadata file and without a catalog."""

import gzip
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from data_pipeline.core.errors import InputError, damage
from data_pipeline.core.lazy import import_extra
from data_pipeline.readers.formats.row_groups import RowGroups
from data_pipeline.readers.source_file import SourceFile, TableVersion
from data_pipeline.storage.locations import absolute, names_in

METADATA_FOLDER = "metadata"
METADATA_FILE = re.compile(r"v?([0-9]+)(-[^.]*)?(\.gz)?\.metadata\.json")
HINT_FILE = "version-hint.text"


def latest_metadata(folder: Path) -> Path | None:
    """That of the table in the folder, if there is one. As Iceberg does, it walks forward from any hint."""
    metadata = folder / METADATA_FOLDER
    names = names_in(metadata)
    versions = defaultdict(list)
    for match in filter(None, map(METADATA_FILE.fullmatch, names)):
        versions[int(match[1])].append(metadata / match[0])
    if not versions:
        return None
    hint = (metadata / HINT_FILE).read_text().strip() if HINT_FILE in names else ""
    number = int(hint) if hint.isdigit() and int(hint) in versions else max(versions)
    while number + 1 in versions:
        number += 1
    latest, *others = versions[number]
    # A table that was dropped leaves its files, and one made in its place numbers its own from the start.
    firsts = [file for each, files in versions.items() if len(files) > 1 or each - 1 not in versions for file in files]
    if others or len(set(map(_table_uuid, {latest, *firsts})) - {None}) > 1:
        cause = f"several files of version {number}" if others else "the files of more than one table"
        raise InputError(f"{metadata} has {cause}. Name the .metadata.json file that the catalog holds.")
    return latest


def _table_uuid(metadata: Path) -> str | None:
    try:
        content = metadata.read_bytes()
        return json.loads(gzip.decompress(content) if ".gz." in metadata.name else content).get("table-uuid")
    except (EOFError, OSError, ValueError) as error:
        raise damage(metadata, error) from None


@contextmanager
def _opened(metadata: Path) -> Iterator[tuple[Any, list[Any]]]:
    """A scan of the current snapshot, and its tasks, each of which reads a data file, in an order that repeats."""
    import_extra("pyiceberg", "iceberg", f"{metadata} is of an Iceberg table")
    from pyiceberg.io.fsspec import FsspecFileIO
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import DataScan

    # PyIceberg's default would ask AWS for a bucket's region, whatever the endpoint.
    files = FsspecFileIO({})
    try:
        scan = DataScan(FromInputFile.table_metadata(files.new_input(absolute(metadata))), files)
        yield scan, sorted(scan.plan_files(), key=lambda task: task.file.file_path)
    except InputError:
        raise
    except FileNotFoundError as error:
        advice = "Its metadata holds whole paths, so a table has to be read where it was written."
        raise InputError(f"{metadata} names a file that is missing: {error}. {advice}") from None
    except Exception as error:  # PyIceberg's errors share no class
        raise InputError(f"{metadata} cannot be read as an Iceberg table: {' '.join(str(error).split())}") from None


def iceberg_files(metadata: Path) -> list[SourceFile]:
    """The table as one source file, whose row groups are its data files."""
    with _opened(metadata) as (scan, tasks):
        if not tasks:
            raise InputError(f"{metadata} has no rows.")
        version = TableVersion(absolute(metadata), "Iceberg", scan.snapshot().snapshot_id)
    size = sum(task.file.file_size_in_bytes for task in tasks)
    return [SourceFile(metadata, "iceberg", size, 0.0, {}, table=version)]


@contextmanager
def open_iceberg(file: SourceFile) -> Iterator[RowGroups]:
    with _opened(file.path) as (scan, tasks):
        from pyiceberg.io.pyarrow import ArrowScan, schema_to_pyarrow

        schema = schema_to_pyarrow(scan.projection())
        reader = ArrowScan(scan.table_metadata, scan.io, scan.projection(), scan.row_filter)

        def read(groups: range, rows: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
            for group in groups:  # one at a time, since the library holds all the files that it is given
                for batch in reader.to_record_batches([tasks[group]]):
                    yield batch.cast(schema)

        yield RowGroups(schema, read, len(tasks), rows_in=lambda group: tasks[group].file.record_count)
