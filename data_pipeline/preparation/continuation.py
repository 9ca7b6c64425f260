"""`--init`: prepare new rows with a trained run's encoder, which keeps its features and scales and gains values."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError, listing
from data_pipeline.core.options import PrepareOptions, flag
from data_pipeline.core.progress import log
from data_pipeline.core.warning import warn
from data_pipeline.dataset.lineage import FORMER_CODE
from data_pipeline.dataset.schema import SCHEMA_FILE, Feature, Schema, Target
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.interface import Coder
from data_pipeline.encoding.labels import class_indices
from data_pipeline.preparation.counting import ValueCounter
from data_pipeline.preparation.roles import Roles, assign_roles
from data_pipeline.readers.table import Table, match_name
from data_pipeline.storage.locations import location
from data_pipeline.storage.spills import ByteRange

HEAD_START = 1 << 48
"""Known values are counted from this, so that they pass every least count and come first under the cap."""
ABSENCES = "absences"
"""A column of the vocabulary: how many of the latest datasets in a row have lacked the value in their training rows."""
FAR_DEVIATIONS = 3.0
CALENDAR_FORMS = ("month", "day", "weekday", "hour")
"""Their values return, however long they have been away."""


def former_schema(options: PrepareOptions) -> Schema | None:
    """That of the run that the preparation continues, if any."""
    if options.init is None:
        return None
    run = location(options.init)
    if not (run / SCHEMA_FILE).exists():
        raise InputError(f"--init takes the folder of a trained run, and {run} is none.")
    schema = Schema.load(run)
    if schema.is_log:
        raise InputError(f"--init takes a run on a table, and {run} is on a log of users and items.")
    return schema


@lru_cache(maxsize=1)
def former_encoder(run: str, identity: str) -> Encoder:
    """Once for each process. identity: that of the preparation, which covers the run's schema."""
    return Encoder.load(location(run))


def continued_roles(table: Table, options: PrepareOptions, former: Schema) -> Roles:
    """The former columns, under their former names. Options may repeat what made those, but not contradict it."""
    target = former.target.name
    still_there = tuple(pattern for pattern in options.ignore if _matches_a_column(pattern, table))
    roles = assign_roles(table, replace(options, target=options.target or target, ignore=still_there))
    if roles.target != match_name(target, table.names):
        raise InputError(f"{options.init} predicts {target!r}, so a run that starts from it cannot predict another.")
    _refuse_other_target(options, former.target)

    features = {table.find(feature.column): feature for feature in reversed(former.features)}
    for name, feature in features.items():
        if name not in roles.features and name not in table.incidental:
            raise InputError(f"{options.init} predicts from column {name!r}, so --init cannot leave it out.")
        forced = roles.forced.get(name)
        if forced and (forced == "categorical") != (feature.form == "text"):
            raise InputError(f"column {name!r} is {feature.kind} in {options.init}, so it cannot be {flag(forced)}.")
    new = [name for name in roles.features if name not in features]
    if new:
        warn(f"left out {listing(new)}, which {options.init} does not predict from. To add a column, leave out --init.")
    # A category needs no survey, and no kind is left to infer.
    return replace(roles, target=target, features=former.columns, forced=dict.fromkeys(former.columns, "categorical"))


def _matches_a_column(pattern: str, table: Table) -> bool:
    globs = (pattern, f"{pattern}.*")
    by_pattern = any(fnmatchcase(name.casefold(), glob.casefold()) for name in table.names for glob in globs)
    return by_pattern or match_name(pattern, table.names) is not None


def _refuse_other_target(options: PrepareOptions, target: Target) -> None:
    if options.task not in ("auto", target.task):
        raise InputError(f"{options.init} has a {target.task} target, so --init cannot take --task {options.task}.")
    if options.positive is not None and class_indices([options.positive], target) != [1]:
        raise InputError(f"the positive class of {options.init} is not {options.positive!r}, and --init keeps it.")


def continued_draft(former: Schema, roles: Roles, positional: tuple[str, ...], missing: Sequence[str]) -> Schema:
    """In place of the features and the target that a survey would decide."""
    target = replace(former.target, weight=roles.weight, group=roles.group)
    all_missing = tuple(dict.fromkeys([*former.missing, *missing]))
    return Schema(former.features, target, positional or former.positional, all_missing)


def spill_known_values(former: Encoder, scratch: Path) -> list[tuple[int, ByteRange]]:
    """As counts of HEAD_START each, to be totalled with those of the new rows."""
    counter = ValueCounter(scratch, "counts-former")
    for feature, known in enumerate(former.vocabularies()):
        counter.add(feature, known["value"], np.full(known.height, HEAD_START))
    return counter.finish()


