"""Encode every row and spill it by its shard, shuffle and write each shard, and warn of what the dataset shows."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from data_pipeline.dataset.folder import SPLITS, Dataset, Shard
from data_pipeline.dataset.records import GROUP, as_table, record_type
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.labels import encode_groups
from data_pipeline.encoding.seen_rows import SeenRows, row_hashes, sample_size
from data_pipeline.encoding.target_survey import Extremes
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.leakage import SAMPLE_ROWS, warn_of_leaks
from data_pipeline.preparation.splitters import Scatterer, gather_shard, shard_of, write_shard
from data_pipeline.preparation.steps.split_plan import PlannedInput
from data_pipeline.randomness import uniform
from data_pipeline.readers.record_batch import CellWarnings
from data_pipeline.storage.locations import location
from data_pipeline.storage.spills import ByteRange, SpillWriter, by_key


@dataclass(frozen=True)
class Encoded:
    """Where the encoded rows lie, and what there is to warn of."""

    spilled: dict[int, list[ByteRange]]
    """The byte ranges of each shard's rows, by its key."""
    warnings: CellWarnings
    extremes: Extremes
    seen: SeenRows


def encode_rows(job: Job, journal: Journal, planned: list[PlannedInput]) -> Encoded:
    """Encode and spill every row. The main dataset comes last, and removes the record batches as it goes."""
    split_rows = np.array([each.split_rows for each in planned])
    totals = split_rows.sum(axis=0).tolist()
    rows_before = (split_rows.cumsum(axis=0) - split_rows).tolist()
    tasks = [partial(_encode_task, each, totals, before) for each, before in zip(planned, rows_before, strict=True)]

    warnings = CellWarnings()
    extremes = Extremes(job.roles.targets[0])
    spilled = []
    seen: list[tuple[int, int]] = []
    for result, each in zip(journal.run("encode", tasks, [each.kept.bytes for each in planned]), planned, strict=True):
        if not job.is_refit:
            each.kept.remove()
        warnings.merge(result["warnings"])
        extremes.merge(result["extremes"])
        spilled += result["spilled"]
        seen += result["seen"]
    hashes, splits = np.array(seen, np.uint64).reshape(-1, 2).T
    weights = np.full(len(seen), sum(totals) / max(1, len(seen)), np.float32)
    return Encoded(by_key(spilled), warnings, extremes, SeenRows(hashes, splits.astype(np.uint8), weights))


def _encode_task(
    planned: PlannedInput, totals: Sequence[int], rows_before: Sequence[int], advance: Advance
) -> dict[str, Any]:
    """Encode one task's rows. `totals` are the rows of each split, and `rows_before` those that precede this task's."""
    job = planned.job
    encoder = load_encoder(str(job.out), job.identity)
    writer = SpillWriter(job.scratch, f"rows-{planned.kept.number}")
    scatterer = Scatterer(writer, totals, rows_before, encoder.schema, job.options.seed)
    warnings = CellWarnings()
    extremes = Extremes(job.roles.targets[0])
    columns = encoder.schema.columns
    seen_share = 0 if job.is_refit else sample_size(len(columns)) / sum(totals)
    seen: list[tuple[int, int]] = []
    for batch, targets, splits, positions in planned.batches(advance):
        is_seen = uniform(positions, job.options.seed, "seen") < seen_share
        if is_seen.any():
            hashes = row_hashes(batch.filter(is_seen), columns, targets[is_seen])
            seen += zip(hashes.tolist(), splits[is_seen].tolist(), strict=True)
        records = encoder.records(batch, job.options, warnings)
        records["target"] = targets
        records["row"] = batch.rows
        records["weight"] = planned.weights(batch)
        if job.roles.group is not None:
            records[GROUP] = encode_groups(batch, job.roles.group, encoder.schema.missing, warnings)
        scatterer.add(splits, records)
        if targets.ndim == 1 and not encoder.schema.target.classes:
            extremes.add(batch, targets)
    scatterer.spill()
    return {"spilled": writer.written, "warnings": warnings.findings(), "extremes": extremes.findings(), "seen": seen}


@lru_cache(maxsize=1)
def load_encoder(folder: str, identity: str) -> Encoder:
    """Load the encoder once for each process. The identity keeps preparations in one folder apart."""
    return Encoder.load(location(folder))


def shuffle_into_shards(job: Job, journal: Journal, spilled: dict[int, list[ByteRange]]) -> dict[str, list[Shard]]:
    """Shuffle and write the rows that were spilled under each shard's key. Returns the shards of each split."""
    tasks = [partial(_shard_task, job, key, ranges) for key, ranges in spilled.items()]
    sizes = [sum(stop - start for _, start, stop in ranges) for ranges in spilled.values()]
    shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
    for key, result in zip(spilled, journal.run("shuffle", tasks, sizes), strict=True):
        split, _ = shard_of(key)
        shards[split].append(Shard(**result))
    return shards


def _shard_task(job: Job, key: int, ranges: Sequence[ByteRange], advance: Advance) -> dict[str, Any]:
    split, number = shard_of(key)
    records = gather_shard(job.scratch, ranges, record_type(load_encoder(str(job.out), job.identity).schema))
    return asdict(write_shard(job.out, split, number, as_table(records)))


def review_dataset(job: Job, encoded: Encoded) -> None:
    encoder = load_encoder(str(job.out), job.identity)
    encoded.warnings.report()
    for coder in encoder.coders:
        coder.review()
    for dataset in map(Dataset(job.out).for_target, range(len(job.roles.targets))):
        training = dataset.map("train", 0, slice(SAMPLE_ROWS))
        if len(job.roles.targets) == 1:
            encoded.extremes.report(float(np.median(training.target)))
        warn_of_leaks(dataset.schema, training)
