"""A dataset's features as Group FHIM's columns, and the model that a run stores for them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema
from data_pipeline.storage.archives import Misfit, read_archive, write_archive
from fhim.model.coding import Coding, Form, Groups, Matrix
from fhim.model.fit import Fit, Loss, loss_of
from fhim.model.problem import Labelled, Problem, pose
from fhim.options import FhimOptions
from fhim.solvers.greedy import Penalties

MAX_LIST_LEVELS = 256
"""The most levels of a list. Every row stores an indicator for each of them."""
VERSION = 2
"""The stored model's format. Version 2 has many classes and asymmetric factors."""


class Columns:
    """The matrix's columns: the numbers, an indicator for each that can be missing, and one for each level of a list.

    Then come the levels of the categories. A row has one level of each, and any number of a list's.
    """

    def __init__(self, schema: Schema, levels: int) -> None:
        """Lay out the columns. levels: a category's values past this many share the level of the rare ones."""
        features = schema.features
        self.schema = schema
        self.latest_numbers = schema.latest_numbers
        self.gaps = [i for i in schema.numeric if features[i].missing_share]
        """The numeric features that have missing values."""
        self.categories = [i for i, feature in enumerate(features) if feature.kind == "categorical"]
        self.levels = np.array([FIRST_VALUE + min(levels, features[i].values) for i in self.categories], dtype=np.int32)
        self.list_levels = {i: FIRST_VALUE + min(levels, MAX_LIST_LEVELS, features[i].values) for i in schema.lists}
        indicators = [i for i, count in self.list_levels.items() for _ in range(RARE, count)]
        self.plain = len(schema.numeric) + len(self.gaps) + len(indicators)
        """The number of columns that come before the categories' levels."""
        self.starts = (self.plain + self.levels.cumsum() - self.levels).astype(np.int32)
        """Each category's first column."""
        self.entries = self.plain + len(self.categories)
        """The number of stored values in each row."""
        self.fields = np.repeat(np.arange(self.entries), [1] * self.plain + self.levels.tolist())
        self.sources = schema.column_of[schema.numeric + self.gaps + indicators + self.categories][self.fields]
        """The table's column that each one comes from."""
        self.dense = len(self.fields) <= 2 * self.entries

    def matrix(self, rows: Rows) -> Matrix:
        count = len(rows.codes)
        shape = (count, len(self.fields))
        capped = np.minimum(rows.numbers, self.latest_numbers)
        numbers = np.hstack([capped, rows.codes[:, self.gaps] == MISSING, *self._list_indicators(rows)])
        codes = rows.codes[:, self.categories]
        level_columns = self.starts + np.where(codes < self.levels, codes, np.int32(RARE))
        if self.dense:
            dense = np.zeros(shape, order="F")
            dense[:, : self.plain] = numbers
            np.put_along_axis(dense, level_columns, 1, axis=1)
            return dense

        values = np.ones((count, self.entries))
        values[:, : self.plain] = numbers
        indices = np.empty((count, self.entries), dtype=np.int32)
        indices[:, : self.plain] = np.arange(self.plain)
        indices[:, self.plain :] = level_columns
        row_starts = np.arange(0, values.size + 1, self.entries, dtype=np.int32 if values.size < 2**31 else np.int64)
        return sparse.csr_array((values.ravel(), indices.ravel(), row_starts), shape)

    def _list_indicators(self, rows: Rows) -> Iterator[np.ndarray]:
        """Yield each list's indicators: whether a row holds each of its levels, from RARE on."""
        for i, entries in self.schema.lists.items():
            codes = rows.codes[:, entries]
            holds = np.zeros((len(codes), self.list_levels[i]), bool)
            np.put_along_axis(holds, np.where(codes < self.list_levels[i], codes, RARE), True, axis=1)
            yield holds[:, RARE:]

    def labelled(self, rows: Rows) -> Labelled:
        """The rows to fit. Targets are -1 and 1 for two classes, or standardised. Training weights average 1."""
        target = self.schema.target
        targets = 2 * rows.target - 1 if target.task == "binary" else target.standardise(rows.target)
        weights = rows.weight.prod(axis=1, dtype=np.float64) / target.mean_weight
        return Labelled(self.matrix(rows), targets, weights)

    def groups(self, named: Iterable[list[int]]) -> Groups:
        """Turn groups of the table's columns into groups of the matrix's."""
        order = np.argsort(self.sources, kind="stable")
        by_source = np.split(order, np.bincount(self.sources).cumsum()[:-1])
        return Groups.of([np.concatenate([by_source[i] for i in group]) for group in named], len(self.fields))


def loss_for(options: FhimOptions, schema: Schema) -> Loss:
    return loss_of(options.loss, len(schema.target.classes))


@dataclass(frozen=True)
class Model:
    """A fit, with all that is needed to score a dataset's rows."""

    options: FhimOptions
    columns: Columns
    named: dict[str, list[int]]
    """Each group's positions among the table's columns."""
    coding: Coding
    penalties: Penalties
    fit: Fit
    calibration: tuple[float, Any] = (1.0, 0.0)
    """The slope and the offset, or each class's offset, that turn scores into log-odds, for a loss that gives none."""

    @cached_property
    def groups(self) -> Groups:
        return self.columns.groups(self.named.values())

    def form(self) -> Form:
        """The calibrated model as a `Form`, whose scores are log-odds or standardised values of the target."""
        fit = self.fit.symmetric()
        form = self.coding.form(fit.intercept, self.groups.by_column(fit.weights), fit.signs)
        slope, offset = self.calibration
        return Form(form.constant * slope + offset, form.linear * slope, form.factors, form.signs * slope)

    def problem(self, rows: Rows, threads: int = 1) -> Problem:
        loss = loss_for(self.options, self.columns.schema)
        return pose(self.columns.labelled(rows), loss, self.groups, self.coding, threads)

    def save(self, path: Path) -> None:
        facts = {
            "groups": self.named,
            "penalties": self.penalties,
            "calibration": self.calibration,
            "intercept": np.asarray(self.fit.intercept).tolist(),
            "sides": self.fit.sides.tolist(),
            "converged": self.fit.converged,
        }
        arrays = {"facts": np.array(json.dumps(facts)), "weights": self.fit.weights, "signs": self.fit.signs}
        write_archive(path, VERSION, asdict(self.options), arrays | asdict(self.coding))

    @classmethod
    def load(cls, path: Path, schema: Schema) -> "Model":
        with read_archive(path, VERSION) as (stored, arrays):
            options = FhimOptions(**stored)
            facts = json.loads(str(arrays["facts"]))
            coding = Coding(*(arrays[spec.name] for spec in fields(Coding)))
            fit = Fit.from_facts(facts | {"signs": arrays["signs"]}, arrays["weights"])
            columns = Columns(schema, options.levels)
            penalties = Penalties(*facts["penalties"])
            if not np.array_equal(columns.fields, coding.fields):
                raise Misfit("its columns are not those of the schema")
            return cls(options, columns, facts["groups"], coding, penalties, fit, tuple(facts["calibration"]))
