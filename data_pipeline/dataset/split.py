"""How a dataset's rows were split into training, validation and test rows. Every score is reported beside this."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

SplitKind = Literal["time", "group", "stratified", "random", "given"]


class Split(TypedDict):
    """A split as plain JSON values."""

    kind: SplitKind
    """It is 'given' if both the validation rows and the test rows are files of their own."""
    column: str | None
    """That of the times or of the groups."""
    given: list[str]
    """Which of 'valid' and 'test' are files of their own."""
    keeps_copies: bool
    """Whether a random split keeps the copies of a row together."""


def new_split(kind: SplitKind, column: str | None, options: Mapping[str, Any], keeps_copies: bool = False) -> Split:
    """options: those of the preparation."""
    given = [name for name in ("valid", "test") if options.get(name)]
    return Split(kind="given" if len(given) == 2 else kind, column=column, given=given, keeps_copies=keeps_copies)


def split_of_options(options: Mapping[str, Any]) -> Split:
    """For a manifest that names no split, in which the options decide it alone."""
    if options.get("time_column"):
        return new_split("time", options["time_column"], options)
    if options.get("group_by"):
        return new_split("group", options["group_by"], options)
    return new_split("stratified" if options.get("split") == "stratified" else "random", None, options)


def refit_splits(options: Mapping[str, Any]) -> list[str]:
    """The held-out splits that a shipped model trains on: all but the user's own test rows."""
    return ["valid"] if options.get("test") else ["valid", "test"]


def describe_split(split: Split, rows: str = "test") -> str:
    """Where the 'valid' or the 'test' rows come from, as words that follow their number."""
    if rows in split["given"]:
        return f"given with --{rows}"
    copies = ", copies kept together" if split["keeps_copies"] else ""
    return {
        "time": f"split by time ({split['column']!r})",
        "group": f"split by group ({split['column']!r})",
        "stratified": f"split at random within each class{copies}",
        "random": f"split at random{copies}",
    }[split["kind"]]
