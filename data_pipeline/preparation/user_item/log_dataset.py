"""Turn a log of users and items into a dataset folder, with each item's candidate neighbours.

Each user's last item tests, the one before it validates, and the rest are the history.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from secrets import token_hex

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.sparse import csr_array, vstack

from data_pipeline.dataset.catalogue import EDGES_PER_ITEM, NEGATIVES, Lists
from data_pipeline.dataset.folder import LOG_VERSION, SPLITS, Shard, read_mapped, write_manifest
from data_pipeline.dataset.records import rows_by_key
from data_pipeline.dataset.schema import ENCODER_FILE, Feature, Schema, Target
from data_pipeline.encoding.labels import report_left_out
from data_pipeline.encoding.values.column_survey import ColumnSurvey, ParseTally
from data_pipeline.encoding.values.notations import read_times
from data_pipeline.encoding.values.vocabulary import FileStyles, warn_of_double_spellings, without_zero_fraction
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.journal import begin, preparing_in
from data_pipeline.preparation.splitters import write_shard
from data_pipeline.preparation.user_item.events import Ids, Log, negatives_of, open_log, read_cases, with_listed
from data_pipeline.progress import log, progress_bar
from data_pipeline.randomness import permutation, uniform
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.cache import checksum
from data_pipeline.storage.spills import SpillWriter, by_key, read_spilled

MAX_IDS = {"users": 20_000_000, "items": 1_000_000}
PURPOSES = {"test": "testing", "valid": "validation"}
"""The held-out splits, in the order in which they take their items."""
SHRINK = 10
"""Added under the cosine, so that two rare items do not look alike for one shared user."""
MAX_EVENTS = 20_000_000
MAX_PAIRS = 2_000_000_000
"""Users come in random order, and count until one of these limits is reached."""
LONGEST_HISTORY = 3000
"""A longer one says little about any pair, and is left out."""
PAIRS_AT_ONCE = 1 << 23
SHARD_EVENTS = 1 << 21


def prepare_log(sources: Sequence[str | Path], out: Path, options: PrepareOptions) -> None:
    events = open_log(sources, options)
    times = [] if events.time_column else list(filter(events.has, ("timestamp", "time", "date")))
    if times:
        log.warning(f"the held-out items are chosen by seed. For each user's last, pass --time-column {times[0]}.")
    with preparing_in(out):
        scratch = begin(out, token_hex(8))  # a log's preparation is never resumed
        prepared = _PreparedLog(events, options)
        shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
        for split, table in prepared.split_events(scratch):
            if table.num_rows:
                shards[split].append(write_shard(out, split, len(shards[split]), table))
        if not shards["valid"]:
            raise InputError(
                f"no user of {events.table.name} has enough different items to hold one out for validation."
            )
        prepared.write_encoder(shards["train"], out)
        tables = [each._asdict() for each in events.table.versions]
        write_manifest(out, shards, {"source": list(map(str, sources)), **asdict(options)}, LOG_VERSION, tables)


def _survey(events: Log, options: PrepareOptions) -> tuple[pl.DataFrame, pl.DataFrame, ParseTally]:
    """The `value` and the `count` of events of each user and of each item, and how any time column reads."""
    styles = {what: FileStyles(name) for what, name in zip(MAX_IDS, events.names, strict=False)}
    counts = dict.fromkeys(MAX_IDS, pl.Schema({"value": pl.String, "count": pl.Int64}).to_frame())
    times = ColumnSurvey(events.time_column or "", options.missing)
    left_out = Counter[str]()
    for batch in events.events("survey", left_out):
        for what, column in styles.items():
            column.add(batch)
            found = batch.text(column.name).alias("value").value_counts().cast({"count": pl.Int64})
            counts[what] = pl.concat([counts[what], found]).group_by("value").sum()
            if counts[what].height > MAX_IDS[what]:
                raise InputError(f"{events.table.name} has more than {MAX_IDS[what]:,} {what}, which is the limit.")
        if events.time_column:
            times.add(batch)
    report_left_out(left_out)
    for what, column in styles.items():
        if column.difference() == "fraction":  # an id that one file writes as 117 and another as 117.0 is one
            whole = without_zero_fraction(counts[what]["value"])
            counts[what] = counts[what].with_columns(whole).group_by("value").sum()
        warn_of_double_spellings(column.name, counts[what]["value"])
    if counts["items"].height < 2:
        raise InputError(f"{events.table.name} has fewer than two items, so there is nothing to rank.")
    return counts["users"], counts["items"], times.as_times


class _PreparedLog:
    """A log whose ids have codes: the users at random, and the items commonest first."""

    def __init__(self, events: Log, options: PrepareOptions) -> None:
        self.events = events
        self.options = options
        users, items, self.times = _survey(events, options)
        users = users.sort("value")[permutation(users.height, options.seed, "users")]
        self.users = Ids(users["value"])
        self.items = Ids(items.sort("count", "value", descending=[True, False])["value"])
        shard_of_user = (users["count"].to_numpy() + NEGATIVES).cumsum() // SHARD_EVENTS
        self.first_users = np.r_[0, np.flatnonzero(np.diff(shard_of_user)) + 1, users.height]
        """The first user of each shard, and then the number of users."""
        self.notes = Counter[str]()

        sizes = zip(events.names, (users.height, items.height), strict=False)
        features = tuple(Feature(name, name, "text", values=size) for name, size in sizes)
        self.schema = Schema(features, Target(events.names[1], "ranking"), tuple(events.known), options.missing)
        reading = replace(options, columns=()) if events.known else options
        self.separate = {
            name: read_cases(sources, reading, self.schema, self.users, self.items)
            for name, sources in (("valid", options.valid), ("test", options.test), ("negatives", options.negatives))
            if sources
        }

    def split_events(self, scratch: Path) -> Iterator[tuple[str, pa.Table]]:
        """The rows of each split, for one shard's users after the other's."""
        writer = SpillWriter(scratch, "events")
        for batch in self.events.events("encode", Counter()):
            coded = self._coded(batch)
            shards = np.searchsorted(self.first_users, coded["user"].to_numpy(), side="right") - 1
            writer.write((shard, coded.take(rows)) for shard, rows in rows_by_key(shards))
        spilled = by_key(writer.written)
        for shard, ranges in progress_bar("split", len(spilled), iterable=spilled.items()):
            events = pl.DataFrame(pa.concat_tables(read_spilled(scratch, ranges)))
            yield from self._split(events, range(*self.first_users[shard : shard + 2]))
        for what, count in (+self.notes).items():
            log.warning(f"{count:,} {what}.")

    def _coded(self, batch: RecordBatch) -> pa.Table:
        """Each event's `user`, `item` and `time`. Without times, the seed gives an order."""
        events = self.events
        users = self.users.codes(batch.text(events.names[0]))
        items = self.items.codes(batch.text(events.names[1]))
        if min(users.min(), items.min()) < 0:
            raise InputError(f"{events.table.name} changed while it was being read. Prepare it once it is complete.")
        if events.time_column:
            convention = self.times.convention(self.options, set())
            times = read_times(batch, events.time_column, self.times.notation, convention, self.options)
        else:
            times = uniform(users << 32 | items, self.options.seed, "held out")
        return pa.table({"user": users, "item": items, "time": times})

    def _split(self, events: pl.DataFrame, users: range) -> Iterator[tuple[str, pa.Table]]:
        """The rows of each split for these users. Of events at one time, the later line is the later event."""
        in_order = events.sort("user", "time", maintain_order=True)
        distinct = in_order.unique(["user", "item"], keep="first", maintain_order=True)
        self.notes["repeated event(s) count once, at their first time"] += events.height - distinct.height
        training, held_out = self._hold_out(distinct, users)

        def items_by_user(rows: pl.DataFrame) -> Lists:
            return Lists.of_pairs(rows["user"].to_numpy() - users.start, rows["item"].to_numpy(), len(users))

        def cases(split: str, history: Lists, not_negative: Lists) -> tuple[str, pa.Table]:
            user, item = (held_out[split][name].to_numpy().astype(np.int32) for name in ("user", "item"))
            owners = user - users.start
            drawn = negatives_of(held_out[split], not_negative.take(owners), len(self.items), self.options.seed, split)
            columns = {"user": user, "history": history.take(owners).arrow(), "item": item, "negatives": drawn.arrow()}
            return split, pa.table(columns)

        history = items_by_user(training)
        valid_items = items_by_user(held_out["valid"])
        before_test = history.union(valid_items)
        known = items_by_user(distinct).union(valid_items)
        codes = np.arange(users.start, users.stop, dtype=np.int32)
        yield "train", pa.table({"user": codes, "history": history.arrow(), "later": known.without(history).arrow()})
        yield cases("valid", history, not_negative=before_test)
        yield cases("test", before_test, not_negative=known.union(items_by_user(held_out["test"])))

    def _hold_out(self, events: pl.DataFrame, users: range) -> tuple[pl.DataFrame, dict[str, pl.DataFrame]]:
        """The training events, and the held-out ones of each split. Those of the user's own files go first."""
        held_out = {}
        for split in PURPOSES:
            if split in self.separate:
                own = self.separate[split].filter(pl.col("user").is_between(users.start, users.stop, "left"))
                held_out[split] = own.sort("user", maintain_order=True)
                rest = events.join(held_out[split], ["user", "item"], "anti", maintain_order="left")
                removed = events.height - rest.height
                self.notes["held-out event(s) are in the log too, and are kept out of training"] += removed
                events = rest
        is_last_of_several = pl.col("user").is_last_distinct() & pl.col("user").is_duplicated()
        for split, purpose in PURPOSES.items():
            if split not in self.separate:
                held_out[split] = events.filter(is_last_of_several)
                events = events.filter(~is_last_of_several)
                lacking = len(users) - held_out[split].height
                self.notes[f"user(s) have too few items to hold one out for {purpose}"] += lacking
        if "negatives" in self.separate:
            held_out["test"] = with_listed(held_out["test"], self.separate["negatives"], self.users)
        return events, held_out

    def write_encoder(self, training: list[Shard], out: Path) -> None:
        """Write the ids with their training counts, each item's candidate edges, and the schema."""

        def histories() -> Iterator[Lists]:
            return (Lists.of(read_mapped(out / shard.file)["history"]) for shard in training)

        user_counts = np.concatenate([each.sizes for each in histories()])
        item_counts = sum(np.bincount(each.values, minlength=len(self.items)) for each in histories())
        edges, shared_users = nearest_items(histories(), len(self.items))
        user_ids, item_ids = (ids.known.to_arrow().cast(pa.large_string()) for ids in (self.users, self.items))
        users = pa.table({"value": user_ids, "count": user_counts})
        items = pa.table(
            {"value": item_ids, "count": item_counts, "links": edges.arrow(), "shared": shared_users.arrow()}
        )
        write_tables(out / ENCODER_FILE, [pa.concat_tables([users, items], promote_options="default")], replace=True)
        target = replace(self.schema.target, counts=(int(user_counts.sum()),))
        replace(self.schema, target=target, encoder_sha256=checksum(out / ENCODER_FILE)).save(out)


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
