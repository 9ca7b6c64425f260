"""Read the files of a recommender: the events of a log, held-out items with their negatives, and the items' titles."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.catalogue import UNKNOWN, Lists, draw_negatives
from data_pipeline.dataset.schema import Schema
from data_pipeline.encoding.labels import report_left_out, without_incomplete_rows
from data_pipeline.encoding.values.vocabulary import Vocabulary, note_lost_digits
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions, ReadOptions
from data_pipeline.progress import log
from data_pipeline.readers.formats.file_reader import FileReader
from data_pipeline.readers.layout import MOVIELENS_SEPARATOR, Expected
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.sources import find_files, refuse_repeats
from data_pipeline.readers.table import Table, match_name
from data_pipeline.readers.text import read_start

MOVIELENS_NAMES = (("user", "userId"), ("item", "itemId", "movie", "movieId"), ("rating",), ("timestamp", "time"))
"""What the four fields of a ratings.dat may be called."""
TITLES = ("title", "name")
CASE = r"^\(\s*([^,]+?)\s*,\s*(.+?)\s*\)$"
"""The first field of a line of listed negatives, as He et al. (2017) write them: (user,item)."""
STARTS_WITH_CASE = re.compile(r"\s*\([^,()\n]+,[^()\n]+\)\s")


class Ids(Vocabulary):
    """An id's code is its position among the known ones."""

    def __init__(self, known: pa.ChunkedArray | pl.Series) -> None:
        super().__init__(pl.Series(known).cast(pl.String))

    def __len__(self) -> int:
        return len(self.known)

    def codes(self, ids: pl.Series) -> np.ndarray:
        """UNKNOWN for an id that the log does not have."""
        positions, _ = self.match(ids.cast(pl.String))
        return positions.astype(np.int64)


def _is_position(name: str) -> bool:
    """Whether it names a column by its position, as 2 and column_2 do."""
    return bool(re.fullmatch(r"(column_)?[1-9][0-9]*", name))


def column_of(file: FileReader, name: str, known: Sequence[str] = ()) -> str:
    """The file's own name for a column. known: the log's columns in order, by which a headerless file is read."""
    if match_name(name, file.names) or (file.has_header and not _is_position(name)):
        return file.find(name)
    position = None
    if name in known:
        position = known.index(name)
    elif _is_position(name):
        position = int(name.removeprefix("column_")) - 1
    elif file.layout and file.layout.separator == MOVIELENS_SEPARATOR:
        position = next((i for i, names in enumerate(MOVIELENS_NAMES) if match_name(name, names)), None)
    if position is not None and position < len(file.own_names):
        return file.own_names[position]
    return file.find(name)


class Log:
    """Files with some of a log's columns. Those without a header are read by the positions of the log's own."""

    def __init__(
        self, sources: Sequence[str | Path], options: ReadOptions, names: Sequence[str], known: Sequence[str] = ()
    ) -> None:
        """`names` are the columns of the user, the item and any time, and `known` is as in `column_of`."""
        self.options = options
        self.names = list(names)
        self.known = known
        may_lack_header = bool(known) or any(map(_is_position, names))
        self.table = Table(sources, options, Expected(tuple(names), bare=may_lack_header))

    @property
    def time_column(self) -> str | None:
        return self.names[2] if len(self.names) > 2 else None

    def has(self, name: str) -> bool:
        with suppress(InputError):
            return bool(column_of(self.table.files[0], name, self.known))
        return False

    def record_batches(self, activity: str, more: Sequence[str] = ()) -> Iterator[RecordBatch]:
        """Read the log's own columns and some `more`, with an entry for each row."""
        names = list(dict.fromkeys([*self.names, *more]))
        for file in self.table.files:
            file.aliases = {name: column_of(file, name, self.known) for name in names}
        for batch in self.table.record_batches(names, activity):
            for name in self.names[:2]:
                note_lost_digits(batch, name, self.table.warnings)
            yield batch.dictionary_decoded()

    def events(self, activity: str, left_out: Counter[str], required: int = 2) -> Iterator[RecordBatch]:
        """Read the rows that are not empty. One that lacks a user or an item is an error, unless the user drops those.

        required: 1 if only the user has to be there.
        """
        for batch in self.record_batches(activity):
            lacks = {
                f"column {name!r} is empty": batch.text(name).is_in(self.options.missing).fill_null(True).to_numpy()
                for name in self.names[:required]
            }
            batch = without_incomplete_rows(batch, lacks, "user or item", self.options, left_out)
            if len(batch):
                yield batch

    def read_whole(self, required: int = 2) -> pl.DataFrame:
        """The `user` of all `events`, and their `item` if that is among the names."""
        left_out = Counter[str]()
        columns = list(zip(("user", "item"), self.names, strict=False))
        batches = self.events("read", left_out, required)
        frames = [pl.DataFrame({role: batch.text(name) for role, name in columns}) for batch in batches]
        report_left_out(left_out)
        if not frames:
            raise InputError(f"{self.table.name} has no rows with a user{' and an item' if required == 2 else ''}.")
        return pl.concat(frames)


def open_log(sources: Sequence[str | Path], options: PrepareOptions) -> Log:
    """The log to prepare. Its `names` are as the first file spells them, if that has them."""
    events = Log(sources, options, [name for name in (options.user, options.item, options.time_column) if name])
    first = events.table.files[0]
    names = {}
    for typed in events.names:
        found = column_of(first, typed)
        names[found] = found if typed.isdigit() or match_name(typed, first.names) else typed
    if len(names) < len(events.names):
        raise InputError("--user, --item and --time-column must name different columns.")
    events.names = list(names.values())
    events.known = [] if first.has_header else [names.get(name, name) for name in first.own_names]
    for file in events.table.files:
        for name in events.names:
            column_of(file, name, events.known)
    refuse_repeats(find_files([*sources, *options.valid, *options.test]))
    return events


