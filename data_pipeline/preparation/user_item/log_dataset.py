"""Turn a log of users and items into a dataset folder, with each item's candidate neighbours."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from secrets import token_hex

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.sparse import csr_array, vstack

from data_pipeline.dataset.catalogue import EDGES_PER_ITEM, NEGATIVES, Lists
from data_pipeline.dataset.folder import LOG_VERSION, SPLITS, Shard, read_mapped, write_manifest
from data_pipeline.dataset.schema import ENCODER_FILE, Feature, Schema, Target
from data_pipeline.encoding.values.notations import read_times
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.journal import begin, preparing_in
from data_pipeline.preparation.splitters import write_shard
from data_pipeline.preparation.user_item.events import Log, LogSurvey, open_log, read_cases, survey_log
from data_pipeline.preparation.user_item.holdout import HoldOut, coded
from data_pipeline.progress import log, progress_bar
from data_pipeline.randomness import uniform
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.cache import checksum
from data_pipeline.storage.spills import ByteRange, SpillWriter, by_key, read_spilled

SHRINK = 10
"""Added under the cosine, so that two rare items do not look alike for one shared user."""
MAX_EVENTS = 20_000_000
MAX_PAIRS = 2_000_000_000
"""Users come in random order, and count until one of these limits is reached."""
LONGEST_HISTORY = 3000
"""A longer one says little about any pair, and is left out."""
PAIRS_AT_ONCE = 1 << 23
SHARD_EVENTS = 1 << 21


def nearest_items(shards: Iterable[Lists], items: int) -> tuple[Lists, Lists]:
    """Each item's nearest in the training shards by n_ij / (sqrt(n_i n_j) + SHRINK), and their shared users n_ij."""
    choices = _choice_matrix(shards, items)
    by_item = choices.T.tocsr()
    root_counts = np.sqrt(np.diff(by_item.indptr), dtype=np.float32)
    most_neighbours = np.minimum(by_item @ np.diff(choices.indptr), items)
    block_of_item = most_neighbours.cumsum() // PAIRS_AT_ONCE
    neighbours = []
    shared_users = []
    with progress_bar("edges", items, unit=" items", unit_scale=True) as bar:
        for block in np.split(np.arange(items), np.flatnonzero(np.diff(block_of_item)) + 1):
            counts = by_item[block[0] : block[-1] + 1] @ choices
            for item, start, stop in zip(block.tolist(), counts.indptr[:-1], counts.indptr[1:], strict=True):
                others = counts.indices[start:stop]
                shared = counts.data[start:stop]
                distances = np.where(others == item, 0, -shared / (root_counts[item] * root_counts[others] + SHRINK))
                nearest = _nearest(distances, others)
                neighbours.append(others[nearest])
                shared_users.append(shared[nearest])
            bar.update(len(block))
    sizes = np.array(list(map(len, neighbours)))
    return Lists.of_sizes(sizes, np.concatenate(neighbours)), Lists.of_sizes(sizes, np.concatenate(shared_users))


def _nearest(distances: np.ndarray, items: np.ndarray) -> np.ndarray:
    """The positions of the lowest negative distances, in order. A tie goes to the item with the lower code."""
    bound = np.partition(distances, EDGES_PER_ITEM - 1)[EDGES_PER_ITEM - 1] if len(items) > EDGES_PER_ITEM else 0
    near = np.flatnonzero((distances <= bound) & (distances < 0))
    return near[np.lexsort((items[near], distances[near]))[:EDGES_PER_ITEM]]


def _choice_matrix(shards: Iterable[Lists], items: int) -> csr_array:
    """(users, items), with 1 for each choice."""
    matrices = []
    events = 0
    pairs = 0
    for histories in shards:
        sizes = histories.sizes * (histories.sizes <= LONGEST_HISTORY)
        within_limits = (events + sizes.cumsum() <= MAX_EVENTS) & (pairs + (sizes**2).cumsum() <= MAX_PAIRS)
        kept = histories.take(np.flatnonzero(within_limits & (sizes > 0)))
        ones = np.ones(len(kept.values), np.float32)
        shape = (len(kept.sizes), items)
        matrices.append(csr_array((ones, kept.values.astype(np.int32), kept.offsets.astype(np.int32)), shape))
        events += int(sizes.sum())
        pairs += int((sizes**2).sum())
        if not within_limits.all():
            break
    return vstack(matrices, format="csr")


