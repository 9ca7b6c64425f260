"""What a row has besides its features: a label, which may be spelled in several ways, a weight and a group."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import FLAGS, MISSING_LABELS, MISSING_TEXT, Schema, Target
from data_pipeline.encoding.values.notations import NUMBERS, ReadContext, Reading, read_values
from data_pipeline.encoding.values.vocabulary import without_zero_fraction
from data_pipeline.errors import InputError, listing
from data_pipeline.options import ReadOptions
from data_pipeline.progress import log
from data_pipeline.randomness import bits
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch

MAX_CLASSES = 1000
MAX_INTEGER_CLASSES = 20
NO_GROUP = "so that row belongs to no group. Fill it in if the row should count in group_auc."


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
    """A `label_key` that all the spellings of true share, as do all those of false."""
    key = label_key(label)
    return FLAGS.get(key.lower(), key)


def class_indices(labels: Sequence[str], target: Target) -> list[int | None]:
    """Each label's index among the classes. If those are true and false, any spelling of them counts."""
    is_flag = sorted(map(flag_key, target.classes)) == ["0", "1"]
    key_of = flag_key if is_flag else label_key
    indices = {key_of(label): i for i, label in enumerate(target.classes)}
    return [indices.get(key_of(label)) for label in labels]


def labelled(
    batches: Iterable[RecordBatch],
    targets: Sequence[str],
    weight: str | None,
    missing: Sequence[str],
    options: ReadOptions,
    left_out: Counter[str],
) -> Iterator[RecordBatch]:
    """The batches without their empty rows, and without those of weight 0, which count nowhere.

    A row that lacks only its labels is an error, unless the user drops those.
    left_out: counts those rows, for `report_left_out`.
    """
    for batch in batches:
        if weight and weight in batch.columns and (is_weightless := weightless(batch, weight)).any():
            left_out["row(s) of weight 0"] += int(is_weightless.sum())
            batch = batch.filter(~is_weightless)
        has_no_label = np.logical_and.reduce([lacks_label(batch, target, missing) for target in targets])
        lack = f"the label in column {' and in '.join(map(repr, targets))} is missing"
        batch = without_incomplete_rows(batch, {lack: has_no_label}, "label", options, left_out)
        if len(batch):
            yield batch


def lacks_label(batch: RecordBatch, target: str, missing: Sequence[str]) -> np.ndarray:
    labels = batch.text(target).str.to_lowercase()
    spellings = [*MISSING_LABELS, *map(str.lower, missing)]
    return batch.by_row(target, (labels.is_null() | labels.is_in(spellings)).to_numpy())


def with_label(batch: RecordBatch, target: str, missing: Sequence[str]) -> tuple[RecordBatch, np.ndarray]:
    """One target's column in the rows that have its label, and a mask of those rows."""
    has_label = ~lacks_label(batch, target, missing)
    indices = {target: batch.indices[target]} if target in batch.indices else {}
    alone = replace(batch, columns={target: batch.columns[target]}, indices=indices)
    return alone if has_label.all() else alone.filter(has_label), has_label


def without_incomplete_rows(
    batch: RecordBatch, lacks: dict[str, np.ndarray], what: str, options: ReadOptions, left_out: Counter[str]
) -> RecordBatch:
    """Leave out the rows that lack `what`. One that is not empty is an error, unless the user drops those.

    lacks: for each way in which a row can be incomplete, its description and a mask of those rows.
    """
    is_incomplete = np.logical_or.reduce(list(lacks.values()))
    if not is_incomplete.any():
        return batch
    is_blank = batch.blank()
    lacking = np.flatnonzero(is_incomplete & ~is_blank)
    if len(lacking) and not options.drop_unlabelled:
        lack = next(description for description, rows in lacks.items() if rows[lacking[0]])
        advice = "Fill it in, or pass --drop-unlabelled to leave such rows out."
        raise InputError(f"{batch.location(lacking[0])}: {lack}. {advice}")
    left_out.update({"empty row(s)": int(is_blank.sum()), f"row(s) with no {what}": len(lacking)})
    return batch.filter(~is_incomplete)


