"""An item model's run for use in Python: scores and recommendations for ids in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from cluster.core.options import PredictOptions
from cluster.families.items.prediction import Predictor
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions
from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.encoding.frames import as_column, named_columns
from data_pipeline.readers.formats.columnar import batches_in_memory
from data_pipeline.storage.archives import MODEL_FILE
from t2g.items.network import ItemNetwork
from t2g.items.ranking import Ranker


class Recommender:
    """A run of FISM or NAIS, on the CPU. Ids are matched as text, and come back as text."""

    def __init__(self, run: Path) -> None:
        catalogue = Catalogue(run)
        self.network_ = ItemNetwork.load(run / MODEL_FILE, catalogue)
        self._predictor = Predictor(catalogue, Ranker(self.network_), ReadOptions())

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
