"""Score raw rows with an exported table2graph model. It needs NumPy and onnxruntime, and nothing else.

    python score.py rows.csv > predictions.csv
    Scorer(folder).predict([{"age": 31, "city": "north"}])

Numbers and dates are read as training reads them, with its decimal mark and its order of day and month.
A list or a vector is a sequence or its text. A column such as device.os may be a field of a dict under "device".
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
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO
from zoneinfo import ZoneInfo

import numpy as np
import onnxruntime

MISSING = 0
RARE = 1
FIRST_VALUE = 2
NUMBER = re.compile(r"(?:\+|(-))?0*([0-9]+)(?:\.0*|,00?|(\.[0-9]*[1-9])0*)?")
MOMENT = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9:]{8})(?:\.0*|(\.[0-9]*[1-9])0*)?")
EXPONENT = re.compile(r"-?[0-9](?:(\.[0-9]+)[eE][-+]?|[eE][-+])[0-9]+")
ZERO_FRACTION = re.compile(r"^(-?[0-9]+)\.0+$")

CURRENCY = (
    r"[A-Z]{0,2}\$|[€£¥¢₹₩₽₺₪₫₱₦₴฿]|kr\.?|Rs\.?|zł|Kč"
    "|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|NZD|SGD|HKD|BRL|MXN|SEK|NOK|DKK|PLN|CZK|RUB|TRY|KRW|ZAR"
)
UNIT = re.compile(rf"([-+(]?)(?:{CURRENCY})\s*([-+(]?[0-9.,].*)|(.*[0-9.,])\s*(?:{CURRENCY}|%)(\)?)")
ACCOUNTING_ZERO = re.compile(rf"(?:{CURRENCY})\s*-|-\s*(?:{CURRENCY})")
BRACKETED = re.compile(r"\[.*\]|\{[^:]*\}", re.DOTALL)
ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,\s][^,]*""")
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
PUNCTUATION = "\\x00-/:-@\\[-`{-\u00bf\u2000-\u206f\u3000-\u303f\uff00-\uff0f\uff1a-\uff20"
WORD = re.compile(f"[{IDEOGRAPHS}]|[^{PUNCTUATION}{IDEOGRAPHS}]+")
CLOCK = re.compile(r"(\d\d?):(\d\d?)(?::(\d\d?)(\.\d+)?)?\s*([AP]M)?\s*(Z|[-+]\d\d(?::?\d\d)?)?", re.IGNORECASE)
SEQUENCES = (list, tuple, np.ndarray)


def cell_of(row: dict[str, Any], column: str) -> Any:
    """The cell under that name, or else the field that the name's dots lead to."""
    outer = next((name for name in row if column.startswith(f"{name}.")), None)
    if column in row or outer is None:
        return row[column]
    with suppress(KeyError):
        return cell_of(row[outer], column[len(outer) + 1 :]) if isinstance(row[outer], dict) else None
    return None


def as_text(cell: Any) -> str:
    """Empty for None, NaN, NaT and pandas's NA."""
    if isinstance(cell, SEQUENCES):
        return json.dumps([as_text(value) for value in cell], ensure_ascii=False, separators=(",", ":"))
    if isinstance(cell, bytes):
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            cell = cell.hex()
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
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
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if ACCOUNTING_ZERO.fullmatch(text):
        return 0.0
    amount = UNIT.fullmatch(text)
    if amount:
        return read_number("".join(amount.groups("")), spelling) / (100 if "%" in text else 1)
    text = re.sub(r"^\((.*)\)$", r"-\1", text)
    for point, group in (",.", ".,") if spelling == "comma" else (".,", ",."):
        marks = f"[{group} '\u2019]"
        whole = rf"\d*|[1-9]\d{{0,2}}({marks}\d{{3}})+|[1-9]\d?({marks}\d\d)+{marks}\d{{3}}"
        if re.fullmatch(rf"[+-]?({whole})([{point}]\d*)?([eE][+-]?\d+)?", text):
            return float(re.sub(marks, "", text).replace(point, "."))
    return float(text)


def read_time(text: str, facts: dict[str, Any], encoder: dict[str, Any]) -> datetime:
    """facts: those of the feature."""
    notation = facts.get("notation")
    if notation == "clock":
        text = f"1970-01-01 {text}"
    elif notation == "epoch" and re.fullmatch(r"[-+]?[0-9.]+([eE][-+]?[0-9]+)?", text):
        count = float(text)
        thousands = bisect_right([1e11, 1e14, 1e17], abs(count))
        return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=count / 1000**thousands)
    elif notation and re.fullmatch(r"[0-9.]+([eE][-+]?[0-9]+)?", text):
        digits = ("" if notation.startswith("YYYY") else "20") + str(int(float(text))).zfill(len(notation))
        text = f"{digits[:8]}T{digits[8:]:0<6}"
    moment = read_date(text, facts["spelling"], encoder)
    moment = moment.replace(microsecond=moment.microsecond // 1000 * 1000)
    return moment if moment.tzinfo else moment.replace(tzinfo=clocks_of(facts.get("zone")))


def clocks_of(zone: str | None) -> tzinfo | None:
    zone = zone or "+00:00"
    return datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)


