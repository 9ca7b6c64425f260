"""Columns that are copied from a source into an output. They keep their types, and numbers in text become numbers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import types

from data_pipeline.readers.record_batch import CellWarnings, RecordBatch
from data_pipeline.readers.table import FileSplit, Table, read_splits

NUMBERS = {pa.int64(): r"^(0|-?[1-9]\d{0,17})$", pa.float64(): r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d\d?)?$"}
"""The text that each type holds without a loss. A leading zero, or too many digits, makes an id."""


def copied(batch: RecordBatch, table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
    find_types(table, names)
    return {name: _restored(batch, name, table.copied_types[name]) for name in names}


def find_types(table: Table, names: Sequence[str]) -> None:
    """An output has one type for all of a column, so one without a type of its own is read to its end first."""
    stored = {name: _stored_type(table, name) for name in names if name not in table.copied_types}
    possible = {name: list(NUMBERS) for name, kind in stored.items() if kind is None}
    splits = [FileSplit.whole(file) for file in table.files if possible]
    for batch in read_splits(splits, list(possible), lambda _: None, CellWarnings()):
        for name, kinds in possible.items():
            possible[name] = [kind for kind in kinds if batch.text(name).str.contains(NUMBERS[kind]).all()]
        if not any(possible.values()):
            break
    table.copied_types |= {name: kind or [*possible[name], pa.string()][0] for name, kind in stored.items()}


def _stored_type(table: Table, name: str) -> pa.DataType | None:
    """The one that the files agree on. Text stands for any that its cells cannot give back."""
    kinds: list[Any] = [file.reader.types.get(file.find(name)) for file in table.files if name not in file.lacking]
    if kinds and None not in kinds:
        with suppress(pa.ArrowException):
            schemas = [pa.schema({name: kind.value_type if types.is_dictionary(kind) else kind}) for kind in kinds]
            (kind,) = pa.unify_schemas(schemas, promote_options="permissive").types
            is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
            return kind if is_number or types.is_boolean(kind) or types.is_temporal(kind) else pa.string()
    return None


def _restored(batch: RecordBatch, name: str, kind: pa.DataType) -> pa.Array:
    text = batch.row_text(name)
    if types.is_duration(kind):  # whose cells are seconds
        return (text.cast(pl.Float64) * 1e6).round().cast(pl.Duration("us")).to_arrow().cast(kind)
    if types.is_time(kind):
        return text.str.to_time().to_arrow().cast(kind)
    if types.is_date(kind) or (types.is_timestamp(kind) and kind.unit == "s"):  # whose cells may show more digits
        return text.to_arrow().cast(pa.timestamp("ms", getattr(kind, "tz", None))).cast(kind)
    return text.to_arrow().cast(kind)
