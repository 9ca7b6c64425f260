"""Thresholds for flagging a rare class: chosen on validation rows, and then tried on others."""

from collections.abc import Sequence
from typing import TypedDict

from torch import Tensor

from data_pipeline.dataset.schema import Target
from t2g.judging.bins import lowest_logits
from t2g.judging.totals import Curve

RARE_SHARE = 0.2
PRECISION = 0.9
RECALLS = (0.5, 0.8, 0.95)


class Threshold(TypedDict):
    """What comes of flagging the rows whose prediction is at least `threshold`. None stands for undefined."""

    rule: str
    """How it was chosen on the validation rows."""
    threshold: float
    precision: float | None
    recall: float | None
    flagged: float | None
    """The share of all rows."""


def has_rare_class(target: Target) -> bool:
    """Whether the positive class is rare in the training rows."""
    return target.task == "binary" and bool(target.counts) and target.counts[1] < RARE_SHARE * sum(target.counts)


def choose_thresholds(curve: Curve) -> list[Threshold]:
    """From the highest down. Rows that lack the positive class give none."""
    if not curve.recall.isfinite().any():
        return []
    f1 = (2 * curve.precision * curve.recall / (curve.precision + curve.recall)).nan_to_num()
    places = {"best F1": int(f1.argmax())}
    precise_recall = curve.recall * (curve.precision >= PRECISION)
    if precise_recall.any():
        places[f"precision {PRECISION:.0%}"] = int(precise_recall.argmax())
    for recall in RECALLS:
        places[f"recall {recall:.0%}"] = int((curve.recall < recall).sum())
    return [
        Threshold(
            rule=rule,
            threshold=float(lowest_logits(curve.bins[place]).sigmoid()),
            precision=float(curve.precision[place]),
            recall=float(curve.recall[place]),
            flagged=float(curve.flagged[place]),
        )
        for rule, place in sorted(places.items(), key=lambda item: item[1])
    ]


def tried_thresholds(chosen: Sequence[Threshold], flagged: Tensor, by_class: Tensor) -> list[Threshold]:
    """flagged: the negative and the positive rows at or above each threshold, (2, thresholds). by_class: all, (2,)."""
    negatives, positives = by_class.tolist()
    return [
        Threshold(
            rule=each["rule"],
            threshold=each["threshold"],
            precision=_share(found, found + false),
            recall=_share(found, positives),
            flagged=_share(found + false, positives + negatives),
        )
        for each, (false, found) in zip(chosen, flagged.T.tolist(), strict=True)
    ]


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
