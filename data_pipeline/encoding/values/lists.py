"""Cells that hold several values: lists, sentences and vectors. How they are split, and how they are recognised."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import MISSING_NUMBERS, MISSING_TEXT
from data_pipeline.readers.record_batch import RecordBatch

BRACKETED = r"(?s)^(?:\[.*\]|\{[^:]*\})$"
"""A list as JSON, Python, NumPy, Spark or PostgreSQL prints it. The readers give a typed list in this form."""
ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,\s][^,]*"""
SPACED_NUMBERS = r"^\[[-+0-9.e\s]*\]$"
NO_ITEM = ("null", "NULL", "None", "nan")
CLEAR_SEPARATORS = ("|", ";", ",", "\x02")
"""The last is Hive's."""
OTHER_SEPARATORS = ("^", " ")
"""These separate values only in a column that `--list` names."""
JOINT = " | "
"""The text between the values of a list that is taken whole."""
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
PUNCTUATION = "\\x00-/:-@\\[-`{-\u00bf\u2000-\u206f\u3000-\u303f\uff00-\uff0f\uff1a-\uff20"
WORD = f"[{IDEOGRAPHS}]|[^{PUNCTUATION}{IDEOGRAPHS}]+"
"""What lies between spaces and punctuation. Chinese and Japanese have no spaces, so each character is a word."""

SAMPLED_CELLS = 512
SAMPLED_CHARACTERS = 1000
NO_CELLS = pl.DataFrame(schema={"hash": pl.UInt64, "cell": pl.String, "rows": pl.Int64})
MIN_JOINED_SHARE = 0.1
MIN_MOVING_SHARE = 0.3
"""A share of a list's values: those that come at more than one position."""
MIN_WORDS = 3
MAX_CLAUSE_SHARE = 0.15
"""A share of a list's values: those of several words that come only once."""
MIN_SENTENCES = 20
MAX_REPEATS = 2
"""A sentence that more rows hold on average is a category."""
MIN_LIST_REPEATS = 10
"""If the median list is in so many rows, whole lists are worth codes of their own."""


def split_values(text: pl.Series, separator: str) -> pl.Series:
    """Each cell's values, trimmed. A cell in brackets is read as such, whatever the separator."""
    values = text.str.split(separator)
    is_bracketed = text.str.contains(BRACKETED).fill_null(False)
    if is_bracketed.any():
        values = _bracketed_values(text).zip_with(is_bracketed, values)
    trimmed = pl.element().str.strip_chars()
    return values.list.eval(trimmed.filter(trimmed != ""))


def _bracketed_values(text: pl.Series) -> pl.Series:
    with_commas = text.str.replace_all(r"\s+", ",").zip_with(text.str.contains(SPACED_NUMBERS), text)
    items = with_commas.str.head(-1).str.slice(1).str.extract_all(ITEM)
    item = pl.element().filter(~pl.element().is_in(NO_ITEM))
    unquoted = item.str.replace(r"""(?s)^"(.*)"$|^'(.*)'$""", "${1}${2}")
    if text.str.contains("\\", literal=True).any():
        decoded = pl.when(item.str.starts_with('"')).then(item.str.json_path_match("$"))
        unquoted = decoded.str.normalize("NFC").fill_null(unquoted.str.replace_all(r"\\(.)", "${1}"))
    return items.list.eval(unquoted)


def split_words(text: pl.Series) -> pl.Series:
    """Each cell's distinct words in lower case, in the order in which they first come."""
    return text.str.to_lowercase().str.extract_all(WORD).list.unique(maintain_order=True)


