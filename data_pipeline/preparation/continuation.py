"""`--init`: the columns, the features and the classes of new rows that continue a trained run's encoder."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from data_pipeline.core.errors import InputError, listing
from data_pipeline.core.options import PrepareOptions, flag
from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import shipped
from data_pipeline.dataset.schema import SCHEMA_FILE, Feature, Schema, Target
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.registry import kind_of
from data_pipeline.encoding.labels import MOST_CLASSES, class_indices, label_key
from data_pipeline.preparation.roles import Roles, assign_roles, matching_columns
from data_pipeline.readers.table import Table, match_name
from data_pipeline.storage.locations import location


def former_schema(options: PrepareOptions) -> Schema | None:
    """That of the run that the preparation continues, if any."""
    if options.init is None:
        return None
    run = location(options.init)
    if not (run / SCHEMA_FILE).exists():
        raise InputError(f"--init takes the folder of a trained run, and {run} is none.")
    schema = Schema.load(shipped(run))
    if schema.is_log:
        raise InputError(f"--init takes a run on a table, and {run} is on a log of users and items.")
    return schema


@lru_cache(maxsize=1)
def former_encoder(run: str, identity: str) -> Encoder:
    """Once for each process. identity: that of the preparation, which covers the run's schema."""
    return Encoder.load(shipped(location(run)))


def continued_roles(table: Table, options: PrepareOptions, former: Schema) -> Roles:
    """The former columns under their former names, and then the new ones. No option may contradict the former run."""
    target = former.target.name
    still_there = tuple(pattern for pattern in options.ignore if matching_columns(pattern, table.names))
    roles = assign_roles(table, replace(options, target=options.target or target, ignore=still_there))
    if roles.target != match_name(target, table.names):
        raise InputError(f"{options.init} predicts {target!r}, so a run that starts from it cannot predict another.")
    _refuse_other_target(options, former.target)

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
    return replace(roles, target=target, features=[*former.columns, *new], forced=kinds)


def _was_empty(feature: Feature) -> bool:
    """Whether its column has never held a value that could show its kind."""
    return feature.form == "text" and feature.missing_share == 1


def _refuse_other_target(options: PrepareOptions, target: Target) -> None:
    if options.task not in ("auto", target.task):
        raise InputError(f"{options.init} has a {target.task} target, so --init cannot take --task {options.task}.")
    if options.positive is not None and class_indices([options.positive], target) != [1]:
        raise InputError(f"the positive class of {options.init} is not {options.positive!r}, and --init keeps it.")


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
    """With any new classes after the former ones. spellings: the rows of each spelling of a label."""
    if former.task != "multiclass":
        return former
    labels = [label for label, _ in spellings.most_common()]
    unknown = [label for label, index in zip(labels, class_indices(labels, former), strict=True) if index is None]
    new = sorted({label_key(label): label for label in reversed(unknown)}.values())
    if len(former.classes) + len(new) > MOST_CLASSES:
        raise InputError(f"with {listing(new)}, the target {former.name!r} has more than {MOST_CLASSES:,} classes.")
    if new:
        warn(f"the target {former.name!r} has the new class(es) {listing(new)}, which the model gains.", former.name)
    return replace(former, classes=(*former.classes, *new))