def read_date(text: str, spelling: str | None, encoder: dict[str, Any]) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    tidy = text
    for pattern, replacement in encoder["date_rewrites"].items():
        tidy = re.sub(pattern, replacement, tidy)
    readings = []
    for shape, formats in encoder["date_shapes"].items():
        if parts := re.fullmatch(shape, tidy):
            day = "-".join(part[:3] if part.isalpha() else part for part in parts.groups()[:3])
            for form in formats[:: -1 if spelling == "month-first" else 1]:
                with suppress(ValueError):
                    readings.append(at_time_of_day(read_day(day, form), parts[4] or "0:00"))
    if not readings:
        raise ValueError(f"{text!r} is not a date")
    if spelling is None and len(set(readings)) > 1:
        raise ValueError(f"{text!r} can be read in two ways; write it as YYYY-MM-DD")
    return readings[0]


def read_day(text: str, form: str) -> datetime:
    """A year of two digits lies from 1970 to 2069."""
    day = datetime.strptime(text, form.replace("%B", "%b"))
    return day.replace(year=2069) if "%y" in form and day.year == 1969 else day


def at_time_of_day(day: datetime, text: str) -> datetime:
    parts = CLOCK.fullmatch(text)
    if not parts:
        raise ValueError(f"{text!r} is not a time of day")
    hour, minute, second, fraction, half, offset = parts.groups("")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    moment = day.replace(hour=hours, minute=int(minute)) + timedelta(seconds=float(f"0{second}{fraction}"))
    return datetime.fromisoformat(moment.isoformat() + offset.upper())


def read_list(text: str, separator: str) -> list[str]:
    if not BRACKETED.fullmatch(text):
        values = text.split(separator)
    elif re.fullmatch(r"\[[-+0-9.e\s]*\]", text):
        values = text[1:-1].split()
    else:
        values = [unquoted(item) for item in ITEM.findall(text[1:-1]) if item not in ("null", "NULL", "None", "nan")]
    return [value.strip() for value in values if value.strip()]


def unquoted(item: str) -> str:
    if item[0] == '"':
        with suppress(ValueError):
            return unicodedata.normalize("NFC", json.loads(item))
    is_quoted = len(item) > 1 and item[0] == item[-1] and item[0] in "'\""
    return re.sub(r"\\(.)", r"\1", item[1:-1] if is_quoted else item)


def read_vector(cell: Any) -> list[Any]:
    """From a sequence, its text, or the fields of one of Spark's vectors. A missing one is empty."""
    if isinstance(cell, dict) and cell["type"] == 0:
        stored = dict(zip(cell["indices"], cell["values"], strict=True))
        return [stored.get(i, 0.0) for i in range(cell["size"])]
    cell = cell["values"] if isinstance(cell, dict) else cell
    return list(cell) if isinstance(cell, SEQUENCES) else re.findall(r"""[^\s,\[\]{}"']+""", as_text(cell))


