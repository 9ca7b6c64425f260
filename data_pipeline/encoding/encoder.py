"""Turn rows into codes and numbers. The one encoder serves training, evaluation, prediction and export."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from data_pipeline.dataset.drift import Profile, profiles_of
from data_pipeline.dataset.folder import read_mapped
from data_pipeline.dataset.records import record_type
from data_pipeline.dataset.schema import ENCODER_FILE, Schema
from data_pipeline.encoding.kinds.feature_kind import Coder
from data_pipeline.encoding.kinds.kind_registry import kind_of, read_features
from data_pipeline.encoding.values.notations import ReadContext
from data_pipeline.options import ReadOptions
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.cache import checksum

BLOCK_BYTES = 1 << 20
MIN_BLOCK_ROWS = 2048
"""Columns are turned into rows in blocks of about that size, which the processor's cache holds."""


class Encoder:
    """A schema with its vocabularies."""

    def __init__(self, schema: Schema, vocabulary: pl.DataFrame) -> None:
        """The vocabulary has `value` and `count` of each feature's own values, feature after feature, in code order."""
        self.schema = schema
        self.vocabulary = vocabulary

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        """Load the encoder of a dataset folder or a run folder."""
        schema = Schema.load(folder)
        return cls(schema, pl.DataFrame(read_mapped(folder / ENCODER_FILE, schema.encoder_sha256)))

    def save(self, folder: Path) -> None:
        with replacing(folder / ENCODER_FILE) as partial:
            # Plain strings, which every PyArrow reads.
            self.vocabulary.rechunk().write_ipc(partial, compat_level=pl.CompatLevel.oldest())
            sha256 = checksum(partial)
        replace(self.schema, encoder_sha256=sha256).save(folder)

    @cached_property
    def profiles(self) -> list[Profile]:
        return profiles_of(self.schema, self.vocabulary.to_arrow(compat_level=pl.CompatLevel.oldest()))

    @cached_property
    def coders(self) -> list[Coder]:
        each = zip(self.schema.features, self.profiles, self.vocabularies(), strict=True)
        return [kind_of(feature).coder(feature, profile, own["value"]) for feature, profile, own in each]

    def vocabularies(self) -> list[pl.DataFrame]:
        return self.schema.by_feature(self.vocabulary)

    @property
    def expected(self) -> Expected:
        """The columns that a new file should have."""
        schema = self.schema
        targets = [target.name for target in schema.targets]
        return Expected((*schema.columns, *targets), schema.positional, optional=schema.target.name)

    def encode(self, batch: RecordBatch, options: ReadOptions, warnings: CellWarnings) -> tuple[np.ndarray, np.ndarray]:
        """Codes (rows, entries) as int32, and numbers (rows, numeric features) as float32."""
        codes = np.empty((len(batch), len(self.schema.feature_of)), np.int32)
        numbers = np.empty((len(batch), len(self.schema.numeric)), np.float32)
        self._fill([*codes.T, *numbers.T], batch, options, warnings)
        return codes, numbers

    def records(self, batch: RecordBatch, options: ReadOptions, warnings: CellWarnings) -> np.ndarray:
        """The codes and numbers, in records whose other fields are left to the caller."""
        records = np.empty(len(batch), record_type(self.schema))
        codes = [records[str(i)] for i in range(len(self.schema.feature_of))]
        self._fill([*codes, *records["numbers"].T], batch, options, warnings)
        return records

    def _fill(self, fields: list[np.ndarray], batch: RecordBatch, options: ReadOptions, warnings: CellWarnings) -> None:
        """Write the features' codes, those of the lists' values, and the numbers into views of the same rows."""
        context = ReadContext((*self.schema.missing, *options.missing), options, warnings)
        codes = []
        list_values = []
        numbers = []
        for coder, values in zip(self.coders, read_features(batch, self.schema.features, context), strict=True):
            values = coder.as_in_training(batch, values, warnings)
            indices = batch.indices.get(coder.column)
            own, *of_values = np.atleast_2d(coder.codes(batch, values, warnings).T)
            codes.append((own, indices))
            list_values += [(entry, indices) for entry in of_values]
            if coder.feature.scale:
                numbers.append((coder.feature.scale.apply(values.to_numpy()), indices))
        warnings.encoded_rows += len(batch)

        columns = codes + list_values + numbers
        typed = [(field, entries.astype(field.dtype), at) for field, (entries, at) in zip(fields, columns, strict=True)]
        block_rows = max(MIN_BLOCK_ROWS, BLOCK_BYTES // max(1, fields[0].strides[0]))
        for start in range(0, len(batch), block_rows):
            rows = slice(start, start + block_rows)
            for field, entries, indices in typed:
                field[rows] = entries[rows] if indices is None else entries.take(indices[rows], mode="wrap")
