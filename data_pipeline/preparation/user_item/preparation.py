"""From a log's files to a dataset folder: count the ids, scatter the events by user, and cut each user's history."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from secrets import token_hex

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.progress import log, progress_bar
from data_pipeline.core.randomness import permutation, uniform
from data_pipeline.dataset.folder import SPLITS, VERSION, Shard, read_mapped, write_manifest
from data_pipeline.dataset.item_lists import NEGATIVES, Lists
from data_pipeline.dataset.schema import ENCODER_FILE, Feature, Schema, Target
from data_pipeline.encoding.labels import report_left_out
from data_pipeline.encoding.spellings import read_times
from data_pipeline.encoding.survey import ColumnSurvey
from data_pipeline.preparation.checks.file_styles import FileStyles, unified
from data_pipeline.preparation.shards import write_shard
from data_pipeline.preparation.user_item.candidates import nearest_items
from data_pipeline.preparation.user_item.cases import coded, negatives_of, with_listed
from data_pipeline.preparation.user_item.events import Log, column_of, read_cases
from data_pipeline.preparation.user_item.ids import Ids
from data_pipeline.preparation.workspace import begin, preparing_in
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.sources import find_files, refuse_repeats
from data_pipeline.readers.table import match_name
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.cache import checksum
from data_pipeline.storage.spills import Extent, SpillWriter, read_spilled

MOST_IDS = {"users": 20_000_000, "items": 1_000_000}
SHARD_EVENTS = 1 << 21
ROLES = ("user", "item", "time_column")
SPLIT_NAMES = {"valid": "validation", "test": "testing"}


def open_log(sources: Sequence[str | Path], options: PrepareOptions) -> Log:
    """Its `names` are those of the user, the item and any time, as the first file spells them if it does."""
    events = Log(sources, options, [name for role in ROLES if (name := getattr(options, role))])
    first = events.table.files[0]
    own = [column_of(first, name) for name in events.names]
    if len(set(own)) < len(own):
        raise InputError("--user, --item and --time-column must name different columns.")
    typed = zip(own, events.names, strict=True)
    names = {found: found if name.isdigit() or match_name(name, first.names) else name for found, name in typed}
    events.names = list(names.values())
    events.known = [] if first.has_header else [names.get(name, name) for name in first.own_names]
    for file in events.table.files:
        for name in events.names:
            column_of(file, name, events.known)
    refuse_repeats(find_files([*sources, *options.valid, *options.test]))
    return events


def prepare_log(sources: Sequence[str | Path], out: Path, options: PrepareOptions) -> None:
    job = _Preparation(open_log(sources, options), options)
    with preparing_in(out):
        scratch = begin(out, token_hex(8))
        job.count()
        job.read_separate()
        shards = job.write_shards(job.scatter(scratch), scratch, out)
        job.write_encoder(out, shards["train"])
        write_manifest(out, shards, {"source": list(map(str, sources)), **asdict(options)}, VERSION)


class _Preparation:
    def __init__(self, events: Log, options: PrepareOptions) -> None:
        self.log, self.options, self.time = events, options, next(iter(events.names[2:]), None)
        if not self.time and (timed := next(filter(events.has, ("timestamp", "time", "date")), None)):
            log.warning(f"the held-out items are chosen by seed. For each user's last, pass --time-column {timed}.")

    def count(self) -> None:
        """Users get their codes in a random order, which is then the order of the rows."""
        totals = [pl.Schema({"value": pl.String, "count": pl.Int64}).to_frame()] * 2
        left_out, survey = Counter[str](), ColumnSurvey(self.time or "", self.options.missing)
        styles = list(map(FileStyles, self.log.names[:2]))
        for piece in self.log.events("survey", self.options.missing, left_out):
            for i, (what, most) in enumerate(MOST_IDS.items()):
                styles[i].add(piece)
                counts = piece.text(self.log.names[i]).alias("value").value_counts().cast({"count": pl.Int64})
                totals[i] = pl.concat([totals[i], counts]).group_by("value").sum()
                if totals[i].height > most:
                    raise InputError(f"{self.log.table.name} has more than {most:,} {what}, which is the limit.")
            if self.time:
                survey.add(piece)
        report_left_out(left_out)
        for i, style in enumerate(styles):
            if style.difference() == "fraction":
                totals[i] = totals[i].with_columns(unified(totals[i]["value"], "fraction")).group_by("value").sum()
        if totals[1].height < 2:
            raise InputError(f"{self.log.table.name} has fewer than two items, so there is nothing to rank.")
        users = totals[0].sort("value")[permutation(totals[0].height, self.options.seed, "users")]
        items = totals[1].sort("count", "value", descending=[True, False])
        self.users, self.items = (
            pa.chunked_array([x["value"].to_arrow().cast(pa.large_string())]) for x in (users, items)
        )
        self.ids = Ids(self.users), Ids(self.items)
        for name, ids in zip(self.log.names, self.ids, strict=False):
            ids.warn_of_twins(name)
        load = (users["count"].to_numpy() + NEGATIVES).cumsum() // SHARD_EVENTS
        self.bounds = np.r_[0, np.flatnonzero(np.diff(load)) + 1, users.height]
        self.trial = survey.dates if survey.dates.read > survey.numbers.read else survey.numbers

    def read_separate(self) -> None:
        options, self.separate = self.options, {}
        for name in (name for name in ("valid", "test", "negatives") if getattr(options, name)):
            reading = replace(options, columns=()) if self.log.known else options
            cases = read_cases(getattr(options, name), reading, self.log.names[:2], self.log.known, options.missing)
            self.separate[name] = coded(cases, *self.ids, getattr(options, name))

    def _times(self, piece: RecordBatch) -> np.ndarray:
        options, trial = self.options, self.trial
        assert self.time is not None
        return read_times(piece, self.time, trial.notation, trial.convention(options, set()), options)

    def scatter(self, scratch: Path) -> dict[int, list[Extent]]:
        writer, places = SpillWriter(scratch, "events"), defaultdict(list)
        for piece in self.log.events("encode", self.options.missing, Counter()):
            user, item = (ids.codes(piece.text(name)) for name, ids in zip(self.log.names, self.ids, strict=False))
            if min(user.min(), item.min()) < 0:
                raise InputError(
                    f"{self.log.table.name} changed while it was being read. Prepare it once it is complete."
                )
            time = self._times(piece) if self.time else uniform(user << 32 | item, self.options.seed, "held out")
            frame = pl.DataFrame({"user": user, "item": item, "time": time})
            frame = frame.with_columns(shard=np.searchsorted(self.bounds, user, side="right") - 1)
            parts = frame.partition_by("shard", as_dict=True, include_key=False)
            writer.write((shard, part.to_arrow()) for (shard,), part in parts.items())
        for shard, extent in writer.extents:
            places[shard].append(extent)
        return places

    def write_shards(self, places: dict[int, list[Extent]], scratch: Path, out: Path) -> dict[str, list[Shard]]:
        shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
        self.user_counts: list[np.ndarray] = []
        self.item_counts, self.notes = np.zeros(len(self.items), np.int64), Counter[str]()
        for number in progress_bar("split", len(places), iterable=range(len(places))):
            events = pl.DataFrame(pa.concat_tables(read_spilled(scratch, places[number])))
            for split, table in self._split(events, *self.bounds[number : number + 2]).items():
                if table.num_rows:
                    shards[split].append(write_shard(out, split, len(shards[split]), table))
        for what, count in (+self.notes).items():
            log.warning(f"{count:,} {what}.")
        if not shards["valid"]:
            raise InputError(
                f"no user of {self.log.table.name} has enough different items to hold one out for validation."
            )
        return shards

    def _split(self, events: pl.DataFrame, first: int, end: int) -> dict[str, pa.Table]:
        """The rows of the users from `first` up to `end`. Of events at one time, the later line is the later event."""
        left = events.sort("user", "time", maintain_order=True).unique(
            ["user", "item"], keep="first", maintain_order=True
        )
        self.notes["repeated event(s) count once, at their first time"] += events.height - left.height

        def lists(frame: pl.DataFrame) -> Lists:
            return Lists.of_pairs(frame["user"].to_numpy() - first, frame["item"].to_numpy(), end - first)

        logged, held = lists(left), {}
        for split in (split for split in ("test", "valid") if split in self.separate):
            held[split] = (
                self.separate[split]
                .filter(pl.col("user").is_between(first, end, "left"))
                .sort("user", maintain_order=True)
            )
            before, left = left.height, left.join(held[split], ["user", "item"], "anti", maintain_order="left")
            self.notes["held-out event(s) are in the log too, and are kept out of training"] += before - left.height
        for split in (split for split in ("test", "valid") if split not in self.separate):
            last = pl.col("user").is_last_distinct() & pl.col("user").is_duplicated()
            held[split], left = left.filter(last), left.filter(~last)
            self.notes[f"user(s) have too few items to hold one out for {SPLIT_NAMES[split]}"] += (
                end - first - held[split].height
            )
        if "negatives" in self.separate:
            held["test"] = with_listed(held["test"], self.separate["negatives"], self.users)
        history, valid = lists(left), lists(held["valid"])
        known = logged.union(valid)
        users = np.arange(first, end, dtype=np.int32)
        tables = {
            "train": pa.table({"user": users, "history": history.arrow(), "later": known.without(history).arrow()})
        }
        everything = known.union(lists(held["test"]))
        for split, before_it, seen in (
            ("valid", history, history.union(valid)),
            ("test", history.union(valid), everything),
        ):
            user, item = (held[split][name].to_numpy().astype(np.int32) for name in ("user", "item"))
            negatives = negatives_of(held[split], seen.take(user - first), len(self.items), self.options.seed, split)
            tables[split] = pa.table(
                {
                    "user": user,
                    "history": before_it.take(user - first).arrow(),
                    "item": item,
                    "negatives": negatives.arrow(),
                }
            )
        self.user_counts.append(history.sizes)
        self.item_counts += np.bincount(history.values, minlength=len(self.items))
        return tables

    def write_encoder(self, out: Path, training: list[Shard]) -> None:
        histories = (Lists.of(read_mapped(out / shard.file)["history"]) for shard in training)
        links, shared = nearest_items(histories, len(self.items))
        users = pa.table({"value": self.users, "count": np.concatenate(self.user_counts)})
        items = pa.table(
            {"value": self.items, "count": self.item_counts, "links": links.arrow(), "shared": shared.arrow()}
        )
        table, (user, item) = pa.concat_tables([users, items], promote_options="default"), self.log.names[:2]
        with replacing(out / ENCODER_FILE) as partial:
            with partial.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
            sha256 = checksum(partial)
        features = (
            Feature(user, user, "text", values=len(self.users)),
            Feature(item, item, "text", values=len(self.items)),
        )
        target = Target(item, "ranking", counts=(int(self.item_counts.sum()),))
        Schema(features, target, tuple(self.log.known), self.options.missing, encoder_sha256=sha256).save(out)