class Feature:
    """One of the features in encoder.json. It turns a cell into a value, and a value into a code and a number."""

    def __init__(self, facts: dict[str, Any], encoder: dict[str, Any]) -> None:
        self.facts = facts
        self.encoder = encoder
        self.column = facts["column"]
        self.form = facts["form"]
        self.is_text = self.form in ("text", "list", "words", "whole")
        self.siblings = sum(other["column"] == self.column for other in encoder["features"])
        self.known = {value: FIRST_VALUE + i for i, value in enumerate(facts["values"])}
        self.flags = facts.get("flags") or {}
        self.missing_text = {*encoder["missing_text"], *facts.get("printed_missing", ())}
        self.clocks = clocks_of(facts["zone"] if facts.get("is_local") else None)
        self.numbers_for_missing = {
            float(text) for text in encoder["missing_numbers"] if re.fullmatch(r"-?(\d+\.?\d*|inf)", text)
        }

    def value(self, cell: Any) -> Any:
        """Text or a number; None if it is missing. A column that never varied in training keeps its one value."""
        if self.form == "element":
            cell = self._element(cell)
        value = self._text(cell) if self.is_text else self._number(cell)
        high = self.facts.get("high")
        if self.facts.get("is_trend") and value is not None and high is not None and value > high:
            value = high + (value - high) % 86_400 if self.form == "time" else high
        constant = self.facts.get("constant")
        missing_share = self.facts["missing_share"]
        varied = constant is None and missing_share < 1
        return value if varied or (value is None and missing_share) else constant

    def _element(self, cell: Any) -> Any:
        vector = [] if isinstance(cell, str) and cell in self.encoder["missing_text"] else read_vector(cell)
        if len(vector) not in (0, self.siblings):
            raise ValueError(f"column {self.column!r} holds {len(vector)} numbers where {self.siblings} are expected")
        return vector[self.facts["position"]] if vector else None

    def _text(self, cell: Any) -> str | None:
        text = as_text(cell)
        if has_lost_digits(text):
            warnings.warn(f"column {self.column!r} holds floats that have lost digits of the ids", stacklevel=1)
        is_missing = text in self.missing_text if text else not self.facts.get("empty_is_value")
        if self.form == "whole" and not is_missing:
            values = read_list(text, self.facts["spelling"])
            return " | ".join(sorted(ZERO_FRACTION.sub(r"\1", value) for value in values)) or None
        return None if is_missing else text

    def _number(self, cell: Any) -> float | None:
        text = as_text(cell)
        spelling = self.facts["spelling"]
        if text.lower() in self.encoder["missing_numbers"]:
            return None
        if self.form not in ("number", "bars", "element"):
            moment = read_time(text, self.facts, self.encoder)
            with suppress(OverflowError):  # at the ends of the calendar
                moment = moment.astimezone(UTC).astimezone(self.clocks)
            moment = moment.replace(tzinfo=UTC)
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
            if self.form != "bars":
                return number
            extreme = max if number > 0 else min
            return extreme(self.known, default=number)
        if self.form == "bars":
            return math.floor(math.log(number) ** 2) if number > 2 else math.trunc(number)
        return number

    def list_codes(self, text: str | None) -> list[int]:
        """The code of a list's length, and then one for each of its entries."""
        most = self.facts["length"]
        if self.form == "words":
            values = list(dict.fromkeys(WORD.findall((text or "").lower())))
        else:
            values = read_list(text or "", self.facts["spelling"])
        if len(values) > most:
            warnings.warn(f"column {self.column!r} has rows of which only {most} values are used", stacklevel=1)
        codes = [self.code(value) for value in values[:most]]
        own = FIRST_VALUE + len(self.known) + self.facts["buckets"] + len(codes) - 1 if codes else MISSING
        return [own, *codes, *[MISSING] * (most - len(codes))]

    def code(self, value: Any) -> int:
        if value is None:
            return MISSING
        code = self.known.get(value)
        if code is None and self.is_text:
            code = self._respelled(value)
        if code is not None:
            return code
        if not self.facts["buckets"]:
            return RARE
        if not self.is_text:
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
            meanings = self._by_spelling.get(self._folded(key), [])
        return self.known[meanings[0]] if len(meanings) == 1 else None

    def _folded(self, text: str) -> str:
        return " | ".join(sorted(text.lower().split(" | "))) if self.form == "whole" else text.lower()

    @cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        values = defaultdict(list)
        for value in self.known:
            values[self._folded(plain_spelling(value))].append(value)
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
        """The model's two inputs, both (rows, entries): one for each feature, and then the values of the lists."""
        lengths = [facts.get("length", 0) for facts in self.features]
        codes = np.zeros((len(rows), len(lengths) + sum(lengths)), np.int32)
        numbers = np.zeros(codes.shape, np.float32)
        for index, feature in enumerate(self.coders):
            values = [feature.value(cell_of(row, feature.column)) for row in rows]
            if lengths[index]:
                first = len(lengths) + sum(lengths[:index])
                entries = [index, *range(first, first + lengths[index])]
                codes[:, entries] = np.reshape([feature.list_codes(value) for value in values], (-1, len(entries)))
            else:
                codes[:, index] = [feature.code(value) for value in values]
                numbers[:, index] = [feature.number(value) for value in values]
        return {"codes": codes, "numbers": numbers}

    def predict(self, rows: list[dict[str, Any]]) -> np.ndarray:
        """The positive class's probability or the value, (rows,); or each class's probability, (rows, classes)."""
        return self.session.run(None, self.encode(rows))[0]


def read_rows(file: TextIO, positional: list[str], target: str) -> Iterator[dict[str, str]]:
    """positional: the columns in order, if the training files had no header. A file may lack the target."""
    first_line = file.readline()
    separator = max(",;\t|\x01", key=first_line.count)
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
    named = [f"probability_{label}" for label in scorer.encoder["named_classes"]]
    writer.writerow(named if target["task"] == "multiclass" else ["prediction", *named])
    open_file: Any = gzip.open if source.lower().endswith(".gz") else open
    with open_file(source, "rt", encoding="utf-8-sig") as file:
        rows = read_rows(file, scorer.encoder["positional"], target["name"])
        while batch := list(islice(rows, 4096)):
            scores = scorer.predict(batch).reshape(len(batch), -1)
            if named and target["task"] == "binary":
                scores = np.hstack([scores, 1 - scores, scores])
            writer.writerows(scores.tolist())


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that a closed pipe ends it quietly
    csv.field_size_limit(1 << 27)
    main(sys.argv[1])
