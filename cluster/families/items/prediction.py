"""`t2g predict` for an item model: a score for each row of a user and an item, or each user's best unseen items."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from cluster.core.options import PredictOptions
from data_pipeline.core.errors import InputError, listing
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import log, progress_bar
from data_pipeline.core.warning import warn
from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.dataset.item_lists import UNKNOWN, Lists
from data_pipeline.encoding.labels import report_left_out
from data_pipeline.preparation.user_item.events import Log
from data_pipeline.preparation.user_item.ids import Ids
from data_pipeline.readers.writing import write_tables
from t2g.items.network import ItemNetwork
from t2g.items.ranking import Ranker

USERS_AT_ONCE = 1 << 14


def predict(
    catalogue: Catalogue,
    network: ItemNetwork,
    sources: Sequence[str],
    out: Path,
    reading: ReadOptions,
    options: PredictOptions,
) -> int:
    """Returns the rows written."""
    job = _Prediction(catalogue, Ranker(network), reading)
    if taken := {"prediction", *["rank"] * bool(options.top)} & {*(job.names if options.top else options.keep)}:
        raise InputError(f"the column {min(taken)!r} is also the name of an output column. Rename it in the source.")
    if options.top and (options.keep or (options.history and sources)):
        raise InputError("--top takes either a source or --history, and no --keep.")
    if options.top:
        rows = write_tables(out, job.best(*job.asked(sources, options.history), options.top))
    elif options.history or not sources:
        raise InputError("name a source with rows of a user and an item, or ask for the best items with --top.")
    else:
        rows = write_tables(out, job.scores(sources, list(dict.fromkeys(options.keep))))
    for (column, what), count in (+job.unknown).items():
        warn(f"{count:,} {what}.", column)
    return rows


class _Prediction:
    def __init__(self, catalogue: Catalogue, ranker: Ranker, reading: ReadOptions) -> None:
        self.catalogue, self.ranker, self.reading, self.schema = catalogue, ranker, reading, catalogue.schema
        self.names, self.users, self.items = self.schema.columns, Ids(catalogue.users), Ids(catalogue.items)
        self.unknown = Counter[tuple[str, str]]()
        """The count for each warning, by its column and its text."""

    def _count(self, column: int, what: str, where: np.ndarray) -> None:
        self.unknown[self.names[column], what] += int(where.sum())

    def scores(self, sources: Sequence[str], keep: list[str]) -> Iterator[pa.Table]:
        catalogue, lowest = self.catalogue, self.ranker.lowest_bias()
        for piece in Log(sources, self.reading, self.names, self.schema.positional).record_batches("predict", keep):
            user, item = self.users.codes(piece.text(self.names[0])), self.items.codes(piece.text(self.names[1]))
            self._count(0, "row(s) have an unknown user, who is scored with an empty history", user == UNKNOWN)
            self._count(1, "row(s) have an unknown item, which is scored as the least chosen", item == UNKNOWN)
            (users, sizes), order = np.unique(user, return_counts=True), np.argsort(user, kind="stable")
            candidates, parts = Lists.of_sizes(sizes, item[order]), []
            for own in np.array_split(np.arange(len(users)), -(-len(users) // USERS_AT_ONCE)):
                parts.append(self.ranker.listed(catalogue.histories(users[own]), candidates.take(own), lowest))
            kept = {name: piece.text(name).to_arrow().cast(pa.string()) for name in keep}
            yield pa.table(kept | {"prediction": np.concatenate(parts)[np.argsort(order)]})

    def asked(self, sources: Sequence[str], history: Sequence[str]) -> tuple[pa.ChunkedArray, Lists | None]:
        """The users' ids, and any items to add to their histories."""
        if history:
            items = self.items.codes(pl.Series([each.strip() for each in history]))
            if lacking := [name for name, code in zip(history, items, strict=True) if code == UNKNOWN]:
                log.warning(f"--history: passed over {listing(lacking)}, which the log does not have.")
            return pa.chunked_array([pa.nulls(1, pa.string())]), Lists.of_pairs(np.zeros_like(items), items, 1)
        if not sources:
            return self.catalogue.users.sort(), None
        events, left_out = Log(sources, self.reading, self.names, self.schema.positional), Counter[str]()
        events.names = self.names if events.has(self.names[1]) else self.names[:1]
        pieces = events.events("read", self.schema.missing, left_out, required=1)
        frames = [pl.DataFrame({name: piece.text(name) for name in events.names}) for piece in pieces]
        report_left_out(left_out)
        if not frames:
            raise InputError(f"{events.table.name} names no user.")
        user, *item = pl.concat(frames).get_columns()
        ids = pa.chunked_array([user.unique(maintain_order=True).to_arrow()])
        if not item:
            return ids, None
        items, named = self.items.codes(item[0]), item[0].is_not_null().to_numpy()
        self._count(1, "unknown item(s) in the histories were passed over", named & (items == UNKNOWN))
        return ids, Lists.of_pairs(Ids(ids).codes(user), items, len(ids))

    def best(self, ids: pa.ChunkedArray, given: Lists | None, count: int) -> Iterator[pa.Table]:
        users, ids, items = self.users.codes(pl.Series(ids)), ids.combine_chunks(), self.catalogue.items
        with progress_bar("recommend", len(ids), unit=" users", unit_scale=True) as bar:
            for own in np.array_split(np.arange(len(ids)), -(-len(ids) // USERS_AT_ONCE)):
                histories = self.catalogue.histories(users[own])
                histories = histories if given is None else histories.union(given.take(own))
                self._count(0, "user(s) have no history, and get the items that suit most", histories.sizes == 0)
                for user, rank, item, score in self.ranker.best(histories, count):
                    named = [ids.take(own[user]).cast(pa.string()), items.take(item).cast(pa.string())]
                    yield pa.table([*named, rank, score], names=[*self.names, "rank", "prediction"])
                bar.update(len(own))
