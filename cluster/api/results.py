"""What the functions return: the JSON of their commands, as dictionaries whose keys are attributes too."""

from collections.abc import Mapping
from typing import Any, get_args, get_origin

from data_pipeline.options import hints_of
from data_pipeline.progress import InputWarning


class Result(dict[str, Any]):
    """A dictionary whose keys are attributes too. A declared attribute is None where the JSON lacks its key."""

    def __init__(self, facts: Mapping[str, Any] | None = None) -> None:
        hints = hints_of(type(self))
        super().__init__({name: _typed(value, hints.get(name)) for name, value in (facts or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in hints_of(type(self)):
            raise AttributeError(f"{type(self).__name__} has no {name!r}. It has {', '.join(self)}.")
        return self.get(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


def _typed(value: Any, hint: Any) -> Any:
    """A dictionary, or a list of them, as the `Result` that a hint names."""
    kinds = [kind for kind in (hint, *get_args(hint)) if isinstance(kind, type) and issubclass(kind, Result)]
    if value is None or not kinds:
        return value
    return list(map(kinds[0], value)) if get_origin(hint) is list else kinds[0](value)


class CommandResult(Result):
    """The result of a command. It is empty in a process that only follows another, under torchrun or srun."""

    warnings: list[InputWarning]


class Threshold(Result):
    """What comes of flagging the rows whose prediction is at least `threshold`."""

    rule: str
    threshold: float
    precision: float | None
    recall: float | None
    flagged: float | None


class Split(Result):
    """How the rows were split: by `time`, by `group`, `stratified`, at `random`, or as `given`."""

    kind: str
    column: str | None


class Scores(Result):
    """A model's scores on some rows. Those of an item model are under the keys 'hr@10' and 'ndcg@10'."""

    rows: int
    loss: float
    auc: float | None
    logloss: float | None
    pr_auc: float | None
    normalized_entropy: float | None
    calibration: float | None
    group_auc: float | None
    groups: int | None
    accuracy: float | None
    rmse: float | None
    r2: float | None
    mae: float | None
    deviance: float | None
    gini: float | None
    actual_over_expected: float | None
    coverage: float | None
    interval_width: float | None
    intervals: dict[str, list[float]]
    """Each test score's 95% interval."""
    targets: dict[str, dict[str, Any]]
    weighted_auc: float | None
    weighted_logloss: float | None
    weighted_accuracy: float | None
    weighted_rmse: float | None
    weighted_r2: float | None
    thresholds: list[Threshold]


class Evaluation(Scores, CommandResult):
    split: Split | None


class Run(CommandResult):
    """The result of `train` and `resume`: the content of run.json."""

    run: str
    state: str
    step: int
    checkpoint_step: int | None
    best_step: int | None
    rows_per_second: float
    stages: dict[str, float]
    split: Split | None
    valid: Scores | None
    test: Scores | None


class Trial(Result):
    """One setting of a sweep."""

    number: int
    params: dict[str, Any]
    metric: float | None
    state: str
    runs: list[str]


class Sweep(CommandResult):
    """The result of `sweep`. `best` is a run folder."""

    sweep: str
    state: str
    metric: str
    best: str | None
    split: Split | None
    test: Scores | None
    trials: list[Trial]
    tied: list[int]
    at_edge: list[str]


class Predictions(CommandResult):
    """The result of `predict`: either the file that was written, or the predictions themselves as a data frame."""

    rows: int
    out: str | None
    predictions: Any
    positive: str | int | None
    """The class, of two, whose probability `prediction` is."""


class Pair(Result):
    """Two columns, or two groups of them, and the evidence that they interact."""

    left: str
    right: str
    strength: float
    confirmed: bool
    p_value: float | None
    strength_low: float | None
    strength_high: float | None
    ruled_out: bool | None
    graph_weight: float | None
    withheld: str | None
    stable: bool | None
    confirmed_in: int | None


class Triple(Result):
    """Three columns that the model crosses, and the evidence that they interact beyond their pairs."""

    columns: list[str]
    strength: float
    confirmed: bool
    p_value: float | None
    withheld: str | None


class Explanation(CommandResult):
    """The result of `explain`. The strongest pair comes first."""

    pairs: list[Pair]
    triples: list[Triple]
    report: str


class Export(CommandResult):
    out: str
    files: list[str]


class Difference(Result):
    """A run's score less the first run's, with an interval."""

    run: str
    metric: str
    difference: float | None
    low: float | None
    high: float | None


class Comparison(CommandResult):
    """The result of `compare`. `scores`, and each list in `options`, have one item for each of `runs`."""

    runs: list[str]
    rows: int
    confidence: float
    options: dict[str, list[Any]]
    scores: list[Scores]
    differences: list[Difference]
