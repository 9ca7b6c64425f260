"""One file of a source, and its format, which is known by its content."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from data_pipeline.errors import InputError, damage
from data_pipeline.storage.locations import open_bytes, read_range

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
START_BYTES = 1024
SIGNATURES = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow stream",
    b"PK\x03\x04": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
}
OF_LINES = ("text", "json lines")
JSON_OBJECT = re.compile(rb'\s*\{\s*["}]')
NUMBER = rb"[-+]?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?"
LABEL = rb"(?:(?:#.*|%b ?\r?)\n)*%b(?:,[0-9]+)*" % (NUMBER, NUMBER)
"""The labels of the first row that has features."""
OTHER_FORMATS = {
    LABEL + rb"(?:[ \t]+[0-9]+:[0-9]+:[-+0-9.e]+)+ *(?:\r?\n|$)": "libffm's format",
    LABEL + rb"(?: qid:[0-9]+)?(?:\t[0-9]+:[-+0-9.e]+)? +[0-9]+:[-+0-9.e]+(?:\s|$)": "libsvm's format",
    rb'\s*\[\s*\{\s*"': "the form of one JSON array",
    rb"\xfd7zXZ\x00": "xz's compression",
    rb"\xff\x06\x00\x00sNaPpY|\x04\x22\x4d\x18": "Snappy's or LZ4's compression",
    rb"Obj\x01": "Avro's format",
    rb"ORC[\x00-\x08\x0b-\x1f\x80-\xff]|ORC.?.?\x00": "ORC's format",
}
"""How files start that are not read, and would otherwise be taken for text."""
COMPRESSED_STARTS = {rb"\x1f\x8b\x08": ".gz", rb"\x28\xb5\x2f\xfd": ".zst", rb"BZh[1-9]1AY&SY": ".bz2"}


class TableVersion(NamedTuple):
    """The state of a lake table that is read."""

    table: str
    format: str
    version: int
    """For Iceberg, the id of the snapshot."""


@dataclass(frozen=True)
class SourceFile:
    """One file of a source, or a lake table that its library reads as a whole."""

    path: Path
    kind: str
    """A key of `table.READERS`."""
    size: int
    modified: float
    partition: dict[str, str | None]
    """Columns that the path holds, from folders named `key=value`."""
    outer_keys: frozenset[str] = frozenset()
    """The partition keys whose folders the user has spelt out. They may have nothing to do with the table."""
    table: TableVersion | None = None


class FileRange(NamedTuple):
    """Where a file split lies: in bytes of a file of lines, and otherwise in row groups."""

    start: int
    stop: int
    first_line: int
    """The number of its first line or row, from 1."""
    is_last: bool


def kind_of_file(path: Path) -> str | None:
    """The format that a file has after decompression, or None if it is empty."""
    start = read_range(path, 0, START_BYTES)
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression and not start.startswith(tuple(SIGNATURES)):
        try:
            with open_bytes(path) as raw:
                start = pa.input_stream(raw, compression=compression).read(START_BYTES)
        except OSError as error:
            raise damage(path, error) from None
    if not start:
        return None
    for signature, kind in SIGNATURES.items():
        if start.startswith(signature):
            return kind
    for pattern, suffix in COMPRESSED_STARTS.items():
        if re.match(pattern, start):
            raise InputError(f"{path} is compressed, and its name does not say so. End it in {suffix}.")
    start = start.removeprefix(b"\xef\xbb\xbf")
    for pattern, name in OTHER_FORMATS.items():
        if re.match(pattern, start):
            raise InputError(f"{path} is in {name}, which is not read. Save it as Parquet, CSV or JSON Lines.")
    is_named_so = not {".jsonl", ".ndjson"}.isdisjoint(map(str.lower, path.suffixes))
    return "json lines" if is_named_so or JSON_OBJECT.match(start) else "text"