def split_vectors(text: pl.Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells' elements one after the other, with NaN for a gap; each cell's length; and whether it is no vector."""
    elements = text.str.extract_all(r"""[^\s,\[\]{}"']+""")
    lengths = elements.list.len().fill_null(0).to_numpy().astype(np.int64)
    flat = flattened(elements)
    numbers = flat.cast(pl.Float64, strict=False)
    is_unread = numbers.is_null().to_numpy().copy()
    is_unread[is_unread] = ~flat.filter(is_unread).str.to_lowercase().is_in(MISSING_NUMBERS).to_numpy()
    is_other = np.bincount(np.arange(len(text)).repeat(lengths), is_unread, len(text)) > 0
    return numbers.to_numpy(), lengths, is_other | ~text.str.contains(BRACKETED).fill_null(True).to_numpy()


def flattened(lists: pl.Series) -> pl.Series:
    """The values of all lists, one after the other."""
    return lists.filter(lists.list.len().fill_null(0) > 0).explode()


def without_missing(text: pl.Series, missing: tuple[str, ...]) -> pl.Series:
    is_missing = text.is_in([*MISSING_TEXT, *missing])
    return text.set(is_missing, None) if is_missing.any() else text


def _are_clauses(values: list[str], separator: str) -> bool:
    """Whether they are the pieces of sentences or titles. A bar is no punctuation, so longer values may stand by it."""
    words = np.array([len(value.split()) for value in values])
    if separator == "|":
        return bool(words.mean() >= MIN_WORDS and 2 * len(set(values)) > len(values))
    rows = Counter(values)
    is_clause = (words >= MIN_WORDS) & np.array([rows[value] == 1 for value in values])
    return bool(words.mean() >= MIN_WORDS or is_clause.mean() > MAX_CLAUSE_SHARE)


class ListSurvey:
    """Whether a column of text holds lists, sentences or vectors."""

    def __init__(self) -> None:
        self.rows = Counter[str]()
        """The rows that are 'present', 'bracketed', 'spaced', 'fractional' or 'no vector', or hold each separator."""
        self.lengths: set[int] = set()
        """The vectors' lengths, until two differ."""
        self.sample = NO_CELLS
        """The distinct cells of several parts that have the lowest hashes, each with its rows. No split changes it."""

    def add(self, batch: RecordBatch, name: str, missing: tuple[str, ...]) -> None:
        text = without_missing(batch.columns[name], missing)
        counts = batch.counts(name)
        self.rows["present"] += int(counts[text.is_not_null().to_numpy()].sum())
        if text.cast(pl.Float64, strict=False).null_count() == text.null_count():
            return  # plain numbers, for which the search below would take longer
        has_parts = text.str.contains(rf"[|;,^\x02\s{IDEOGRAPHS}]|{BRACKETED}").fill_null(False)
        if not has_parts.any():
            return
        text = text.filter(has_parts)
        counts = counts[has_parts.to_numpy()]
        patterns = {separator: f"\\x{ord(separator):02x}" for separator in (*CLEAR_SEPARATORS, *OTHER_SEPARATORS)}
        patterns |= {"bracketed": BRACKETED, "spaced": rf"[\s{IDEOGRAPHS}]"}
        for key, pattern in patterns.items():
            self.rows[key] += int(counts[text.str.contains(pattern).to_numpy()].sum())
        self._add_to_sample(pl.DataFrame({"hash": text.hash(), "cell": text, "rows": counts}))
        if self.holds_numbers:
            _, lengths, is_other = split_vectors(text)
            self.rows["no vector"] += int(is_other.sum())
            self.rows["fractional"] += int(text.str.contains(".", literal=True).sum())
            self.lengths.update(np.unique(lengths[lengths > 0])[:2].tolist())

    def _add_to_sample(self, cells: pl.DataFrame) -> None:
        distinct = pl.concat([self.sample, cells]).group_by("hash").agg(pl.col("cell").first(), pl.col("rows").sum())
        lowest = distinct.bottom_k(SAMPLED_CELLS, by="hash")
        self.sample = lowest.with_columns(pl.col("cell").str.head(SAMPLED_CHARACTERS))

    def findings(self) -> list[Any]:
        return [self.rows, sorted(self.lengths), self.sample.rows()]

    def merge(self, findings: list[Any]) -> None:
        rows, lengths, cells = findings
        self.rows.update(rows)
        self.lengths.update(lengths)
        if cells:
            self._add_to_sample(pl.DataFrame(cells, NO_CELLS.schema, orient="row"))

    @property
    def holds_numbers(self) -> bool:
        """Whether every cell so far is some numbers in brackets."""
        return 0 < self.rows["present"] == self.rows["bracketed"] and not self.rows["no vector"]

    @property
    def has_fractions(self) -> bool:
        return self.holds_numbers and self.rows["fractional"] > 0

    @property
    def vector_length(self) -> int | None:
        return min(self.lengths) if self.holds_numbers and len(self.lengths) == 1 else None

    def separator(self) -> str:
        """The separator that the most cells hold. Those of a list in brackets do not count."""
        for candidates in (CLEAR_SEPARATORS, OTHER_SEPARATORS):
            commonest = max(candidates, key=lambda separator: self.rows[separator] - self.rows["bracketed"])
            if self.rows[commonest] > self.rows["bracketed"]:
                return commonest
        return CLEAR_SEPARATORS[0]

    @property
    def holds_lists(self) -> bool:
        """Joined values are a list if their number varies or they change places, unlike the parts of 'Paris, TX'."""
        if len(self.sample) < 2:
            return False
        if 2 * self.rows["bracketed"] > self.rows["present"]:
            return True
        separator = self.separator()
        if separator not in CLEAR_SEPARATORS or self.rows[separator] < MIN_JOINED_SHARE * self.rows["present"]:
            return False
        joined = self.sample["cell"].filter(self.sample["cell"].str.contains(separator, literal=True))
        if len(joined) < 3:
            return False
        lists = split_values(joined, separator)
        values = flattened(lists).to_list()
        if not values or _are_clauses(values, separator):
            return False
        positions = defaultdict(set)
        for own_values in lists.to_list():
            for position, value in enumerate(own_values):
                positions[value].add(position)
        moving_share = np.mean([len(positions[value]) > 1 for value in values])
        return bool(moving_share >= MIN_MOVING_SHARE or lists.list.len().n_unique() > 2)

    @property
    def holds_sentences(self) -> bool:
        if len(self.sample) < MIN_SENTENCES or 2 * self.rows["spaced"] < self.rows["present"]:
            return False
        words = split_words(self.sample["cell"]).list.len().to_numpy().mean()
        return bool(self._median_repeats() < MAX_REPEATS and words >= MIN_WORDS)

    @property
    def repeats_whole(self) -> bool:
        return len(self.sample) > 1 and self._median_repeats() >= MIN_LIST_REPEATS

    def _median_repeats(self) -> float:
        """The median, since one stock phrase such as 'no comment' may fill many rows."""
        return float(np.median(self.sample["rows"].to_numpy()))
