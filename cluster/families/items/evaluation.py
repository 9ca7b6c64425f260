"""HR@10 and NDCG@10 of an item model: among each test item's negatives, and among all items."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cluster.core.options import EvaluateOptions
from cluster.core.run_folder import TEST_PREDICTIONS_FILE
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import progress_bar
from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.item_lists import UNKNOWN, Lists
from data_pipeline.loading.user_loader import UserLoader, Users
from data_pipeline.readers.writing import write_tables
from t2g.items.network import ItemNetwork
from t2g.items.ranking import Ranker, RankScores
from t2g.training.metrics import plain_scores

BATCH = 4096
MOST_CELLS, MOST_ATTENDED = 2e9, 1e9
"""Ranking among all items stops after about so many scores, or so many pairs under NAIS's attention."""


class Tally:
    def __init__(self, network: ItemNetwork) -> None:
        self.ranker, self.items = Ranker(network), network.items
        self.listed, self.everything = RankScores(sync_on_compute=False), RankScores(sync_on_compute=False)
        self.cells, self.attended = 0, 0

    def add(self, users: Users) -> np.ndarray:
        """Returns the ranks among the negatives. Users come in random order, so the first are a fair sample."""
        assert users.item is not None
        self.listed.update(ranks := self.ranker.ranks(users))
        for own, histories in self.ranker.groups(users.history):
            if self.cells < MOST_CELLS and self.attended < MOST_ATTENDED:
                self.everything.update(self.ranker.ranks_among_all(histories, users.item[own]))
                self.cells += len(own) * self.items
                self.attended += self.ranker.attends * min(self.items, len(histories.values)) * self.items
        return ranks

    def result(self) -> dict[str, Any]:
        everything = {name: value for name, value in plain_scores(self.everything.compute()).items() if name != "loss"}
        return plain_scores(self.listed.compute()) | {"all_items": everything}


def _shown(batches: Iterable[Users], rows: int) -> Iterator[Users]:
    with progress_bar("test", rows, unit=" rows", unit_scale=True) as bar:
        for users in batches:
            yield users
            bar.update(len(users.user))


def write_ranks(run: Path, catalogue: Catalogue, network: ItemNetwork, dataset: Dataset) -> dict[str, Any]:
    """Returns the test scores."""
    tally = Tally(network)

    def table(users: Users) -> pa.Table:
        ranks, item = tally.add(users), pa.array(users.item, mask=users.item == UNKNOWN)
        ids = {"user": catalogue.users.take(users.user), "item": catalogue.items.take(item)}
        return pa.table(ids | {"rank": pa.array(ranks, mask=np.isinf(ranks))})

    batches = _shown(UserLoader(dataset, "test", BATCH), dataset.rows["test"])  # type: ignore[arg-type]
    write_tables(run / TEST_PREDICTIONS_FILE, map(table, batches), replace=True)
    return tally.result()


def evaluate(
    catalogue: Catalogue,
    network: ItemNetwork,
    source: Dataset | Sequence[str],
    reading: ReadOptions,
    options: EvaluateOptions,
) -> dict[str, Any]:
    tally, cases = Tally(network), _Cases(catalogue, reading, options)
    batches, rows = cases.of_dataset(source) if isinstance(source, Dataset) else cases.of_files(source)
    for users in _shown(batches, rows):
        tally.add(users)
    return tally.result()


class _Cases:
    def __init__(self, catalogue: Catalogue, reading: ReadOptions, options: EvaluateOptions) -> None:
        self.catalogue, self.reading, self.seed = catalogue, reading, options.seed
        self.listed: Any = self._read(options.negatives) if options.negatives else None

    def _read(self, sources: Sequence[str]) -> Any:
        from data_pipeline.preparation.user_item.cases import coded
        from data_pipeline.preparation.user_item.events import read_cases
        from data_pipeline.preparation.user_item.ids import Ids

        schema = self.catalogue.schema
        cases = read_cases(sources, self.reading, schema.columns, schema.positional, schema.missing)
        return coded(cases, Ids(self.catalogue.users), Ids(self.catalogue.items), sources)

    def of_dataset(self, dataset: Dataset) -> tuple[Iterable[Users], int]:
        batches: Any = UserLoader(dataset, "test", BATCH)
        return batches if self.listed is None else map(self._relisted, batches), dataset.rows["test"]

    def _relisted(self, users: Users) -> Users:
        import polars as pl

        from data_pipeline.preparation.user_item.cases import with_listed

        held = pl.DataFrame({"user": users.user.astype(np.int64), "item": users.item})
        negatives = with_listed(held, self.listed, self.catalogue.users)["negatives"]
        return users._replace(negatives=Lists.of(negatives.to_arrow()))

    def of_files(self, sources: Sequence[str]) -> tuple[Iterable[Users], int]:
        from data_pipeline.preparation.user_item.cases import negatives_of, with_listed

        catalogue, held = self.catalogue, self._read(sources)
        held = held if self.listed is None else with_listed(held, self.listed, catalogue.users)
        held = held.sort("user", maintain_order=True)
        wanted = Lists.of_pairs(held["user"].to_numpy(), held["item"].to_numpy(), len(catalogue.users))

        def batch(rows: Any) -> Users:
            history = catalogue.histories(user := rows["user"].to_numpy())
            negatives = negatives_of(rows, history.union(wanted.take(user)), len(catalogue.items), self.seed, "test")
            return Users(user, history, rows["item"].to_numpy(), negatives)

        return map(batch, held.iter_slices(BATCH)), held.height
