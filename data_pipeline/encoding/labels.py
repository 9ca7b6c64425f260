"""The target column: which rows have a label, what the task is, and the labels as numbers."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError, listing
from data_pipeline.core.options import PrepareOptions, ReadOptions
from data_pipeline.core.progress import log
from data_pipeline.core.warning import warn
from data_pipeline.dataset.schema import FLAGS, MISSING_LABELS, MISSING_NUMBERS, Target
from data_pipeline.encoding.spellings import NUMBERS, read_values
from data_pipeline.encoding.survey import ColumnSurvey
from data_pipeline.readers.record_batch import RecordBatch

MOST_CLASSES = 1000
MOST_INTEGER_CLASSES = 20
FEWEST_TO_JUDGE = 20
"""A class with fewer rows has one or two among the test rows."""


def label_key(label: str) -> str:
    """What spellings of one label share: 'Yes' and 'yes', '1' and '1.0', '>50K' and '>50K.'."""
    key = re.sub(r"^([+-]?\d+)[.,]0*$", r"\1", label.strip())
    key = re.sub(r"^\+(?=\d+$)", "", key).removesuffix(".") or key
    # In codes as short as the genotypes 'Aa' and 'aa', letter case is the meaning.
    return key.casefold() if len(key) > 2 or key.casefold() in ("no", "y", "n") else key


def _flag_key(label: str) -> str:
    """As `label_key`, and shared by all the spellings of true, and by all those of false."""
    return FLAGS.get(label_key(label).lower(), label_key(label))


def class_places(labels: Sequence[str], target: Target) -> list[int | None]:
    """Each label's place among the classes. If those are true and false, any spelling of them counts."""
    key = _flag_key if sorted(map(_flag_key, target.classes)) == ["0", "1"] else label_key
    places = {key(label): i for i, label in enumerate(target.classes)}
    return [places.get(key(label)) for label in labels]


def look_like_counts(rows: dict[int, int]) -> bool:
    """Whether whole numbers thin out towards the largest, as counts do. rows: how many hold each number."""
    sizes = np.array([rows[value] for value in sorted(rows)])
    tail = sizes[sizes.argmax() :]
    falls = (np.diff(tail) <= 3 * np.sqrt(tail[:-1] + 1)).all()
    return bool(min(rows) >= 0 and len(tail) > 2 and falls and 5 * tail[-1] < tail[0])


def labelled(
    pieces: Iterator[RecordBatch], target: str, missing: Sequence[str], options: ReadOptions, left_out: Counter[str]
) -> Iterator[RecordBatch]:
    """The pieces without their empty rows. A row that lacks only its label is an error, unless the user drops those.

    left_out: counts those rows, for `report_left_out`.
    """
    for piece in pieces:
        labels = piece.text(target).str.to_lowercase()
        absent = piece.by_row(
            target, (labels.is_null() | labels.is_in([*MISSING_LABELS, *map(str.lower, missing)])).to_numpy()
        )
        if absent.any():
            lacking = np.flatnonzero(absent & ~(blank := piece.blank()))
            if len(lacking) and not options.drop_unlabelled:
                raise InputError(
                    f"{piece.place(lacking[0])}: the label in column {target!r} is missing. "
                    "Fill it in, or pass --drop-unlabelled to leave such rows out."
                )
            left_out.update({"empty row(s)": int(blank.sum()), "row(s) with no label": len(lacking)})
            piece = piece.filter(~absent)
        if len(piece):
            yield piece


def report_left_out(left_out: Counter[str]) -> None:
    for what, count in (+left_out).items():
        log.warning(f"left out {count:,} {what}.")


