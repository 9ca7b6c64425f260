"""An item model on ids from files and frames: their scores, each user's best unseen items, and test cases to rank."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from cluster.options import EvaluateOptions, PredictOptions
from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue, Lists
from data_pipeline.dataset.loader import Users
from data_pipeline.encoding.frames import as_column, named_columns
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.preparation.user_item.events import Ids, Log, negatives_of, read_cases, with_listed
from data_pipeline.progress import progress_bar, warn
from data_pipeline.readers.file_splits import copied
from data_pipeline.readers.formats.columnar import batches_in_memory
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.readers.writing import write_tables
from t2g.items.item_network import ItemNetwork
from t2g.items.ranking import Ranker

USERS_AT_ONCE = 1 << 14
UNKNOWN_USER = "row(s) have an unknown user, who is scored with an empty history"
UNKNOWN_ITEM = "row(s) have an unknown item, which is scored as the least chosen"
UNKNOWN_IN_HISTORY = "unknown item(s) in the histories were passed over"
NO_HISTORY = "user(s) have no history, and get the items that suit most"


class Recommender:
    """A run of FISM or NAIS. Ids are matched as text, and come back as text."""

    def __init__(self, catalogue: Catalogue, network: ItemNetwork, reading: ReadOptions) -> None:
        self.catalogue = catalogue
        self.network_ = network
        self.ranker = Ranker(network)
        self.schema = catalogue.schema
        self.reading = replace(reading, missing=(*self.schema.missing, *reading.missing))
        self.user_column, self.item_column = self.schema.columns
        self.users = Ids(catalogue.users)
        self.items = Ids(catalogue.items)
        self.unknown = Counter[tuple[str, str]]()
        """The count for each warning, by its column and its text."""

    @property
    def users_(self) -> list[str]:
        return self.users.known.to_list()

    @property
    def items_(self) -> list[str]:
        return self.items.known.to_list()

    def predict(self, X: Any) -> np.ndarray:
        """A score for each row of a user and an item, as `t2g predict` gives it."""
        names = self.schema.columns
        scores = list(map(self._score, batches_in_memory(named_columns(X, names), names)))
        self._warn_of_unknown()
        return np.concatenate(scores)

    def recommend(
        self, users: Iterable[Any] | None = None, *, history: Iterable[Any] | None = None, top: int = 10
    ) -> pl.DataFrame:
        """The best unseen items, as `t2g predict --top` gives them: for some users, or for a new one with a history."""
        if (users is None) == (history is None):
            raise InputError("recommend takes either users, or the history of one new user.")
        PredictOptions(top=top)  # which checks its bounds
        events = {"user": _as_text(users)} if history is None else {"item": _as_text(history)}
        table = pa.concat_tables(self._best(pl.DataFrame(events), top))
        self._warn_of_unknown()
        return pl.DataFrame(table)

    def write(self, sources: Sequence[str], out: Path, options: PredictOptions) -> int:
        """Write the scores or the recommendations to `out`, and return the number of rows written."""
        taken = {"prediction", "rank"} & {*self.schema.columns} if options.top else {"prediction"} & {*options.keep}
        if taken:
            raise InputError(
                f"the column {min(taken)!r} is also the name of an output column. Rename it in the source."
            )
        if options.top and (options.keep or (options.history and sources)):
            raise InputError("--top takes either a source or --history, and no --keep.")
        if not options.top and (options.history or not sources):
            raise InputError("name a source with rows of a user and an item, or ask for the best items with --top.")
        if options.top:
            tables = self._best(self._events(sources, options.history), options.top)
        else:
            tables = self._score_files(sources, list(dict.fromkeys(options.keep)))
        rows = write_tables(out, tables)
        self._warn_of_unknown()
        return rows

    def _score_files(self, sources: Sequence[str], keep: list[str]) -> Iterator[pa.Table]:
        source = Log(sources, self.reading, self.schema.columns, self.schema.positional)
        for batch in source.record_batches("predict", keep):
            yield pa.table(copied(batch, source.table, keep) | {"prediction": self._score(batch)})

    def _score(self, batch: RecordBatch) -> np.ndarray:
        """The rows are grouped by user, so that each history is read once."""
        users = self.users.codes(batch.text(self.user_column))
        items = self.items.codes(batch.text(self.item_column))
        self.unknown[self.user_column, UNKNOWN_USER] += int((users == UNKNOWN).sum())
        self.unknown[self.item_column, UNKNOWN_ITEM] += int((items == UNKNOWN).sum())
        lowest_bias = float(self.ranker.targets.bias.min())
        by_user = pl.DataFrame({"user": users, "item": items}).with_row_index("row").group_by("user").all().sort("user")
        scores = np.empty(len(batch), np.float32)
        for some in by_user.iter_slices(USERS_AT_ONCE):
            histories = self.catalogue.histories(some["user"].to_numpy())
            rows, candidates = (Lists.of(some[name].to_arrow()) for name in ("row", "item"))
            scores[rows.values] = self.ranker.listed(histories, candidates, lowest_bias)
        return scores

    def _events(self, sources: Sequence[str], history: Sequence[str]) -> pl.DataFrame:
        """Whom `--top` is for: one new user with a history, the users of some files, or else all users."""
        if history:
            return pl.DataFrame({"item": [name.strip() for name in history]})
        if not sources:
            return pl.DataFrame({"user": self.users.known.sort()})
        source = Log(sources, self.reading, self.schema.columns, self.schema.positional)
        if not source.has(self.item_column):
            source.names = [self.user_column]
        return source.read_whole(required=1)

    def _best(self, events: pl.DataFrame, count: int) -> Iterator[pa.Table]:
        """The best `count` unseen items of each `user`, whose history any `item` joins. Either column may be absent."""
        events = events.match_to_schema({"user": pl.String, "item": pl.String}, missing_columns="insert")
        added = self.items.codes(events["item"])
        self.unknown[self.item_column, UNKNOWN_IN_HISTORY] += events["item"].filter(added == UNKNOWN).count()
        by_user = events.with_columns(item=added).group_by("user", maintain_order=True).all()
        with progress_bar("recommend", by_user.height, unit=" users", unit_scale=True) as bar:
            for some in by_user.iter_slices(USERS_AT_ONCE):
                stored = self.catalogue.histories(self.users.codes(some["user"]))
                histories = stored.union(Lists.of(some["item"].to_arrow()))
                self.unknown[self.user_column, NO_HISTORY] += int((histories.sizes == 0).sum())
                for members, ranks, items, scores in self.ranker.best(histories, count):
                    columns = {
                        self.user_column: some["user"].gather(members).to_arrow().cast(pa.string()),
                        self.item_column: self.catalogue.items.take(items).cast(pa.string()),
                        "rank": ranks,
                        "prediction": scores,
                    }
                    yield pa.table(columns)
                bar.update(some.height)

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
        return read_cases(sources, self.reading, self.schema, self.users, self.items)

    def _warn_of_unknown(self) -> None:
        for (column, text), count in self.unknown.items():
            if count:
                warn(f"{count:,} {text}.", column)
        self.unknown.clear()


def _as_text(ids: Any) -> pl.Series:
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    column = as_column(listed)
    if not listed or column.null_count:
        raise InputError("recommend takes at least one id, and none that is missing.")
    return pl.concat(batch.text("id") for batch in batches_in_memory([column], ["id"]))
