"""Encode every row and spill it by its shard, shuffle and write each shard, and warn of what the dataset shows."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import SPLITS, Dataset, Shard
from data_pipeline.dataset.records import GROUP, RECORDS, as_bytes, as_table, of_column, record_type
from data_pipeline.encoding.labels import encode_groups
from data_pipeline.encoding.seen_rows import row_hashes, sample_size
from data_pipeline.encoding.target_survey import Extremes
from data_pipeline.encoding.values.observations import Observations
from data_pipeline.encoding.values.vocabulary import warn_of_double_spellings
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.leakage import SAMPLE_ROWS, warn_of_leaks
from data_pipeline.preparation.splitters import SplitRecords, scatter, write_shard
from data_pipeline.preparation.steps.split_plan import PlannedInput
from data_pipeline.randomness import uniform
from data_pipeline.readers.record_batch import CellWarnings
from data_pipeline.storage.spills import ByteRange, SpillWriter, by_key, read_spilled


class Encoded(Observations):
    """Where the encoded rows lie, and what there is to warn of."""

    def __init__(self, job: Job) -> None:
        self.spilled: list[tuple[int, ByteRange]] = []
        """Byte ranges of rows, each with the key of its shard."""
        self.seen: list[tuple[int, int]] = []
        """The hash and the split of each of a sample of the rows."""
        self.warnings = CellWarnings()
        self.extremes = Extremes(job.roles.targets[0])


def write_shards(job: Job, journal: Journal, planned: list[PlannedInput]) -> tuple[dict[str, list[Shard]], Encoded]:
    """Write the shards of each split. The main dataset comes last, and removes the record batches as it goes."""
    split_rows = np.array([each.split_rows for each in planned])
    totals = split_rows.sum(axis=0).tolist()
    rows_before = (split_rows.cumsum(axis=0) - split_rows).tolist()
    tasks = [partial(_encode_task, each, totals, before) for each, before in zip(planned, rows_before, strict=True)]
    encoded = Encoded(job)
    for result, each in zip(journal.run("encode", tasks, [each.kept.bytes for each in planned]), planned, strict=True):
        if not job.is_refit:
            each.kept.remove()
        encoded.merge(result)

    spilled = by_key(encoded.spilled)
    tasks = [partial(_shard_task, job, key, ranges) for key, ranges in spilled.items()]
    sizes = [sum(stop - start for _, start, stop in ranges) for ranges in spilled.values()]
    written = [Shard(**result) for result in journal.run("shuffle", tasks, sizes)]
    return {split: [shard for shard in written if shard.file.startswith(split)] for split in SPLITS}, encoded


def _encode_task(planned: PlannedInput, totals: list[int], rows_before: list[int], advance: Advance) -> dict[str, Any]:
    """Encode one task's rows. `totals` are the rows of each split, and `rows_before` those that precede this task's."""
    job = planned.job
    schema = job.encoder.schema
    encoded = Encoded(job)
    seen_share = 0 if job.is_refit else sample_size(len(schema.columns)) / sum(totals)

    def encode() -> SplitRecords:
        for batch, targets, splits, positions in planned.batches(advance):
            is_seen = uniform(positions, job.options.seed, "seen") < seen_share
            if is_seen.any():
                hashes = row_hashes(batch.filter(is_seen), schema.columns, targets[is_seen])
                encoded.seen += zip(hashes.tolist(), splits[is_seen].tolist(), strict=True)
            records = job.encoder.records(batch, job.options, encoded.warnings)
            records["target"] = targets
            records["row"] = batch.rows
            records["weight"] = planned.weights(batch)
            if job.roles.group is not None:
                records[GROUP] = encode_groups(batch, job.roles.group, schema.missing, encoded.warnings)
            if targets.ndim == 1 and not schema.target.classes:
                encoded.extremes.add(batch, targets)
            yield splits, records

    writer = SpillWriter(job.scratch, f"rows-{planned.kept.number}")
    scatter(writer, encode(), totals, rows_before, schema, job.options.seed)
    encoded.spilled = writer.written
    return encoded.findings()


def _shard_task(job: Job, key: int, ranges: Sequence[ByteRange], advance: Advance) -> dict[str, Any]:
    """Write the records that were spilled under one key of `scatter`, each at its position."""
    table = pa.concat_tables(read_spilled(job.scratch, ranges))
    records = np.empty(table.num_rows, record_type(job.encoder.schema))
    whole = as_bytes(records)
    for batch in table.to_batches():
        whole[batch["position"].to_numpy()] = of_column(batch[RECORDS], whole.dtype)
    number, split = divmod(key, len(SPLITS))
    return asdict(write_shard(job.out, SPLITS[split], number, as_table(records)))


def review_dataset(job: Job, encoded: Encoded) -> None:
    encoded.warnings.report()
    for feature, own in zip(job.encoder.schema.features, job.encoder.vocabularies(), strict=True):
        warn_of_double_spellings(feature.column, own["value"])
    for dataset in map(Dataset(job.out).for_target, range(len(job.roles.targets))):
        training = dataset.map("train", 0, slice(SAMPLE_ROWS))
        if len(job.roles.targets) == 1:
            encoded.extremes.report(float(np.median(training.target)))
        warn_of_leaks(dataset.schema, training)
