"""How other programs respell a value: 117 as 117.0, 0870 as 870, true as t, and a long id as a rounded float."""

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import FLAGS
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch

INTEGER = r"^-?[0-9]+$"
ZERO_FRACTION = r"^(-?[0-9]+)\.0+$"
PLAIN_INTEGER = r"^(0|-?[1-9][0-9]*)$"
NUMBER_OR_MOMENT = r"^[-+]?[0-9][-+0-9.,:eET ]*$"
NUMBER = r"^(?:\+|(-))?0*([0-9]+)(?:\.0*|,00?|(\.[0-9]*[1-9])0*)?$"
MOMENT = r"^([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9:]{8})(?:\.0*|(\.[0-9]*[1-9])0*)?$"
EXPONENT = r"^-?[0-9](?:(\.[0-9]+)[eE][-+]?|[eE][-+])[0-9]+$"
"""With a point or a sign, since 5e100000 is more likely a hexadecimal id."""
LONG_FLOAT = r"^-?[0-9]{16,}\.0$"
EXACT_BELOW = {pl.Float32: 2.0**24, pl.Float64: 2.0**53}
"""Every whole number below this has a float of its own."""
SPREADSHEET_ROUNDS_FROM = 1e11


def mask(condition: pl.Series) -> np.ndarray:
    """The condition as an array, with false for null."""
    return condition.fill_null(False).to_numpy()


def without_zero_fraction(text: pl.Series) -> pl.Series:
    return text.str.replace(ZERO_FRACTION, "${1}")


def as_flags(text: pl.Series) -> pl.Series:
    """'1' or '0' for each spelling of true or false, and null for other text."""
    return text.str.to_lowercase().replace_strict(FLAGS, default=None, return_dtype=pl.String)


def plain_spelling(text: pl.Series) -> pl.Series:
    """Numbers and ISO dates without the signs and zeros that do not change their value."""
    scientific = text.str.contains(EXPONENT).fill_null(False)
    if scientific.any():
        text = text.cast(pl.Float64, strict=False).cast(pl.String).zip_with(scientific, text)
    numbers = text.str.replace(NUMBER, "${1}${2}${3}")
    return numbers.str.replace(MOMENT, "${1} ${2}${3}").str.strip_suffix(" 00:00:00")


def has_lost_digits(column: pl.Series) -> np.ndarray:
    """Whether each value is a float, or the text of one, that several whole numbers round to."""
    if column.dtype.is_float():
        return mask(column.is_finite() & (column.abs() >= EXACT_BELOW[column.dtype.base_type()]))  # type: ignore[index]
    lost = mask(column.str.contains(f"{EXPONENT}|{LONG_FLOAT}")).copy()
    if lost.any():
        text = column.filter(pl.Series(lost))
        size = text.cast(pl.Float64, strict=False).abs()
        digits = text.str.extract(EXPONENT).str.len_bytes().fill_null(1)
        shortened = text.str.contains(EXPONENT) & (size >= SPREADSHEET_ROUNDS_FROM) & (size.log10() >= digits)
        lost[lost] = mask(shortened | (size >= EXACT_BELOW[pl.Float64]))
    return lost


def note_lost_digits(batch: RecordBatch, column: str, warnings: CellWarnings) -> None:
    """Note the cells of a column of ids that a float has rounded."""
    remark = "a float that has lost digits of the id, so neighbouring ids are merged. Save ids as text or as integers."
    warnings.add(batch, column, has_lost_digits(batch.columns[column]), remark)
