"""Score raw rows with an exported table2graph model. It needs NumPy and onnxruntime, and nothing else.

    python score.py rows.csv > predictions.csv
    Scorer(folder).predict([{"age": 31, "city": "north"}])

Numbers are read with the training files' decimal mark. Dates are ISO 8601, or digits in the training files' order.
"""

import csv
import json
import math
import re
import sys
import unicodedata
import zlib
from bisect import bisect_right
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

MISSING, RARE, FIRST_VALUE = 0, 1, 2


def read_number(text: str, spelling: str | None) -> float:
    mark, group = (",", ".") if spelling == "comma" else (".", ",")
    grouped = re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{group} ']\d{{3}})+([{mark}]\d*)?", text)
    if not math.isfinite(number := float((re.sub(f"[{group} ']", "", text) if grouped else text).replace(mark, "."))):
        raise ValueError(f"{text!r} is not finite")
    return number


def read_date(text: str, spelling: str | None) -> datetime:
    if digits := re.fullmatch(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})(.*)", text):
        if spelling is None:
            raise ValueError(f"{text!r} can be read in two ways; write it as YYYY-MM-DD")
        day, month = digits.group(1, 2) if spelling == "day-first" else digits.group(2, 1)
        text = f"{digits[3]}-{month:0>2}-{day:0>2}{digits[4]}"
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


class Scorer:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        self.encoder = json.loads((Path(folder) / "encoder.json").read_bytes())
        self.session = onnxruntime.InferenceSession(Path(folder) / "model.onnx")
        self.features = self.encoder["features"]
        self.known = [{value: FIRST_VALUE + i for i, value in enumerate(x["values"])} for x in self.features]
        self.codes_for_missing = {float(x) for x in self.encoder["missing_numbers"] if re.fullmatch(r"-?\d+\.?\d*", x)}

    def value(self, feature: dict[str, Any], cell: Any) -> Any:
        """Text or a number; None if it is missing."""
        form, is_float = feature["form"], isinstance(cell, float | np.floating)
        text = "" if cell is None or cell != cell else unicodedata.normalize("NFC", str(cell).strip())
        if form == "text":
            text = text.removesuffix(".0") if is_float else text
            return None if not text or text in self.encoder["missing_text"] else text
        if text.lower() in self.encoder["missing_numbers"]:
            return None
        if form not in ("number", "bars"):
            moment = read_date(text, feature["spelling"])
            return {"time": moment.timestamp(), "weekday": moment.isoweekday()}.get(form, getattr(moment, form, None))
        number = float(cell) if is_float else read_number(text, feature["spelling"])
        if number in self.codes_for_missing:
            return None
        return number if form == "number" else math.floor(math.log(number) ** 2) if number > 2 else math.trunc(number)

    def encode(self, rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """The model's two inputs, both (rows, features). A category's number is 0."""
        codes, numbers = (np.zeros((len(rows), len(self.features)), dtype) for dtype in (np.int32, np.float32))
        for j, (feature, known) in enumerate(zip(self.features, self.known, strict=True)):
            for i, value in enumerate(self.value(feature, row[feature["column"]]) for row in rows):
                codes[i, j] = MISSING if value is None else known.get(value, RARE)
                if codes[i, j] == RARE and (buckets := feature["buckets"]):
                    is_text = isinstance(value, str)
                    shared = zlib.crc32(value.encode()) % buckets if is_text else bisect_right(feature["edges"], value)
                    codes[i, j] = FIRST_VALUE + len(known) + shared
                if value is not None and (scale := feature["scale"]):
                    shifted = (value - scale["centre"]) / scale["width"]
                    standard = ((math.asinh(shifted) if scale["heavy"] else shifted) - scale["mean"]) / scale[
                        "deviation"
                    ]
                    numbers[i, j] = max(-self.encoder["clip"], min(self.encoder["clip"], standard))
        return {"codes": codes, "numbers": numbers}

    def predict(self, rows: list[dict[str, Any]]) -> np.ndarray:
        """The positive class's probability or the value, (rows,); or each class's probability, (rows, classes)."""
        return self.session.run(None, self.encode(rows))[0]


def main(source: str) -> None:
    scorer, writer = Scorer(), csv.writer(sys.stdout, lineterminator="\n")
    target, names = scorer.encoder["target"], scorer.encoder["positional"]
    many = target["task"] == "multiclass"
    writer.writerow([f"probability_{label}" for label in target["classes"]] if many else ["prediction"])
    with Path(source).open(newline="", encoding="utf-8-sig") as file:
        separator = max(",;\t|", key=(first := file.readline()).count)
        fields = [name.strip() for name in next(csv.reader([first], delimiter=separator))]
        if names:  # the training files had no header, and this one may lack their target
            fields = [name for name in names if len(fields) == len(names) or name != target["name"]]
            file.seek(0)
        reader = csv.DictReader(file, fields, delimiter=separator)
        while rows := list(islice(reader, 4096)):
            writer.writerows(scorer.predict(rows).reshape(len(rows), -1).tolist())


if __name__ == "__main__":
    main(sys.argv[1])
