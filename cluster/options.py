"""Options of the commands themselves."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from data_pipeline.options import CacheOptions, Options, SeedOptions, option
from t2g.training.schedule import Length, Schedule


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    device: Literal["auto", "cpu", "gpu"] = option("auto", "auto takes GPUs where there are any")


@dataclass(frozen=True, kw_only=True)
class JobOptions(CacheOptions, Length, DeviceOptions):
    """What may differ between the jobs of one run."""

    workers: int = option(1, "processes on each node: one for each GPU, or CPU processes where there is none", least=1)
    kernel: Literal["auto", "torch", "compiled", "triton"] = option(
        "auto", "auto takes the fused kernel on CPUs and triton on GPUs, where they fit; compiled is torch.compile"
    )
    embeddings: Literal["auto", "replicated", "sharded"] = option(
        "auto", "whether each worker holds the whole embedding table or a share; auto goes by its size and the job's"
    )
    checkpoint_every: int | None = option(None, "steps between checkpoints", least=1)
    checkpoint_minutes: float | None = option(
        None, "minutes between checkpoints (default: 1, or more where saving would take over 1%% of the time)", least=0
    )
    keep_checkpoints: int = option(3, "how many of the newest checkpoints are kept", least=1)


@dataclass(frozen=True, kw_only=True)
class ResumeOptions(JobOptions):
    """The options of `t2g resume`. One that is not given keeps the run's value."""

    shows_defaults: ClassVar[bool] = False

    dataset: str | None = option(None, "the new path of the run's dataset, if that has moved")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Schedule, JobOptions):
    """The options of `t2g train` that are not the model's. See docs/training.md."""

    interleave: int | None = option(
        None,
        "parts of the dataset that each batch draws from, so that up to this many nodes each fetch only their own "
        "(default: 16 for 4 or more shards in S3, and otherwise 1)",
        least=1,
        most=256,
    )

    init: str | None = option(None, "a trained run to start from, with its weights, its encoder and its options")
    refit: bool = option(True, "after scoring, train the model that is shipped on the held-out rows too")


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(SeedOptions):
    rows: int = option(30_000, "rows to write", least=1, most=10**11)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(CacheOptions, DeviceOptions, SeedOptions):
    group_by: str | None = option(None, "a column, such as the user, within whose values group_auc is computed")
    negatives: tuple[str, ...] = option((), "fism, nais: the items to rank each test item among", whole="SOURCE")


@dataclass(frozen=True, kw_only=True)
class CompareOptions(EvaluateOptions):
    on: tuple[str, ...] = option((), "labelled rows to compare on (repeatable; default: the test rows)", whole="SOURCE")
    confidence: float = option(0.95, "the level of the intervals", least=0.5, most=0.9999)


@dataclass(frozen=True, kw_only=True)
class SpreadOptions(Options):
    """The options of a command that can score a source on several workers."""

    workers: int | None = option(
        None, "processes on each node that share the source; under torchrun or srun, this joins that job", least=1
    )


@dataclass(frozen=True, kw_only=True)
class OwnModelOptions(Options):
    """The options of a command that opens a run."""

    model: tuple[str, ...] = option(
        (), "the class that the run was trained with, which it may then import", whole="MODULE:CLASS"
    )


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(CacheOptions, DeviceOptions, SeedOptions):
    error_rate: float = option(0.01, "the highest chance that any confirmed pair is false", least=1e-12, most=0.5)
    group_by: str | None = option(None, "a column, such as the user, by whose values the evidence is counted")
    of_target: str | None = option(None, "which of several targets to explain (default: the first)")
    resamples: int = option(20, "group-fhim: fits on random halves of the rows; 0 confirms nothing", least=0, most=1000)
    names: str | None = option(None, "fism, nais: a file of items and their titles")
    neighbours: int = option(10, "fism, nais: how many to list for each item", least=1, most=16)
    dataset: str | None = option(None, "the new path of the run's dataset, if that has moved")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(DeviceOptions):
    keep: tuple[str, ...] = option((), "input columns to copy beside the prediction")
    reasons: int | None = option(None, "add this many columns that moved each row's score most", least=1)
    of_target: str | None = option(None, "which of several targets the reasons are for (default: the first)")
    dataset: str | None = option(None, "with --reasons, for a run of an earlier release: the new path of its dataset")
    top: int | None = option(None, "fism, nais: write this many unseen items for each user", least=1, most=10_000)
    history: tuple[str, ...] = option((), "with --top: the items that one new user has chosen")


@dataclass(frozen=True, kw_only=True)
class DemoOptions(SeedOptions):
    rows: int = option(300_000, "rows of the click log", least=1000, most=10**9)
