"""Score raw rows with an exported table2graph model. It needs NumPy and onnxruntime, and nothing else.

    python score.py rows.csv > predictions.csv
    Scorer(folder).predict([{"age": 31, "city": "north"}])

Numbers and dates are read as training reads them, with its decimal mark and its order of day and month.
A list or a vector is a sequence or its text. A column such as device.os may be a field of a dict under "device".
A row gets the score that `t2g predict` gives it, also where another program has respelled a cell, as 117.0 for 117.
This script only parses cells. The encoder and the model are in pipeline.onnx.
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
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO
from zoneinfo import ZoneInfo

import numpy as np
import onnxruntime

UNSEEN = " "
"""Stands for a text that training did not have. Values are trimmed, so none is a space."""
UNPACKED_SHIFT = 2.0**40
"""An input of packed digits, such as YYYYMMDD, also takes seconds since 1970 minus this."""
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
    """The cell as trimmed text, which is empty for None, NaN, NaT and pandas's NA."""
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
    """Read a time in the notation and the zone that its feature's facts name."""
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
    zone = "+00:00" if text.endswith((" UTC", " GMT")) else facts.get("zone") or "+00:00"
    clocks = datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)
    return moment if moment.tzinfo else moment.replace(tzinfo=clocks)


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
    """Read a sequence, its text, or the fields of one of Spark's vectors. A missing vector is empty."""
    if isinstance(cell, dict) and cell["type"] == 0:
        stored = dict(zip(cell["indices"], cell["values"], strict=True))
        return [stored.get(i, 0.0) for i in range(cell["size"])]
    cell = cell["values"] if isinstance(cell, dict) else cell
    return list(cell) if isinstance(cell, SEQUENCES) else re.findall(r"""[^\s,\[\]{}"']+""", as_text(cell))


