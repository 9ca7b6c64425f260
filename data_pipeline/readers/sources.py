"""From what the user typed (files, folders, globs, lake tables) to a list of files."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import IOBase
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from data_pipeline.dataset.schema import ENCODER_FILE
from data_pipeline.errors import InputError, damage, listing
from data_pipeline.progress import log
from data_pipeline.readers.formats.lake_tables import (
    DELTA_LOG_FOLDER,
    ICEBERG_METADATA_FILE,
    ICEBERG_METADATA_FOLDER,
    delta_files,
    iceberg_files,
    latest_metadata,
)
from data_pipeline.readers.source_file import COMPRESSIONS, SIGNATURES, SourceFile, kind_of_file
from data_pipeline.storage.atomic import SCRATCH
from data_pipeline.storage.locations import (
    all_below,
    ask_each,
    expand,
    is_url,
    literal_folder,
    location,
    names_in,
    read_range,
)

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".data", ".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"}
TABLE_SUFFIXES |= {".jsonl", ".ndjson", *COMPRESSIONS}
OTHER_SUFFIXES = {".json", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".orc", ".avro", ".libsvm", ".svm", ".ffm"}
"""Beside tables, such a file is more likely about them. It counts only in a folder that has no others."""
NOTES = re.compile(r"(?i)(.*[-_. ])?(readme|licen[cs]e|notes|names|description|citation)\.txt")
MARKERS = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|_temporary|.*\.crc|.*_\$folder\$")
"""What Spark, Hadoop and Dask leave beside the parts of a table."""
PARTS = re.compile(r"part-.*|\d{6}_\d+(_copy_\d+)?")
"""What Spark and Hive call a table's files."""
NO_PARTITION = ("", "__HIVE_DEFAULT_PARTITION__")
HUDI_FOLDER = ".hoodie"
STREAM_LOG = "_spark_metadata"
STREAM_BATCH = re.compile(r"[0-9]+(\.compact)?")


def as_sources(given: Any) -> list[str | Path]:
    """One source or several as a list. Anything that does not name files is refused."""
    in_memory = hasattr(type(given), "columns") or getattr(given, "ndim", 1) > 1 or isinstance(given, Mapping)
    several = isinstance(given, Iterable) and not (in_memory or isinstance(given, str | bytes | IOBase))
    sources = list(given) if several else [given]
    for source in sources:
        if not (isinstance(source, str | PathLike) or hasattr(source, "fs")):
            raise InputError(
                f"prepare takes the paths of files, not a {type(source).__name__}. Save a table in memory as Parquet "
                "first, or fit it with t2g.Table2GraphClassifier or t2g.Table2GraphRegressor."
            )
    return sources


def find_files(sources: Sequence[str | Path]) -> list[SourceFile]:
    # A shell's glob gives each marker as a source of its own.
    names = [str(source) for source in sources if len(sources) == 1 or not MARKERS.fullmatch(Path(str(source)).name)]
    files = _gathered(lambda name: _expand(name, is_alone=len(names) == 1), names, next(filter(is_url, names), ""))
    if len(files) > 1 or any(not location(name).is_file() for name in names):
        _refuse_parts_of_tables(files)
        files = _committed(files)
    if not files:
        raise InputError(f"{' '.join(names)} has no rows." if names else "no source was given.")
    return files


def refuse_repeats(files: Sequence[SourceFile]) -> None:
    seen: set[Path] = set()
    for file in files:
        if file.path.resolve() in seen:
            raise InputError(f"{file.path} is given twice, so its rows would count twice.")
        seen.add(file.path.resolve())


def _gathered(find: Callable[[Any], list[SourceFile]], items: Sequence[Any], place: object) -> list[SourceFile]:
    return [file for files in ask_each(find, items, place) for file in files]


def _expand(source: str, is_alone: bool) -> list[SourceFile]:
    matches = expand(source)
    if not matches:
        raise InputError(f"{source}: no such file or folder.")
    root = location(source)
    if matches == [root] and root.is_dir():
        return _walk(root, root)
    if matches == [root]:
        files = _describe(root, root.parent)
        if not files and (is_alone or not PARTS.fullmatch(root.name)):
            raise InputError(f"{root} is empty.")
        return files

    root = literal_folder(root)
    visible = {match for match in matches if not _is_passed_over(match, root, is_matched=True)}
    outermost = [match for match in matches if match in visible and visible.isdisjoint(match.parents)]

    def files_of(match: Path) -> list[SourceFile]:
        return _walk(match, root, may_be_empty=True) if match.is_dir() else _describe(match, root)

    return _gathered(files_of, outermost, root)


def _is_passed_over(path: Path, root: Path, is_matched: bool = False) -> bool:
    """Whether it is a marker, or is hidden below the root. A table that a glob has matched may have any name."""
    names = path.parts[len(root.parts) :]
    if is_matched and _has_suffix(path, TABLE_SUFFIXES):
        names = names[:-1]
    is_hidden = any(name.startswith(".") or (name.startswith("_") and "=" not in name) for name in names)
    return is_hidden or bool(MARKERS.fullmatch(path.name))


def _has_suffix(path: Path, suffixes: set[str]) -> bool:
    return not suffixes.isdisjoint(map(str.lower, path.suffixes)) and not NOTES.fullmatch(path.name)


def _is_table(path: Path) -> bool:
    """Whether a file holds a table, by its name or its content: Hive and Athena give Parquet files no suffix."""
    if _has_suffix(path, TABLE_SUFFIXES):
        return True
    return path.is_file() and path.stat().st_size >= 4 and SIGNATURES.get(read_range(path, 0, 4)) == "parquet"


