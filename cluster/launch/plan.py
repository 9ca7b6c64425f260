"""Where a job runs, and what a launcher tells each node and each worker."""

import os
import re
import socket
import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from cluster.config import build
from cluster.run_folder import RUN_FILE, RunRecord
from data_pipeline.dataset.folder import is_dataset
from data_pipeline.errors import InputError
from data_pipeline.options import Options, flag, option
from data_pipeline.progress import log
from data_pipeline.storage.locations import location, names_in

SECONDS_TO_APPEAR = 15
"""A network filesystem may show a new file late."""
SHARING_ADVICE = "Use a filesystem that all nodes share, or an s3:// URL."


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Options):
    """The options of a job's launcher. See docs/clusters.md."""

    launcher: Literal["local", "ray", "slurm"] = option("local", "under torchrun or srun, local joins that job")
    nodes: int | None = option(None, "machines to train on (default: 1)", least=1, most=10_000)
    cpus_per_worker: int | None = option(
        None, "Ray, SLURM: cores to ask for (default: 1, or under SLURM 4 for each GPU)", least=1, on="ray slurm"
    )
    wait_minutes: float = option(10.0, "longest wait for a node or a worker", least=0.01, most=10**6)
    heartbeat_timeout: float = option(
        60.0, "seconds of silence after which a worker or a node counts as frozen", least=2, most=10**8
    )
    address: str | None = option(
        None, "Ray: HOST:PORT or auto (default: RAY_ADDRESS, or else a private cluster on this machine)", on="ray"
    )
    max_restarts: int = option(10, "Ray: restarts after a worker or a node is lost", least=0, on="ray")
    gpus: str | None = option(None, "GPUs on each node, as N, or TYPE:N for SLURM; sets --device and --workers")
    partition: str | None = option(None, "SLURM: the partition", on="slurm")
    time: str | None = option(None, "SLURM: the time limit of each job, as MINUTES, H:MM:SS or DAYS-H", on="slurm")
    account: str | None = option(None, "SLURM: the account", on="slurm")
    directive: tuple[str, ...] = option(
        (), "SLURM: another sbatch option, such as mem=64G (repeatable)", whole="NAME=VALUE", on="slurm"
    )
    dry_run: bool = option(False, "SLURM: print the script, and write and submit nothing")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dry_run and self.launcher != "slurm":
            raise InputError("--dry-run goes with --launcher slurm.")
        if self.gpus is not None and not re.fullmatch(r"([\w.-]+:)?[0-9]+", self.gpus):
            raise InputError(f"--gpus takes a number, or a type and a number such as a100:4, not {self.gpus!r}.")

    @property
    def gpu_count(self) -> int:
        return int(self.gpus.rpartition(":")[2]) if self.gpus else 0

    @property
    def cpus(self) -> int:
        """The cores that Ray or SLURM sets aside for each worker."""
        return self.cpus_per_worker or 1

    @property
    def wait_seconds(self) -> float:
        return 60 * self.wait_minutes

    def timeout_flags(self) -> list[str]:
        """The flags that pass the timeouts on to the command of a batch job."""
        return [f"--wait-minutes={self.wait_minutes:g}", f"--heartbeat-timeout={self.heartbeat_timeout:g}"]

    def ray_address(self) -> str | None:
        """The Ray cluster's address, or None for a private cluster."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address == "local" else address

    @classmethod
    def of(cls, values: dict[str, Any], for_sweep: bool = False) -> Self:
        """The launcher's options among a command's values. --gpus sets `workers` and `device` there, if open."""
        options = build(cls, values)
        always_apply = ("cpus_per_worker", "max_restarts") if for_sweep else ()
        for spec in fields(options):
            applies = spec.name in always_apply or options.launcher in spec.metadata.get("on", options.launcher)
            if not applies and getattr(options, spec.name) != spec.default:
                log.warning(f"{flag(spec.name)} has no effect with --launcher {options.launcher}.")
        if options.gpus and ":" in options.gpus and options.launcher != "slurm":
            log.warning(f"the type in --gpus has no effect with --launcher {options.launcher}.")
        if options.gpu_count:
            if not for_sweep:
                values.setdefault("workers", options.gpu_count)
            device = str(values.get("device", "auto")).lower()
            if device == "auto":
                values["device"] = "gpu"
            elif device == "cpu":
                log.warning("with --device cpu, the GPUs of --gpus stay idle.")
        return options


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How many workers a job has, and where."""

    nodes: int = 1
    workers: int
    """The workers on each node."""
    world_size: int
    """The workers on all nodes."""
    device: str

    @property
    def gpus(self) -> int:
        return self.world_size if self.device == "gpu" else 0


