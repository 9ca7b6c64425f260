"""The target column: which rows have a label, which spellings are one label, and the labels as numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError, listing
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import log
from data_pipeline.dataset.schema import FLAGS, MISSING_LABELS, Target
from data_pipeline.encoding.values.notations import NUMBERS, Reading, read_values
from data_pipeline.readers.record_batch import RecordBatch

MOST_CLASSES = 1000
MOST_INTEGER_CLASSES = 20


def label_key(label: str) -> str:
    """What spellings of one label share: 'Yes' and 'yes', '1' and '1.0', '>50K' and '>50K.'."""
    label = label.strip()
    if re.fullmatch(r"[+-]?\d\.\d+[eE]\+0\d", label) and float(label).is_integer():  # as NumPy saves a whole number
        label = str(int(float(label)))
    key = re.sub(r"^([+-]?\d+)[.,]0*$", r"\1", label)
    key = re.sub(r"^\+(?=\d+$)", "", key).removesuffix(".") or key
    # In codes as short as the genotypes 'Aa' and 'aa', letter case is the meaning.
    return key.casefold() if len(key) > 2 or key.casefold() in ("no", "y", "n") else key


def flag_key(label: str) -> str:
    """As `label_key`, and shared by all the spellings of true, and by all those of false."""
    key = label_key(label)
    return FLAGS.get(key.lower(), key)


def class_indices(labels: Sequence[str], target: Target) -> list[int | None]:
    """Each label's index among the classes. If those are true and false, any spelling of them counts."""
    is_flag = sorted(map(flag_key, target.classes)) == ["0", "1"]
    key_of = flag_key if is_flag else label_key
    indices = {key_of(label): i for i, label in enumerate(target.classes)}
    return [indices.get(key_of(label)) for label in labels]


def class_counts(spellings: dict[str, int], target: Target) -> list[int]:
    """The rows of each class, given those of each spelling of a label."""
    counts: Counter[int | None] = Counter()
    for index, count in zip(class_indices(list(spellings), target), spellings.values(), strict=True):
        counts[index] += count
    return [counts[index] for index in range(len(target.classes))]


def labelled(
    batches: Iterable[RecordBatch],
    target: str,
    weight: str | None,
    missing: Sequence[str],
    options: ReadOptions,
    left_out: Counter[str],
) -> Iterator[RecordBatch]:
    """The batches without their empty rows, and without those of weight 0, which count nowhere.

    A row that lacks only its label is an error, unless the user drops those.
    left_out: counts those rows, for `report_left_out`.
    """
    spellings_of_missing = [*MISSING_LABELS, *map(str.lower, missing)]
    for batch in batches:
        if weight and weight in batch.columns and (is_weightless := weightless(batch, weight)).any():
            left_out["row(s) of weight 0"] += int(is_weightless.sum())
            batch = batch.filter(~is_weightless)
        labels = batch.text(target).str.to_lowercase()
        has_no_label = batch.by_row(target, (labels.is_null() | labels.is_in(spellings_of_missing)).to_numpy())
        if has_no_label.any():
            is_blank = batch.blank()
            unlabelled = np.flatnonzero(has_no_label & ~is_blank)
            if len(unlabelled) and not options.drop_unlabelled:
                raise InputError(
                    f"{batch.location(unlabelled[0])}: the label in column {target!r} is missing. "
                    "Fill it in, or pass --drop-unlabelled to leave such rows out."
                )
            left_out.update({"empty row(s)": int(is_blank.sum()), "row(s) with no label": len(unlabelled)})
            batch = batch.filter(~has_no_label)
        if len(batch):
            yield batch


def weightless(batch: RecordBatch, weight: str) -> np.ndarray:
    return batch.by_row(weight, Reading(batch.columns[weight], NUMBERS, ()).under(None).to_numpy() == 0)


def report_left_out(left_out: Counter[str]) -> None:
    for what, count in left_out.items():
        if count:
            log.warning(f"left out {count:,} {what}.")


def encode_target(batch: RecordBatch, target: Target, missing: tuple[str, ...], options: ReadOptions) -> np.ndarray:
    """Each row's value, or the index of its class, as float64."""
    if target.task == "regression":
        values = read_values(batch, target.name, NUMBERS, target.spelling, missing, options)
        is_unusable = (values.abs() > 1e100).fill_null(True)
        if is_unusable.any():
            cell = batch.describe_cell(target.name, is_unusable)
            raise InputError(f"{cell}, which is missing or beyond 1e100. Correct it.")
        return batch.by_row(target.name, values.to_numpy())
    text = batch.text(target.name)
    labels = text.unique().to_list()
    indices = text.replace_strict(labels, class_indices(labels, target), return_dtype=pl.Float64)
    if indices.null_count():
        may_be_counts = target.task == "multiclass" and isinstance(target.labels[0], int)
        hint = " If these are counts, train a regression model on them." if may_be_counts else ""
        cell = batch.describe_cell(target.name, indices.is_null())
        raise InputError(f"{cell}, but the classes are {listing(target.classes)}.{hint}")
    return batch.by_row(target.name, indices.to_numpy())
