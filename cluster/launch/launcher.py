"""The launcher for this machine, and the choice of one: by the flags, or by the variables of torchrun and srun."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any

from cluster.launch.agent import load_ahead, run_workers
from cluster.launch.machine import device_for_workers
from cluster.launch.node import can_run_here, run_alone
from cluster.launch.plan import JobPlan, LaunchOptions, Layout, WorkerInfo
from cluster.launch.ray.connection import GiveUp, connected, exit_at_once
from cluster.launch.slurm import inherits_step, node_addresses
from cluster.options import JobOptions
from cluster.outcomes import Outcome, on_signals
from data_pipeline.errors import InputError
from data_pipeline.preparation.journal import Share, Spread, in_threads


@dataclass(frozen=True, kw_only=True)
class Membership:
    """The rank of one process that the scheduler started, and the address of the job's rendezvous."""

    rank: int
    local_rank: int
    processes: int
    """The number of processes in the whole job. It is the world size, unless each starts several workers."""
    nodes: int
    host: str
    port: int
    hosted: bool = False
    """Whether torchrun's agent already serves a store at `host` and `port`."""


def is_restart() -> bool:
    """Whether the scheduler counts a restart on this node. Each of torchrun's agents keeps a count of its own."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def membership() -> Membership | None:
    """This process's membership of a job, or None if it is on its own, as in an interactive shell under srun."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env and int(env["WORLD_SIZE"]) > 1:
        return Membership(
            rank=int(env["RANK"]),
            local_rank=int(env["LOCAL_RANK"]),
            processes=int(env["WORLD_SIZE"]),
            nodes=int(env["GROUP_WORLD_SIZE"]),
            host=env["MASTER_ADDR"],
            port=int(env["MASTER_PORT"]),
            hosted=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not inherits_step():
        # Below the ports that Linux hands out by itself, and apart for the steps and jobs that share a node.
        step_number = int(env["SLURM_JOB_ID"]) * 17 + int(env["SLURM_STEP_ID"])
        port = 20_000 + step_number % 10_000
        return Membership(
            rank=int(env["SLURM_PROCID"]),
            local_rank=int(env["SLURM_LOCALID"]),
            processes=int(env["SLURM_STEP_NUM_TASKS"]),
            nodes=int(env["SLURM_STEP_NUM_NODES"]),
            host=env.get("MASTER_ADDR") or node_addresses()[0],
            port=int(env.get("MASTER_PORT", port)),
        )
    return None


class Launcher:
    """Starts a job's workers on this machine. The other launchers override `layout`, `spread` and `run`."""

    forks_here = True
    """Whether `run` takes all of the workers from this process's own agent."""
    share: Share | None = None
    """What lets a job's other processes take part in a preparation."""

    def __init__(self, options: LaunchOptions) -> None:
        self.options = options
        self.spread: Spread = in_threads
        """What runs the tasks of a preparation."""
        self.is_loading_ahead = False
        self.restarted = is_restart()
        """Whether the scheduler has started this same command line before."""

    def layout(self, training: JobOptions) -> Layout:
        """Decide the job's nodes, workers and device. Refuses what can never be had."""
        if (self.options.nodes or 1) > 1:
            raise InputError("--nodes needs --launcher ray or slurm, or a start under torchrun or srun.")
        workers = training.workers
        device = device_for_workers(training.device, workers, self.options.wait_seconds)
        return Layout(workers=workers, world_size=workers, device=device)

    def _works_alone(self, plan: JobPlan) -> bool:
        """Whether this process can be the job's one worker. Jobs on several threads would share torch's settings."""
        return plan.world_size == 1 and can_run_here(plan) and current_thread() is main_thread()

    def get_ready(self, plan: JobPlan) -> None:
        """Let the workers' libraries load while the plan's dataset is still being prepared."""
        has_loaded = self._works_alone(plan) and "lightning" in sys.modules
        if self.forks_here and not has_loaded:
            self.is_loading_ahead = True
            load_ahead(plan)

    def run(self, plan: JobPlan) -> Outcome:
        """Run the plan's workers until they end, and pass stop signals on to them."""
        if self._works_alone(plan) and not self.is_loading_ahead:
            return run_alone(plan)
        with on_signals() as signals:
            return run_workers(plan, WorkerInfo(), plan.workers, signals)


def launched(
    options: LaunchOptions,
    folder: Path,
    workers: int,
    work: Callable[[Launcher], dict[str, Any]],
    give_up: GiveUp = exit_at_once,
) -> dict[str, Any] | None:
    """Run `work` under a launcher. Return its result, or None in a process that only follows another.

    workers: the most that a private Ray cluster has to hold.
    """
    if options.launcher == "ray":
        address = options.ray_address()
        if not address and (options.nodes or 1) > 1:
            raise InputError("a private Ray cluster has one node. Name a larger one with --address.")
        with connected(address, workers * options.cpus, give_up=give_up):
            from cluster.launch.ray.ray_launcher import RayLauncher

            return work(RayLauncher(options, private=not address))
    member = membership()
    if member:
        from cluster.launch.torchrun import JoinedLauncher

        return JoinedLauncher(options, member, folder).take_part(work)
    return work(Launcher(options))
