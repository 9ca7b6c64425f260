"""Score raw rows with an exported table2graph model. It needs NumPy and onnxruntime, and nothing else.

    python score.py rows.csv > predictions.csv
    Scorer(folder).predict([{"age": 31, "city": "north"}])

Numbers are read with the training files' decimal mark. Dates are ISO 8601, or digits in the training files' order.
A cell gets the code that `t2g predict` gives it, also where another program has respelled it, as 117.0 for 117.
"""

import csv
import gzip
import json
import math
import re
import signal
import sys
import unicodedata
import warnings
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import onnxruntime

MISSING = 0
RARE = 1
FIRST_VALUE = 2
NUMBER = re.compile(r"(?:\+|(-))?0*([0-9]+)(?:\.0*|,00?|(\.[0-9]*[1-9])0*)?")
MOMENT = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9:]{8})(?:\.0*|(\.[0-9]*[1-9])0*)?")
EXPONENT = re.compile(r"-?[0-9](?:(\.[0-9]+)[eE][-+]?|[eE][-+])[0-9]+")
ZERO_FRACTION = re.compile(r"^(-?[0-9]+)\.0+$")


def as_text(cell: Any) -> str:
    """Empty for None, NaN, NaT and pandas's NA."""
    equals_itself = cell == cell
    if cell is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself):
        return ""
    if isinstance(cell, float | np.floating):
        return repr(float(cell)).removesuffix(".0")
    if isinstance(cell, bool | np.bool_):
        return str(cell).lower()
    return unicodedata.normalize("NFC", str(cell).strip())


def plain_spelling(text: str) -> str:
    """A number or an ISO date without the signs and zeros that do not change its value."""
    if EXPONENT.fullmatch(text):
        text = repr(float(text))
    number = NUMBER.fullmatch(text)
    if number:
        return number.expand(r"\1\2\3")
    moment = MOMENT.fullmatch(text)
    return moment.expand(r"\1 \2\3").removesuffix(" 00:00:00") if moment else text


def has_lost_digits(text: str) -> bool:
    """Whether it is the text of a float that several whole numbers round to."""
    scientific = EXPONENT.fullmatch(text)
    if scientific:
        digits = len(scientific[1] or ".")
        return abs(float(text)) >= min(2**53, max(1e11, 10**digits))
    return bool(re.fullmatch(r"-?[0-9]+\.0", text)) and abs(float(text)) >= 2**53


def read_number(text: str, spelling: str | None) -> float:
    decimal_mark = "," if spelling == "comma" else "."
    thousands_marks = "[. ']" if spelling == "comma" else "[, ']"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({thousands_marks}\d{{3}})+([{decimal_mark}]\d*)?", text):
        text = re.sub(thousands_marks, "", text)
    return float(text.replace(decimal_mark, "."))


