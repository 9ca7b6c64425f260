"""A trained item model: its HR@10 and NDCG@10, among negatives and among all items, and its export as vectors."""

import json
from collections.abc import Iterator, Sequence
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
from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import UserLoader, Users
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import progress_bar, warn
from data_pipeline.randomness import bits
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE
from t2g.items.item_layers import GAIN
from t2g.items.item_network import ItemNetwork
from t2g.items.ranking import Ranker, RankScores
from t2g.metrics.group_auc import block_of
from t2g.metrics.intervals import score_intervals
from t2g.metrics.scores import plain_scores

VERSION = 1
USERS_AT_ONCE = 4096
ROWS_AT_ONCE = 1 << 14
MAX_ITEM_SCORES = 2e9
"""Ranking among all items stops after about this many scores. A pair of items under NAIS's attention counts as two."""


class Tester:
    """Ranks the test items of batches of users, and adds up the scores."""

    def __init__(self, network: ItemNetwork) -> None:
        self.ranker = Ranker(network)
        self.among_negatives = RankScores(sync_on_compute=False)
        self.among_all = RankScores(sync_on_compute=False)
        self.item_scores = 0

    def rank(self, users: Users) -> np.ndarray:
        """The ranks among the negatives. Users come in random order, so the first are a fair sample for `all_items`."""
        assert users.item is not None
        items = self.ranker.network.items
        for members, histories in self.ranker.groups(users.history):
            if self.item_scores >= MAX_ITEM_SCORES:
                break
            self.among_all.update(self.ranker.ranks_among_all(histories, users.item[members]))
            self.item_scores += items * (2 * min(items, len(histories.values)) if self.ranker.attends else len(members))
        ranks = self.ranker.ranks(users)
        self.among_negatives.update(ranks, block_of(bits(users.user, "block")))
        return ranks

    def scores(self) -> dict[str, Any]:
        among_all = plain_scores(self.among_all.compute())
        del among_all["loss"]
        scores = plain_scores(self.among_negatives.compute())
        intervals = score_intervals(scores, self.among_negatives.jackknife()[1:])
        return scores | {"all_items": among_all, "intervals": intervals}


def _vector_column(vectors: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.float().numpy().ravel(), vectors.shape[1])


def _item_table(network: ItemNetwork, ids: pa.Array, codes: Tensor) -> pa.Table:
    targets = network.final_targets(codes)
    has_edge = (targets.neighbours != UNKNOWN).numpy()
    offsets = np.r_[0, has_edge.sum(axis=1).cumsum()].astype(np.int32)
    bonuses = np.empty(0, np.float32) if targets.bonuses is None else targets.bonuses.numpy()[has_edge]
    columns = {
        "item": ids.take(codes.numpy()),
        "bias": targets.bias.numpy(),
        "vector": _vector_column(targets.vectors),
        "history_vector": _vector_column(network.table[codes]),
        "neighbours": pa.ListArray.from_arrays(offsets, ids.take(targets.neighbours.numpy()[has_edge])),
        "bonuses": pa.ListArray.from_arrays(offsets, bonuses),
    }
    return pa.table(columns)


def _user_table(network: ItemNetwork, catalogue: Catalogue, item_ids: pa.Array, codes: Tensor) -> pa.Table:
    histories = catalogue.histories(codes.numpy())
    starts = network.tensor(histories.offsets[:-1])
    sums = embedding_bag(network.tensor(histories.values), network.table, starts, mode="sum")
    scales = network.tensor(histories.sizes).clamp(min=1) ** -float(network.options.history_power)
    columns = {
        "user": catalogue.users.slice(int(codes[0]), len(codes)).cast(pa.string()),
        "vector": _vector_column(sums * scales[:, None]),
        "history": pa.ListArray.from_arrays(histories.offsets.astype(np.int32), item_ids.take(histories.values)),
    }
    return pa.table(columns)


