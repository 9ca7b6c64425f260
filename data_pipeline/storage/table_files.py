"""The files that hold a sharded table beside a model or a checkpoint, whose record names each with its checksum."""

import re
import zlib
from pathlib import Path
from typing import TypedDict

TABLE_FOLDER = "table"
SUFFIX = ".f32"
TABLE_FILE = re.compile(rf"[0-9]{{4,}}-[0-9a-f]+\{SUFFIX}")
STORED_TABLE = "stored_table"
"""The key of that record among a model's options."""
READ_BYTES = 1 << 24


class TableFile(TypedDict):
    """A record's entry for one worker's file."""

    file: str
    """Its path within the run folder."""
    bytes: int
    crc32: int


def verify_file(path: Path, entry: TableFile) -> str | None:
    """What is wrong with a file, if anything is."""
    checksum = 0
    size = 0
    try:
        with path.open("rb") as file:
            while content := file.read(READ_BYTES):
                checksum = zlib.crc32(content, checksum)
                size += len(content)
    except FileNotFoundError:
        return "is missing"
    return None if (size, checksum) == (entry["bytes"], entry["crc32"]) else "is cut off or changed"
