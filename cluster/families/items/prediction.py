"""`t2g predict` for an item model: a score for each row of a user and an item, or each user's best unseen items."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from cluster.options import PredictOptions
from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue, Lists
from data_pipeline.encoding.frames import as_column, named_columns
from data_pipeline.encoding.labels import report_left_out
from data_pipeline.errors import InputError, listing
from data_pipeline.options import ReadOptions
from data_pipeline.preparation.user_item.events import Ids, Log
from data_pipeline.progress import log, progress_bar, warn
from data_pipeline.readers.file_splits import copied
from data_pipeline.readers.formats.columnar import batches_in_memory
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE
from t2g.items.item_network import ItemNetwork
from t2g.items.ranking import Ranker

USERS_AT_ONCE = 1 << 14
UNKNOWN_USER = "row(s) have an unknown user, who is scored with an empty history"
UNKNOWN_ITEM = "row(s) have an unknown item, which is scored as the least chosen"
UNKNOWN_IN_HISTORY = "unknown item(s) in the histories were passed over"
NO_HISTORY = "user(s) have no history, and get the items that suit most"


def _check_request(id_columns: list[str], sources: Sequence[str], options: PredictOptions) -> None:
    copied = id_columns if options.top else options.keep
    added = {"prediction", "rank"} if options.top else {"prediction"}
    taken = added.intersection(copied)
    if taken:
        raise InputError(f"the column {min(taken)!r} is also the name of an output column. Rename it in the source.")
    if options.top and (options.keep or (options.history and sources)):
        raise InputError("--top takes either a source or --history, and no --keep.")
    if not options.top and (options.history or not sources):
        raise InputError("name a source with rows of a user and an item, or ask for the best items with --top.")


def _user_batches(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), ceil(count / USERS_AT_ONCE))


class Predictor:
    """Scores users and items by their ids, and counts those that training did not see."""

    def __init__(self, catalogue: Catalogue, network: ItemNetwork, reading: ReadOptions) -> None:
        self.catalogue = catalogue
        self.ranker = Ranker(network)
        self.reading = reading
        self.schema = catalogue.schema
        self.user_column, self.item_column = self.schema.columns
        self.users = Ids(catalogue.users)
        self.items = Ids(catalogue.items)
        self.unknown = Counter[tuple[str, str]]()
        """The count for each warning, by its column and its text."""

    def write(self, sources: Sequence[str], out: Path, options: PredictOptions) -> int:
        """Write the scores or the recommendations to `out`, and return the number of rows written."""
        _check_request(self.schema.columns, sources, options)
        if options.top:
            user_ids, added_histories = self.users_to_serve(sources, options.history)
            tables = self.recommend(user_ids, added_histories, options.top)
        else:
            tables = self.score_pairs(sources, list(dict.fromkeys(options.keep)))
        rows = write_tables(out, tables)
        self.warn_of_unknown()
        return rows

    def score_pairs(self, sources: Sequence[str], keep: list[str]) -> Iterator[pa.Table]:
        """A score for each row of a user and an item."""
        source = self._open(sources)
        for batch in source.record_batches("predict", keep):
            yield pa.table(copied(batch, source.table, keep) | {"prediction": self.score_batch(batch)})

    def score_batch(self, batch: RecordBatch) -> np.ndarray:
        """The rows are grouped by user, so that each history is read once."""
        users = self.users.codes(batch.text(self.user_column))
        items = self.items.codes(batch.text(self.item_column))
        self._count(self.user_column, UNKNOWN_USER, users == UNKNOWN)
        self._count(self.item_column, UNKNOWN_ITEM, items == UNKNOWN)
        unknown_item_score = self.ranker.lowest_bias()
        distinct_users, counts = np.unique(users, return_counts=True)
        order = np.argsort(users, kind="stable")
        candidates = Lists.of_sizes(counts, items[order])
        scores = []
        for some in _user_batches(len(distinct_users)):
            histories = self.catalogue.histories(distinct_users[some])
            scores.append(self.ranker.listed(histories, candidates.take(some), unknown_item_score))
        return np.concatenate(scores)[np.argsort(order)]

    def users_to_serve(self, sources: Sequence[str], history: Sequence[str]) -> tuple[pa.ChunkedArray, Lists | None]:
        """The ids of the users that `--top` is for, and any items to add to their histories."""
        if history:
            return self.one_new_user(history)
        if sources:
            return self._users_in_files(sources)
        return self.catalogue.users.sort(), None

    def one_new_user(self, history: Sequence[str]) -> tuple[pa.ChunkedArray, Lists]:
        items = self.items.codes(pl.Series([name.strip() for name in history]))
        lacking = [name for name, code in zip(history, items, strict=True) if code == UNKNOWN]
        if lacking:
            log.warning(f"--history: passed over {listing(lacking)}, which the log does not have.")
        no_id = pa.chunked_array([pa.nulls(1, pa.string())])
        return no_id, Lists.of_pairs(np.zeros_like(items), items, 1)

    def _users_in_files(self, sources: Sequence[str]) -> tuple[pa.ChunkedArray, Lists | None]:
        source = self._open(sources)
        has_items = source.has(self.item_column)
        source.names = self.schema.columns if has_items else [self.user_column]
        left_out = Counter[str]()
        batches = source.events("read", self.schema.missing, left_out, required=1)
        frames = [pl.DataFrame({name: batch.text(name) for name in source.names}) for batch in batches]
        report_left_out(left_out)
        if not frames:
            raise InputError(f"{source.table.name} names no user.")
        events = pl.concat(frames)
        user_ids = pa.chunked_array([events[self.user_column].unique(maintain_order=True).to_arrow()])
        if not has_items:
            return user_ids, None
        items = self.items.codes(events[self.item_column])
        names_an_item = events[self.item_column].is_not_null().to_numpy()
        self._count(self.item_column, UNKNOWN_IN_HISTORY, names_an_item & (items == UNKNOWN))
        users = Ids(user_ids).codes(events[self.user_column])
        return user_ids, Lists.of_pairs(users, items, len(user_ids))

    def recommend(self, user_ids: pa.ChunkedArray, added_histories: Lists | None, count: int) -> Iterator[pa.Table]:
        """The best `count` unseen items of each user."""
        users = self.users.codes(pl.Series(user_ids))
        ids = user_ids.combine_chunks()
        with progress_bar("recommend", len(ids), unit=" users", unit_scale=True) as bar:
            for batch in _user_batches(len(ids)):
                histories = self.catalogue.histories(users[batch])
                if added_histories is not None:
                    histories = histories.union(added_histories.take(batch))
                self._count(self.user_column, NO_HISTORY, histories.sizes == 0)
                for members, ranks, items, scores in self.ranker.best(histories, count):
                    columns = {
                        self.user_column: ids.take(batch[members]).cast(pa.string()),
                        self.item_column: self.catalogue.items.take(items).cast(pa.string()),
                        "rank": ranks,
                        "prediction": scores,
                    }
                    yield pa.table(columns)
                bar.update(len(batch))

    def warn_of_unknown(self) -> None:
        for (column, text), count in self.unknown.items():
            if count:
                warn(f"{count:,} {text}.", column)
        self.unknown.clear()

    def _open(self, sources: Sequence[str]) -> Log:
        return Log(sources, self.reading, self.schema.columns, self.schema.positional)

    def _count(self, column: str, text: str, where: np.ndarray) -> None:
        self.unknown[column, text] += int(where.sum())


class Recommender:
    """A run of FISM or NAIS, on the CPU. Ids are matched as text, and come back as text."""

    def __init__(self, run: Path) -> None:
        catalogue = Catalogue(run)
        self.network_ = ItemNetwork.load(run / MODEL_FILE, catalogue)
        self._predictor = Predictor(catalogue, self.network_, ReadOptions())

    @property
    def users_(self) -> list[str]:
        return self._predictor.catalogue.users.to_pylist()

    @property
    def items_(self) -> list[str]:
        return self._predictor.catalogue.items.to_pylist()

    def predict(self, X: Any) -> np.ndarray:
        """A score for each row of a user and an item, as `t2g predict` gives it."""
        predictor = self._predictor
        names = predictor.schema.columns
        scores = [predictor.score_batch(batch) for batch in batches_in_memory(named_columns(X, names), names)]
        predictor.warn_of_unknown()
        return np.concatenate(scores)

    def recommend(
        self, users: Iterable[Any] | None = None, *, history: Iterable[Any] | None = None, top: int = 10
    ) -> pl.DataFrame:
        """The best unseen items, as `t2g predict --top` gives them: for some users, or for a new one with a history."""
        if (users is None) == (history is None):
            raise InputError("recommend takes either users, or the history of one new user.")
        PredictOptions(top=top)  # which checks its bounds
        predictor = self._predictor
        if history is None:
            ids, added_histories = pa.chunked_array([_as_text(users).unique(maintain_order=True).to_arrow()]), None
        else:
            ids, added_histories = predictor.one_new_user(_as_text(history).to_list())
        table = pa.concat_tables(predictor.recommend(ids, added_histories, top))
        predictor.warn_of_unknown()
        return pl.DataFrame(table)


def _as_text(ids: Any) -> pl.Series:
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    column = as_column(listed)
    if not listed or column.null_count:
        raise InputError("recommend takes at least one id, and none that is missing.")
    return pl.concat(batch.text("id") for batch in batches_in_memory([column], ["id"]))
