"""A Group FHIM model of a dataset, and its file."""

import json
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.dataset.folder import Rows
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.archives import Misfit, read_archive, write_archive
from fhim.dataset.columns import Columns
from fhim.model.coding import Coding, Form
from fhim.model.fit import Fit
from fhim.model.losses import Loss, loss_of
from fhim.model.penalty import Groups
from fhim.model.problem import Problem, pose
from fhim.options import FhimOptions
from fhim.solvers.greedy import Penalties

VERSION = 2
"""Version 2 has many classes and asymmetric factors."""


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
        """Its scores are log-odds, or standardised values of the target."""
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
