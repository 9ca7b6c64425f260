"""A trained item model: its HR@10 and NDCG@10, among negatives and among all items, and its export as vectors."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from cluster.options import EvaluateOptions, PredictOptions
from cluster.run_folder import TEST_PREDICTIONS_FILE
from cluster.scoring.trained import ExplainRequest, ModelExplanation, Resampled, TrainedModel
from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue, Lists
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import UserLoader, Users
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import progress_bar, warn
from data_pipeline.randomness import bits
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE
from t2g.items.item_layers import GAIN
from t2g.items.item_network import DIRECT_GAIN, ItemNetwork
from t2g.items.ranking import Ranker, RankScores
from t2g.metrics.definitions import compute_metrics
from t2g.metrics.group_auc import BLOCKS, block_of
from t2g.metrics.intervals import score_intervals
from t2g.metrics.scores import plain_scores

VERSION = 1
ROWS_AT_ONCE = 1 << 14
USERS_AT_ONCE = 4096
MAX_ITEM_SCORES = 2e9
"""Ranking among all items stops after about this many scores."""
MAX_ATTENDED_PAIRS = 1e9
"""Ranking among all items also stops after about this many pairs of items under NAIS's attention."""


class RankBlocks:
    """The scores of each of some random blocks of users."""

    def __init__(self) -> None:
        self.blocks = [RankScores(sync_on_compute=False) for _ in range(BLOCKS)]

    def update(self, ranks: np.ndarray, user_keys: np.ndarray) -> None:
        for number, block in enumerate(self.blocks):
            block.update(ranks[block_of(user_keys) == number])

    def total(self, without: RankScores | None = None) -> RankScores:
        total = RankScores(sync_on_compute=False)
        for block in self.blocks:
            if block is not without:
                total.merge_state(block)
        return total

    def jackknife(self) -> list[dict[str, Any]]:
        """The scores of all users, and then those without each block."""
        left_out = [None, *(block for block in self.blocks if block.rows)]
        return [plain_scores(compute_metrics("ranking", self.total(block))) for block in left_out]


class RankTotals:
    """Ranks the test items of batches of users, and adds up the scores."""

    def __init__(self, network: ItemNetwork) -> None:
        self.ranker = Ranker(network)
        self.items = network.items
        self.among_negatives = RankScores(sync_on_compute=False)
        self.blocks = RankBlocks()
        self.among_all = RankScores(sync_on_compute=False)
        self.item_scores = 0
        self.attended_pairs = 0

    def rank(self, batches: Iterable[Users], rows: int) -> Iterator[tuple[Users, np.ndarray]]:
        """Yield each batch with its test items' ranks among their negatives. rows: the total of all batches."""
        with progress_bar("test", rows, unit=" rows", unit_scale=True) as bar:
            for users in batches:
                ranks = self.ranker.ranks(users)
                self.among_negatives.update(ranks)
                self.blocks.update(ranks, bits(users.user, "block"))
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
        scores = plain_scores(self.among_negatives.compute())
        return scores | {"all_items": among_all, "intervals": score_intervals(scores, self.blocks.jackknife()[1:])}


def _batches(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(count, start + ROWS_AT_ONCE)) for start in range(0, count, ROWS_AT_ONCE))


def _vector_column(vectors: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.float().numpy().ravel(), vectors.shape[1])


def _item_tables(catalogue: Catalogue, network: ItemNetwork) -> Iterator[pa.Table]:
    ids = catalogue.items.combine_chunks().cast(pa.string())
    for codes in _batches(len(ids)):
        targets = network.final_targets(torch.from_numpy(codes))
        has_edge = (targets.neighbours != UNKNOWN).numpy()
        edges = Lists.of_sizes(has_edge.sum(axis=1), targets.neighbours.numpy()[has_edge])
        offsets = edges.offsets.astype(np.int32)
        bonuses = np.empty(0, np.float32)
        if targets.weights is not None:
            bonuses = (DIRECT_GAIN * network.direct * targets.weights).numpy()[has_edge]
        columns = {
            "item": ids.take(codes),
            "bias": targets.bias.numpy(),
            "vector": _vector_column(targets.vectors),
            "history_vector": _vector_column(network.table[codes]),
            "neighbours": pa.ListArray.from_arrays(offsets, ids.take(edges.values)),
            "bonuses": pa.ListArray.from_arrays(offsets, bonuses),
        }
        yield pa.table(columns)


def _user_tables(catalogue: Catalogue, network: ItemNetwork) -> Iterator[pa.Table]:
    item_ids = catalogue.items.combine_chunks().cast(pa.string())
    for codes in _batches(len(catalogue.users)):
        histories = catalogue.histories(codes)
        starts = network.tensor(histories.offsets[:-1])
        sums = embedding_bag(network.tensor(histories.values), network.table, starts, mode="sum")
        scales = network.tensor(histories.sizes).clamp(min=1) ** -float(network.options.history_power)
        columns = {
            "user": catalogue.users.slice(int(codes[0]), len(codes)).cast(pa.string()),
            "vector": _vector_column(sums * scales[:, None]),
            "history": pa.ListArray.from_arrays(histories.offsets.astype(np.int32), item_ids.take(histories.values)),
        }
        yield pa.table(columns)


