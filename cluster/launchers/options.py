"""Options that say where a job runs. They belong to one job, and are not stored with the run."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Literal

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import Options, flag, option
from data_pipeline.core.progress import log


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Options):
    """See docs/clusters.md."""

    launcher: Literal["local", "ray", "slurm"] = option("local", "under torchrun or srun, local joins that job")
    nodes: int | None = option(None, "machines to train on (default: 1)", least=1, most=10_000)
    cpus_per_worker: int | None = option(None, "Ray, SLURM: cores to ask for (default: 1)", least=1, on="ray slurm")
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
    def wait_seconds(self) -> float:
        return 60 * self.wait_minutes

    def timeout_flags(self) -> list[str]:
        """For the command of a batch job."""
        return [f"--wait-minutes={self.wait_minutes:g}", f"--heartbeat-timeout={self.heartbeat_timeout:g}"]

    def ray_address(self) -> str | None:
        """None for a private cluster."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address == "local" else address

    def warn_of_unused(self, besides: Collection[str] = ()) -> None:
        for spec in fields(self):
            is_given = getattr(self, spec.name) != spec.default
            applies = self.launcher in spec.metadata.get("on", self.launcher)
            if is_given and not applies and spec.name not in besides:
                log.warning(f"{flag(spec.name)} has no effect with --launcher {self.launcher}.")
        if self.gpus and ":" in self.gpus and self.launcher != "slurm":
            log.warning(f"the type in --gpus has no effect with --launcher {self.launcher}.")

    def apply_gpus(self, values: dict[str, Any], sets_workers: bool = True) -> None:
        """Let --gpus decide those of a job's options that are not given."""
        if not self.gpu_count:
            return
        if sets_workers:
            values.setdefault("workers", self.gpu_count)
        device = str(values.get("device", "auto")).lower()
        if device == "auto":
            values["device"] = "gpu"
        elif device == "cpu":
            log.warning("with --device cpu, the GPUs of --gpus stay idle.")
