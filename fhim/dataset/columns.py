"""A dataset's rows as a matrix: a column for each number, for each number's gaps, and for each level of a category."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema
from fhim.model.coding import Matrix
from fhim.model.penalty import Groups
from fhim.model.problem import Labelled


class Columns:
    def __init__(self, schema: Schema, levels: int) -> None:
        """levels: a category's values past this many share the level of the rare ones."""
        self.schema, features = schema, schema.features
        self.gaps = [i for i in schema.numeric if features[i].missing_share]
        self.categories = [i for i, feature in enumerate(features) if feature.kind == "categorical"]
        self.levels = np.array([FIRST_VALUE + min(levels, features[i].values) for i in self.categories], dtype=np.int32)
        self.plain = len(schema.numeric) + len(self.gaps)
        """The columns that come before the levels."""
        self.starts = (self.plain + self.levels.cumsum() - self.levels).astype(np.int32)
        self.entries = self.plain + len(self.categories)
        """In each row."""
        self.fields = np.repeat(np.arange(self.entries), [1] * self.plain + self.levels.tolist())
        self.sources = schema.column_of[schema.numeric + self.gaps + self.categories][self.fields]
        """The table's column that each one comes from."""
        self.dense = len(self.fields) <= 2 * self.entries

    def matrix(self, rows: Rows) -> Matrix:
        count, width = len(rows.codes), len(self.fields)
        codes, plain = rows.codes[:, self.categories], np.hstack([rows.numbers, rows.codes[:, self.gaps] == MISSING])
        places = self.starts + np.where(codes < self.levels, codes, np.int32(RARE))
        if self.dense:
            dense = np.zeros((count, width), order="F")
            dense[:, : self.plain] = plain
            np.put_along_axis(dense, places, 1, axis=1)
            return dense
        values, indices = np.ones((count, self.entries)), np.empty((count, self.entries), dtype=np.int32)
        values[:, : self.plain], indices[:, : self.plain], indices[:, self.plain :] = (
            plain,
            np.arange(self.plain),
            places,
        )
        starts = np.arange(0, values.size + 1, self.entries, dtype=np.int32 if values.size < 2**31 else np.int64)
        return sparse.csr_array((values.ravel(), indices.ravel(), starts), (count, width))

    def labelled(self, rows: Rows) -> Labelled:
        """Classes as -1 and 1, or values in deviations. A training row weighs 1 on average."""
        target = self.schema.target
        targets = 2 * rows.target - 1 if target.classes else (rows.target - target.mean) / target.deviation
        return Labelled(self.matrix(rows), targets, rows.weight.prod(axis=1, dtype=np.float64) / target.mean_weight)

    def groups(self, named: Iterable[list[int]]) -> Groups:
        """From groups of the table's columns."""
        order = np.argsort(self.sources, kind="stable")
        own = np.split(order, np.bincount(self.sources).cumsum()[:-1])
        return Groups.of([np.concatenate([own[i] for i in group]) for group in named], len(self.fields))
