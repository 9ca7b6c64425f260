"""Examine every label: decide the task and the classes, and find the outliers that would decide the loss."""

import re
import shlex
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import MISSING_NUMBERS, Target, TaskKind, larger_number
from data_pipeline.encoding.labels import MAX_CLASSES, MAX_INTEGER_CLASSES, flag_key, label_key, with_label
from data_pipeline.encoding.values.column_survey import ColumnSurvey
from data_pipeline.encoding.values.observations import Observations
from data_pipeline.errors import InputError, listing
from data_pipeline.options import PrepareOptions
from data_pipeline.progress import log, warn
from data_pipeline.readers.record_batch import RecordBatch

MAX_SPELLINGS = 4 * MAX_CLASSES
"""A target with more spellings cannot be classes, so the rest need not be counted."""
MIN_TO_JUDGE = 20
"""A class with fewer rows has one or two among the test rows."""
MIN_COUNTS = 5
TAIL_SHARE = 0.005
"""Classes that are numbered by their size thin out too. But they are few, or the last is not as rare as this."""


TRUE_WORDS = re.compile(r"true|yes|on|pos(itive)?|\+|ja|oui|s[iíì]|sim|da|tak|evet|wahr|vrai|ver(o|dadero)|да|是|はい")
FALSE_WORDS = re.compile(r"false|no|off|neg(ative)?|ne[ei]?n?|nej|non|n[aã]o|nie|falsch|faux|falso|нет|否|いいえ")
FLAG_LETTERS = re.compile(r"[1yjsot]n|[1tvw]f|[ty]0")
"""True and then false. Beside any other label, F may as well be fraud or female, and T a tumour."""
KEPT_EXTREMES = 16
"""Distinct values at each end."""
OUTLIER_GAP = 10.0
"""Outliers lie this many times as far from the centre as any other value."""
MAX_OUTLIER_SHARE = 0.02
"""Values in a larger share of the rows are no outliers."""
MIN_ROWS_FOR_OUTLIERS = 20


def usual_positive(first: str, second: str) -> str | None:
    """The one of two labels that stands for true, if either does."""
    for label, other in ((first, second), (second, first)):
        word = label_key(label).lower()
        other_word = label_key(other).lower()
        if TRUE_WORDS.fullmatch(word) or FALSE_WORDS.fullmatch(other_word) or FLAG_LETTERS.fullmatch(word + other_word):
            return label
    return larger_number([first, second])


def look_like_counts(rows: dict[int, int]) -> bool:
    """Whether whole numbers thin out towards the largest, as counts do. rows: how many hold each number."""
    sizes = np.array([rows[value] for value in sorted(rows)])
    tail = sizes[sizes.argmax() :]
    falls = (np.diff(tail) <= 3 * np.sqrt(tail[:-1] + 1)).all()
    return bool(min(rows) >= 0 and len(tail) > 2 and falls and 5 * tail[-1] < tail[0])


def are_counts(rows: dict[int, int]) -> bool:
    """Whether whole numbers that look like counts also start at 0 or 1 and end in a thin tail."""
    peters_out = rows[max(rows)] <= max(1, TAIL_SHARE * sum(rows.values()))
    return len(rows) >= MIN_COUNTS and min(rows) <= 1 and peters_out and look_like_counts(rows)


class _Labels:
    """A target's distinct labels. Each is called by the commonest of its spellings."""

    def __init__(self, spellings: Counter[str], is_flag: bool) -> None:
        self.key_of = flag_key if is_flag else label_key
        self.by_key: dict[str, str] = {}
        self.rows: Counter[str] = Counter()
        for spelling, count in sorted(spellings.items(), key=lambda item: (-item[1], item[0])):
            label = self.by_key.setdefault(self.key_of(spelling), spelling)
            self.rows[label] += count
        self.are_integers = all(re.fullmatch(r"-?\d+", key) for key in self.by_key)

    def by_number(self) -> dict[int, int]:
        """The rows of each label, if they are integers."""
        return {int(self.key_of(label)): rows for label, rows in self.rows.items()}


