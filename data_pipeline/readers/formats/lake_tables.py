"""Lake tables: Delta through deltalake, and Iceberg through PyIceberg, from a metadata file and without a catalog."""

import gzip
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from data_pipeline.errors import InputError, damage, import_extra
from data_pipeline.readers.formats.arrow_cells import as_cells
from data_pipeline.readers.source_file import SourceFile, TableVersion
from data_pipeline.storage.locations import absolute, is_url, location, names_in

DELTA_LOG_FOLDER = "_delta_log"
PLAIN_FEATURES = {"timestampNtz", "vacuumProtocolCheck", "v2Checkpoint"}
"""With no features but these, a table's rows are those of its live files."""
ICEBERG_METADATA_FOLDER = "metadata"
ICEBERG_METADATA_FILE = re.compile(r"v?([0-9]+)(-[^.]*)?(\.gz)?\.metadata\.json")


@contextmanager
def opened_delta(folder: Path, version: int | None) -> Iterator[Any]:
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
    with opened_delta(folder, None) as table:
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


def latest_metadata(folder: Path) -> Path | None:
    """The latest metadata file of the folder's Iceberg table, if it has one. version-hint.text may be stale."""
    metadata = folder / ICEBERG_METADATA_FOLDER
    versions = defaultdict(list)
    for match in filter(None, map(ICEBERG_METADATA_FILE.fullmatch, names_in(metadata))):
        versions[int(match[1])].append(metadata / match[0])
    if not versions:
        return None
    number = max(versions)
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
def opened_iceberg(metadata: Path) -> Iterator[tuple[Any, list[Any]]]:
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
    with opened_iceberg(metadata) as (scan, tasks):
        if not tasks:
            raise InputError(f"{metadata} has no rows.")
        version = TableVersion(absolute(metadata), "Iceberg", scan.snapshot().snapshot_id)
    size = sum(task.file.file_size_in_bytes for task in tasks)
    return [SourceFile(metadata, "iceberg", size, 0.0, {}, table=version)]
