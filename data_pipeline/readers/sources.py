"""From what the user typed (files, folders, globs) to a list of files and their formats."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from io import IOBase
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from data_pipeline.core.errors import InputError, listing
from data_pipeline.core.progress import log
from data_pipeline.dataset.schema import ENCODER_FILE
from data_pipeline.storage.atomic import SCRATCH
from data_pipeline.storage.locations import expand, read_range

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".data", ".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
NOTES = re.compile(r"(?i)(.*[-_. ])?(readme|licen[cs]e|notes|names|description|citation)\.txt")
NO_PARTITION = ("", "__HIVE_DEFAULT_PARTITION__")
SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow stream"}


@dataclass(frozen=True)
class SourceFile:
    """One file of a source."""

    path: Path
    kind: str
    """'text', 'parquet', 'arrow' or 'arrow stream'."""
    size: int
    modified: float
    partition: dict[str, str | None]
    """Columns that the path holds, from folders named `key=value`."""


class FileRange(NamedTuple):
    """Where a file split lies: in bytes of a text file, row groups of a Parquet file, or batches of an Arrow file."""

    start: int
    stop: int
    first_line: int
    """The number of its first line or row, from 1."""
    is_last: bool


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
    files = [file for source in sources for file in _expand(str(source))]
    if not files:
        raise InputError("no source was given.")
    return files


def refuse_repeats(files: Sequence[SourceFile]) -> None:
    seen: set[Path] = set()
    for file in files:
        if file.path.resolve() in seen:
            raise InputError(f"{file.path} is given twice, so its rows would count twice.")
        seen.add(file.path.resolve())


def _expand(source: str) -> list[SourceFile]:
    matches = expand(source)
    if not matches:
        raise InputError(f"{source}: no such file or folder.")
    files = []
    for match in matches:
        files += _walk(match) if match.is_dir() else [_describe(match, {})]
    return files


def _is_named_as_table(path: Path) -> bool:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    return not suffixes.isdisjoint(TABLE_SUFFIXES | COMPRESSIONS.keys()) and not NOTES.fullmatch(path.name)


def _partition(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in folders if "=" in name)
    return {key: None if value in NO_PARTITION else unquote(value) for key, value in pairs}


def _walk(folder: Path) -> list[SourceFile]:
    """The tables below a folder. Hidden files, datasets and runs are passed over."""
    paths = sorted(folder.rglob("*"))
    outputs = {path.parent for path in paths if path.name in (SCRATCH, ENCODER_FILE)}
    if folder in outputs:
        raise InputError(f"{folder} is a dataset or run folder, whole or not, where a table was expected.")
    files = []
    others = []
    for path in paths:
        names = path.relative_to(folder).parts
        is_hidden = any(name.startswith((".", "_")) for name in names)
        if path.is_dir() or is_hidden or outputs.intersection(path.parents):
            continue
        if _is_named_as_table(path):
            files.append(_describe(path, _partition(names[:-1])))
        else:
            others.append(path.name)
    if not files:
        raise InputError(f"{folder} holds no CSV, TSV, Parquet or Arrow file. For other names use a glob: '{folder}/*'")
    if others:
        log.warning(f"{folder}: passed over {listing(others)}, which are not named as tables.")
    return files


def _describe(path: Path, partition: dict[str, str | None]) -> SourceFile:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. A source is read more than once, so save it first.")
    facts = path.stat()
    if not facts.st_size:
        raise InputError(f"{path} is empty.")
    start = read_range(path, 0, 8)
    if start.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a zip archive or a workbook. Unpack it, or save it as CSV.")
    kind = next((kind for signature, kind in SIGNATURES.items() if start.startswith(signature)), "text")
    return SourceFile(path, kind, facts.st_size, facts.st_mtime, partition)