class TargetSurvey(Observations):
    """What the target column has held so far."""

    def __init__(self, name: str, missing: tuple[str, ...]) -> None:
        self.name = name
        self.column = ColumnSurvey(name, missing)
        self.spellings: Counter[str] = Counter()

    def add(self, batch: RecordBatch) -> None:
        batch, has_label = with_label(batch, self.name, self.column.missing)
        if not has_label.any():
            return
        self.column.add(batch)
        if len(self.spellings) <= MAX_SPELLINGS:
            counts = pl.DataFrame({"label": batch.text(self.name), "rows": batch.counts(self.name)})
            self.spellings.update(dict(counts.group_by("label").sum().iter_rows()))

    def merge(self, findings: dict[str, Any]) -> None:
        super().merge(findings if len(self.spellings) <= MAX_SPELLINGS else findings | {"spellings": {}})

    def decide(self, source: str, options: PrepareOptions, is_flag: bool) -> Target:
        """The target, with the class counts of all surveyed rows.

        is_flag: the files spell true and false in different ways.
        """
        labels = _Labels(self.spellings, is_flag)
        if len(labels.rows) < 2:
            held = listing(list(labels.rows))
            raise InputError(f"{source}: the target {self.name!r} is constant: it only holds {held}.")
        task: TaskKind = "regression" if options.task == "auto" else options.task
        if options.task == "auto" and (self.column.numbers.unread or not options.exposure):
            task = self._infer_task(labels)
        if options.exposure and task != "regression":
            raise InputError(f"--exposure multiplies a count or an amount, but {self.name!r} holds classes.")
        if options.offset and task == "multiclass":
            raise InputError(f"--offset is one number for a row, but {self.name!r} has more than two classes.")
        if task != "binary" and options.positive is not None:
            raise InputError(f"--positive needs two classes, but {self.name!r} is a {task} target.")
        if task != "regression":
            return self._class_target(source, task, labels, options)
        numbers = self.column.numbers
        if numbers.unread:
            raise InputError(f"{numbers.first_unread}, which is not a number. For classes, pass --task multiclass.")
        return Target(self.name, task, spelling=numbers.convention(options, self.column.table_conventions))

    def _infer_task(self, labels: _Labels) -> TaskKind:
        if len(labels.rows) == 2:
            return "binary"
        numbers = self.column.numbers
        are_few = len(labels.rows) <= MAX_INTEGER_CLASSES
        if are_few and labels.are_integers and are_counts(labels.by_number()):
            advice = "For classes, pass --task multiclass; --task regression ends this warning."
            warn(f"the target {self.name!r} looks like a count, so it is predicted as a number. {advice}", self.name)
            return "regression"
        if are_few and (labels.are_integers or numbers.unread):
            return "multiclass"
        return "regression" if numbers.read > 4 * numbers.unread else "multiclass"

    def _class_target(self, source: str, task: TaskKind, labels: _Labels, options: PrepareOptions) -> Target:
        most = 2 if task == "binary" else MAX_CLASSES
        if len(labels.rows) > most:
            held = listing(list(labels.rows))
            raise InputError(f"{source}: the target {self.name!r} has more than {most:,} classes: {held}.")
        infinite = [label for key, label in labels.by_key.items() if key.lstrip("+-") in ("inf", "infinity")]
        if infinite and self.column.numbers.fits:
            raise InputError(f"{source}: the target {self.name!r} holds {infinite[0]!r}, an infinite value.")

        classes = sorted(labels.rows)
        if labels.are_integers:
            classes.sort(key=lambda label: int(labels.key_of(label)))
        if task == "binary":
            positive = self._positive(labels, options.positive)
            classes.sort(key=lambda label: label == positive)
        elif labels.are_integers and options.task == "auto":
            self._say_numbers_are_classes(labels.by_number())
        rows = {label: labels.rows[label] for label in classes}
        self._warn_of_classes(source, task, rows)
        merged = [spelling for spelling in sorted(self.spellings) if spelling not in rows]
        if merged:
            log.info(f"took the labels {listing(merged)} as other spellings of {listing(classes)}.")
        return Target(self.name, task, tuple(classes), tuple(rows.values()))

    def _positive(self, labels: _Labels, chosen: str | None) -> str:
        """The user's choice; else true, or the larger number; else the rarer label."""
        if chosen is not None:
            if labels.key_of(chosen) not in labels.by_key:
                held = listing(list(labels.rows))
                raise InputError(f"--positive {chosen!r} is not a label of {self.name!r}: it has {held}.")
            return labels.by_key[labels.key_of(chosen)]
        rarer = min(sorted(labels.rows, reverse=True), key=lambda label: labels.rows[label])
        return usual_positive(*sorted(labels.rows)) or rarer

    def _say_numbers_are_classes(self, rows: dict[int, int]) -> None:
        taken = f"its {len(rows)} whole numbers are taken as classes. To predict a quantity, pass --task regression."
        if look_like_counts(rows):
            warn(f"the target {self.name!r} looks like a count, but {taken}", self.name)
        else:
            log.info(f"the target {self.name!r} has few values, so {taken}")

    def _warn_of_classes(self, source: str, task: TaskKind, rows: dict[str, int]) -> None:
        stray = [label for label in rows if rows[label] == 1 or label.lower() in MISSING_NUMBERS]
        if stray and task == "multiclass":
            warn(f"{source}: check the labels {listing(stray)} of {self.name!r}. Each is taken as a class.", self.name)
        small = [label for label in rows if rows[label] < MIN_TO_JUDGE]
        if small:
            warn(
                f"{source}: the class(es) {listing(small)} of {self.name!r} have fewer than {MIN_TO_JUDGE} rows, "
                "too few to judge the model on. Add rows, or merge classes.",
                self.name,
            )


