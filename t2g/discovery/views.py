"""What each feature offers to a cross, and the views that `--cross` names."""

from collections.abc import Iterator, Sequence

from data_pipeline.core.errors import InputError, listing
from data_pipeline.dataset.schema import DAY, LIMIT, Schema
from t2g.crosses import MAX_KEYS, View, key_count

HOUR = 3600
SPANS = {"calendar_day": DAY, "calendar_week": 7 * DAY, "four_hours": 4 * HOUR, "calendar_hour": HOUR}
"""In seconds. None of these comes again."""
TIME_OF_DAY = 600
NUMBER_BINS = {"coarse": 1.5, "fine": 8.0}
"""Bins in each deviation of a number."""
FEW_CODES = 12
"""A number with no more codes than this needs no bins."""
MAX_VIEWS = 3


def views_of(schema: Schema, place: int, recurring_only: bool = False) -> list[View]:
    """Those of one feature. The first is the one that its plain name stands for."""
    feature = schema.features[place]
    by_code = View(feature.name, place, feature.codes)
    if feature.form == "time":
        return list(_time_views(schema, place, recurring_only)) or [by_code]
    if not feature.has_number or feature.codes <= FEW_CODES:
        return [by_code]
    binned = [
        View(f"{feature.name}:{name}", place, int(2 * LIMIT * bins) + 3, bins) for name, bins in NUMBER_BINS.items()
    ]
    return [by_code, *binned]


def _time_views(schema: Schema, place: int, recurring_only: bool) -> Iterator[View]:
    feature = schema.features[place]
    scale = feature.scale
    if scale is None or scale.heavy:  # far outliers have bent the number, so its bins are not days
        return
    seconds_per_unit = scale.deviation * scale.width
    # The number is a float32, so a moment on the very edge of a bin is moved inside by more than its rounding.
    origin = scale.restore(0) + seconds_per_unit * 2.0**-21
    has_hours = any(other.column == feature.column and other.form == "hour" for other in schema.features)

    def view(name: str, seconds: int, bins: int) -> View:
        return View(f"{feature.name}:{name}", place, bins + 1, seconds_per_unit / seconds, origin / seconds)

    for name, seconds in SPANS.items():
        if not recurring_only and (has_hours or seconds >= DAY):
            yield view(name, seconds, int(2 * LIMIT * seconds_per_unit / seconds) + 2)
    if has_hours:
        yield view("time_of_day", TIME_OF_DAY, DAY // TIME_OF_DAY)


def named_views(schema: Schema, text: str) -> tuple[View, ...]:
    """The views of `--cross A:B`. A name may itself hold a colon, as date:hour does, and the longest names win."""
    known: dict[str, View] = {}
    for place, feature in enumerate(schema.features):
        own = views_of(schema, place)
        known |= {view.name: view for view in own} | {feature.name: own[0]}
    views = _split(text.split(":"), known)
    if views is None:
        columns = listing(schema.columns)
        raise InputError(f"--cross {text} names a column that the model does not have. Its columns are {columns}.")
    if not 2 <= len(set(views)) == len(views) <= MAX_VIEWS:
        raise InputError(f"--cross takes two or three different columns, as in A:B, not {text!r}.")
    for view in views:
        if schema.features[view.feature].length:
            raise InputError(f"--cross {text}: {view.name!r} is a list or text, which has no one value to cross.")
    if key_count(views) > MAX_KEYS:
        raise InputError(f"--cross {text} has too many possible cells. Lower --max-vocabulary, or cross two columns.")
    return tuple(sorted(views, key=view_order))


def view_order(view: View) -> tuple[int, str]:
    return view.feature, view.name


def _split(words: Sequence[str], known: dict[str, View]) -> list[View] | None:
    if not words:
        return []
    for count in range(len(words), 0, -1):
        view = _find(":".join(words[:count]), known)
        rest = _split(words[count:], known) if view else None
        if view and rest is not None:
            return [view, *rest]
    return None


def _find(name: str, known: dict[str, View]) -> View | None:
    """In any letter case, if only one view has that name."""
    alike = {view for other, view in known.items() if other.casefold() == name.strip().casefold()}
    return known.get(name) or (alike.pop() if len(alike) == 1 else None)
