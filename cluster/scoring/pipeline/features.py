"""The encoder in standard ONNX operators, for each form of feature that they can express."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf, nan
from typing import Any, NamedTuple

from onnx import TensorProto

from cluster.scoring.pipeline.graph import Graph, Value
from data_pipeline.core.warning import warn
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE

Facts = Mapping[str, Any]
"""An export's encoder.json, or one of its features."""
SHORT_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")
SECONDS_IN_A_DAY = 86_400
DAYS_IN_400_YEARS = 146_097
DAYS_FROM_MARCH_OF_YEAR_0_TO_1970 = 719_468


class Encoded(NamedTuple):
    """One feature of some rows."""

    code: Value
    """(rows,) int64."""
    number: Value | None = None
    """(rows,) double."""


def _category(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    column = feature["column"]
    text = graph.input(column, TensorProto.STRING, "a category, trimmed and in Unicode's form NFC; empty if missing")
    code = text.look_up(_codes_of_text(feature, encoder), RARE)
    if feature["buckets"]:
        name = f"{column}:crc32"
        warn(
            f"column {column!r} has hashed values, and ONNX cannot hash text. "
            f"So pipeline.onnx also takes {name!r}: the CRC-32 of the text's UTF-8 bytes.",
            column,
        )
        checksum = graph.input(name, TensorProto.INT64, "the CRC-32 of that column's UTF-8 bytes, without a sign")
        code = code.equals(RARE).choose(checksum.apply("Mod", feature["buckets"]) + _first_bucket(feature), code)
    if _never_varied(feature):
        pinned = MISSING if feature["constant"] is None else FIRST_VALUE
        code = code.equals(MISSING).choose(MISSING if feature["missing_share"] else pinned, pinned)
    return Encoded(code)


def _codes_of_text(feature: Facts, encoder: Facts) -> dict[str, int]:
    """The known values, and the spellings of flags and whole numbers that languages differ in."""
    known = {value: FIRST_VALUE + position for position, value in enumerate(feature["values"])}
    respelled: dict[str, int] = {}
    for spelling, position in feature["flags"].items():
        respelled |= dict.fromkeys((spelling, spelling.title(), spelling.upper()), FIRST_VALUE + position)
    for value, code in known.items():
        if integer := SHORT_INTEGER.fullmatch(value):
            respelled[integer[1] if integer[2] else f"{value}.0"] = code
    missing = [*encoder["missing_text"], *([] if feature["empty_is_value"] else [""])]
    return respelled | known | dict.fromkeys(missing, MISSING)


def _number(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    return _encode_numbers(_read_numbers(graph, feature, encoder, "a number"), feature, encoder)


def _element(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    length = sum(other["column"] == feature["column"] for other in encoder["features"])
    vectors = graph.input(feature["column"], TensorProto.DOUBLE, "a vector of numbers; NaN if missing", length)
    return _encode_numbers(vectors.apply("Gather", feature["position"], axis=1), feature, encoder)


def _bars(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    number = _read_numbers(graph, feature, encoder, "a number")
    logarithm = number.apply("Log")
    whole_part = (number >= 0.0).choose(number // 1, number * -1.0 // 1 * -1.0)
    bucket = (number > 2.0).choose(logarithm * logarithm // 1, whole_part)
    for infinity, extreme in ((inf, max), (-inf, min)):
        bucket = number.equals(infinity).choose(float(extreme(feature["values"], default=infinity)), bucket)
    return _encode_numbers(bucket, feature, encoder)


def _date(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    seconds = _read_numbers(graph, feature, encoder, "a time in seconds since 1970, in UTC if it has a zone")
    return _encode_numbers(_date_part(seconds, feature["form"]), feature, encoder)


def _date_part(seconds: Value, form: str) -> Value:
    """The month and the day are by Howard Hinnant's `civil_from_days`, whose years start in March."""
    if form == "time":
        return seconds
    if form == "hour":
        return seconds % SECONDS_IN_A_DAY // 3600
    days = seconds // SECONDS_IN_A_DAY
    if form == "weekday":
        return (days + 3.0) % 7 + 1.0  # 1970 began on a Thursday
    day_of_era = (days + float(DAYS_FROM_MARCH_OF_YEAR_0_TO_1970)) % DAYS_IN_400_YEARS
    year_of_era = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day_of_year = day_of_era - (year_of_era * 365.0 + year_of_era // 4 - year_of_era // 100)
    months_since_march = (day_of_year * 5.0 + 2.0) // 153
    if form == "month":
        return (months_since_march + 2.0) % 12 + 1.0
    return day_of_year - (months_since_march * 153.0 + 2.0) // 5 + 1.0


def _read_numbers(graph: Graph, feature: Facts, encoder: Facts, meaning: str) -> Value:
    """With NaN for each number that `--missing` names."""
    number = graph.input(feature["column"], TensorProto.DOUBLE, f"{meaning}; NaN if missing")
    for text in encoder["missing_numbers"]:
        with suppress(ValueError):
            if "nan" not in text:
                number = number.equals(float(text)).choose(nan, number)
    return number


def _encode_numbers(value: Value, feature: Facts, encoder: Facts) -> Encoded:
    if _never_varied(feature):
        pinned = nan if feature["constant"] is None else float(feature["constant"])
        value = value.apply("IsNaN").choose(nan if feature["missing_share"] else pinned, pinned)
    is_missing = value.apply("IsNaN")
    code = is_missing.choose(MISSING, _code_of_number(value, feature))
    if not feature["scale"]:
        return Encoded(code)
    return Encoded(code, is_missing.choose(0.0, _standardised(value, feature["scale"], encoder["clip"])))


def _code_of_number(value: Value, feature: Facts) -> Value:
    shared = value.graph.constant(RARE)
    if feature["buckets"]:
        passed_edges = (value.as_column() >= list(map(float, feature["edges"]))).cast(TensorProto.INT64)
        shared = passed_edges.apply("ReduceSum", [1], keepdims=0) + _first_bucket(feature)
    if not feature["values"]:
        return shared
    known = {int(number): FIRST_VALUE + position for position, number in enumerate(feature["values"])}
    whole = value.cast(TensorProto.INT64)
    own = whole.cast(TensorProto.DOUBLE).equals(value).choose(whole.look_up(known, RARE), RARE)
    return own.equals(RARE).choose(shared, own)


def _standardised(value: Value, scale: Facts, limit: float) -> Value:
    shifted = (value - float(scale["centre"])) / float(scale["width"])
    if scale["heavy"]:  # onnxruntime has Asinh only in single precision
        size = shifted.apply("Abs").apply("Min", 1e150)
        shifted = shifted.apply("Sign") * (size + (size * size + 1.0).apply("Sqrt")).apply("Log")
    return ((shifted - float(scale["mean"])) / float(scale["deviation"])).apply("Clip", -limit, limit)


def _first_bucket(feature: Facts) -> int:
    return FIRST_VALUE + len(feature["values"])


def _never_varied(feature: Facts) -> bool:
    return feature["constant"] is not None or feature["missing_share"] == 1


ENCODERS: dict[str, Callable[[Graph, Facts, Facts], Encoded]] = {
    "text": _category,
    "number": _number,
    "element": _element,
    "bars": _bars,
    **dict.fromkeys(("time", "month", "day", "weekday", "hour"), _date),
}
"""By the feature's form. One that is not listed is encoded by the caller of the graph."""
