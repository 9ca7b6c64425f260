"""From Arrow's types to the cells of a record batch, which are the strings and floats that a text file would give."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from data_pipeline.dataset.schema import DAY, LONGEST_VECTOR
from data_pipeline.errors import UnreadableColumn

SPARK_VECTOR = {"type", "size", "indices", "values"}
"""The fields of the struct in which Spark ML stores a vector. Its type is 0 for a sparse one."""
UUID_GROUPS = r"^(.{8})(.{4})(.{4})(.{4})"
FIRST_SECOND = -62_135_596_800
LAST_SECOND = 253_402_300_799
"""The first and the last second of the years 1 to 9999."""
TICKS_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6}


class Leaf(NamedTuple):
    """A column of a table, or a field of one of its structs."""

    name: str
    """A dotted name, such as 'device.os'."""
    path: tuple[int, ...]
    """The column's position, and then that of the field in each struct."""
    type: pa.DataType

    def of(self, table: pa.Table) -> pa.ChunkedArray:
        column = table.column(self.path[0])
        for position in self.path[1:]:
            column = pc.struct_field(_storage(column), [position])
        return column

    @property
    def is_plain(self) -> bool:
        """Whether it holds text, whole numbers or times, which Arrow can dictionary-encode as they are."""
        is_text = self.type in (pa.string(), pa.large_string(), pa.string_view())
        return is_text or types.is_integer(self.type) or types.is_timestamp(self.type) or types.is_date(self.type)

    @property
    def is_readable(self) -> bool:
        kind = _storage_type(self.type)
        if types.is_map(kind):
            return _is_scalar(kind.key_type) and _is_scalar(kind.item_type)
        is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        return _is_scalar(kind.value_type if is_list else kind) or _is_spark_vector(kind)


def leaves(fields: Iterable[pa.Field], prefix: str = "", path: tuple[int, ...] = ()) -> list[Leaf]:
    """The columns of a schema, with each struct replaced by its fields."""
    found = []
    for i, field in enumerate(fields):
        leaf = Leaf(prefix + field.name.strip(), (*path, i), field.type)
        kind = _storage_type(field.type)
        is_struct = types.is_struct(kind) and kind.num_fields and not _is_spark_vector(kind)
        found += leaves(kind, f"{leaf.name}.", leaf.path) if is_struct else [leaf]
    return found


def _storage_type(kind: pa.DataType) -> pa.DataType:
    if types.is_dictionary(kind):
        return _storage_type(kind.value_type)
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _storage(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)


def _is_scalar(kind: pa.DataType) -> bool:
    kind = _storage_type(kind)
    return not (types.is_nested(kind) or types.is_interval(kind) or types.is_run_end_encoded(kind))


def _is_spark_vector(kind: pa.DataType) -> bool:
    return types.is_struct(kind) and {field.name for field in kind} == SPARK_VECTOR


