"""Options of a sweep."""

from dataclasses import dataclass
from typing import Literal

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import Options, option
from t2g.metrics import LOSS, METRICS

MOST_RUNS = 20_000


@dataclass(frozen=True, kw_only=True)
class SweepOptions(Options):
    """What a sweep tries, and how it picks the winner. See docs/sweeps.md."""

    grid: tuple[str, ...] = option((), "values to try for a training option (repeatable)", whole="NAME=V1,V2")
    range: tuple[str, ...] = option((), "a range to draw an option from (repeatable)", whole="NAME=LOW..HIGH")
    search: Literal["auto", "grid", "random", "optuna"] = option("auto", "auto is optuna with --range, otherwise grid")
    trials: int | None = option(None, "most trials (default: the whole grid, or 20)", least=1, most=MOST_RUNS)
    minutes: float | None = option(None, "start no trial once the sweep has run this long", least=0)
    asha: bool = option(False, "stop the poorer two thirds of the trials after 12%% of their steps, and again at 36%%")
    metric: str = option(
        "auto",
        "the score that picks the winner; auto is that of --best-by, or else auc, accuracy, r2 or ndcg@10, "
        "weighted if the rows are",
        choices=("auto", *METRICS, LOSS),
    )
    folds: int | None = option(
        None, "cross-validate on all but the test rows; on a log, as a backtest", least=2, most=100
    )
    repeats: int = option(1, "times that the folds are drawn", least=1, most=100)
    concurrent: int | None = option(None, "most trials at once (default: as many as fit; SLURM: one a node)", least=1)
    gpu_share: float = option(1.0, "the share of a GPU that a trial of one worker takes", least=0.01, most=1)
    allocation: int | None = option(None, "SLURM: nodes for the whole sweep (default: --nodes)", least=1, most=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.repeats > 1 and not self.folds:
            raise InputError("--repeats goes with --folds.")
        if self.search == "grid" and self.range:
            raise InputError("--range needs --search random or optuna.")

    @property
    def method(self) -> str:
        if self.search != "auto":
            return self.search
        return "optuna" if self.range else "grid"

    @property
    def runs(self) -> int:
        """The number of runs in each trial."""
        return (self.folds or 1) * self.repeats
