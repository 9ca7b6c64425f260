"""Options of the commands themselves, and the length of a run."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from data_pipeline.options import CacheOptions, Options, SeedOptions, option
from data_pipeline.order import VALIDATION_ROWS, default_batch_size

MOST_CHECKS = 40


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    device: Literal["auto", "cpu", "gpu"] = option("auto", "auto takes GPUs where there are any")


@dataclass(frozen=True, kw_only=True)
class JobOptions(CacheOptions, DeviceOptions):
    """What may differ between the jobs of one run."""

    workers: int = option(1, "processes on each node: one for each GPU, or CPU processes where there is none", least=1)
    epochs: int | None = option(None, "most passes over the rows (default: 40 to 1, by the table's size)", least=1)
    max_steps: int | None = option(None, "most steps", least=1)
    patience: int = option(8, "stop after this many checks without a better validation loss; 0 never does", least=0)
    checkpoint_every: int | None = option(None, "steps between checkpoints", least=1)
    checkpoint_minutes: float | None = option(
        None, "minutes between checkpoints (default: 1, or more where saving would take over 1%% of the time)", least=0
    )
    keep_checkpoints: int = option(3, "how many of the newest checkpoints are kept", least=1)


@dataclass(frozen=True, kw_only=True)
class ResumeOptions(JobOptions):
    shows_defaults: ClassVar[bool] = False

    dataset: str | None = option(None, "the new place of the run's dataset, if that has moved")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(JobOptions):
    """See docs/training.md."""

    batch_size: int | None = option(
        None, "rows in a step over all workers (default: 256 to 4,096, by the table's size)", least=1, most=1 << 20
    )
    validate_every: int | None = option(None, "steps between validation checks (default: at most an epoch)", least=1)

    def for_table(self, rows: dict[str, int]) -> "TrainOptions":
        """These options, with the batch size, the epochs and the checks decided."""
        batch_size = self.batch_size or default_batch_size(rows["train"])
        each_epoch = -(-rows["train"] // batch_size)
        usual = min(40, max(1, round((1e7 / rows["train"]) ** 0.5)))
        epochs = self.epochs or (-(-self.max_steps // each_epoch) if self.max_steps else usual)
        decided = replace(self, batch_size=batch_size, epochs=epochs)
        # Scoring a row costs about a third of training on it, so checks take at most about a tenth of the time.
        affordable = 3 * min(rows["valid"], VALIDATION_ROWS) // batch_size
        interval = min(each_epoch, max(1, affordable, decided.steps(rows["train"]) // MOST_CHECKS))
        return replace(decided, validate_every=self.validate_every or interval)

    def steps(self, rows: int) -> int:
        assert self.batch_size is not None and self.epochs is not None
        steps = self.epochs * -(-rows // self.batch_size)
        return min(steps, self.max_steps or steps)


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(SeedOptions):
    rows: int = option(30_000, "rows to write", least=1, most=10**11)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(CacheOptions, DeviceOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class PredictOptions(DeviceOptions):
    keep: tuple[str, ...] = option((), "input columns to copy beside the prediction")


@dataclass(frozen=True, kw_only=True)
class DemoOptions(SeedOptions):
    rows: int = option(300_000, "rows of the click log", least=1000, most=10**9)