class Extreme(NamedTuple):
    """One of the lowest or highest values."""

    value: float
    text: str
    location: str
    """The file and the line of its first row."""
    rows: int


class Extremes(Observations):
    """The lowest and highest values of a target."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = 0
        self.kept: list[Extreme] = []

    def add(self, batch: RecordBatch, targets: np.ndarray) -> None:
        values, first_rows, counts = np.unique(targets, return_index=True, return_counts=True)
        ends = [i for i in range(len(values)) if i < KEPT_EXTREMES or i >= len(values) - KEPT_EXTREMES]
        texts = batch.row_text(self.name).gather(first_rows[ends])
        found = [
            Extreme(float(values[i]), text, batch.location(first_rows[i]), int(counts[i]))
            for i, text in zip(ends, texts, strict=True)
        ]
        self.merge({"rows": len(batch), "kept": found})

    def merge(self, findings: dict[str, Any]) -> None:
        super().merge(findings)
        by_value: dict[float, Extreme] = {}
        for extreme in map(Extreme._make, self.kept):
            first = by_value.get(extreme.value)
            by_value[extreme.value] = first._replace(rows=first.rows + extreme.rows) if first else extreme
        ordered = sorted(by_value.values())
        self.kept = ordered[:KEPT_EXTREMES] + ordered[KEPT_EXTREMES:][-KEPT_EXTREMES:]

    def report(self, centre: float) -> None:
        """Warn of the values that lie far out from `centre`, a typical value of the target."""
        farthest = sorted(self.kept, key=lambda extreme: -abs(extreme.value - centre))[:KEPT_EXTREMES]
        distances = np.array([abs(extreme.value - centre) for extreme in farthest])
        rows = np.cumsum([extreme.rows for extreme in farthest])
        apart = (distances[:-1] > OUTLIER_GAP * distances[1:]) & (distances[1:] > 0)
        gaps = np.flatnonzero(apart & (rows[:-1] <= max(1, MAX_OUTLIER_SHARE * self.rows)))
        if self.rows < MIN_ROWS_FOR_OUTLIERS or not len(gaps):
            return
        outliers = farthest[: gaps[-1] + 1]
        next_one = farthest[gaps[-1] + 1]
        spellings = ",".join(f'"{x.text}"' if "," in x.text else x.text for x in outliers)
        warn(
            f"{outliers[0].location}: the target {self.name!r} holds {outliers[0].text}, an outlier: all but "
            f"{rows[gaps[-1]]:,} row(s) lie no farther out than {next_one.text}. Those few will decide the squared "
            f"error. Correct them, or leave them out with --missing={shlex.quote(spellings)} --drop-unlabelled.",
            self.name,
        )
