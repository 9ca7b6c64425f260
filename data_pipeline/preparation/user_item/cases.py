"""Held-out items from a user's own files, as codes, each with the negatives that it is ranked among."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.dataset.item_lists import UNKNOWN, Lists, draw_negatives
from data_pipeline.preparation.user_item.ids import Ids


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


def with_listed(held: pl.DataFrame, listed: pl.DataFrame, users: pa.ChunkedArray) -> pl.DataFrame:
    """held: `user` and `item`. listed: cases with `negatives`, or rows of a user and one negative."""
    if "negatives" in listed:
        joined = held.select("user", "item").join(listed, ["user", "item"], "left", maintain_order="left")
    else:
        lists = listed.group_by("user").agg(negatives=pl.col("item").cast(pl.Int32))
        joined = held.select("user", "item").join(lists, "user", "left", maintain_order="left")
    lacking = joined.filter(pl.col("negatives").is_null())
    if lacking.height:
        raise InputError(
            f"--negatives lists none for the test item of user {users[lacking['user'][0]].as_py()!r}. "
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