def tidy_text(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.normalize("NFC").replace("", None)


def as_cells(column: pa.ChunkedArray) -> pl.Series:
    """The cells of a readable leaf: floats stay, durations become seconds, lists become JSON, and the rest text."""
    is_uuid = column.type == pa.uuid()
    column = _storage(column)
    kind = _storage_type(column.type)
    if is_uuid:
        return pl.Series(column).bin.encode("hex").str.replace(UUID_GROUPS, "${1}-${2}-${3}-${4}-")
    if types.is_nested(kind):
        return pl.concat([_nested_cells(chunk) for chunk in column.chunks])
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        return _binary_cells(pl.Series(column.cast(pa.large_binary())))
    if types.is_decimal(kind):
        return _decimal_cells(column.cast(kind))
    if types.is_timestamp(kind) or types.is_date32(kind):
        column = _within_calendar(column.cast(kind))
    if types.is_timestamp(kind) and kind.tz and kind.tz[0] in "+-" and not kind.tz.endswith("00"):
        local = pl.Series(pc.local_timestamp(column))  # Polars takes only offsets of whole hours
        return local.cast(pl.String) + kind.tz

    series = pl.Series(column)
    if series.dtype.is_float():
        floats = series if series.dtype == pl.Float32 else series.cast(pl.Float64)
        return floats.fill_nan(None)
    if series.dtype == pl.Duration:
        return series.dt.total_microseconds() / 1e6
    text = series.dt.to_string("%T%.f") if series.dtype == pl.Time else series.cast(pl.String)
    return text if series.dtype.is_numeric() else tidy_text(text)


def _within_calendar(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Databases store 'never' as the largest count, which has no date. It becomes the end of the year 9999."""
    kind = times.type
    if types.is_date32(kind):
        counts = times.cast(pa.int32())
        first, last = FIRST_SECOND // DAY, LAST_SECOND // DAY
    elif kind.unit in TICKS_IN_A_SECOND:
        counts = times.cast(pa.int64())
        room_for_offset = 0 if kind.tz in (None, "UTC") else DAY
        first = (FIRST_SECOND + room_for_offset) * TICKS_IN_A_SECOND[kind.unit]
        last = (LAST_SECOND + 1 - room_for_offset) * TICKS_IN_A_SECOND[kind.unit] - 1
    else:
        return times  # nanoseconds reach only the year 2262
    return pa.chunked_array([pl.Series(counts).clip(first, last).to_arrow().cast(kind)])


def _binary_cells(binary: pl.Series) -> pl.Series:
    """Older programs store text as bytes. Bytes that are not text are ids, and are written in hexadecimal."""
    try:
        return tidy_text(binary.cast(pl.String))
    except pl.exceptions.PolarsError:
        return tidy_text(pl.Series([_text_or_hex(value) if value else None for value in binary], dtype=pl.String))


def _text_or_hex(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def _decimal_cells(column: pa.ChunkedArray) -> pl.Series:
    kind = column.type
    fits_polars = kind.precision <= 38 and 0 <= kind.scale <= kind.precision
    column = column.cast(pa.decimal128(kind.precision, kind.scale) if fits_polars else pa.string())
    text = pl.Series(column).cast(pl.String)
    # As text, 1.234 could be taken for a number with a separator of thousands.
    return text.str.replace(r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$", "${0}0") if kind.scale == 3 else text


def _nested_cells(array: pa.Array) -> pl.Series:
    """A list as JSON. A map is the list of its pairs, each written key=value."""
    if _is_spark_vector(array.type):
        array = _dense_vectors(array)
    if types.is_map(array.type):
        array = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
        keys, items = (_value_texts(field) for field in array.flatten().flatten())
        values = keys + "=" + items
    elif types.is_fixed_size_list(array.type) and types.is_integer(array.type.value_type):
        values = _value_texts(array.flatten().cast(pa.float64(), safe=False))  # so that they are read as a vector
    else:
        values = _value_texts(array.flatten())
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    offsets = pa.array(np.r_[0, lengths.cumsum()], pa.int64())
    lists = pl.Series("list", pa.LargeListArray.from_arrays(offsets, values.to_arrow()))
    as_json = lists.to_frame().to_struct().struct.json_encode().str.strip_prefix('{"list":').str.strip_suffix("}")
    return as_json.set(pl.Series(array.is_null()), None)


def _value_texts(values: pa.Array) -> pl.Series:
    cells = as_cells(pa.chunked_array([values]))
    return (cells.cast(pl.Float64) if cells.dtype.is_float() else cells).cast(pl.String)


def _dense_vectors(vectors: pa.StructArray) -> pa.Array:
    """Spark's vectors as lists, with the zeros of the sparse ones filled in."""
    kinds, sizes, indices, values = (pc.struct_field(vectors, name) for name in ("type", "size", "indices", "values"))
    is_sparse = pc.equal(kinds, 0).fill_null(False).to_numpy(zero_copy_only=False)
    if not is_sparse.any():
        return values
    stored = pc.list_value_length(values).fill_null(0).to_numpy()
    lengths = np.where(is_sparse, sizes.fill_null(0).to_numpy(), stored).astype(np.int64)
    if lengths.max() > LONGEST_VECTOR:
        raise UnreadableColumn(f"vectors of {lengths.max():,} numbers, where the limit is {LONGEST_VECTOR:,}")
    owners = np.arange(len(vectors)).repeat(stored)
    places = np.arange(len(owners)) - (stored.cumsum() - stored)[owners]
    given_places = indices.filter(pa.array(is_sparse)).flatten().to_numpy()
    limits = lengths[is_sparse].repeat(stored[is_sparse])
    if len(given_places) != len(limits) or ((given_places < 0) | (given_places >= limits)).any():
        raise UnreadableColumn("sparse vectors whose indices do not fit their values or their size")
    places[is_sparse[owners]] = given_places
    offsets = np.r_[0, lengths.cumsum()]
    dense = np.zeros(offsets[-1])
    dense[offsets[owners] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, dense, mask=vectors.is_null())
