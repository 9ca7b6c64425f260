"""`--init`: prepare new rows with a trained run's columns, features and classes.

The encoder grows with them: it keeps all that decides a known value's code and number, and adds to it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from data_pipeline.dataset.folder import shipped
from data_pipeline.dataset.lineage import FORMER_CODE
from data_pipeline.dataset.schema import CALENDAR_FORMS, MISSING, RARE, SCHEMA_FILE, Feature, Schema, Target, fit_scale
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.feature_kind import Coder
from data_pipeline.encoding.kinds.kind_registry import kind_of
from data_pipeline.encoding.labels import MAX_CLASSES, class_indices, label_key
from data_pipeline.encoding.values.times import CLOCK
from data_pipeline.errors import InputError, listing
from data_pipeline.options import PrepareOptions, flag
from data_pipeline.preparation.roles import Roles, assign_roles, matching_columns
from data_pipeline.progress import warn
from data_pipeline.readers.table import Table, match_name
from data_pipeline.storage.locations import location

HEAD_START = 1 << 48
"""Known values are counted from this, so that they pass every least count and come first under the cap."""
ABSENCES = "absences"
"""A column of the vocabulary: how many of the latest datasets in a row have lacked the value in their training rows."""
FAR_DEVIATIONS = 3.0
PAST_BINS = 32
"""When a trend is fitted anew, what the model has learned of the former period moves into so many bins."""


def former_schema(options: PrepareOptions) -> Schema | None:
    """The schema of the run that `--init` names, if any."""
    if options.init is None:
        return None
    run = location(options.init)
    if not (run / SCHEMA_FILE).exists():
        raise InputError(f"--init takes the folder of a trained run, and {run} is none.")
    schema = Schema.load(shipped(run))
    if schema.is_log:
        raise InputError(f"--init takes a run on a table, and {run} is on a log of users and items.")
    return schema


def continued_roles(table: Table, options: PrepareOptions, former: Schema) -> Roles:
    """The former columns under their former names, and then the new ones. No option may contradict the former run."""
    targets = tuple(target.name for target in former.targets)
    still_there = tuple(pattern for pattern in options.ignore if matching_columns(pattern, table.names))
    roles = assign_roles(table, replace(options, target=options.target or targets, ignore=still_there))
    if set(roles.targets) != {match_name(target, table.names) for target in targets}:
        predicted = listing(targets)
        raise InputError(f"{options.init} predicts {predicted}, so a run that starts from it cannot predict another.")
    target = former.target
    if options.task not in ("auto", target.task):
        raise InputError(f"{options.init} has a {target.task} target, so --init cannot take --task {options.task}.")
    if options.positive is not None and class_indices([options.positive], target) != [1]:
        raise InputError(f"the positive class of {options.init} is not {options.positive!r}, and --init keeps it.")

    features = {table.find(feature.column): feature for feature in reversed(former.features)}
    kinds = {name: kind for name, kind in roles.forced.items() if name not in features}
    for name, feature in features.items():
        if name not in roles.features and name not in table.incidental:
            raise InputError(f"{options.init} predicts from column {name!r}, so --init cannot leave it out.")
        forced = roles.forced.get(name)
        if forced and (forced == "categorical") != (feature.form == "text") and not _was_empty(feature):
            raise InputError(f"column {name!r} is {feature.kind} in {options.init}, so it cannot be {flag(forced)}.")
        if feature.form != "time" and not _was_empty(feature):
            forced = "categorical"  # which needs no survey
        if forced:
            kinds[feature.column] = forced
    new = [name for name in roles.features if name not in features]
    return replace(roles, targets=targets, features=[*former.columns, *new], forced=kinds)


def _was_empty(feature: Feature) -> bool:
    """Whether its column has never held a value that could show its kind."""
    return feature.form == "text" and feature.missing_share == 1


def continued_features(former: Schema, roles: Roles, inferred: Callable[[str], list[Feature]]) -> list[Feature]:
    """The former features in their places, and then all that the new rows may add. inferred: a column's features."""
    features = []
    added = []
    for feature in former.features:
        if _was_empty(feature):
            feature, *others = inferred(feature.column)
        else:
            others = kind_of(feature).companions(feature, roles.forced.get(feature.column))
        features.append(feature)
        added += others
    for name in roles.features[len(former.columns) :]:
        added += inferred(name)
    known = {feature.name for feature in features}
    return features + [feature for feature in added if feature.name not in known]


