"""An item model on ids from files and frames: their scores, each user's best unseen items, and test cases to rank."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from cluster.options import EvaluateOptions, PredictOptions
from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue, Lists
from data_pipeline.dataset.loader import Users
from data_pipeline.encoding.frames import as_column, named_columns
from data_pipeline.errors import InputError, listing
from data_pipeline.options import ReadOptions
from data_pipeline.preparation.user_item.events import Ids, Log, read_cases
from data_pipeline.preparation.user_item.holdout import coded, negatives_of, with_listed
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
        if not options.top:
            tables = self._score_files(sources, list(dict.fromkeys(options.keep)))
        elif options.history:
            tables = self.recommend_for_history(options.history, options.top)
        elif sources:
            tables = self._recommend_for_files(sources, options.top)
        else:
            tables = self.recommend(pl.Series(self.catalogue.users.sort()), None, options.top)
        rows = write_tables(out, tables)
        self.warn_of_unknown()
        return rows

    def _score_files(self, sources: Sequence[str], keep: list[str]) -> Iterator[pa.Table]:
        """A score for each row of a user and an item."""
        source = Log(sources, self.reading, self.schema.columns, self.schema.positional)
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

    def recommend_for_history(self, history: Sequence[str], count: int) -> Iterator[pa.Table]:
        """The best items for one new user, who has no id."""
        items = self.items.codes(pl.Series([name.strip() for name in history]))
        lacking = [name for name, code in zip(history, items, strict=True) if code == UNKNOWN]
        if lacking:
            log.warning(f"--history: passed over {listing(lacking)}, which the log does not have.")
        return self.recommend(pl.Series([None], dtype=pl.String), Lists.of_pairs(np.zeros_like(items), items, 1), count)

    def _recommend_for_files(self, sources: Sequence[str], count: int) -> Iterator[pa.Table]:
        """The best items for the files' users. Any items in the files join their histories."""
        source = Log(sources, self.reading, self.schema.columns, self.schema.positional)
        if not source.has(self.item_column):
            source.names = [self.user_column]
        events = source.read_whole(self.schema.missing, required=1)
        user_ids = events["user"].unique(maintain_order=True)
        if "item" not in events:
            return self.recommend(user_ids, None, count)
        items = self.items.codes(events["item"])
        self._count(self.item_column, UNKNOWN_IN_HISTORY, events["item"].is_not_null().to_numpy() & (items == UNKNOWN))
        users = Ids(user_ids).codes(events["user"])
        return self.recommend(user_ids, Lists.of_pairs(users, items, len(user_ids)), count)

    def recommend(self, ids: pl.Series, added_histories: Lists | None, count: int) -> Iterator[pa.Table]:
        """The best `count` unseen items of each user."""
        users = self.users.codes(ids)
        with progress_bar("recommend", len(ids), unit=" users", unit_scale=True) as bar:
            for batch in _user_batches(len(ids)):
                histories = self.catalogue.histories(users[batch])
                if added_histories is not None:
                    histories = histories.union(added_histories.take(batch))
                self._count(self.user_column, NO_HISTORY, histories.sizes == 0)
                for members, ranks, items, scores in self.ranker.best(histories, count):
                    columns = {
                        self.user_column: ids.gather(batch[members]).to_arrow().cast(pa.string()),
                        self.item_column: self.catalogue.items.take(items).cast(pa.string()),
                        "rank": ranks,
                        "prediction": scores,
                    }
                    yield pa.table(columns)
                bar.update(len(batch))

    def with_negatives(self, batches: Iterable[Users], sources: Sequence[str]) -> Iterator[Users]:
        """Batches of the test split, with the negatives of `--negatives` in place of their own."""
        listed = self._read_cases(sources)
        for users in batches:
            cases = pl.DataFrame({"user": users.user.astype(np.int64), "item": users.item})
            yield users._replace(negatives=Lists.of(with_listed(cases, listed, self.users)["negatives"].to_arrow()))

    def cases_in(self, sources: Sequence[str], options: EvaluateOptions, size: int) -> tuple[Iterable[Users], int]:
        """The files' test cases in batches of that size, and their number. One that lists no negatives gets a draw."""
        cases = self._read_cases(sources)
        if options.negatives:
            cases = with_listed(cases, self._read_cases(options.negatives), self.users)
        cases = cases.sort("user", maintain_order=True)
        test_items = Lists.of_pairs(cases["user"].to_numpy(), cases["item"].to_numpy(), len(self.users))

        def batch(rows: pl.DataFrame) -> Users:
            users = rows["user"].to_numpy()
            histories = self.catalogue.histories(users)
            chosen = histories.union(test_items.take(users))
            negatives = negatives_of(rows, chosen, len(self.items), options.seed, "test")
            return Users(users, histories, rows["item"].to_numpy(), negatives)

        return map(batch, cases.iter_slices(size)), cases.height

    def _read_cases(self, sources: Sequence[str]) -> pl.DataFrame:
        cases = read_cases(sources, self.reading, self.schema.columns, self.schema.positional, self.schema.missing)
        return coded(cases, self.users, self.items, sources)

    def warn_of_unknown(self) -> None:
        for (column, text), count in self.unknown.items():
            if count:
                warn(f"{count:,} {text}.", column)
        self.unknown.clear()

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
            tables = predictor.recommend(_as_text(users).unique(maintain_order=True), None, top)
        else:
            tables = predictor.recommend_for_history(_as_text(history).to_list(), top)
        table = pa.concat_tables(tables)
        predictor.warn_of_unknown()
        return pl.DataFrame(table)


def _as_text(ids: Any) -> pl.Series:
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    column = as_column(listed)
    if not listed or column.null_count:
        raise InputError("recommend takes at least one id, and none that is missing.")
    return pl.concat(batch.text("id") for batch in batches_in_memory([column], ["id"]))
