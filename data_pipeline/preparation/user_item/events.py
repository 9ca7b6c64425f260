"""Read the users, items and times of a log, and files of held-out items and their negatives."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import log
from data_pipeline.encoding.labels import report_left_out
from data_pipeline.encoding.respelling import note_lost_digits
from data_pipeline.preparation.user_item.ids import Ids
from data_pipeline.readers.layout import MOVIELENS_SEPARATOR, Expected
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.sources import find_files
from data_pipeline.readers.table import OpenFile, Table, match_name, start_of

MOVIELENS_NAMES = (("user", "userId"), ("item", "itemId", "movie", "movieId"), ("rating",), ("timestamp", "time"))
"""What the four fields of a ratings.dat may be called."""
TITLES = ("title", "name")
CASE = r"^\(\s*([^,]+?)\s*,\s*(.+?)\s*\)$"
"""The first field of a line of listed negatives, as He et al. (2017) write them: (user,item)."""


def _is_place(name: str) -> bool:
    return bool(re.fullmatch(r"(column_)?[1-9][0-9]*", name))


def column_of(file: OpenFile, name: str, known: Sequence[str] = ()) -> str:
    """The file's own name for a column. known: the log's columns in order, by which a headerless file is read."""
    if match_name(name, file.names) or (file.has_header and not _is_place(name)):
        return file.find(name)
    place = known.index(name) if name in known else int(name.split("_")[-1]) - 1 if _is_place(name) else None
    if place is None and file.layout and file.layout.separator == MOVIELENS_SEPARATOR:
        place = next((i for i, names in enumerate(MOVIELENS_NAMES) if match_name(name, names)), None)
    return file.own_names[place] if place is not None and place < len(file.own_names) else file.find(name)


class Log:
    """Files with some of a log's columns. Those without a header are read by the places of the log's own."""

    def __init__(
        self, sources: Sequence[str | Path], options: ReadOptions, names: Sequence[str], known: Sequence[str] = ()
    ) -> None:
        self.options, self.names, self.known = options, list(names), known
        self.table = Table(sources, options, Expected(tuple(names), bare=any(map(_is_place, names)) or bool(known)))

    def has(self, name: str) -> bool:
        with suppress(InputError):
            return bool(column_of(self.table.files[0], name, self.known))
        return False

    def record_batches(self, activity: str, more: Sequence[str] = ()) -> Iterator[RecordBatch]:
        names = list(dict.fromkeys([*self.names, *more]))
        for file in self.table.files:
            file.aliases = {name: column_of(file, name, self.known) for name in names}
        for piece in self.table.record_batches(names, activity):
            for name in self.names[:2]:
                note_lost_digits(piece, name, self.table.oddities)
            yield piece.expanded()

    def events(
        self, activity: str, missing: Sequence[str], left_out: Counter[str], required: int = 2
    ) -> Iterator[RecordBatch]:
        """Without empty rows. One that lacks a user or an item is an error, unless the user drops those."""
        for piece in self.record_batches(activity):
            absent = np.array(
                [
                    (x.is_null() | x.is_in([*missing, *self.options.missing])).to_numpy()
                    for x in map(piece.text, self.names[:required])
                ]
            )
            if absent.any():
                blank = piece.blank()
                lacking = np.flatnonzero(absent.any(axis=0) & ~blank)
                if len(lacking) and not self.options.drop_unlabelled:
                    raise InputError(
                        f"{piece.place(lacking[0])}: column {self.names[absent[:, lacking[0]].argmax()]!r} is empty. "
                        "Fill it in, or pass --drop-unlabelled to leave such rows out."
                    )
                left_out.update({"empty row(s)": int(blank.sum()), "row(s) with no user or item": len(lacking)})
                piece = piece.filter(absent.sum(axis=0) == 0)
            if len(piece):
                yield piece


def read_cases(
    sources: Sequence[str | Path],
    options: ReadOptions,
    names: Sequence[str],
    known: Sequence[str],
    missing: Sequence[str],
) -> pl.DataFrame:
    """Rows of `user` and `item`, in memory. Lines of the form '(user,item) negative ...' also give `negatives`."""
    first = find_files(sources)[0]
    if first.kind == "text" and re.match(r"\s*\([^,()\n]+,[^()\n]+\)\s", start_of(first, options.encoding)):
        return _read_listed(Table(sources, replace(options, columns=(), header="no", separator="tab"), Expected()))
    left_out = Counter[str]()
    events = Log(sources, options, names, known).events("read", missing, left_out)
    frames = [pl.DataFrame({"user": piece.text(names[0]), "item": piece.text(names[1])}) for piece in events]
    report_left_out(left_out)
    if not frames:
        raise InputError(f"{first.path} has no rows with a user and an item.")
    return pl.concat(frames)


def _read_listed(table: Table) -> pl.DataFrame:
    names, frames = table.files[0].names, []
    for piece in table.record_batches(names, "negatives"):
        piece = piece.filter(~piece.blank()).expanded()
        if (odd := ~piece.text(names[0]).str.contains(CASE).fill_null(False)).any():
            raise InputError(f"{piece.cell(names[0], odd)}, where (user,item) and then a tab are expected.")
        ids = pl.col(names[0]).str.extract_groups(CASE).struct
        negatives = pl.concat_list(pl.lit(None, pl.String), *names[1:]).list.drop_nulls()
        frames.append(pl.DataFrame(piece.columns).select(user=ids.field("1"), item=ids.field("2"), negatives=negatives))
    return pl.concat(frames)


def read_titles(source: str, options: ReadOptions, item: str, ids: pl.Series) -> pl.Series:
    """A title or null for each id. Columns named as the log's items and 'title' or 'name' count; else the first two."""
    table = Table([source], options, Expected((item, *TITLES), bare=True))
    names = table.files[0].names
    if len(names) < 2:
        raise InputError(f"{source} needs two columns: the item, and its title.")
    title = next(filter(None, (match_name(each, names) for each in TITLES)), None)
    key = match_name(item, names) or next(name for name in names if name != title)
    title = title or next(name for name in names if name != key)
    frames = (
        pl.DataFrame({"id": x.row_text(key), "title": x.row_text(title)})
        for x in table.record_batches([key, title], "names")
    )
    listed = pl.concat(frames).drop_nulls()
    known = listed.with_columns(code=Ids(ids).codes(listed["id"])).unique("code", keep="first")
    codes = pl.DataFrame({"code": np.arange(len(ids))})
    titles = codes.join(known, "code", "left", maintain_order="left")["title"]
    if titles.null_count() == len(titles):
        raise InputError(f"column {key!r} of {source} names none of the log's items, such as {ids[0]!r}.")
    if titles.null_count():
        log.warning(f"{source} has no title for {titles.null_count():,} item(s).")
    return titles
