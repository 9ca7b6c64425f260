"""The calendar in ONNX arithmetic, on doubles. NaN stays NaN."""

import re

from onnx import TensorProto

from cluster.scoring.pipeline.graph import Value
from data_pipeline.encoding.values.times import LARGEST_SECONDS
from data_pipeline.encoding.values.zones import offsets_of

SECONDS_IN_A_DAY = 86_400
DAYS_IN_400_YEARS = 146_097
DAYS_FROM_MARCH_OF_YEAR_0_TO_1970 = 719_468
SECONDS_IN = {"hh": 3600.0, "mm": 60.0, "ss": 1.0}


def date_part(seconds: Value, form: str) -> Value:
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


def local_seconds(seconds: Value, zone: str) -> Value:
    """As `zones.to_local`."""
    changes, offsets = offsets_of(zone)
    if not len(changes):
        return seconds + float(offsets[0])
    passed = (seconds.as_column() >= changes).cast(TensorProto.INT64).apply("ReduceSum", [1], keepdims=0)
    return seconds + seconds.graph.constant(offsets).apply("Gather", passed)


def epoch_seconds(count: Value) -> Value:
    """From seconds, milliseconds, microseconds or nanoseconds, which differ in size."""
    size = count.apply("Abs")
    seconds = count
    for thousands in (1, 2, 3):
        seconds = (size >= LARGEST_SECONDS * 1000.0 ** (thousands - 1)).choose(count / 1000.0**thousands, seconds)
    return seconds


def packed_seconds(digits: Value, pattern: str) -> Value:
    """From a number such as 2024013115, by Hinnant's `days_from_civil`. pattern: such as YYYYMMDDhh."""
    fields = {}
    for field in re.finditer(r"(.)\1+", pattern):
        fields[field[0]] = digits // 10 ** (len(pattern) - field.end()) % 10 ** len(field[0])
    civil_year = fields["YYYY"] if "YYYY" in fields else fields["YY"] + 2000.0
    year = (fields["MM"] > 2.0).choose(civil_year, civil_year - 1.0)
    day_of_year = ((fields["MM"] + 9.0) % 12 * 153.0 + 2.0) // 5 + fields["DD"] - 1.0
    days = year * 365.0 + year // 4 - year // 100 + year // 400 + day_of_year
    seconds = (days - float(DAYS_FROM_MARCH_OF_YEAR_0_TO_1970)) * float(SECONDS_IN_A_DAY)
    for name, length in SECONDS_IN.items():
        if name in fields:
            seconds = seconds + fields[name] * length
    return seconds
