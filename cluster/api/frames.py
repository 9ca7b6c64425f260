"""Data frames in the place of files. Each is saved as Parquet, which workers on any node can read."""

from pathlib import Path
from typing import Any

from data_pipeline.storage.atomic import copy_file, make_folder
from data_pipeline.storage.cache import checksum


def is_frame(value: Any) -> bool:
    """Whether the value is a table of pandas, Polars or PyArrow."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")


def _library(frame: Any) -> str:
    return "pandas" if hasattr(frame, "iloc") else type(frame).__module__.partition(".")[0]


def save_frame(frame: Any, scratch: Path) -> tuple[Path, list[str]]:
    """A file that is named after its content, and the columns of a categorical type, which Parquet may forget."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from data_pipeline.encoding.frames import as_table

    table = as_table(frame)
    unnamed = scratch / "frame.parquet"
    pq.write_table(table, unnamed)
    categorical = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    return unnamed.replace(scratch / f"{checksum(unnamed)[:16]}.parquet"), categorical


def keep_frame(file: Path, folder: Path) -> bool:
    """Copy a saved frame into a folder. Returns whether it is new there."""
    if (folder / file.name).exists():
        return False
    make_folder(folder)
    copy_file(file, folder / file.name)
    return True


def read_frame(path: Path, like: Any) -> Any:
    """A Parquet file as a frame of the same library as `like`. That is Polars, if `like` is no frame."""
    import polars as pl
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    if _library(like) == "pandas":
        return table.to_pandas()
    return table if _library(like) == "pyarrow" else pl.DataFrame(table)