@dataclass(frozen=True, kw_only=True)
class JobPlan(Layout):
    """All that a launcher needs to know of a job, whatever its workers then do."""

    run: str
    """The run folder of a job that trains. Any other job has its `folder` in this one."""
    job: str
    wait_seconds: float
    heartbeat_timeout: float = LaunchOptions.heartbeat_timeout
    ends_with_rank_0: ClassVar[bool] = True
    """Whether all of the work is done once rank 0 has done its own."""

    @property
    def folder(self) -> Path:
        return job_folder(location(self.run), self.job)

    def unseen(self) -> Path | None:
        """A folder of this very job that this node does not see."""
        return None if names_in(self.folder) else self.folder

    def check_visible(self) -> None:
        """Refuse to start on a node that does not see the job's folders."""
        run = location(self.run)
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while True:
            for folder in (run.parent, run):
                names_in(folder)  # a listing makes NFS look again
            unseen = self.unseen()
            if unseen is None:
                return
            if time.monotonic() > deadline or not unseen.parent.exists():
                raise not_shared(unseen)
            time.sleep(0.5)


@dataclass(frozen=True, kw_only=True)
class Plan(JobPlan):
    """A job that trains."""

    dataset: str
    model: dict[str, Any]
    training: dict[str, Any]
    scores_test: bool = True
    """A sweep's trials do not look at the test rows."""
    shared_folder: str | None = None
    """The folder where a sweep's trials keep what need be worked out only once for all of them."""
    pause_at: int | None = None
    """A step at which to save and stop, as on a signal numbered 0."""

    def unseen(self) -> Path | None:
        run = location(self.run)
        if not (run / RUN_FILE).exists() or RunRecord.load(run).job != self.job:
            return run
        dataset = location(self.dataset)
        return None if is_dataset(dataset) else dataset


def job_folder(parent: Path, job: str) -> Path:
    """The temporary folder of a job that has no run folder."""
    return parent / f".t2g-job-{job}"


@dataclass(frozen=True, kw_only=True)
class DoctorPlan(JobPlan):
    """A job of `t2g doctor`, whose workers check their nodes."""

    asked_device: str
    deadline: float
    """The time at which the checks must end, by the clock of the command's machine."""


@dataclass(frozen=True, kw_only=True)
class ScoringPlan(JobPlan):
    """A job of `predict` or `evaluate`, whose folder holds the work to be done."""

    checksum: str
    """The checksum of the file that describes the work."""
    ends_with_rank_0 = False


def not_shared(path: object) -> InputError:
    return InputError(f"node {socket.gethostname()} cannot see {path}. {SHARING_ADVICE}")


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """One worker's rank, and the address of the rendezvous."""

    rank: int = 0
    local_rank: int = 0
    """The index of the node's GPU that the worker takes."""
    threads: int | None = None
    """The worker's thread count. By default the node's cores are shared out."""
    host: str | None = None
    """The host of the rendezvous's store. Without one the workers are on one machine, and the store is a file."""
    port: int = 0
    serves: bool = False
    """Whether rank 0 has to start the rendezvous's store."""