def read_cases(sources: Sequence[str], options: ReadOptions, schema: Schema, users: Ids, items: Ids) -> pl.DataFrame:
    """The codes of each row's `user` and `item`, less repeats and the rows of unknown users.

    Lines of the form '(user,item) negative ...' also give `negatives`.
    """
    first = find_files(sources)[0]
    if first.kind == "text" and STARTS_WITH_CASE.match(read_start(first.path, options.encoding)):
        cases = _read_listed(Table(sources, replace(options, columns=(), header="no", separator="tab"), Expected()))
    else:
        cases = Log(sources, options, schema.columns, schema.positional).read_whole()
    cases = cases.unique(["user", "item"], keep="first", maintain_order=True)
    frame = pl.DataFrame({"user": users.codes(cases["user"]), "item": items.codes(cases["item"])})
    if "negatives" in cases:
        flat = items.codes(pl.Series(cases["negatives"].to_arrow().flatten()))
        lists = Lists.of_sizes(cases["negatives"].list.len().to_numpy(), flat)
        frame = frame.with_columns(negatives=pl.Series(lists.arrow()))

    shown = " ".join(sources)
    known = frame.filter(pl.col("user") != UNKNOWN)
    if not known.height:
        raise InputError(f"no user of {shown} is in the log. Its first is {cases['user'][0]!r}.")
    if known.height < frame.height:
        log.warning(f"{shown}: left out {frame.height - known.height:,} row(s) of users who are not in the log.")
    unknown = (known["item"] == UNKNOWN).sum()
    if unknown:
        log.warning(f"{shown}: {unknown:,} item(s) are not in the log, so they rank last.")
    two_spellings = (pl.col("item") != UNKNOWN) & ~pl.struct("user", "item").is_first_distinct()
    return known.filter(~two_spellings)


def _read_listed(table: Table) -> pl.DataFrame:
    names = table.files[0].names
    frames = []
    for batch in table.record_batches(names, "negatives"):
        batch = batch.filter(~batch.blank()).dictionary_decoded()
        odd = ~batch.text(names[0]).str.contains(CASE).fill_null(False)
        if odd.any():
            raise InputError(f"{batch.describe_cell(names[0], odd)}, where (user,item) and then a tab are expected.")
        ids = pl.col(names[0]).str.extract_groups(CASE).struct
        negatives = pl.concat_list(pl.lit(None, pl.String), *names[1:]).list.drop_nulls()
        frames.append(pl.DataFrame(batch.columns).select(user=ids.field("1"), item=ids.field("2"), negatives=negatives))
    return pl.concat(frames)


def with_listed(held: pl.DataFrame, listed: pl.DataFrame, users: Ids) -> pl.DataFrame:
    """Give each held-out `user` and `item` its negatives, from cases that have them or rows of a user and one each."""
    keys = ["user", "item"]
    if "negatives" not in listed:
        keys = ["user"]
        listed = listed.group_by("user").agg(negatives=pl.col("item").cast(pl.Int32))
    joined = held.select("user", "item").join(listed, keys, "left", maintain_order="left")
    lacking = joined.filter(pl.col("negatives").is_null())
    if lacking.height:
        raise InputError(
            f"--negatives lists none for the test item of user {users.known[lacking['user'][0]]!r}. "
            "If that file names the test items too, give it as the test file."
        )
    return joined


def negatives_of(held: pl.DataFrame, known: Lists, items: int, seed: int, split: str) -> Lists:
    """The listed ones, or a draw. known: for each row, the items that cannot be negatives."""
    if "negatives" in held:
        return Lists.of(held["negatives"].to_arrow())
    user = held["user"].to_numpy().astype(np.int64)
    item = held["item"].to_numpy()
    seen = known.union(Lists.of_sizes(np.ones(len(item), int), item))
    return draw_negatives(seen, items, (user << 32) + item, seed, "negatives", split)


def read_titles(source: str, options: ReadOptions, item: str, ids: pl.Series) -> pl.Series:
    """A title or null for each id. Columns named as the log's items and 'title' or 'name' count; else the first two."""
    table = Table([source], options, Expected((item, *TITLES), bare=True))
    names = table.files[0].names
    if len(names) < 2:
        raise InputError(f"{source} needs two columns: the item, and its title.")
    title = next(filter(None, (match_name(each, names) for each in TITLES)), None)
    key = match_name(item, names) or next(name for name in names if name != title)
    title = title or next(name for name in names if name != key)
    batches = table.record_batches([key, title], "names")
    frames = (pl.DataFrame({"id": batch.row_text(key), "title": batch.row_text(title)}) for batch in batches)
    listed = pl.concat(frames).drop_nulls()
    known = listed.with_columns(code=Ids(ids).codes(listed["id"])).unique("code", keep="first")
    codes = pl.DataFrame({"code": np.arange(len(ids))})
    titles = codes.join(known, "code", "left", maintain_order="left")["title"]
    if titles.null_count() == len(titles):
        raise InputError(f"column {key!r} of {source} names none of the log's items, such as {ids[0]!r}.")
    if titles.null_count():
        log.warning(f"{source} has no title for {titles.null_count():,} item(s).")
    return titles