class Vocabulary:
    """The values that training had of one feature."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.values = facts["values"]
        self.known = set(self.values)
        self.flags = facts["flags"]
        self.is_of_lists = facts["form"] == "whole"

    def match(self, text: str) -> str | None:
        """The one known value that the text can mean."""
        if text in self.known:
            return text
        if text.lower() in self.flags:
            return self.values[self.flags[text.lower()]]
        key = plain_spelling(text)
        if has_lost_digits(text):
            meanings = self._meanings.get(float(text), [])
        elif key in self.known and ZERO_FRACTION.sub(r"\1", text) == key:
            meanings = [key]
        else:
            meanings = self._meanings.get(self._folded(key), [])
        return meanings[0] if len(meanings) == 1 else None

    def checksum(self, text: str) -> int:
        spelled = text if self._has_zero_fractions else ZERO_FRACTION.sub(r"\1", text)
        return zlib.crc32(spelled.encode())

    def _folded(self, text: str) -> str:
        return " | ".join(sorted(text.lower().split(" | "))) if self.is_of_lists else text.lower()

    @cached_property
    def _meanings(self) -> dict[str | float, list[str]]:
        """The known values under their folded spellings, and whole numbers also under the floats that they round to."""
        values: dict[str | float, list[str]] = defaultdict(list)
        for value in self.known:
            values[self._folded(plain_spelling(value))].append(value)
            if re.fullmatch(r"-?[0-9]+", value):
                values[float(value)].append(value)
        return values

    @cached_property
    def _has_zero_fractions(self) -> bool:
        return any(map(ZERO_FRACTION.match, self.known))


class Column:
    """Parses the cells of one column into its inputs of pipeline.onnx."""

    def __init__(self, name: str, encoder: dict[str, Any]) -> None:
        self.name = name
        self.encoder = encoder
        self.features = [facts for facts in encoder["features"] if facts["column"] == name]
        self.facts = self.features[0]
        self.form = self.facts["form"]
        self.vocabulary = Vocabulary(self.facts)
        self.whole_lists = next((Vocabulary(facts) for facts in self.features if facts["form"] == "whole"), None)
        self.missing_text = {*encoder["missing_text"], *self.facts["printed_missing"]}

    def inputs(self, cells: list[Any]) -> dict[str, np.ndarray]:
        name, *further = self.encoder["inputs"][self.name]
        if self.form in ("number", "bars", "exposure", "offset"):
            numbers = self._doubles(map(self._number, cells))
            lowest = {"exposure": 0, "offset": -math.inf}.get(self.form)
            if lowest is not None and cells != [None] and not (numbers > lowest).all():
                raise ValueError(f"column {self.name!r} lacks an {self.form}, or has an exposure that is not above 0")
            return {name: numbers}
        if self.form == "element":
            return {name: self._doubles(map(self._vector, cells)).reshape(-1, len(self.features))}
        if self.form in ("time", "month", "day", "weekday", "hour"):
            return {name: self._doubles(map(self._time, cells))}
        if self.form == "text":
            texts = np.array([self._text(cell) for cell in cells], object)
            spelled = np.array([self._category(text) for text in texts], object)
        elif self.form in ("list", "words", "sequence"):
            lists = [self._list(cell) for cell in cells]
            spelled = padded([self._spelled_list(values) for values in lists])
            texts = padded(lists, spelled.shape[1])
        else:
            raise ValueError(f"column {self.name!r} is of a kind that this script cannot read")
        checksums = np.vectorize(self.vocabulary.checksum, [np.int64])
        return {name: spelled} | {checksum_name: checksums(texts) for checksum_name in further}

    def _doubles(self, values: Iterator[Any]) -> np.ndarray:
        doubles = np.array(list(values), float)
        if np.isinf(doubles).any():
            warnings.warn(f"column {self.name!r} holds infinity, which is taken as its extreme", stacklevel=1)
        return doubles

    def _number(self, cell: Any) -> float:
        text = as_text(cell)
        if text.lower() in self.encoder["missing_numbers"]:
            return math.nan
        if isinstance(cell, float | np.floating | Decimal | bool | np.bool_):
            return float(cell)
        if text.lower() in self.facts["flags"]:
            return self.facts["flags"][text.lower()]
        return read_number(text, self.facts["spelling"])

    def _vector(self, cell: Any) -> list[float]:
        vector = [] if isinstance(cell, str) and cell in self.missing_text else read_vector(cell)
        length = len(self.features)
        if len(vector) not in (0, length):
            raise ValueError(f"column {self.name!r} holds {len(vector)} numbers where {length} are expected")
        return list(map(self._element, vector)) or [math.nan] * length

    def _element(self, cell: Any) -> float:
        with suppress(ValueError):  # `--missing` names no number of a vector
            return float(as_text(cell))
        return self._number(cell)

    def _time(self, cell: Any) -> float:
        text = as_text(cell)
        if text.lower() in self.encoder["missing_numbers"]:
            return math.nan
        seconds = read_time(text, self.facts, self.encoder).timestamp()
        notation = self.facts["notation"] or ""
        if notation == "epoch" and abs(seconds) >= 1e11:  # so many seconds would be taken for a smaller unit
            return seconds * 1e9
        is_packed = notation.startswith("YY") and self.facts["zone"] in (None, "UTC", "+00:00")
        return seconds - UNPACKED_SHIFT if is_packed else seconds

    def _text(self, cell: Any) -> str:
        text = as_text(cell)
        if has_lost_digits(text):
            warnings.warn(f"column {self.name!r} holds floats that have lost digits of the ids", stacklevel=1)
        return text

    def _category(self, text: str) -> str:
        if not text or text in self.missing_text:
            return text
        return self.vocabulary.match(text) or UNSEEN

    def _list(self, cell: Any) -> list[str]:
        text = self._text(cell)
        if text in self.missing_text:
            return []
        if self.form == "words":
            values = list(dict.fromkeys(WORD.findall(text.lower())))
        else:
            values = read_list(text, self.facts["spelling"])
        most = self.facts["length"]
        if self.form == "sequence":
            return values[-most:]
        if len(values) > most:
            warnings.warn(f"column {self.name!r} has rows of which only {most} values are used", stacklevel=1)
        return values

    def _spelled_list(self, values: list[str]) -> list[str]:
        """The values as training spelled them. The pooled list reads the first few, and the whole list reads all."""
        most = self.facts["length"]
        spelled = [self.vocabulary.match(value) or UNSEEN for value in values[:most]]
        if not (self.whole_lists and values):
            return spelled
        if self.whole_lists.match(" | ".join(sorted(ZERO_FRACTION.sub(r"\1", value) for value in values))):
            return [self.vocabulary.match(value) or value for value in values]
        return [*spelled, *[""] * (most - len(spelled)), UNSEEN]  # so that only the whole list is unseen


def padded(lists: list[list[str]], width: int | None = None) -> np.ndarray:
    """The lists as (rows, width) strings, with empty ones at the ends. By default the longest list fits."""
    width = width or max([1, *map(len, lists)])
    return np.array([[*values, *[""] * width][:width] for values in lists], object).reshape(-1, width)


class Scorer:
    """Scores rows with the pipeline.onnx of an export's folder."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.encoder = json.loads((Path(folder) / "encoder.json").read_bytes())
        self.session = onnxruntime.InferenceSession(Path(folder) / "pipeline.onnx")
        self.columns = [Column(name, self.encoder) for name in self.encoder["inputs"]]

    def predict(self, rows: list[dict[str, Any]]) -> np.ndarray:
        """The positive class's probability or the value, (rows,); or a column for each of the encoder's `outputs`."""
        inputs: dict[str, np.ndarray] = {}
        for column in self.columns:
            cells = [cell_of(row, column.name) for row in rows]
            inputs |= column.inputs(cells or [None])  # onnxruntime needs at least one row
        return self.session.run(None, inputs)[0][: len(rows)]


def read_rows(file: TextIO, positional: list[str], target: str) -> Iterator[dict[str, str]]:
    """Read a delimited file. Without a header it has the positional columns, in order, with or without the target."""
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
    outputs = scorer.encoder["outputs"]
    named = [f"probability_{label}" for label in scorer.encoder["named_classes"] if len(outputs) == 1]
    writer.writerow([*outputs, *named])
    open_file: Any = gzip.open if source.lower().endswith(".gz") else open
    with open_file(source, "rt", encoding="utf-8-sig") as file:
        rows = read_rows(file, scorer.encoder["positional"], target["name"])
        while batch := list(islice(rows, 4096)):
            scores = scorer.predict(batch).reshape(len(batch), -1)
            if named:
                scores = np.hstack([scores, 1 - scores, scores])
            writer.writerows(scores.tolist())


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that a closed pipe ends it quietly
    csv.field_size_limit(1 << 27)
    main(sys.argv[1])