def continued_encoder(former: Encoder, fitted: Encoder, forget_after: int | None) -> Encoder:
    """fitted: from the new training rows, with HEAD_START added to the count of each known value."""
    former_rows = former.profiles[0].rows
    new_rows = fitted.schema.rows or 0
    new_share = new_rows / (former_rows + new_rows)
    features = []
    vocabularies = []
    forgotten = 0
    pairs = zip(former.coders, former.vocabularies(), fitted.schema.features, fitted.vocabularies(), strict=True)
    for coder, known, feature, counted in pairs:
        vocabulary = _continued_vocabulary(coder, known, counted)
        if forget_after and feature.form not in CALENDAR_FORMS:
            forgotten += int((vocabulary[ABSENCES] >= forget_after).sum())
            vocabulary = vocabulary.filter(pl.col(ABSENCES) < forget_after)
        features.append(replace(_continued_feature(coder, feature, new_share), values=vocabulary.height))
        vocabularies.append(vocabulary)

    vocabulary = pl.concat(vocabularies)
    new_values = int((fitted.vocabulary["count"] < HEAD_START).sum())
    log.info(
        f"{vocabulary.height - new_values:,} values are kept, {new_values:,} are new, {forgotten:,} are forgotten."
    )
    target = _continued_target(former.schema.target, fitted.schema.target)
    rows = former_rows + new_rows
    schema = replace(fitted.schema, features=tuple(features), target=target, rows=rows, former=former.schema.digest)
    return Encoder(schema, vocabulary)


def _continued_vocabulary(coder: Coder, known: pl.DataFrame, counted: pl.DataFrame) -> pl.DataFrame:
    """Commonest first, by the rows of all the datasets so far."""
    absences = pl.col(ABSENCES) if ABSENCES in known.columns else pl.lit(0, pl.Int32)
    before = known.select("value", former_count="count", former_absences=absences).with_row_index("position")
    joined = counted.join(before, on="value", how="left", maintain_order="left")
    positions = joined["position"].cast(pl.Int64).fill_null(-1).to_numpy()
    former_codes = coder.codes_at(joined["value"].cast(coder.known.dtype), positions)

    new_count = pl.col("count") % HEAD_START
    vocabulary = joined.select(
        "value",
        (new_count + pl.col("former_count").fill_null(0)).alias("count"),
        pl.when(new_count > 0).then(0).otherwise(pl.col("former_absences") + 1).cast(pl.Int32).alias(ABSENCES),
        pl.Series(FORMER_CODE, former_codes.astype(np.int32)),
    )
    return vocabulary.sort("count", "value", descending=[True, False])


def _continued_feature(coder: Coder, fitted: Feature, new_share: float) -> Feature:
    """All that decides a value's code or number stays. What describes the training rows covers the new ones too."""
    former = coder.feature

    def blended(name: str) -> float:
        return getattr(former, name) + new_share * (getattr(fitted, name) - getattr(former, name))

    feature = replace(former, missing_share=blended("missing_share"))
    if former.is_list:
        feature = replace(feature, mean_length=blended("mean_length"))
    if former.is_text:
        return replace(feature, buckets=former.buckets or fitted.buckets)
    if former.missing_share == 1:  # it had no value to learn a scale from
        return replace(feature, scale=fitted.scale, low=fitted.low, high=fitted.high)
    if former.low is None or former.high is None or fitted.low is None or fitted.high is None:
        return feature
    feature = replace(feature, low=min(former.low, fitted.low), high=max(former.high, fitted.high))
    if former.low == former.high:
        return replace(feature, scale=fitted.scale)
    _warn_of_shift(former, fitted)
    return feature


def _warn_of_shift(former: Feature, fitted: Feature) -> None:
    """A time always moves on, so it gets no warning."""
    if former.form == "time" or former.scale is None or fitted.scale is None:
        return
    (typical,) = former.scale.apply(np.array([fitted.scale.centre]))
    if abs(typical) >= FAR_DEVIATIONS:
        warn(
            f"column {former.name!r} now lies around {fitted.scale.centre:g}, far from the {former.scale.centre:g} "
            "that its scale was learned on. If its unit has changed, convert it, or train without --init.",
            former.column,
        )


def _continued_target(former: Target, fitted: Target) -> Target:
    """The outputs keep their meaning, so all that decides it stays: the scale, and what the loss was chosen by."""
    if former.low is not None and fitted.low is not None and fitted.low < 0 <= former.low:
        warn(
            f"the target {former.name!r} holds {fitted.low:g}, and was never negative before. "
            "A poisson, tweedie or gamma loss takes such a value as 0.",
            former.name,
        )
    return replace(fitted, mean=former.mean, deviation=former.deviation, low=former.low, is_whole=former.is_whole)