class TrainedItemModel(TrainedModel):
    """The best weights of FISM or NAIS, with the run's users, items and histories.

    What needs Polars or Matplotlib is imported where it is used, since training needs neither.
    """

    def __init__(self, run: Path, device: torch.device | str) -> None:
        super().__init__(run)
        self.catalogue = Catalogue(run)
        self.network = ItemNetwork.load(run / MODEL_FILE, self.catalogue).to(device)

    def write_test_predictions(self, dataset: Dataset) -> dict[str, Any]:
        """Write each test item's rank among its negatives, and return the test scores."""
        tester = Tester(self.network)

        def ranked(users: Users) -> pa.Table:
            ranks = tester.rank(users)
            columns = {
                "user": self.catalogue.users.take(users.user),
                "item": self.catalogue.items.take(pa.array(users.item, mask=users.item == UNKNOWN)),
                "rank": pa.array(ranks, mask=np.isinf(ranks)),
            }
            return pa.table(columns)

        cases = self._cases(dataset, ReadOptions(), EvaluateOptions())
        write_tables(self.run / TEST_PREDICTIONS_FILE, map(ranked, cases), replace=True)
        return tester.scores()

    def evaluate(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> dict[str, Any]:
        tester = Tester(self.network)
        for users in self._cases(source, reading, options):
            tester.rank(users)
        return tester.scores()

    def resample(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions, weighted: bool
    ) -> Resampled:
        """A user stays within one block. Codes differ between runs, so blocks and digest go by the ids themselves."""
        from data_pipeline.encoding.labels import text_keys

        user_keys = text_keys(self.catalogue.users.to_pylist())
        item_keys = text_keys([*self.catalogue.items.to_pylist(), ""])  # the last is that of UNKNOWN
        ranker = Ranker(self.network)
        totals = RankScores(sync_on_compute=False)
        digest = 0
        for users in self._cases(source, reading, options):
            assert users.item is not None and users.negatives is not None
            own_keys = user_keys[users.user]
            tested = own_keys * item_keys[users.item]
            others = own_keys[users.negatives.owners] * item_keys[users.negatives.values]
            digest += int(bits(tested, "tested").sum()) + int(bits(others, "other").sum())
            totals.update(ranker.ranks(users), block_of(own_keys))
        scores, *without_block = totals.jackknife()
        return Resampled(scores, without_block, int(totals.compute()["rows"]), f"{digest % 2**64:x}")

    def _cases(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> Iterator[Users]:
        """The batches to rank, while a bar shows the progress."""
        if options.group_by:
            raise InputError("--group-by is for a run on a table. An item model's scores are by user already.")
        batches: Any
        if isinstance(source, Dataset):
            batches, rows = UserLoader(source, "test", USERS_AT_ONCE), source.rows["test"]
            if options.negatives:
                batches = self.recommender(reading).with_negatives(batches, options.negatives)
        else:
            batches, rows = self.recommender(reading).cases_in(source, options, USERS_AT_ONCE)
        with progress_bar("test", rows, unit=" rows", unit_scale=True) as bar:
            for users in batches:
                yield users
                bar.update(len(users.user))

    def recommender(self, reading: ReadOptions) -> Any:
        from cluster.families.items.prediction import Recommender

        return Recommender(self.catalogue, self.network, reading)

    def predict(self, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
        return self.recommender(reading).write(sources, out, options)

    def explain(self, request: ExplainRequest) -> ModelExplanation:
        from cluster.families.items.explanation import explain

        request.warn_of_all_but("names", "neighbours")
        return explain(self.run, self.catalogue, self.network, request)

    def export(self, folder: Path) -> None:
        network = self.network
        ids = self.catalogue.items.combine_chunks().cast(pa.string())
        item_codes, user_codes = (torch.arange(len(each)).split(ROWS_AT_ONCE) for each in (ids, self.catalogue.users))
        write_tables(folder / "items.parquet", (_item_table(network, ids, some) for some in item_codes))
        write_tables(folder / "users.parquet", (_user_table(network, self.catalogue, ids, some) for some in user_codes))
        description = {
            "format": "table2graph item vectors",
            "version": VERSION,
            "model": network.options.model,
            "history_power": network.options.history_power,
            "attention": None,
        }
        if network.attention is not None and network.attends:
            warn("NAIS weighs a history anew for each item, so the users' vectors only approximate its scores.")
            description["attention"] = {
                "weights": (GAIN * network.attention.weights[:, 0]).tolist(),
                "bias": network.attention.bias.flatten().tolist(),
                "head": network.attention.head.tolist(),
            }
        (folder / "model.json").write_text(json.dumps(description, indent=1))
