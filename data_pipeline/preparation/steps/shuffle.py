"""Put each shard's spilled rows into their shuffled order, and write the shard."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from data_pipeline.dataset.folder import SPLITS, Shard
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.journal import Advance, Journal
from data_pipeline.preparation.shards import gather_shard, shard_of, write_shard
from data_pipeline.storage.spills import ByteRange


def shuffle_into_shards(job: Job, journal: Journal, spilled: dict[int, list[ByteRange]]) -> dict[str, list[Shard]]:
    """spilled: where each shard's rows lie, by its key. Returns the shards of each split."""
    tasks = [partial(_shard_task, job, key, ranges) for key, ranges in spilled.items()]
    sizes = [sum(stop - start for _, start, stop in ranges) for ranges in spilled.values()]
    shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
    for key, result in zip(spilled, journal.run("shuffle", tasks, sizes), strict=True):
        split, _ = shard_of(key)
        shards[split].append(Shard(**result))
    return shards


def _shard_task(job: Job, key: int, ranges: Sequence[ByteRange], advance: Advance) -> dict[str, Any]:
    split, number = shard_of(key)
    return asdict(write_shard(job.out, split, number, gather_shard(job.scratch, ranges)))