def _describe(network: ItemNetwork) -> dict[str, Any]:
    attention = None
    if network.attention is not None and network.attends:
        attention = {
            "weights": (GAIN * network.attention.weights[:, 0]).tolist(),
            "bias": network.attention.bias.flatten().tolist(),
            "head": network.attention.head.tolist(),
        }
    return {
        "format": "table2graph item vectors",
        "version": VERSION,
        "model": network.options.model,
        "history_power": network.options.history_power,
        "attention": attention,
    }


def _test_users(dataset: Dataset) -> Any:
    return UserLoader(dataset, "test", USERS_AT_ONCE)


class TrainedItemModel(TrainedModel):
    """The best weights of FISM or NAIS, with the run's users, items and histories.

    What needs Polars or Matplotlib is imported where it is used, since training needs neither.
    """

    def __init__(self, run: Path, device: torch.device) -> None:
        super().__init__(run)
        self.catalogue = Catalogue(run)
        self.network = ItemNetwork.load(run / MODEL_FILE, self.catalogue).to(device)

    def write_test_predictions(self, dataset: Dataset) -> dict[str, Any]:
        """Write each test item's rank among its negatives, and return the test scores."""
        totals = RankTotals(self.network)

        def tables() -> Iterator[pa.Table]:
            for users, ranks in totals.rank(_test_users(dataset), dataset.rows["test"]):
                items = pa.array(users.item, mask=users.item == UNKNOWN)
                columns = {
                    "user": self.catalogue.users.take(users.user),
                    "item": self.catalogue.items.take(items),
                    "rank": pa.array(ranks, mask=np.isinf(ranks)),
                }
                yield pa.table(columns)

        write_tables(self.run / TEST_PREDICTIONS_FILE, tables(), replace=True)
        return totals.scores()

    def evaluate(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> dict[str, Any]:
        batches, rows = self._cases(source, reading, options)
        totals = RankTotals(self.network)
        for _ in totals.rank(batches, rows):
            pass
        return totals.scores()

    def resample(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions, weighted: bool
    ) -> Resampled:
        """A user stays within one block. Codes differ between runs, so blocks and digest go by the ids themselves."""
        from data_pipeline.encoding.labels import text_keys

        def keys(ids: pa.ChunkedArray) -> np.ndarray:
            """The ids' keys, indexed by code, with a last one for UNKNOWN."""
            return text_keys([*ids.to_pylist(), ""])

        user_keys = keys(self.catalogue.users)
        item_keys = keys(self.catalogue.items)
        batches, rows = self._cases(source, reading, options)
        ranker = Ranker(self.network)
        blocks = RankBlocks()
        digest = 0
        for users in batches:
            assert users.item is not None and users.negatives is not None
            own_keys = user_keys[users.user]
            tested = own_keys * item_keys[users.item]
            digest += int(bits(tested, "tested").sum())
            digest += int(
                bits(own_keys.repeat(users.negatives.sizes) * item_keys[users.negatives.values], "other").sum()
            )
            blocks.update(ranker.ranks(users), own_keys)
        scores, *without_block = blocks.jackknife()
        return Resampled(scores, without_block, rows, f"{digest % 2**64:x}")

    def _cases(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> tuple[Iterable[Users], int]:
        """The batches to rank, and the number of their rows."""
        if options.group_by:
            raise InputError("--group-by is for a run on a table. An item model's scores are by user already.")
        if isinstance(source, Dataset) and not options.negatives:
            return _test_users(source), source.rows["test"]

        from cluster.families.items.prediction import Predictor

        predictor = Predictor(self.catalogue, self.network, reading)
        if isinstance(source, Dataset):
            return predictor.with_negatives(_test_users(source), options.negatives), source.rows["test"]
        return predictor.cases_in(source, options, USERS_AT_ONCE)

    def predict(self, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
        from cluster.families.items.prediction import Predictor

        return Predictor(self.catalogue, self.network, reading).write(sources, out, options)

    def explain(self, request: ExplainRequest) -> ModelExplanation:
        from cluster.families.items.explanation import explain

        request.warn_of_all_but("names", "neighbours")
        return explain(self.run, self.catalogue, self.network, request)

    def export(self, folder: Path) -> None:
        write_tables(folder / "items.parquet", _item_tables(self.catalogue, self.network))
        write_tables(folder / "users.parquet", _user_tables(self.catalogue, self.network))
        (folder / "model.json").write_text(json.dumps(_describe(self.network), indent=1))
        if self.network.attends:
            warn("NAIS weighs a history anew for each item, so the users' vectors only approximate its scores.")