def _lake_table(folder: Path) -> list[SourceFile] | None:
    """The files of the table that the folder is, if it is one."""
    if (folder / DELTA_LOG_FOLDER).is_dir():
        return delta_files(folder)
    if (folder / HUDI_FOLDER).is_dir():
        raise InputError(f"{folder} is a Hudi table, which is not read. Save its live rows as Parquet.")
    metadata = latest_metadata(folder)
    return iceberg_files(metadata) if metadata else None


def _above_partitions(path: Path) -> Path:
    return next(folder for folder in path.absolute().parents if "=" not in folder.name)


def _committed(files: list[SourceFile]) -> list[SourceFile]:
    """Leave out the parts that a Spark stream has written and not committed, whose rows it writes again."""
    homes = [_above_partitions(file.path) for file in files]
    logs = {home: _committed_names(home / STREAM_LOG) for home in set(homes) if (home / STREAM_LOG).is_dir()}
    kept = [file for file, home in zip(files, homes, strict=True) if home not in logs or file.path.name in logs[home]]
    if len(kept) < len(files):
        log.info(f"passed over {len(files) - len(kept):,} file(s) that the stream's {STREAM_LOG} has not committed.")
    return kept


def _committed_names(stream_log: Path) -> set[str]:
    """A batch's file has a line for its version, and then one for each part. A compacted one sums up those before."""
    batches = {int(name.partition(".")[0]): name for name in names_in(stream_log) if STREAM_BATCH.fullmatch(name)}
    first = max((number for number, name in batches.items() if name.endswith(".compact")), default=0)
    if missing := set(range(first, max(batches, default=-1))) - batches.keys():
        raise InputError(f"{stream_log} lacks batch {min(missing)}, so it cannot say which files are committed.")
    files = [stream_log / name for number, name in batches.items() if number >= first]
    try:
        entries = [json.loads(line) for file in files for line in file.read_bytes().splitlines()[1:]]
        return {unquote(entry["path"]).rpartition("/")[2] for entry in entries if entry.get("action") != "delete"}
    except (KeyError, ValueError) as error:
        raise damage(stream_log, error) from None


def _refuse_parts_of_tables(files: Sequence[SourceFile]) -> None:
    """A folder or a glob within a lake table would take its dead files too."""
    plain = [file.path for file in files if file.kind == "parquet" and not file.table]
    # A table's files lie in its folder or in its data folder, or in the partitions below those.
    homes = set(map(_above_partitions, plain))
    for folder in sorted(homes | {home.parent for home in homes if home.name == "data" or len(home.name) == 2}):
        has_log = any((folder / name).is_dir() for name in (DELTA_LOG_FOLDER, HUDI_FOLDER))
        if has_log or (folder / "data" in homes and latest_metadata(folder)):
            raise InputError(
                f"these files are part of the table {folder}, and some may hold rows that it has deleted. "
                "Name that folder as the source."
            )


def _walk(folder: Path, root: Path, may_be_empty: bool = False) -> list[SourceFile]:
    """The tables below a folder. Hidden files, datasets and runs are passed over. root: as in `_describe`."""
    if (files := _lake_table(folder)) is not None:
        return files
    paths = all_below(folder)
    outputs = {path.parent for path in paths if path.name in (SCRATCH, ENCODER_FILE)}
    if folder in outputs:
        raise InputError(f"{folder} is a dataset or run folder, whole or not, where a table was expected.")
    lakes = {path.parent for path in paths if path.name in (DELTA_LOG_FOLDER, HUDI_FOLDER)}
    metadata = {path.parent for path in paths if ICEBERG_METADATA_FILE.fullmatch(path.name)}
    lakes |= {each.parent for each in metadata - {folder} if each.name == ICEBERG_METADATA_FOLDER}
    apart = outputs | lakes
    visible = [path for path in paths if not _is_passed_over(path, folder) and apart.isdisjoint(path.parents)]
    visible = list(compress(visible, ask_each(lambda path: not path.is_dir(), visible, folder)))
    tables = list(compress(visible, ask_each(_is_table, visible, folder)))
    tables = tables or [path for path in visible if _has_suffix(path, OTHER_SUFFIXES) or PARTS.fullmatch(path.name)]
    if not (tables or lakes or (may_be_empty and not visible)):
        raise InputError(f"{folder} holds no file that is named as a table. For other names use a glob: '{folder}/*'")
    others = [path.name for path in sorted(set(visible).difference(tables))]
    if others:
        log.warning(f"{folder}: passed over {listing(others)}, which are not named as tables.")
    files = _gathered(lambda path: _describe(path, root), tables, folder)
    return files + [file for lake in sorted(lakes) for file in _lake_table(lake) or ()]


def _describe(path: Path, root: Path) -> list[SourceFile]:
    """Describe a file, unless it is empty. root: the innermost of its folders that the user has spelt out."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. A source is read more than once, so save it first.")
    if path.name.endswith(".metadata.json"):
        return iceberg_files(path)
    facts = path.stat()
    kind = kind_of_file(path) if facts.st_size else None
    partition = _partition(path.absolute().parent.parts)
    outer_keys = frozenset(partition.keys() - _partition(path.parent.parts[len(root.parts) :]).keys())
    return [SourceFile(path, kind, facts.st_size, facts.st_mtime, partition, outer_keys)] if kind else []


def _partition(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in folders if "=" in name[1:])
    return {unquote(key): None if value in NO_PARTITION else unquote(value) for key, value in pairs}