def prepare_log(sources: Sequence[str | Path], out: Path, options: PrepareOptions) -> None:
    events = open_log(sources, options)
    _warn_of_unused_times(events)
    with preparing_in(out):
        scratch = begin(out, token_hex(8))  # a log's preparation is never resumed
        survey = survey_log(events, options)
        hold_out = HoldOut(survey, _read_separate_files(events, survey, options), options.seed)
        first_users = _first_user_of_each_shard(survey)
        spilled = _scatter_events(events, survey, first_users, scratch, options)
        shards = _write_shards(hold_out, first_users, spilled, scratch, out)
        if not shards["valid"]:
            raise InputError(
                f"no user of {events.table.name} has enough different items to hold one out for validation."
            )
        _write_encoder(events, survey, hold_out, shards["train"], out)
        tables = [each._asdict() for each in events.table.versions]
        write_manifest(out, shards, {"source": list(map(str, sources)), **asdict(options)}, LOG_VERSION, tables)


def _warn_of_unused_times(events: Log) -> None:
    if events.time_column is None:
        found = next(filter(events.has, ("timestamp", "time", "date")), None)
        if found:
            log.warning(f"the held-out items are chosen by seed. For each user's last, pass --time-column {found}.")


def _read_separate_files(events: Log, survey: LogSurvey, options: PrepareOptions) -> dict[str, pl.DataFrame]:
    """The rows of --valid, --test and --negatives, for those that are given."""
    reading = replace(options, columns=()) if events.known else options
    separate = {}
    for name, sources in (("valid", options.valid), ("test", options.test), ("negatives", options.negatives)):
        if sources:
            cases = read_cases(sources, reading, events.names[:2], events.known, options.missing)
            separate[name] = coded(cases, survey.users, survey.items, sources)
    return separate


def _first_user_of_each_shard(survey: LogSurvey) -> np.ndarray:
    """The number of users follows the last."""
    shard_of_user = (survey.user_events + NEGATIVES).cumsum() // SHARD_EVENTS
    return np.r_[0, np.flatnonzero(np.diff(shard_of_user)) + 1, len(survey.users)]


def _scatter_events(
    events: Log, survey: LogSurvey, first_users: np.ndarray, scratch: Path, options: PrepareOptions
) -> dict[int, list[ByteRange]]:
    """Spill `user`, `item` and `time` under the number of the user's shard. Without times, the seed gives an order."""
    writer = SpillWriter(scratch, "events")
    user_column, item_column = events.names[:2]
    for batch in events.events("encode", options.missing, Counter()):
        users = survey.users.codes(batch.text(user_column))
        items = survey.items.codes(batch.text(item_column))
        if min(users.min(), items.min()) < 0:
            raise InputError(f"{events.table.name} changed while it was being read. Prepare it once it is complete.")
        if events.time_column:
            convention = survey.times.convention(options, set())
            times = read_times(batch, events.time_column, survey.times.notation, convention, options)
        else:
            times = uniform(users << 32 | items, options.seed, "held out")
        shards = np.searchsorted(first_users, users, side="right") - 1
        frame = pl.DataFrame({"user": users, "item": items, "time": times, "shard": shards})
        by_shard = frame.partition_by("shard", as_dict=True, include_key=False)
        writer.write((shard, rows.to_arrow()) for (shard,), rows in by_shard.items())
    return by_key(writer.written)


def _write_shards(
    hold_out: HoldOut, first_users: np.ndarray, spilled: dict[int, list[ByteRange]], scratch: Path, out: Path
) -> dict[str, list[Shard]]:
    shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
    for number in progress_bar("split", len(spilled), iterable=range(len(spilled))):
        events = pl.DataFrame(pa.concat_tables(read_spilled(scratch, spilled[number])))
        users = range(first_users[number], first_users[number + 1])
        for split, table in hold_out.split(events, users).items():
            if table.num_rows:
                shards[split].append(write_shard(out, split, len(shards[split]), table))
    hold_out.report()
    return shards


def _write_encoder(events: Log, survey: LogSurvey, hold_out: HoldOut, training: list[Shard], out: Path) -> None:
    """The ids with their training counts, each item's candidate edges, and the schema."""
    histories = (Lists.of(read_mapped(out / shard.file)["history"]) for shard in training)
    edges, shared_users = nearest_items(histories, len(survey.items))
    user_ids, item_ids = (ids.known.to_arrow().cast(pa.large_string()) for ids in (survey.users, survey.items))
    users = pa.table({"value": user_ids, "count": np.concatenate(hold_out.user_counts)})
    items = pa.table(
        {"value": item_ids, "count": hold_out.item_counts, "links": edges.arrow(), "shared": shared_users.arrow()}
    )
    write_tables(out / ENCODER_FILE, [pa.concat_tables([users, items], promote_options="default")], replace=True)
    sha256 = checksum(out / ENCODER_FILE)

    user_column, item_column = events.names[:2]
    features = (
        Feature(user_column, user_column, "text", values=len(survey.users)),
        Feature(item_column, item_column, "text", values=len(survey.items)),
    )
    target = Target(item_column, "ranking", counts=(int(hold_out.item_counts.sum()),))
    Schema(features, target, tuple(events.known), events.options.missing, encoder_sha256=sha256).save(out)
