"""A column's vocabulary, and the other spellings under which its values are recognised."""

import re
from collections import defaultdict
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import FLAGS
from data_pipeline.encoding.values.lists import JOINT
from data_pipeline.encoding.values.observations import Observations
from data_pipeline.progress import warn
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch

INTEGER = r"^-?[0-9]+$"
ZERO_FRACTION = r"^(-?[0-9]+)\.0+$"
PLAIN_INTEGER = r"^(0|-?[1-9][0-9]*)$"
SHORT_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")
NUMBER_OR_MOMENT = r"^[-+]?[0-9][-+0-9.,:eET ]*$"
NUMBER = r"^(?:\+|(-))?0*([0-9]+)(?:\.0*|,00?|(\.[0-9]*[1-9])0*)?$"
MOMENT = r"^([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9:]{8})(?:\.0*|(\.[0-9]*[1-9])0*)?$"
EXPONENT = r"^-?[0-9](?:(\.[0-9]+)[eE][-+]?|[eE][-+])[0-9]+$"
"""A number with an exponent. It needs a point or a sign, since 5e100000 is more likely a hexadecimal id."""
LONG_FLOAT = r"^-?[0-9]{16,}\.0$"
EXACT_BELOW = {pl.Float32: 2.0**24, pl.Float64: 2.0**53}
"""Every whole number below this has a float of its own."""
SPREADSHEET_ROUNDS_FROM = 1e11
UNKNOWN = -1
SEVERAL = -2
MAX_VALUES_OF_A_FLAG = 3
"""True, false and one more, such as 'unknown'."""
Difference = Literal["fraction", "flag"] | None
WHOLE = "(117)"
FRACTION = "(117.0)"
OTHER = "(not a flag)"
"""These three mark kinds of value among a file's styles. Its other styles are spellings of true and false."""


def mask(condition: pl.Series) -> np.ndarray:
    """The condition as an array, with false for null."""
    return (condition.fill_null(False) if condition.null_count() else condition).to_numpy()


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
    joined = column.str.join().item()  # one search of all is ten times as fast as one of each value
    if not any(sign in joined for sign in ".-+"):
        return np.zeros(len(column), bool)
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