def read_date(text: str, spelling: str | None) -> datetime:
    digits = re.fullmatch(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})(.*)", text)
    if digits:
        if spelling is None:
            raise ValueError(f"{text!r} can be read in two ways; write it as YYYY-MM-DD")
        day, month = digits.group(1, 2) if spelling == "day-first" else digits.group(2, 1)
        text = f"{digits[3]}-{month:0>2}-{day:0>2}{digits[4]}"
    moment = datetime.fromisoformat(text)
    moment = moment.replace(microsecond=moment.microsecond // 1000 * 1000)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


class Feature:
    """One of the features in encoder.json. It turns a cell into a value, and a value into a code and a number."""

    def __init__(self, facts: dict[str, Any], encoder: dict[str, Any]) -> None:
        self.facts = facts
        self.encoder = encoder
        self.column = facts["column"]
        self.form = facts["form"]
        self.known = {value: FIRST_VALUE + i for i, value in enumerate(facts["values"])}
        self.flags = facts.get("flags") or {}
        self.numbers_for_missing = {
            float(text) for text in encoder["missing_numbers"] if re.fullmatch(r"-?(\d+\.?\d*|inf)", text)
        }

    def value(self, cell: Any) -> Any:
        """Text or a number; None if it is missing. A column that never varied in training keeps its one value."""
        value = self._text(cell) if self.form == "text" else self._number(cell)
        constant = self.facts.get("constant")
        missing_share = self.facts["missing_share"]
        varied = constant is None and missing_share < 1
        return value if varied or (value is None and missing_share) else constant

    def _text(self, cell: Any) -> str | None:
        text = as_text(cell)
        if has_lost_digits(text):
            warnings.warn(f"column {self.column!r} holds floats that have lost digits of the ids", stacklevel=1)
        is_missing = text in self.encoder["missing_text"] if text else not self.facts.get("empty_is_value")
        return None if is_missing else text

    def _number(self, cell: Any) -> float | None:
        text = as_text(cell)
        spelling = self.facts["spelling"]
        if text.lower() in self.encoder["missing_numbers"]:
            return None
        if self.form not in ("number", "bars"):
            moment = read_date(text, spelling)
            parts = {"time": moment.timestamp(), "weekday": moment.isoweekday()}
            return parts[self.form] if self.form in parts else getattr(moment, self.form)
        if isinstance(cell, float | np.floating | Decimal | bool | np.bool_):
            number = float(cell)
        elif text.lower() in self.flags:
            number = self.flags[text.lower()]
        else:
            number = read_number(text, spelling)
        if number in self.numbers_for_missing or math.isnan(number):
            return None
        if math.isinf(number):
            warnings.warn(f"column {self.column!r} holds infinity, which is taken as its extreme", stacklevel=1)
            if self.form == "number":
                return number
            extreme = max if number > 0 else min
            return extreme(self.known, default=number)
        if self.form == "bars":
            return math.floor(math.log(number) ** 2) if number > 2 else math.trunc(number)
        return number

    def code(self, value: Any) -> int:
        if value is None:
            return MISSING
        code = self.known.get(value)
        if code is None and self.form == "text":
            code = self._respelled(value)
        if code is not None:
            return code
        if not self.facts["buckets"]:
            return RARE
        if self.form != "text":
            return FIRST_VALUE + len(self.known) + bisect_right(self.facts["edges"], value)
        text = value if self._has_zero_fractions else ZERO_FRACTION.sub(r"\1", value)
        return FIRST_VALUE + len(self.known) + zlib.crc32(text.encode()) % self.facts["buckets"]

    def number(self, value: Any) -> float:
        scale = self.facts["scale"]
        if value is None or not scale:
            return 0.0
        shifted = (value - scale["centre"]) / scale["width"]
        squashed = math.asinh(shifted) if scale["heavy"] else shifted
        standardised = (squashed - scale["mean"]) / scale["deviation"]
        limit = self.encoder["clip"]
        return max(-limit, min(limit, standardised))

    def _respelled(self, text: str) -> int | None:
        """The code of the one known value that the text can mean."""
        if text.lower() in self.flags:
            return FIRST_VALUE + self.flags[text.lower()]
        key = plain_spelling(text)
        if has_lost_digits(text):
            meanings = self._by_float.get(float(text), [])
        elif key in self.known and ZERO_FRACTION.sub(r"\1", text) == key:
            meanings = [key]
        else:
            meanings = self._by_spelling.get(key, [])
        return self.known[meanings[0]] if len(meanings) == 1 else None

    @cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        values = defaultdict(list)
        for value in self.known:
            values[plain_spelling(value)].append(value)
        return values

    @cached_property
    def _by_float(self) -> dict[float, list[str]]:
        values = defaultdict(list)
        for value in filter(re.compile(r"-?[0-9]+").fullmatch, self.known):
            values[float(value)].append(value)
        return values

    @cached_property
    def _has_zero_fractions(self) -> bool:
        return any(map(ZERO_FRACTION.match, self.known))


class Scorer:
    """The model and the encoder of an export's folder."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.encoder = json.loads((Path(folder) / "encoder.json").read_bytes())
        self.session = onnxruntime.InferenceSession(Path(folder) / "model.onnx")
        self.features = self.encoder["features"]
        self.coders = [Feature(facts, self.encoder) for facts in self.features]

    def encode(self, rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """The model's two inputs, both (rows, features). A category's number is 0."""
        shape = (len(rows), len(self.features))
        codes = np.zeros(shape, np.int32)
        numbers = np.zeros(shape, np.float32)
        for index, feature in enumerate(self.coders):
            values = [feature.value(row[feature.column]) for row in rows]
            codes[:, index] = [feature.code(value) for value in values]
            numbers[:, index] = [feature.number(value) for value in values]
        return {"codes": codes, "numbers": numbers}

    def predict(self, rows: list[dict[str, Any]]) -> np.ndarray:
        """The positive class's probability or the value, (rows,); or each class's probability, (rows, classes)."""
        return self.session.run(None, self.encode(rows))[0]


def read_rows(file: TextIO, positional: list[str], target: str) -> Iterator[dict[str, str]]:
    """positional: the columns in order, if the training files had no header. A file may lack the target."""
    first_line = file.readline()
    separator = max(",;\t|", key=first_line.count)
    reader = csv.reader(chain([first_line], file), delimiter=separator, skipinitialspace=True, strict=True)
    first_row = next(reader)
    names = [name.strip() for name in first_row]
    rows: Iterator[list[str]] = reader
    has_header = set(positional) - {target} <= set(names)
    if not has_header:
        has_target = len(first_row) == len(positional)
        names = [name for name in positional if has_target or name != target]
        rows = chain([first_row], reader)
    for cells in rows:
        is_blank = len(cells) < 2 and not "".join(cells).strip()
        if is_blank and len(names) > 1:
            continue
        if len(cells or [""]) < len(names) or any(cells[len(names) :]):
            raise ValueError(f"line {reader.line_num} has {len(cells)} fields where {len(names)} are expected")
        if len(names) > 1 and any(cell.count(separator) >= len(names) - 1 and "\n" in cell for cell in cells):
            warnings.warn(f"stray quotes may have joined several rows, up to line {reader.line_num}", stacklevel=1)
        yield dict(zip(names, cells or [""], strict=False))


def main(source: str) -> None:
    scorer = Scorer()
    writer = csv.writer(sys.stdout, lineterminator="\n")
    target = scorer.encoder["target"]
    if target["task"] == "multiclass":
        writer.writerow(f"probability_{label}" for label in target["classes"])
    else:
        writer.writerow(["prediction"])
    open_file: Any = gzip.open if source.lower().endswith(".gz") else open
    with open_file(source, "rt", encoding="utf-8-sig") as file:
        rows = read_rows(file, scorer.encoder["positional"], target["name"])
        while batch := list(islice(rows, 4096)):
            writer.writerows(scorer.predict(batch).reshape(len(batch), -1).tolist())


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that a closed pipe ends it quietly
    csv.field_size_limit(1 << 27)
    main(sys.argv[1])