def continued_target(former: Target, spellings: Counter[str]) -> Target:
    """The former target with any new classes after its own. `spellings` counts the rows of each spelling of a label."""
    if former.task != "multiclass":
        return former
    labels = [label for label, _ in spellings.most_common()]
    unknown = [label for label, index in zip(labels, class_indices(labels, former), strict=True) if index is None]
    new = sorted({label_key(label): label for label in reversed(unknown)}.values())
    if len(former.classes) + len(new) > MAX_CLASSES:
        raise InputError(f"with {listing(new)}, the target {former.name!r} has more than {MAX_CLASSES:,} classes.")
    if new:
        warn(f"the target {former.name!r} has the new class(es) {listing(new)}, which the model gains.", former.name)
    return replace(former, classes=(*former.classes, *new))


def continued_encoder(former: Encoder, fitted: Encoder, forget_after: int | None, is_refit: bool) -> Encoder:
    """Grow the former encoder by one that was fitted to the new training rows.

    fitted: has HEAD_START added to the count of each known value.
    is_refit: the rows are the former's own held-out ones, which are too few to learn a number's effect anew.
    """
    former_rows = former.profiles[0].rows
    new_rows = fitted.schema.rows or 0
    new_share = new_rows / (former_rows + new_rows)
    features = list(fitted.schema.features)
    vocabularies = fitted.vocabularies()
    for i, (coder, known) in enumerate(zip(former.coders, former.vocabularies(), strict=True)):
        feature = _continued_feature(coder, features[i], new_share, is_refit)
        counted = vocabularies[i].clear() if feature.is_trend else vocabularies[i]
        vocabulary = _continued_vocabulary(coder, known, counted)
        if forget_after and feature.form not in CALENDAR_FORMS:  # whose values return, however long they are away
            vocabulary = vocabulary.filter(pl.col(ABSENCES) < forget_after)
        features[i] = replace(feature, values=vocabulary.height)
        vocabularies[i] = vocabulary
    vocabulary = pl.concat(vocabularies, how="diagonal")
    vocabulary = vocabulary.with_columns(pl.col(ABSENCES).fill_null(0), pl.col(FORMER_CODE).fill_null(RARE))
    targets = map(_continued_target, former.schema.targets, fitted.schema.targets)
    rows = former_rows + new_rows
    schema = replace(fitted.schema, features=tuple(features), rows=rows, former=former.schema.digest)
    return Encoder(schema.with_targets(targets), vocabulary)


def _continued_vocabulary(coder: Coder, known: pl.DataFrame, counted: pl.DataFrame) -> pl.DataFrame:
    """The grown vocabulary, commonest first by the rows of all the datasets so far."""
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
    if has_moved and pinned_code is None and former.scale and fitted.scale:
        (typical,) = former.scale.apply(np.array([fitted.scale.centre]))
        if abs(typical) >= FAR_DEVIATIONS:
            shift = f"now lies around {fitted.scale.centre:g}, far from its former {former.scale.centre:g}"
            outcome = "so its effect is learned anew. If its unit has changed, convert it."
            warn(f"column {former.name!r} {shift}, {outcome}", former.column)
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
    """Fit a trend anew, so that its number spans both periods. All new values share its last bin."""
    assert former.low is not None and former.high is not None and feature.low is not None and feature.high is not None
    scale = fit_scale(np.linspace(feature.low, feature.high, 101))
    edges = np.unique(np.linspace(former.low, np.nextafter(former.high, np.inf), PAST_BINS + 1)[1:]).tolist()
    return replace(feature, is_trend=True, recurrence=0.0, scale=scale, edges=tuple(edges), buckets=len(edges) + 1)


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