class TargetSurvey:
    def __init__(self, name: str, missing: tuple[str, ...]) -> None:
        self.name = name
        self.column = ColumnSurvey(name, missing)
        self.spellings: Counter[str] = Counter()

    def add(self, piece: RecordBatch) -> None:
        self.column.add(piece)
        if len(self.spellings) <= 4 * MOST_CLASSES:
            counts = pl.DataFrame({"label": piece.text(self.name), "rows": piece.counts(self.name)})
            self.spellings.update(dict(counts.group_by("label").sum().iter_rows()))

    def findings(self) -> list[Any]:
        return [self.column.findings(), self.spellings]

    def merge(self, findings: list[Any]) -> None:
        self.column.merge(findings[0])
        if len(self.spellings) <= 4 * MOST_CLASSES:
            self.spellings.update(findings[1])

    def decide(self, source: str, options: PrepareOptions, evidence: set[str], is_flag: bool) -> Target:
        """The target, with the class counts of all surveyed rows.

        is_flag: the files spell true and false in different ways.
        """
        key_of = _flag_key if is_flag else label_key
        labels: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for spelling, count in sorted(self.spellings.items(), key=lambda item: (-item[1], item[0])):
            counts[labels.setdefault(key_of(spelling), spelling)] += count
        if len(counts) < 2:
            raise InputError(f"{source}: the target {self.name!r} is constant: it only holds {listing(list(counts))}.")
        numbers = self.column.numbers
        integers = all(re.fullmatch(r"-?\d+", key) for key in labels)
        task = options.task
        if task == "auto":
            few = len(counts) <= MOST_INTEGER_CLASSES and (integers or bool(numbers.unread))
            quantity = numbers.read > 4 * numbers.unread and not few
            task = "binary" if len(counts) == 2 else "regression" if quantity else "multiclass"
        if task != "binary" and options.positive is not None:
            raise InputError(f"--positive needs two classes, but {self.name!r} is a {task} target.")
        if task == "regression":
            if numbers.unread:
                raise InputError(f"{numbers.first_unread}, which is not a number. For classes, pass --task multiclass.")
            return Target(self.name, task, spelling=numbers.convention(options, evidence))
        if len(counts) > (most := 2 if task == "binary" else MOST_CLASSES):
            raise InputError(
                f"{source}: the target {self.name!r} has more than {most:,} classes: {listing([*counts])}."
            )
        infinite = [label for key, label in labels.items() if key.lstrip("+-") in ("inf", "infinity")]
        if infinite and numbers.fits:
            raise InputError(f"{source}: the target {self.name!r} holds {infinite[0]!r}, an infinite value.")
        classes = sorted(counts, key=lambda label: (int(key_of(label)) if integers else 0, label))
        if task == "binary":
            classes.sort(key=self._positive(labels, counts, options.positive, key_of).__eq__)
        elif integers and options.task == "auto":
            self._say_numbers_are_classes({int(key_of(label)): counts[label] for label in classes})
        self._warn_of_classes(source, task, {label: counts[label] for label in classes})
        if merged := [spelling for spelling in sorted(self.spellings) if spelling not in counts]:
            log.info(f"took the labels {listing(merged)} as other spellings of {listing(classes)}.")
        return Target(self.name, task, tuple(classes), tuple(counts[label] for label in classes))

    def _say_numbers_are_classes(self, rows: dict[int, int]) -> None:
        taken = f"its {len(rows)} whole numbers are taken as classes. To predict a quantity, pass --task regression."
        if look_like_counts(rows):
            warn(f"the target {self.name!r} looks like a count, but {taken}", self.name)
        else:
            log.info(f"the target {self.name!r} has few values, so {taken}")

    def _warn_of_classes(self, source: str, task: str, rows: dict[str, int]) -> None:
        stray = [x for x in rows if task == "multiclass" and (rows[x] == 1 or x.lower() in MISSING_NUMBERS)]
        if stray:
            warn(f"{source}: check the labels {listing(stray)} of {self.name!r}. Each is taken as a class.", self.name)
        if few := [label for label in rows if rows[label] < FEWEST_TO_JUDGE]:
            warn(
                f"{source}: the class(es) {listing(few)} of {self.name!r} have fewer than {FEWEST_TO_JUDGE} rows, "
                "too few to judge the model on. Add rows, or merge classes.",
                self.name,
            )

    def _positive(
        self, labels: dict[str, str], counts: Counter[str], chosen: str | None, key_of: Callable[[str], str]
    ) -> str:
        if chosen is not None:
            if key_of(chosen) not in labels:
                raise InputError(f"--positive {chosen!r} is not a label of {self.name!r}: it has {listing([*counts])}.")
            return labels[key_of(chosen)]
        usual = [labels[key] for key in ("1", "true", "yes") if key in labels]
        return usual[0] if usual else min(sorted(counts, reverse=True), key=counts.__getitem__)


def class_counts(spellings: dict[str, int], target: Target) -> list[int]:
    """The rows of each class, given those of each spelling of a label."""
    counts: Counter[int | None] = Counter()
    for place, count in zip(class_places(list(spellings), target), spellings.values(), strict=True):
        counts[place] += count
    return [counts[place] for place in range(len(target.classes))]


def encode_target(piece: RecordBatch, target: Target, missing: tuple[str, ...], options: ReadOptions) -> np.ndarray:
    """Each row's value, or the index of its class, as float64."""
    if target.task == "regression":
        values = read_values(piece, target.name, NUMBERS, target.spelling, missing, options)
        if (unusable := (values.abs() > 1e100).fill_null(True)).any():
            raise InputError(f"{piece.cell(target.name, unusable)}, which is missing or beyond 1e100. Correct it.")
        return piece.by_row(target.name, values.to_numpy())
    text = piece.text(target.name)
    labels = text.unique().to_list()
    codes = text.replace_strict(labels, class_places(labels, target), return_dtype=pl.Float64)
    if codes.null_count():
        counts = target.task == "multiclass" and isinstance(target.labels[0], int)
        hint = " If these are counts, train a regression model on them." if counts else ""
        cell = piece.cell(target.name, codes.is_null())
        raise InputError(f"{cell}, but the classes are {listing(target.classes)}.{hint}")
    return piece.by_row(target.name, codes.to_numpy())