def weightless(batch: RecordBatch, weight: str) -> np.ndarray:
    return batch.by_row(weight, Reading(batch.columns[weight], NUMBERS, ()).under(None).to_numpy() == 0)


def report_left_out(left_out: Counter[str]) -> None:
    for what, count in left_out.items():
        if count:
            log.warning(f"left out {count:,} {what}.")


def encode_labels(batch: RecordBatch, schema: Schema, missing: tuple[str, ...], options: ReadOptions) -> np.ndarray:
    """The one target's `encode_target`, or that of several, (rows, targets), with NaN for a missing label."""
    if not schema.further:
        return encode_target(batch, schema.target, missing, options)
    labels = np.full((len(batch), len(schema.targets)), np.nan)
    for own, target in zip(labels.T, schema.targets, strict=True):
        some, has_label = with_label(batch, target.name, missing)
        if len(some):
            own[has_label] = encode_target(some, target, missing, options)
    return labels


def as_one_label(labels: np.ndarray) -> np.ndarray:
    """A number for each row, which is equal where all labels are."""
    if labels.ndim == 1:
        return labels
    return (np.nan_to_num(labels, nan=-1) * np.pi ** np.arange(labels.shape[1])).sum(axis=1)


def encode_target(batch: RecordBatch, target: Target, missing: tuple[str, ...], options: ReadOptions) -> np.ndarray:
    """Each row's value, or the index of its class, as float64."""
    if target.task == "regression":
        values = read_values(batch, target.name, NUMBERS, target.spelling, ReadContext(missing, options))
        is_unusable = (values.abs() > 1e100).fill_null(True)
        if is_unusable.any():
            cell = batch.describe_cell(target.name, is_unusable)
            raise InputError(f"{cell}, which is missing or beyond 1e100. Correct it.")
        return batch.by_row(target.name, values.to_numpy())
    text = batch.text(target.name)
    labels = text.unique().to_list()
    indices = text.replace_strict(labels, class_indices(labels, target), return_dtype=pl.Float64)
    if indices.null_count():
        cell = batch.describe_cell(target.name, indices.is_null())
        raise InputError(f"{cell}, but the classes are {listing(target.classes)}.")
    return batch.by_row(target.name, indices.to_numpy())


def encode_weights(batch: RecordBatch, name: str, spelling: str | None, options: ReadOptions) -> np.ndarray:
    """(rows,) float32. spelling: the column's decimal mark, if that is known."""
    weights = read_values(batch, name, NUMBERS, spelling, ReadContext(options.missing, options))
    is_unusable = ((weights < 0) | (weights > 1e30)).fill_null(True)
    if is_unusable.any():
        raise InputError(f"{batch.describe_cell(name, is_unusable)}, but a weight is a number from 0 to 1e30.")
    return batch.by_row(name, weights.to_numpy()).astype(np.float32)


def encode_groups(
    batch: RecordBatch, name: str, missing: tuple[str, ...], warnings: CellWarnings | None = None
) -> np.ndarray:
    """(rows,) int64: a hash of each row's value, the same in every file. A row without a value is a group alone."""
    text = without_zero_fraction(batch.text(name))
    is_missing = text.is_in(["", *MISSING_TEXT, *missing]).fill_null(True).to_numpy()
    if warnings is not None:
        warnings.add(batch, name, is_missing, NO_GROUP)
    text = text.fill_null("")
    distinct = text.unique()
    keys = text.replace_strict(distinct, pl.Series(text_keys(distinct.to_list()))).to_numpy()
    alone = bits(batch.rows, "no group").view(np.int64)
    return np.where(batch.by_row(name, is_missing), alone, batch.by_row(name, keys))


def text_keys(texts: list[str]) -> np.ndarray:
    """64-bit hashes, as int64. Polars's own hash changes between versions."""
    return np.frombuffer(b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts), "<i8")
