"""Split each user's events: the last item tests, the one before it validates, and the rest are the history.

Held-out items may also come from the user's own files, each with the negatives that it is ranked among.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.catalogue import UNKNOWN, Lists, draw_negatives
from data_pipeline.errors import InputError
from data_pipeline.preparation.user_item.events import Ids, LogSurvey
from data_pipeline.progress import log

PURPOSES = {"test": "testing", "valid": "validation"}
"""The held-out splits, in the order in which they take their items."""


def coded(cases: pl.DataFrame, users: Ids, items: Ids, sources: Sequence[str]) -> pl.DataFrame:
    """The rows of `read_cases` with codes for their ids, less repeats and the rows of unknown users."""
    shown = " ".join(sources)
    cases = cases.unique(["user", "item"], keep="first", maintain_order=True)
    frame = pl.DataFrame({"user": users.codes(cases["user"]), "item": items.codes(cases["item"])})
    if "negatives" in cases:
        flat = items.codes(pl.Series(cases["negatives"].to_arrow().flatten()))
        lists = Lists.of_sizes(cases["negatives"].list.len().to_numpy(), flat)
        frame = frame.with_columns(negatives=pl.Series(lists.arrow()))
    known = frame.filter(pl.col("user") != UNKNOWN)
    if not known.height:
        raise InputError(f"no user of {shown} is in the log. Its first is {cases['user'][0]!r}.")
    if known.height < frame.height:
        log.warning(f"{shown}: left out {frame.height - known.height:,} row(s) of users who are not in the log.")
    unknown = (known["item"] == UNKNOWN).sum()
    if unknown:
        log.warning(f"{shown}: {unknown:,} item(s) are not in the log, so they rank last.")
    two_spellings = (pl.col("item") != UNKNOWN) & ~pl.struct("user", "item").is_first_distinct()
    return known.filter(~two_spellings)


def with_listed(held: pl.DataFrame, listed: pl.DataFrame, users: Ids) -> pl.DataFrame:
    """Give each held-out `user` and `item` its negatives, from cases that have them or rows of a user and one each."""
    if "negatives" in listed:
        joined = held.select("user", "item").join(listed, ["user", "item"], "left", maintain_order="left")
    else:
        lists = listed.group_by("user").agg(negatives=pl.col("item").cast(pl.Int32))
        joined = held.select("user", "item").join(lists, "user", "left", maintain_order="left")
    lacking = joined.filter(pl.col("negatives").is_null())
    if lacking.height:
        raise InputError(
            f"--negatives lists none for the test item of user {users.known[lacking['user'][0]]!r}. "
            "If that file names the test items too, give it as the test file."
        )
    return joined


def negatives_of(held: pl.DataFrame, known: Lists, items: int, seed: int, split: str) -> Lists:
    """The listed ones, or a draw. known: for each row, the items that cannot be negatives."""
    if "negatives" in held:
        return Lists.of(held["negatives"].to_arrow())
    user = held["user"].to_numpy().astype(np.int64)
    item = held["item"].to_numpy()
    seen = known.union(Lists.of_sizes(np.ones(len(item), int), item))
    return draw_negatives(seen, items, (user << 32) + item, seed, "negatives", split)


class HoldOut:
    """Splits one shard's users at a time, and counts the training events as it goes."""

    def __init__(self, survey: LogSurvey, separate: dict[str, pl.DataFrame], seed: int) -> None:
        """`separate` has the rows of the files that are given to --valid, --test and --negatives."""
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
