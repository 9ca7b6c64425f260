"""The target column: which rows have a label, what the task is, and the labels as numbers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.errors import InputError, listing
from data_pipeline.options import PrepareOptions, ReadOptions
from data_pipeline.pieces import Piece
from data_pipeline.progress import log
from data_pipeline.schema import MISSING_LABELS, MISSING_NUMBERS, Target
from data_pipeline.spellings import NUMBERS, read_values
from data_pipeline.survey import ColumnSurvey

MOST_CLASSES = 1000
MOST_INTEGER_CLASSES = 20


def label_key(label: str) -> str:
    """What spellings of one label share: 'Yes' and 'yes', '1' and '1.0', '>50K' and '>50K.'."""
    key = re.sub(r"^([+-]?\d+)[.,]0*$", r"\1", label.strip())
    key = re.sub(r"^\+(?=\d+$)", "", key).removesuffix(".") or key
    # In codes as short as the genotypes 'Aa' and 'aa', letter case is the meaning.
    return key.casefold() if len(key) > 2 or key.casefold() in ("no", "y", "n") else key


def labelled(
    pieces: Iterator[Piece], target: str, missing: Sequence[str], options: ReadOptions, left_out: Counter[str]
) -> Iterator[Piece]:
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

    def add(self, piece: Piece) -> None:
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

    def decide(self, source: str, options: PrepareOptions, evidence: set[str]) -> Target:
        """The target, with the class counts of all surveyed rows."""
        labels: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for spelling, count in sorted(self.spellings.items(), key=lambda item: (-item[1], item[0])):
            counts[labels.setdefault(label_key(spelling), spelling)] += count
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
        classes = sorted(counts, key=lambda label: (int(label_key(label)) if integers else 0, label))
        if task == "binary":
            classes.sort(key=self._positive(labels, counts, options.positive).__eq__)
        elif stray := [label for label in classes if counts[label] == 1 or label.lower() in MISSING_NUMBERS]:
            log.warning(f"{source}: check the labels {listing(stray)} of {self.name!r}. Each is taken as a class.")
        if merged := [spelling for spelling in sorted(self.spellings) if spelling not in counts]:
            log.info(f"took the labels {listing(merged)} as other spellings of {listing(classes)}.")
        return Target(self.name, task, tuple(classes), tuple(counts[label] for label in classes))

    def _positive(self, labels: dict[str, str], counts: Counter[str], chosen: str | None) -> str:
        if chosen is not None:
            if label_key(chosen) not in labels:
                raise InputError(f"--positive {chosen!r} is not a label of {self.name!r}: it has {listing([*counts])}.")
            return labels[label_key(chosen)]
        usual = [labels[key] for key in ("1", "true", "yes") if key in labels]
        return usual[0] if usual else min(sorted(counts, reverse=True), key=counts.__getitem__)


def class_counts(spellings: dict[str, int], target: Target) -> list[int]:
    """The rows of each class, given those of each spelling of a label."""
    counts: Counter[str] = Counter()
    for spelling, count in spellings.items():
        counts[label_key(spelling)] += count
    return [counts[label_key(label)] for label in target.classes]


def encode_target(piece: Piece, target: Target, missing: tuple[str, ...], options: ReadOptions) -> np.ndarray:
    """Each row's value, or the index of its class, as float64."""
    if target.task == "regression":
        values = read_values(piece, target.name, NUMBERS, target.spelling, missing, options)
        if (unusable := (values.abs() > 1e100).fill_null(True)).any():
            raise InputError(f"{piece.cell(target.name, unusable)}, which is missing or beyond 1e100. Correct it.")
        return piece.by_row(target.name, values.to_numpy())
    text = piece.text(target.name)
    index = {label_key(label): i for i, label in enumerate(target.classes)}
    codes = text.replace_strict(
        {label: index.get(label_key(label)) for label in text.unique()}, return_dtype=pl.Float64
    )
    if codes.null_count():
        raise InputError(f"{piece.cell(target.name, codes.is_null())}, but the classes are {listing(target.classes)}.")
    return piece.by_row(target.name, codes.to_numpy())
