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

MISSING, RARE, FIRST_VALUE = 0, 1, 2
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
    return str(cell).lower() if isinstance(cell, bool | np.bool_) else unicodedata.normalize("NFC", str(cell).strip())


def plain_spelling(text: str) -> str:
    """A number or an ISO date without the signs and zeros that do not change its value."""
    text = repr(float(text)) if EXPONENT.fullmatch(text) else text
    if number := NUMBER.fullmatch(text):
        return number.expand(r"\1\2\3")
    moment = MOMENT.fullmatch(text)
    return moment.expand(r"\1 \2\3").removesuffix(" 00:00:00") if moment else text


def has_lost_digits(text: str) -> bool:
    """Whether it is the text of a float that several whole numbers round to."""
    if scientific := EXPONENT.fullmatch(text):
        return abs(float(text)) >= min(2**53, max(1e11, 10 ** len(scientific[1] or ".")))
    return bool(re.fullmatch(r"-?[0-9]+\.0", text)) and abs(float(text)) >= 2**53


def read_number(text: str, spelling: str | None) -> float:
    mark, group = (",", ".") if spelling == "comma" else (".", ",")
    grouped = re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{group} ']\d{{3}})+([{mark}]\d*)?", text)
    return float((re.sub(f"[{group} ']", "", text) if grouped else text).replace(mark, "."))


def read_date(text: str, spelling: str | None) -> datetime:
    if digits := re.fullmatch(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})(.*)", text):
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
        self.facts, self.encoder, self.column, self.form = facts, encoder, facts["column"], facts["form"]
        self.known = {value: FIRST_VALUE + i for i, value in enumerate(facts["values"])}
        self.flags = facts.get("flags") or {}
        self.codes_for_missing = {float(x) for x in encoder["missing_numbers"] if re.fullmatch(r"-?(\d+\.?\d*|inf)", x)}

    def value(self, cell: Any) -> Any:
        """Text or a number; None if it is missing. A column that never varied in training keeps its one value."""
        value = self._text(cell) if self.form == "text" else self._number(cell)
        constant, missing_share = self.facts.get("constant"), self.facts["missing_share"]
        varied = constant is None and missing_share < 1
        return value if varied or (value is None and missing_share) else constant

    def _text(self, cell: Any) -> str | None:
        text = as_text(cell)
        if has_lost_digits(text):
            warnings.warn(f"column {self.column!r} holds floats that have lost digits of the ids", stacklevel=1)
        is_missing = text in self.encoder["missing_text"] if text else not self.facts.get("empty_is_value")
        return None if is_missing else text

    def _number(self, cell: Any) -> float | None:
        text, spelling = as_text(cell), self.facts["spelling"]
        if text.lower() in self.encoder["missing_numbers"]:
            return None
        if self.form not in ("number", "bars"):
            moment = read_date(text, spelling)
            parts = {"time": moment.timestamp(), "weekday": moment.isoweekday()}
            return parts[self.form] if self.form in parts else getattr(moment, self.form)
        if isinstance(cell, float | np.floating | Decimal | bool | np.bool_):
            number = float(cell)
        else:
            number = self.flags[text.lower()] if text.lower() in self.flags else read_number(text, spelling)
        if number in self.codes_for_missing or math.isnan(number):
            return None
        if math.isinf(number):
            warnings.warn(f"column {self.column!r} holds infinity, which is taken as its extreme", stacklevel=1)
            return number if self.form == "number" else (max if number > 0 else min)(self.known, default=number)
        if self.form == "bars":
            return math.floor(math.log(number) ** 2) if number > 2 else math.trunc(number)
        return number

    def code(self, value: Any) -> int:
        if value is None:
            return MISSING
        if code := self.known.get(value) or (self.form == "text" and self._respelled(value)):
            return code
        if not self.facts["buckets"]:
            return RARE
        if self.form != "text":
            return FIRST_VALUE + len(self.known) + bisect_right(self.facts["edges"], value)
        text = value if self._has_zero_fractions else ZERO_FRACTION.sub(r"\1", value)
        return FIRST_VALUE + len(self.known) + zlib.crc32(text.encode()) % self.facts["buckets"]

    def number(self, value: Any) -> float:
        if value is None or not (scale := self.facts["scale"]):
            return 0.0
        shifted = (value - scale["centre"]) / scale["width"]
        squashed = math.asinh(shifted) if scale["heavy"] else shifted
        return max(-self.encoder["clip"], min(self.encoder["clip"], (squashed - scale["mean"]) / scale["deviation"]))

    def _respelled(self, text: str) -> int | None:
        """The code of the one known value that the text can mean."""
        if text.lower() in self.flags:
            return FIRST_VALUE + self.flags[text.lower()]
        if has_lost_digits(text):
            meanings = self._by_float.get(float(text), [])
        elif (key := plain_spelling(text)) in self.known and ZERO_FRACTION.sub(r"\1", text) == key:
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
        codes, numbers = (np.zeros((len(rows), len(self.features)), dtype) for dtype in (np.int32, np.float32))
        for j, feature in enumerate(self.coders):
            values = [feature.value(row[feature.column]) for row in rows]
            codes[:, j], numbers[:, j] = list(map(feature.code, values)), list(map(feature.number, values))
        return {"codes": codes, "numbers": numbers}

    def predict(self, rows: list[dict[str, Any]]) -> np.ndarray:
        """The positive class's probability or the value, (rows,); or each class's probability, (rows, classes)."""
        return self.session.run(None, self.encode(rows))[0]


def read_rows(file: TextIO, positional: list[str], target: str) -> Iterator[dict[str, str]]:
    """positional: the columns in order, if the training files had no header. A file may lack the target."""
    separator = max(",;\t|", key=(first := file.readline()).count)
    reader = csv.reader(chain([first], file), delimiter=separator, skipinitialspace=True, strict=True)
    top = next(reader)
    names, rows = [name.strip() for name in top], reader
    if positional and not set(positional) - {target} <= set(names):
        names = [name for name in positional if len(top) == len(positional) or name != target]
        rows = chain([top], reader)  # type: ignore[assignment]
    for cells in rows:
        if len(names) > 1 and len(cells) < 2 and not "".join(cells).strip():
            continue
        if len(cells or [""]) < len(names) or any(cells[len(names) :]):
            raise ValueError(f"line {reader.line_num} has {len(cells)} fields where {len(names)} are expected")
        if len(names) > 1 and any(cell.count(separator) >= len(names) - 1 and "\n" in cell for cell in cells):
            warnings.warn(f"stray quotes may have joined several rows, up to line {reader.line_num}", stacklevel=1)
        yield dict(zip(names, cells or [""], strict=False))


def main(source: str) -> None:
    scorer, writer = Scorer(), csv.writer(sys.stdout, lineterminator="\n")
    target = scorer.encoder["target"]
    many = target["task"] == "multiclass"
    writer.writerow([f"probability_{label}" for label in target["classes"]] if many else ["prediction"])
    opened: Any = gzip.open if source.lower().endswith(".gz") else open
    with opened(source, "rt", encoding="utf-8-sig") as file:
        rows = read_rows(file, scorer.encoder["positional"], target["name"])
        while batch := list(islice(rows, 4096)):
            writer.writerows(scorer.predict(batch).reshape(len(batch), -1).tolist())


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that a closed pipe ends it quietly
    csv.field_size_limit(1 << 27)
    main(sys.argv[1])
