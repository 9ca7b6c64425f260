"""The options of `t2g doctor`."""

from dataclasses import dataclass

from cluster.core.options import DeviceOptions
from cluster.launchers.options import LaunchOptions
from data_pipeline.core.options import option


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(DeviceOptions):
    """The shape of the job to try."""

    workers: int = option(1, "processes on each node, as for train", least=1)


@dataclass(frozen=True, kw_only=True)
class DoctorLaunchOptions(LaunchOptions):
    """A job's launcher options, with shorter waits and no restarts."""

    wait_minutes: float = option(0.9, "time for all checks, and as much again in SLURM's queue", least=0.01, most=1440)
    max_restarts: int = option(0, "Ray: restarts after a worker or a node is lost", least=0, on="ray")
