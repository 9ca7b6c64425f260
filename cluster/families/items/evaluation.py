"""HR@10 and NDCG@10 of an item model: among each test item's negatives, and among all items."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cluster.options import EvaluateOptions
from cluster.run_folder import TEST_PREDICTIONS_FILE
from cluster.scoring.trained import Resampled
from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import UserLoader, Users
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import progress_bar
from data_pipeline.randomness import bits
from data_pipeline.readers.writing import write_tables
from t2g.items.item_network import ItemNetwork
from t2g.items.ranking import Ranker, RankScores
from t2g.metrics.definitions import compute_metrics
from t2g.metrics.group_auc import BLOCKS, block_of
from t2g.metrics.scores import plain_scores

USERS_AT_ONCE = 4096
MAX_ITEM_SCORES = 2e9
"""Ranking among all items stops after about this many scores."""
MAX_ATTENDED_PAIRS = 1e9
"""Ranking among all items also stops after about this many pairs of items under NAIS's attention."""


class RankTotals:
    """Ranks the test items of batches of users, and adds up the scores."""

    def __init__(self, network: ItemNetwork) -> None:
        self.ranker = Ranker(network)
        self.items = network.items
        self.among_negatives = RankScores(sync_on_compute=False)
        self.among_all = RankScores(sync_on_compute=False)
        self.item_scores = 0
        self.attended_pairs = 0

    def rank(self, batches: Iterable[Users], rows: int) -> Iterator[tuple[Users, np.ndarray]]:
        """Yield each batch with its test items' ranks among their negatives. rows: the total of all batches."""
        with progress_bar("test", rows, unit=" rows", unit_scale=True) as bar:
            for users in batches:
                ranks = self.ranker.ranks(users)
                self.among_negatives.update(ranks)
                self._rank_among_all(users)
                yield users, ranks
                bar.update(len(users.user))

    def _rank_among_all(self, users: Users) -> None:
        """Rank among all items, until a limit is hit. Users come in random order, so the first are a fair sample."""
        assert users.item is not None
        for members, histories in self.ranker.groups(users.history):
            if self.item_scores >= MAX_ITEM_SCORES or self.attended_pairs >= MAX_ATTENDED_PAIRS:
                return
            self.among_all.update(self.ranker.ranks_among_all(histories, users.item[members]))
            self.item_scores += len(members) * self.items
            if self.ranker.attends:
                self.attended_pairs += min(self.items, len(histories.values)) * self.items

    def scores(self) -> dict[str, Any]:
        among_all = plain_scores(self.among_all.compute())
        del among_all["loss"]
        return plain_scores(self.among_negatives.compute()) | {"all_items": among_all}


def _test_users(dataset: Dataset) -> Any:
    return UserLoader(dataset, "test", USERS_AT_ONCE)


def write_ranks(run: Path, catalogue: Catalogue, network: ItemNetwork, dataset: Dataset) -> dict[str, Any]:
    """Write each test item's rank among its negatives, and return the test scores."""
    totals = RankTotals(network)

    def tables() -> Iterator[pa.Table]:
        for users, ranks in totals.rank(_test_users(dataset), dataset.rows["test"]):
            items = pa.array(users.item, mask=users.item == UNKNOWN)
            columns = {
                "user": catalogue.users.take(users.user),
                "item": catalogue.items.take(items),
                "rank": pa.array(ranks, mask=np.isinf(ranks)),
            }
            yield pa.table(columns)

    write_tables(run / TEST_PREDICTIONS_FILE, tables(), replace=True)
    return totals.scores()


def evaluate(
    catalogue: Catalogue,
    network: ItemNetwork,
    source: Dataset | Sequence[str],
    reading: ReadOptions,
    options: EvaluateOptions,
) -> dict[str, Any]:
    batches, rows = _cases(catalogue, source, reading, options)
    totals = RankTotals(network)
    for _ in totals.rank(batches, rows):
        pass
    return totals.scores()


def resample(
    catalogue: Catalogue,
    network: ItemNetwork,
    source: Dataset | Sequence[str],
    reading: ReadOptions,
    options: EvaluateOptions,
) -> Resampled:
    """A user stays within one block. Codes differ between runs, so blocks and digest go by the ids themselves."""
    from data_pipeline.encoding.labels import text_keys

    def keys(ids: pa.ChunkedArray) -> np.ndarray:
        """The ids' keys, indexed by code, with a last one for UNKNOWN."""
        return text_keys([*ids.to_pylist(), ""])

    user_keys = keys(catalogue.users)
    item_keys = keys(catalogue.items)
    batches, rows = _cases(catalogue, source, reading, options)
    ranker = Ranker(network)
    blocks = [RankScores(sync_on_compute=False) for _ in range(BLOCKS)]
    digest = 0
    for users in batches:
        assert users.item is not None and users.negatives is not None
        own_keys = user_keys[users.user]
        tested = own_keys * item_keys[users.item]
        digest += int(bits(tested, "tested").sum())
        digest += int(bits(own_keys.repeat(users.negatives.sizes) * item_keys[users.negatives.values], "other").sum())
        ranks = ranker.ranks(users)
        for number, block in enumerate(blocks):
            block.update(ranks[block_of(own_keys) == number])

    def scores(kept: list[RankScores]) -> dict[str, Any]:
        total = RankScores(sync_on_compute=False)
        for block in kept:
            total.merge_state(block)
        return plain_scores(compute_metrics("ranking", total))

    used = [block for block in blocks if block.rows]
    without_block = [scores(used[:i] + used[i + 1 :]) for i in range(len(used))]
    return Resampled(scores(used), without_block, rows, f"{digest % 2**64:x}")


def _cases(
    catalogue: Catalogue, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
) -> tuple[Iterable[Users], int]:
    """The batches to rank, and the number of their rows."""
    if options.group_by:
        raise InputError("--group-by is for a run on a table. An item model's scores are by user already.")
    if isinstance(source, Dataset) and not options.negatives:
        return _test_users(source), source.rows["test"]

    from cluster.families.items.cases import CaseReader

    reader = CaseReader(catalogue, reading, options)
    if isinstance(source, Dataset):
        return map(reader.with_given_negatives, _test_users(source)), source.rows["test"]
    return reader.read(source, USERS_AT_ONCE)