def _hashes(values: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    return values.hash(0).to_numpy() >> 1, values.hash(1).to_numpy()


class Lookup:
    """A table of 127-bit hashes that is searched for many values at once: sorted, with an index by their top bits."""

    def __init__(self, known: pl.Series, positions: np.ndarray | None = None) -> None:
        keys, checks = _hashes(known)
        order = np.argsort(keys)
        self.keys = np.append(keys[order], ~np.uint64(0))  # which is larger than any key, and so ends every search
        self.checks = np.append(checks[order], np.uint64(0))
        self.positions = (order if positions is None else positions[order]).astype(np.int32)
        self.shift = 62 - len(keys).bit_length()
        sizes = np.bincount((keys >> self.shift).astype(np.intp), minlength=1 << (63 - self.shift))
        self.starts = (sizes.cumsum() - sizes).astype(np.int32)
        """Where the keys with each value of the top bits start."""

    def __call__(self, values: pl.Series) -> np.ndarray:
        """Each value's position, which by default is that among the known ones, or UNKNOWN."""
        keys, checks = _hashes(values)
        slots = self.starts.take((keys >> self.shift).view(np.int64))
        positions = np.full(len(values), UNKNOWN, np.int32)
        pending = np.arange(len(values))
        while len(pending):
            held = self.keys.take(slots)
            is_same = (held == keys) & (self.checks.take(slots) == checks)
            found = np.flatnonzero(is_same)
            positions[pending[found]] = self.positions[slots[found]]
            behind = np.flatnonzero((held <= keys) & ~is_same)
            pending, keys, checks = pending[behind], keys[behind], checks[behind]
            slots = slots[behind] + 1
        return positions


def _index(keys: pl.Series, positions: np.ndarray) -> Lookup:
    """Map keys to positions. A key that several positions share gives SEVERAL."""
    is_first = keys.is_first_distinct()
    return Lookup(keys.filter(is_first), np.where(keys.is_duplicated(), SEVERAL, positions)[is_first.to_numpy()])


class Vocabulary:
    """The known texts of one column. Another spelling matches only where it can mean no more than one of them."""

    def __init__(self, known: pl.Series, of_whole_lists: bool = False) -> None:
        self.known = known
        self.of_whole_lists = of_whole_lists
        self.exact = Lookup(known)

    def match(self, values: pl.Series) -> tuple[np.ndarray, np.ndarray]:
        """Each value's position among the known ones or UNKNOWN, and whether it is a respelling of more than one."""
        positions = self.exact(values)
        ambiguous = np.zeros(len(values), bool)
        unseen = np.flatnonzero((positions == UNKNOWN) & mask(values.is_not_null()))
        if len(unseen) and self.flags:
            flags = as_flags(values.gather(unseen))
            positions[unseen] = flags.replace_strict(self.flags, default=UNKNOWN, return_dtype=pl.Int32).to_numpy()
            unseen = unseen[positions[unseen] == UNKNOWN]
        if not len(unseen):
            return positions, ambiguous
        numbers = unseen[mask(values.gather(unseen).str.contains(NUMBER_OR_MOMENT))]
        if len(numbers):
            positions[numbers], ambiguous[numbers] = self._match_numbers(values.gather(numbers))
        unseen = unseen[positions[unseen] == UNKNOWN]
        positions[unseen] = self._match_cases(values.gather(unseen))
        return positions, ambiguous

    def _folded(self, text: pl.Series) -> pl.Series:
        """What the spellings of one value in different letter cases share. Those may order a list differently."""
        lower = text.str.to_lowercase()
        return lower.str.split(JOINT).list.sort().list.join(JOINT) if self.of_whole_lists else lower

    def _match_cases(self, text: pl.Series) -> np.ndarray:
        keys = self._folded(text)
        if not len(self._other_cases.positions) and (keys == text).all():  # as ids mostly are
            return np.full(len(text), UNKNOWN)
        plain = self.exact(keys)
        other = self._other_cases(keys)
        return np.where(other == UNKNOWN, plain, np.where(plain == UNKNOWN, np.maximum(other, UNKNOWN), UNKNOWN))

    @cached_property
    def _other_cases(self) -> Lookup:
        """An index, by folded spelling, of the known values that are not written so."""
        keys = self._folded(self.known)
        differs = keys != self.known
        return _index(keys.filter(differs), np.flatnonzero(differs))

    def _match_numbers(self, text: pl.Series) -> tuple[np.ndarray, np.ndarray]:
        keys = plain_spelling(text)
        plain = self.exact(keys)
        other = self._other_spellings(keys)
        ambiguous = (other == SEVERAL) | ((other >= 0) & (plain >= 0))
        # Beside 0870 and 870, the text 870.0 is read as a float column's 870 is.
        kept = ~ambiguous | mask(without_zero_fraction(text) == keys)
        positions = np.where(kept, np.where(plain >= 0, plain, other), UNKNOWN)
        rounded = has_lost_digits(text)
        if rounded.any():
            positions[rounded] = self._as_floats(text.filter(pl.Series(rounded)).cast(pl.Float64))
        return np.maximum(positions, UNKNOWN), ambiguous

    @cached_property
    def flags(self) -> dict[str, int]:
        """The positions of '1' and '0', as `as_flags` gives them, if the column is of true and false."""
        if len(self.known) > MAX_VALUES_OF_A_FLAG:
            return {}
        flags = as_flags(self.known)
        others = self.known.filter(flags.is_null())
        is_flag = flags.drop_nulls().is_unique().all() and (not len(others) or flags.count() == 2)
        if not is_flag or others.str.contains(NUMBER_OR_MOMENT).any():
            return {}
        return {flag: position for position, flag in enumerate(flags) if flag}

    @cached_property
    def _other_spellings(self) -> Lookup:
        """An index, by plain spelling, of the known values that are not written so."""
        known = self.known
        positions = np.flatnonzero(mask(known.str.contains(NUMBER_OR_MOMENT) & ~known.str.contains(PLAIN_INTEGER)))
        keys = plain_spelling(known.gather(positions))
        differs = keys != known.gather(positions)
        return _index(keys.filter(differs), positions[differs.to_numpy()])

    @cached_property
    def _as_floats(self) -> Lookup:
        positions = np.flatnonzero(mask(self.known.str.contains(INTEGER)))
        return _index(self.known.gather(positions).cast(pl.Float64), positions)


def warn_of_double_spellings(column: str, known: pl.Series) -> None:
    """Warn of values that are spelt in two ways, such as '117' beside '117.0'."""
    fractions = known.filter(known.str.contains(ZERO_FRACTION))
    doubles = fractions.filter(without_zero_fraction(fractions).is_in(known.implode())) if len(fractions) else fractions
    if len(doubles):
        warn(
            f"column {column!r} holds both {without_zero_fraction(doubles)[0]!r} and {doubles[0]!r} within a file, "
            f"so they count as two values, as do {len(doubles) - 1:,} more such pair(s). "
            "If they are one, spell them alike.",
            column,
        )


class FileStyles(Observations):
    """The kinds of value, and the spellings of true and false, that each file holds in one column.

    Two spellings within one file are two values. Across files they are one value, saved by two programs.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.files: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, batch: RecordBatch) -> None:
        of_files = [self.files[str(file.path)] for file in batch.files]
        text = batch.text(self.name)

        def note(style: str, where: pl.Series) -> None:
            for file in np.flatnonzero(np.bincount(batch.file_indices()[batch.by_row(self.name, mask(where))])):
                of_files[file].add(style)

        for style, pattern in ((WHOLE, INTEGER), (FRACTION, ZERO_FRACTION)):
            if not all(style in styles for styles in of_files):
                note(style, text.str.contains(pattern))
        if OTHER in of_files[0]:
            return
        if as_flags(text).null_count() > text.null_count():
            of_files[0].add(OTHER)  # in any one file, it rules out a column of flags
            return
        for spelling in text.drop_nulls().unique():
            note(spelling, text == spelling)

    def difference(self) -> Difference:
        """What differs between the files, and within none."""
        everywhere = set().union(*self.files.values())
        if OTHER not in everywhere and len(everywhere - {WHOLE, FRACTION}) > 2:
            meanings = [[FLAGS[x.lower()] for x in styles - {WHOLE, FRACTION}] for styles in self.files.values()]
            each_file_is_consistent = all(len(own) == len(set(own)) for own in meanings)
            if each_file_is_consistent and any(len(own) == 2 for own in meanings):
                return "flag"
        if {WHOLE, FRACTION} <= everywhere and not any({WHOLE, FRACTION} <= own for own in self.files.values()):
            return "fraction"
        return None


def unified(text: pl.Series, difference: Difference) -> pl.Series:
    """The text in one spelling, from which a `Vocabulary` matches the others."""
    if difference == "flag":
        return as_flags(text).replace({"1": "true", "0": "false"})
    return without_zero_fraction(text) if difference else text
