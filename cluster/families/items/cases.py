"""Test cases from files, for `t2g evaluate`. A case is a user, an item, and the negatives to rank the item among."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from cluster.options import EvaluateOptions
from data_pipeline.dataset.catalogue import Catalogue, Lists
from data_pipeline.dataset.loader import Users
from data_pipeline.options import ReadOptions
from data_pipeline.preparation.user_item.events import Ids, read_cases
from data_pipeline.preparation.user_item.holdout import coded, negatives_of, with_listed


class CaseReader:
    """Reads cases with a run's codes for users and items, and applies `--negatives`."""

    def __init__(self, catalogue: Catalogue, reading: ReadOptions, options: EvaluateOptions) -> None:
        self.catalogue = catalogue
        self.reading = reading
        self.seed = options.seed
        self.given_negatives = self._read_coded(options.negatives) if options.negatives else None

    def with_given_negatives(self, users: Users) -> Users:
        """A batch of the test split, with the negatives of `--negatives` in place of its own."""
        assert self.given_negatives is not None
        cases = pl.DataFrame({"user": users.user.astype(np.int64), "item": users.item})
        negatives = with_listed(cases, self.given_negatives, self.catalogue.users)["negatives"]
        return users._replace(negatives=Lists.of(negatives.to_arrow()))

    def read(self, sources: Sequence[str], batch_size: int) -> tuple[Iterable[Users], int]:
        """The cases in batches, and their number. A case that lists no negatives gets sampled ones."""
        catalogue = self.catalogue
        cases = self._read_coded(sources)
        if self.given_negatives is not None:
            cases = with_listed(cases, self.given_negatives, catalogue.users)
        cases = cases.sort("user", maintain_order=True)
        test_items = Lists.of_pairs(cases["user"].to_numpy(), cases["item"].to_numpy(), len(catalogue.users))

        def batch(rows: pl.DataFrame) -> Users:
            users = rows["user"].to_numpy()
            histories = catalogue.histories(users)
            chosen = histories.union(test_items.take(users))
            negatives = negatives_of(rows, chosen, len(catalogue.items), self.seed, "test")
            return Users(users, histories, rows["item"].to_numpy(), negatives)

        return map(batch, cases.iter_slices(batch_size)), cases.height

    def _read_coded(self, sources: Sequence[str]) -> pl.DataFrame:
        schema = self.catalogue.schema
        cases = read_cases(sources, self.reading, schema.columns, schema.positional, schema.missing)
        return coded(cases, Ids(self.catalogue.users), Ids(self.catalogue.items), sources)
