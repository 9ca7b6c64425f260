"""Each column's contribution to a row's score: its Shapley value, sampled along paths from a few anchor rows.

A path starts at an anchor, and takes the row's values one column at a time. A column is credited with the change
that its step makes, so the credits add up to the row's score less the anchor's, whatever the model.
"""

from typing import NamedTuple

import numpy as np

from data_pipeline.dataset.schema import Schema
from data_pipeline.randomness import permutation
from t2g.model.network import RowModel, score_rows

STEPS_FOR_A_ROW = 1024
MIN_ANCHORS = 2
MAX_ANCHORS = 32
VALUES_AT_ONCE = 1 << 20
REFERENCE_STEPS = 1 << 15
"""Every call walks the reference rows' paths first, so a table of over 128 columns takes fewer of those rows."""


class RowInputs(NamedTuple):
    codes: np.ndarray
    numbers: np.ndarray

    def take(self, index: np.ndarray) -> "RowInputs":
        return RowInputs(self.codes[index], self.numbers[index])


def stratified_rows(schema: Schema, rows: RowInputs, count: int) -> RowInputs:
    """A Latin hypercube: rows in which each column has evenly spaced quantiles of its values, in an order of its own.

    Few such rows stand for a column's whole range, and none of them is a row of the table.
    """
    quantiles = ((np.arange(count) + 0.5) / count * len(rows.codes)).astype(int)
    column_of_code, column_of_number = columns_of_inputs(schema)
    donors = []
    for column in range(len(schema.columns)):
        # Numbers decide the order before codes do.
        keys = [*rows.codes[:, column_of_code == column].T, *rows.numbers[:, column_of_number == column].T]
        donors.append(np.lexsort(keys)[quantiles][permutation(count, "strata", column)])
    donor_of = np.column_stack(donors)
    codes = np.take_along_axis(rows.codes, donor_of[:, column_of_code], axis=0)
    return RowInputs(codes, np.take_along_axis(rows.numbers, donor_of[:, column_of_number], axis=0))


def columns_of_inputs(schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """The column that each of a row's codes comes from, and each of its numbers."""
    return schema.column_of[schema.feature_of], schema.column_of[schema.numeric]


def anchor_count(columns: int) -> int:
    """A power of two. Each anchor has two paths, with a step for each column."""
    affordable = max(1, STEPS_FOR_A_ROW // (2 * columns))
    return int(np.clip(1 << (affordable.bit_length() - 1), MIN_ANCHORS, MAX_ANCHORS))


class Shapley:
    """Explains outputs against those of some reference rows. All rows take the same paths, so none affects another."""

    def __init__(self, model: RowModel, schema: Schema, reference: RowInputs) -> None:
        """reference: a multiple of MAX_ANCHORS rows."""
        self.model = model
        self.columns = len(schema.columns)
        self.column_of_code, self.column_of_number = columns_of_inputs(schema)
        count = anchor_count(self.columns)
        self.anchors = stratified_rows(schema, reference, count)
        self.turns = np.stack([permutation(self.columns, "path", anchor) for anchor in range(count)])
        """(anchors, columns): the step at which each column takes the row's value."""
        self.rows_at_once = max(1, VALUES_AT_ONCE // (count * reference.codes.shape[1] * schema.target.outputs))

        affordable = MAX_ANCHORS * max(1, REFERENCE_STEPS // (MAX_ANCHORS * self.columns))
        if affordable < len(reference.codes):
            reference = stratified_rows(schema, reference, affordable)
        self.base = self._outputs(reference).mean(axis=0)
        """(outputs,): what the contributions are added to."""
        # So few anchors would leave each column with a bias. The reference rows' mean credit is that bias.
        self.bias = self._credits(reference, np.arange(len(reference.codes)) % count).mean(axis=0)

    def contributions(self, rows: RowInputs) -> np.ndarray:
        """The contributions, (rows, columns, outputs). Over the columns they sum to a row's outputs less `base`."""
        count = len(self.turns)
        row, anchor = np.divmod(np.arange(len(rows.codes) * count), count)
        credits = self._credits(rows.take(row), anchor)
        return credits.reshape(len(rows.codes), count, self.columns, -1).mean(axis=1) - self.bias

    def _credits(self, rows: RowInputs, anchor: np.ndarray) -> np.ndarray:
        """The mean of a path and its reverse, which shares the joint effect of any two columns exactly in half."""
        starts = self.anchors.take(anchor)
        turns = self.turns[anchor]
        return (self._walk(starts, rows, turns) + self._walk(starts, rows, self.columns - 1 - turns)) / 2

    def _walk(self, starts: RowInputs, ends: RowInputs, turns: np.ndarray) -> np.ndarray:
        """What each column's step changes on each path, (paths, columns, outputs). turns: (paths, columns)."""
        code_turns = turns[:, self.column_of_code]
        number_turns = turns[:, self.column_of_number]
        steps_at_once = max(1, VALUES_AT_ONCE // ends.codes.size)
        all_steps = np.arange(self.columns + 1)[:, None, None]
        outputs = []
        for steps in np.split(all_steps, range(steps_at_once, len(all_steps), steps_at_once)):
            codes = np.where(code_turns < steps, ends.codes, starts.codes)
            numbers = np.where(number_turns < steps, ends.numbers, starts.numbers)
            outputs.append(self._outputs(RowInputs(np.concatenate(codes), np.concatenate(numbers))))
        by_step = np.concatenate(outputs).reshape(len(all_steps), len(turns), -1)
        changes = np.diff(by_step, axis=0).swapaxes(0, 1)
        return np.take_along_axis(changes, turns[:, :, None], axis=1)

    def _outputs(self, rows: RowInputs) -> np.ndarray:
        return score_rows(self.model, rows.codes, rows.numbers).cpu().numpy()
