"""The encoder in standard ONNX operators, for each form of feature that they can express."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import blake2b
from math import inf, nan
from typing import Any, NamedTuple

from onnx import TensorProto

from cluster.scoring.pipeline.graph import Graph, Value
from cluster.scoring.pipeline.times import date_part, epoch_seconds, local_seconds, packed_seconds
from data_pipeline.core.warning import warn
from data_pipeline.dataset.schema import DAY, FIRST_VALUE, MISSING, RARE
from data_pipeline.encoding.values.lists import JOINT
from data_pipeline.encoding.values.times import CLOCK, EPOCH
from data_pipeline.encoding.values.zones import UTC_NAMES

Facts = Mapping[str, Any]
"""An export's encoder.json, or one of its features."""
SHORT_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")


class Encoded(NamedTuple):
    """One feature of some rows."""

    codes: Value
    """(rows, the feature's entries) int64."""
    number: Value | None = None
    """(rows,) double."""


def _category(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    missing = [*encoder["missing_text"], *feature["printed_missing"], *([] if feature["empty_is_value"] else [""])]
    return _as_in_training(
        _read_text(graph, feature, missing, feature["column"], "a category; empty if missing"), feature
    )


def _whole_list(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    """ONNX cannot sort or join strings. So a list is known by the sum of a random number for each of its values."""
    lists = [whole.split(JOINT) for whole in feature["values"]]
    numbers = {value: _random_number(value) for values in lists for value in values}
    codes = {sum(numbers[value] for value in values): FIRST_VALUE + i for i, values in enumerate(lists)}
    numbers |= {f"{value}.0": numbers[value] for value in numbers if SHORT_INTEGER.fullmatch(value)}
    values = Value(graph, feature["column"])  # the input of the pooled list, which comes first
    padding = dict.fromkeys(["", *feature["printed_missing"]], 0)
    drawn = values.look_up_in_any_case(numbers, _random_number(""), padding)
    sums = drawn.apply("ReduceSum", [1], keepdims=0)
    return _as_in_training(sums.look_up(codes | {0: MISSING}, RARE), feature)


def _random_number(value: str) -> int:
    """Of 46 bits, so that sums stay exact where a runtime adds them as doubles."""
    return int.from_bytes(blake2b(value.encode(), digest_size=6).digest()) >> 2


def _as_in_training(code: Value, feature: Facts) -> Encoded:
    if _never_varied(feature):
        pinned = MISSING if feature["constant"] is None else FIRST_VALUE
        code = code.equals(MISSING).choose(MISSING if feature["missing_share"] else pinned, pinned)
    return Encoded(code.as_column())


def _list(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    """The code of the list's length, and then those of its first values."""
    name = column = feature["column"]
    meaning = "the values of a list"
    if feature["form"] == "words":
        name = graph.unused_name(f"{column}:words")
        meaning = "the distinct words of a text in lower case, in the order in which they first come"
        warn(
            f"column {column!r} is text, and ONNX cannot split it into words. So pipeline.onnx takes {name!r}.", column
        )
    padding = ["", *feature["printed_missing"]]
    codes = _read_text(
        graph, feature, padding, name, f"{meaning}, then empty strings up to one width", f"width of {name}"
    )
    if _never_varied(feature):
        codes = codes * MISSING
    most = feature["length"]
    kept = codes.apply("Pad", [0, 0, 0, most], MISSING).apply("Slice", [0], [most], [1])
    length = (kept > MISSING).cast(TensorProto.INT64).apply("ReduceSum", [1])
    before_lengths = _first_bucket(feature) + feature["buckets"] - 1
    return Encoded((length > 0).choose(length + before_lengths, MISSING).apply("Concat", kept, axis=1))


def _read_text(graph: Graph, feature: Facts, missing: list[str], name: str, meaning: str, *width: str) -> Value:
    """The code of each string of a new input."""
    text = graph.input(name, TensorProto.STRING, f"{meaning}; trimmed, and in Unicode's form NFC", *width)
    code = text.look_up_in_any_case(_codes_of_text(feature), RARE, dict.fromkeys(missing, MISSING))
    if not feature["buckets"]:
        return code
    checksum_name = graph.unused_name(f"{name}:crc32")
    warn(
        f"column {feature['column']!r} has hashed values, and ONNX cannot hash text. "
        f"So pipeline.onnx also takes {checksum_name!r}: the CRC-32 of the text's UTF-8 bytes.",
        feature["column"],
    )
    checksum = graph.input(checksum_name, TensorProto.INT64, "the unsigned CRC-32 of that input's UTF-8", *width)
    return code.equals(RARE).choose(checksum.apply("Mod", feature["buckets"]) + _first_bucket(feature), code)


def _codes_of_text(feature: Facts) -> dict[str, int]:
    """The known values, and the spellings of flags and whole numbers that languages differ in."""
    known = {value: FIRST_VALUE + position for position, value in enumerate(feature["values"])}
    respelled = {spelling: FIRST_VALUE + position for spelling, position in feature["flags"].items()}
    for value, code in known.items():
        if integer := SHORT_INTEGER.fullmatch(value):
            respelled[integer[1] if integer[2] else f"{value}.0"] = code
    return respelled | known


def _number(graph: Graph, feature: Facts, encoder: Facts) -> Encoded:
    meaning = "a number, with 1 for 100%" if feature["unit"] == "%" else "a number"
    return _encode_numbers(_read_numbers(graph, feature, encoder, meaning), feature, encoder)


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
    seconds = _read_seconds(graph, feature, encoder)
    if feature["is_local"] and feature["zone"] not in UTC_NAMES:
        seconds = local_seconds(seconds, feature["zone"])
    return _encode_numbers(date_part(seconds, feature["form"]), feature, encoder)


def _read_seconds(graph: Graph, feature: Facts, encoder: Facts) -> Value:
    """A time that training had as a number is taken as that number."""
    notation = feature["notation"]
    zone = feature["zone"] or "UTC"
    if notation == EPOCH:
        meaning = "a time in seconds, milliseconds, microseconds or nanoseconds since 1970"
        return epoch_seconds(_read_numbers(graph, feature, encoder, meaning))
    if notation == CLOCK:
        return _read_numbers(graph, feature, encoder, "a time of day in seconds since midnight")
    if notation and zone in ("UTC", "+00:00"):
        return packed_seconds(_read_numbers(graph, feature, encoder, f"a time as the number {notation}"), notation)
    return _read_numbers(graph, feature, encoder, f"a time in seconds since 1970, taking one without a zone as {zone}")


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
    if feature["is_trend"] and feature["high"] is not None:  # as `Feature.capped`
        high = float(feature["high"])
        latest = (value - high) % DAY + high if feature["form"] == "time" else high
        value = (value > high).choose(latest, value)
    is_missing = value.apply("IsNaN")
    code = is_missing.choose(MISSING, _code_of_number(value, feature)).as_column()
    if not feature["scale"]:
        return Encoded(code)
    return Encoded(code, is_missing.choose(0.0, _standardised(value, feature["scale"], encoder["clip"])))


def _code_of_number(value: Value, feature: Facts) -> Value:
    if not feature["buckets"]:
        shared = value.graph.constant(RARE)
    else:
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
    "list": _list,
    "words": _list,
    "whole": _whole_list,
    "number": _number,
    "element": _element,
    "bars": _bars,
    **dict.fromkeys(("time", "month", "day", "weekday", "hour"), _date),
}
"""By the feature's form. One that is not listed is encoded by the caller of the graph."""
