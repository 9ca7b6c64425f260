"""An encoder that grows with new rows: it keeps all that decides a known value's code and number, and adds to it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from data_pipeline.core.progress import log
from data_pipeline.core.warning import warn
from data_pipeline.dataset.lineage import FORMER_CODE
from data_pipeline.dataset.schema import CALENDAR_FORMS, MISSING, RARE, Feature, Target
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.interface import Coder
from data_pipeline.encoding.values.quantities import fit_scale
from data_pipeline.encoding.values.times import CLOCK
from data_pipeline.preparation.counting import ValueCounter
from data_pipeline.storage.spills import ByteRange

HEAD_START = 1 << 48
"""Known values are counted from this, so that they pass every least count and come first under the cap."""
ABSENCES = "absences"
"""A column of the vocabulary: how many of the latest datasets in a row have lacked the value in their training rows."""
FAR_DEVIATIONS = 3.0
PAST_BINS = 32
"""When a trend is fitted anew, what the model has learned of the former period moves into so many bins."""


def spill_known_values(former: Encoder, scratch: Path) -> list[tuple[int, ByteRange]]:
    """As counts of HEAD_START each, to be totalled with those of the new rows."""
    counter = ValueCounter(scratch, "counts-former")
    for feature, known in enumerate(former.vocabularies()):
        counter.add(feature, known["value"], np.full(known.height, HEAD_START))
    return counter.finish()


def continued_encoder(former: Encoder, fitted: Encoder, forget_after: int | None, is_refit: bool) -> Encoder:
    """fitted: from the new training rows, with HEAD_START added to the count of each known value.

    is_refit: the rows are the former's own held-out ones, which are too few to learn a number's effect anew.
    """
    former_rows = former.profiles[0].rows
    new_rows = fitted.schema.rows or 0
    new_share = new_rows / (former_rows + new_rows)
    features = list(fitted.schema.features)
    vocabularies = fitted.vocabularies()
    forgotten = 0
    for i, (coder, known) in enumerate(zip(former.coders, former.vocabularies(), strict=True)):
        feature = _continued_feature(coder, features[i], new_share, is_refit)
        counted = vocabularies[i].clear() if feature.is_trend else vocabularies[i]
        vocabulary = _continued_vocabulary(coder, known, counted)
        if forget_after and feature.form not in CALENDAR_FORMS:  # whose values return, however long they are away
            forgotten += int((vocabulary[ABSENCES] >= forget_after).sum())
            vocabulary = vocabulary.filter(pl.col(ABSENCES) < forget_after)
        features[i] = replace(feature, values=vocabulary.height)
        vocabularies[i] = vocabulary
    vocabulary = pl.concat(vocabularies, how="diagonal")
    vocabulary = vocabulary.with_columns(pl.col(ABSENCES).fill_null(0), pl.col(FORMER_CODE).fill_null(RARE))
    if not is_refit:
        new_values = int((fitted.vocabulary["count"] < HEAD_START).sum())
        kept = vocabulary.height - new_values
        log.info(f"{kept:,} values are kept, {new_values:,} are new, {forgotten:,} are forgotten.")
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


def _continued_feature(coder: Coder, fitted: Feature, new_share: float, is_refit: bool) -> Feature:
    """What describes the training rows covers the new ones too. The coding stays, unless it cannot hold those."""
    former = coder.feature

    def blended(name: str) -> float:
        return getattr(former, name) + new_share * (getattr(fitted, name) - getattr(former, name))

    ends = [end for each in (former, fitted) for end in (each.low, each.high) if end is not None]
    has_range = bool(ends) and (former.low is not None or former.missing_share == 1)  # schema version 1 stores none
    described = {} if former.missing_share == 1 else {name: blended(name) for name in ("missing_share", "mean_length")}
    described |= {"low": min(ends), "high": max(ends)} if has_range else {}
    pinned_code = _pinned_code(coder)
    has_moved = not is_refit and _has_moved(former, fitted)
    if pinned_code is None and not has_moved:
        kept = replace(former, **described, is_restarted=False, pinned_code=None)  # type: ignore[arg-type]
        if former.is_trend:
            return replace(kept, low=former.low, high=former.high)
        shared = former if former.buckets else fitted
        length = max(former.length, fitted.length)
        return replace(kept, buckets=shared.buckets, edges=shared.edges, length=length, recurrence=fitted.recurrence)

    restarted = replace(fitted, **described, is_restarted=True, pinned_code=pinned_code)  # type: ignore[arg-type]
    if has_moved and (fitted.is_trend or (fitted.form == "time" and fitted.notation != CLOCK)):
        return _longer_trend(former, restarted)
    if has_moved and pinned_code is None:
        _warn_of_shift(former, fitted)
    return restarted


def _pinned_code(coder: Coder) -> int | None:
    """The code of every value, if the feature has never varied."""
    if coder.feature.missing_share == 1:
        return MISSING
    if coder.profile.constant is None:
        return None
    constant = pl.Series([coder.profile.constant], dtype=coder.known.dtype)
    return int(coder.codes_at(constant, np.array([0 if len(coder.known) else -1]))[0])


def _has_moved(former: Feature, fitted: Feature) -> bool:
    """Whether most new values lie outside the former range, or any beyond the end of a trend."""
    if former.low is None or former.high is None or fitted.scale is None or fitted.missing_share == 1:
        return False
    if former.is_trend:
        return fitted.high is not None and fitted.high > former.high
    return not former.low <= fitted.scale.centre <= former.high


def _longer_trend(former: Feature, feature: Feature) -> Feature:
    """Its number spans both periods. All new values share its last bin."""
    assert former.low is not None and former.high is not None and feature.low is not None and feature.high is not None
    scale = fit_scale(np.linspace(feature.low, feature.high, 101))
    edges = np.unique(np.linspace(former.low, np.nextafter(former.high, np.inf), PAST_BINS + 1)[1:]).tolist()
    return replace(feature, is_trend=True, recurrence=0.0, scale=scale, edges=tuple(edges), buckets=len(edges) + 1)


def _warn_of_shift(former: Feature, fitted: Feature) -> None:
    assert former.scale is not None and fitted.scale is not None
    (typical,) = former.scale.apply(np.array([fitted.scale.centre]))
    if abs(typical) >= FAR_DEVIATIONS:
        warn(
            f"column {former.name!r} now lies around {fitted.scale.centre:g}, far from its former "
            f"{former.scale.centre:g}, so its effect is learned anew. If its unit has changed, convert it.",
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
    if fitted.task == "multiclass":
        return replace(fitted, absent=tuple(i for i, rows in enumerate(fitted.counts) if not rows))
    return replace(fitted, mean=former.mean, deviation=former.deviation, low=former.low, is_whole=former.is_whole)
