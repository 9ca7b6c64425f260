"""The warnings that a preparation gave. A dataset keeps them, and so does each run on it, for its report."""

from pathlib import Path

from data_pipeline.core.warning import InputWarning
from data_pipeline.storage.atomic import read_record, write_record

WARNINGS_FILE = "warnings.json"
WARNINGS_VERSION = 1


def write_warnings(folder: Path, warnings: list[InputWarning]) -> None:
    write_record(folder / WARNINGS_FILE, "warnings", WARNINGS_VERSION, {"warnings": warnings})


def read_warnings(folder: Path) -> list[InputWarning] | None:
    """None if the release that prepared the data kept no record."""
    path = folder / WARNINGS_FILE
    return read_record(path, "warnings", WARNINGS_VERSION)["warnings"] if path.exists() else None
