"""Encoded rows, and the packed records in which shards hold them: each field of a record is as narrow as it can be."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.schema import Schema

RECORDS = "records"
"""The one column of a table's shard. The file's metadata lists the fields under the same name."""
GROUP = "group"


class Rows(NamedTuple):
    """Encoded rows of a table."""

    codes: np.ndarray
    """(rows, entries) int32: a code for each feature, and then the values of the lists. See `Schema.feature_of`."""
    numbers: np.ndarray
    """(rows, numeric features) float32."""
    target: np.ndarray
    """(rows,) float64: the value, or the index of the class. A batch of several targets has (rows, targets)."""
    row: np.ndarray
    """(rows,) int64: the row's number in its source, from 0."""
    weight: np.ndarray
    """(rows, 1) float32, or (rows, 0) without weights. Either way a row weighs the product of its own."""

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(*(values.take(index, axis=0) for values in self))

    @classmethod
    def joined(cls, several: Iterable["Rows"]) -> "Rows":
        return cls(*map(np.concatenate, zip(*several, strict=True)))


def rows_by_key(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each small whole number that occurs, with the ascending positions at which it does."""
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")  # small types sort by radix
    groups = np.split(order, np.bincount(keys).cumsum()[:-1])
    return ((key, rows) for key, rows in enumerate(groups) if len(rows))


def record_type(schema: Schema) -> np.dtype:
    """A field for each entry's code, named by its position, and then the other fields of `Rows`, and any group."""
    target = schema.target
    label = np.min_scalar_type(len(target.classes)).str if target.classes else "<f8"
    sizes = [schema.features[i].codes for i in schema.feature_of]
    fields: list[Any] = [(str(i), np.min_scalar_type(size - 1).str) for i, size in enumerate(sizes)]
    fields += [
        ("numbers", "<f4", (len(schema.numeric),)),
        ("target", "<f8", (len(schema.targets),)) if schema.further else ("target", label),
        ("row", "<i8"),
        ("weight", "<f4", (int(bool(target.weight)),)),
    ]
    return np.dtype([*fields, (GROUP, "<i8")] if target.group else fields)


@lru_cache(maxsize=8)
def code_fields(kind: np.dtype) -> np.dtype:
    """A view of a record that shows its codes alone."""
    return kind[[name for name in kind.names or () if name.isdigit()]]


@lru_cache(maxsize=8)
def _wide_codes(entries: int) -> np.dtype:
    return np.dtype([(str(i), np.int32) for i in range(entries)])


def unpacked(records: np.ndarray) -> Rows:
    narrow = code_fields(records.dtype)
    entries = len(narrow.names or ())
    codes = records.view(narrow).astype(_wide_codes(entries)).view(np.int32).reshape(len(records), entries)
    numbers, row, weight = (records[name].copy() for name in ("numbers", "row", "weight"))
    return Rows(codes, numbers, records["target"].astype(np.float64), row, weight)


def packed(rows: Rows, groups: np.ndarray | None = None) -> np.ndarray:
    """Rows as records whose fields are as wide as the rows' own arrays."""
    others = rows._asdict() | ({} if groups is None else {GROUP: groups})
    codes = np.ascontiguousarray(others.pop("codes"), np.int32)
    wide = _wide_codes(codes.shape[1])
    records = np.empty(len(codes), [*wide.descr, *((name, x.dtype, x.shape[1:]) for name, x in others.items())])
    records.view(code_fields(records.dtype))[:] = codes.view(wide)[:, 0]
    for name, values in others.items():
        records[name] = values
    return records


def as_bytes(records: np.ndarray) -> np.ndarray:
    """A view without fields, which NumPy copies several times as fast."""
    return records.view((np.void, records.itemsize))


def taken(records: np.ndarray, index: np.ndarray) -> np.ndarray:
    return as_bytes(records).take(index).view(records.dtype)


def gathered(by_shard: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The records of some shards' rows, one after the other. by_shard: each shard's records, and the rows to take."""
    return np.concatenate([as_bytes(records).take(rows) for records, rows in by_shard]).view(by_shard[0][0].dtype)


def as_column(records: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(records.itemsize), len(records), [None, pa.py_buffer(as_bytes(records))])


def as_table(records: np.ndarray) -> pa.Table:
    return pa.table({RECORDS: as_column(records)}, metadata={RECORDS: json.dumps(records.dtype.descr)})


def of_column(column: pa.Array, kind: Any) -> np.ndarray:
    return np.frombuffer(column.buffers()[1], kind, len(column))


def of_batch(batch: pa.RecordBatch) -> np.ndarray:
    """The inverse of `as_table`. It copies nothing."""
    fields = json.loads(batch.schema.metadata[RECORDS.encode()])
    return of_column(batch[RECORDS], np.dtype([(name, kind, *map(tuple, shape)) for name, kind, *shape in fields]))
