"""Split each user's events: the last item tests, the one before it validates, and the rest are the history."""

from collections import Counter

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.progress import log
from data_pipeline.dataset.item_lists import Lists
from data_pipeline.preparation.user_item.cases import negatives_of, with_listed
from data_pipeline.preparation.user_item.survey import LogSurvey

PURPOSES = {"test": "testing", "valid": "validation"}
"""The held-out splits, in the order in which they take their items."""


class HoldOut:
    """Splits one shard's users at a time, and counts the training events as it goes."""

    def __init__(self, survey: LogSurvey, separate: dict[str, pl.DataFrame], seed: int) -> None:
        """separate: the rows of the files that are given to --valid, --test and --negatives."""
        self.survey = survey
        self.separate = separate
        self.seed = seed
        self.user_counts: list[np.ndarray] = []
        self.item_counts = np.zeros(len(survey.items), np.int64)
        self.notes = Counter[str]()

    def split(self, events: pl.DataFrame, users: range) -> dict[str, pa.Table]:
        """The rows of each split for these users. Of events at one time, the later line is the later event."""
        in_order = events.sort("user", "time", maintain_order=True)
        distinct = in_order.unique(["user", "item"], keep="first", maintain_order=True)
        self.notes["repeated event(s) count once, at their first time"] += events.height - distinct.height
        training, held_out = self._hold_out(distinct, users)

        history = _items_by_user(training, users)
        valid_items = _items_by_user(held_out["valid"], users)
        before_test = history.union(valid_items)
        known = _items_by_user(distinct, users).union(valid_items)
        everything = known.union(_items_by_user(held_out["test"], users))
        self.user_counts.append(history.sizes)
        self.item_counts += np.bincount(history.values, minlength=len(self.item_counts))

        codes = np.arange(users.start, users.stop, dtype=np.int32)
        return {
            "train": pa.table({"user": codes, "history": history.arrow(), "later": known.without(history).arrow()}),
            "valid": self._cases("valid", held_out["valid"], users, history=history, not_negative=before_test),
            "test": self._cases("test", held_out["test"], users, history=before_test, not_negative=everything),
        }

    def report(self) -> None:
        for what, count in self.notes.items():
            if count:
                log.warning(f"{count:,} {what}.")

    def _hold_out(self, events: pl.DataFrame, users: range) -> tuple[pl.DataFrame, dict[str, pl.DataFrame]]:
        """The training events, and the held-out ones of each split. Those of the user's own files go first."""
        held_out = {}
        for split in PURPOSES:
            if split in self.separate:
                own = self.separate[split].filter(pl.col("user").is_between(users.start, users.stop, "left"))
                held_out[split] = own.sort("user", maintain_order=True)
                rest = events.join(held_out[split], ["user", "item"], "anti", maintain_order="left")
                removed = events.height - rest.height
                self.notes["held-out event(s) are in the log too, and are kept out of training"] += removed
                events = rest
        is_last_of_several = pl.col("user").is_last_distinct() & pl.col("user").is_duplicated()
        for split, purpose in PURPOSES.items():
            if split not in self.separate:
                held_out[split] = events.filter(is_last_of_several)
                events = events.filter(~is_last_of_several)
                lacking = len(users) - held_out[split].height
                self.notes[f"user(s) have too few items to hold one out for {purpose}"] += lacking
        if "negatives" in self.separate:
            held_out["test"] = with_listed(held_out["test"], self.separate["negatives"], self.survey.users)
        return events, held_out

    def _cases(self, split: str, held_out: pl.DataFrame, users: range, history: Lists, not_negative: Lists) -> pa.Table:
        """A row for each held-out item. The two lists have an entry for each of the `users`."""
        user = held_out["user"].to_numpy().astype(np.int32)
        item = held_out["item"].to_numpy().astype(np.int32)
        owners = user - users.start
        negatives = negatives_of(held_out, not_negative.take(owners), len(self.item_counts), self.seed, split)
        return pa.table(
            {"user": user, "history": history.take(owners).arrow(), "item": item, "negatives": negatives.arrow()}
        )


def _items_by_user(events: pl.DataFrame, users: range) -> Lists:
    return Lists.of_pairs(events["user"].to_numpy() - users.start, events["item"].to_numpy(), len(users))
