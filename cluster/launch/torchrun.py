"""A job under torchrun or srun. Rank 0 leads: it holds the run folder, and the other processes follow its plan.

They talk through a key-value store. The leader sets `plan`, and at the end `outcome`. Each process sets
`outcome/RANK` when its workers have ended, `abandoned` if they failed, and `left/RANK` once it has read `outcome`.
"""

import json
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from math import ceil
from pathlib import Path
from typing import Any

import torch.distributed as dist

from cluster.launch.agent import run_workers
from cluster.launch.launcher import Launcher
from cluster.launch.machine import device_for_workers
from cluster.launch.membership import Membership
from cluster.launch.node import can_run_here, run_among_peers
from cluster.launch.peers import Peers, TimedStore, join_attempt
from cluster.launch.plan import JobPlan, LaunchOptions, Layout, WorkerInfo, read_plan
from cluster.launch.shared_preparation import SharedPreparation
from cluster.options import JobOptions
from cluster.outcomes import (
    FAILED,
    JobFailed,
    JobStopped,
    Outcome,
    first_cause,
    ignoring_signals,
    on_signals,
    outcome_of,
    wait_until,
)
from data_pipeline.errors import InputError
from data_pipeline.progress import log, show_notes
from data_pipeline.storage.locations import absolute

SECONDS_TO_REPORT = 5
"""The longest wait for another process once the job is over, since that one may be dead."""


class JoinedLauncher(Launcher):
    """One process of a job that torchrun or srun started."""

    forks_here = False

    def __init__(self, options: LaunchOptions, member: Membership, folder: Path) -> None:
        """Join the job. folder: what the job writes, as this process names it."""
        super().__init__(options)
        self.member = member
        self.folder = folder
        if member.rank:
            show_notes(logging.CRITICAL if member.local_rank else logging.ERROR)
        store = _open_store(member, options.wait_seconds)
        attempt = join_attempt(store, member, absolute(folder), options.wait_seconds)
        self.store = TimedStore(attempt.store, options.heartbeat_timeout)
        self.peers = Peers(self.store, member)
        self.restarted = attempt.restarted
        self.preparation = SharedPreparation(self.store, member, self._is_abandoned)
        self.share = self.preparation.share

    def take_part(self, lead: Callable[[Launcher], dict[str, Any]]) -> dict[str, Any] | None:
        """Lead or follow. Every process ends with the leader's exit status, and only the leader has a result."""
        with self.peers.watching():
            if not self.member.rank:
                return self._lead(lead)
            self._follow().raise_for_status()
            return None

    def _lead(self, lead: Callable[[Launcher], dict[str, Any]]) -> dict[str, Any]:
        outcome = Outcome()
        try:
            return lead(self)
        except BaseException as error:
            outcome = outcome_of(error)
            raise
        finally:
            with suppress(dist.DistError), ignoring_signals():
                self._put("outcome", outcome)
                # The store may live in this process, so the followers have to read it first.
                self._wait_for(self._followers_keys("left"), SECONDS_TO_REPORT)

    def layout(self, training: JobOptions) -> Layout:
        member = self.member
        if self.options.nodes not in (None, member.nodes):
            raise InputError(f"--nodes is {self.options.nodes}, but the job was started on {member.nodes}.")
        if member.processes == member.nodes:
            # A node's only process starts all of that node's workers.
            workers = training.workers
            device = device_for_workers(training.device, workers, self.options.wait_seconds)
            return Layout(nodes=member.nodes, workers=workers, world_size=workers * member.nodes, device=device)
        workers = ceil(member.processes / member.nodes)
        device = device_for_workers(training.device, 1, self.options.wait_seconds)
        if training.workers not in (1, workers):
            log.info(f"each of the job's {member.processes} processes is one worker, so --workers is left aside.")
        return Layout(nodes=member.nodes, workers=workers, world_size=member.processes, device=device)

    def run(self, plan: JobPlan) -> Outcome:
        self.store.set("plan", plan.to_json())
        outcomes = [self._run_own_workers(plan)]
        if not outcomes[0].status and not plan.ends_with_rank_0:
            self._wait_for_followers()
            outcomes += map(self._followers_outcome, range(1, self.member.processes))
        elif outcomes[0].failed:
            # The cause may lie with another process.
            with suppress(dist.DistError), ignoring_signals():
                self._wait_for(self._followers_keys("outcome"), SECONDS_TO_REPORT)
                outcomes += [self._followers_outcome(rank) for rank in range(1, self.member.processes)]
        return first_cause(outcomes)

    def _wait_for_followers(self) -> None:
        """Wait until all followers' workers have ended, or any process has failed or fallen silent."""
        try:
            wait_until(lambda: self._is_abandoned() or self.store.check(self._followers_keys("outcome")))
        except JobStopped:
            self.store.set("abandoned", "")
            raise
        self._wait_for(self._followers_keys("outcome"), SECONDS_TO_REPORT)

    def _followers_outcome(self, rank: int) -> Outcome:
        if self.store.check([f"outcome/{rank}"]):
            return self._get(f"outcome/{rank}")
        return Outcome(FAILED, f"{self.peers.name(rank)} has gone, or does not answer.")

    def _follow(self) -> Outcome:
        outcome = None
        with suppress(dist.DistError):
            self._wait_for_plan()
            with ignoring_signals():
                if self.store.check(["plan"]) and not self.store.check(["outcome"]):
                    plan = replace(read_plan(self.store.get("plan")), run=absolute(self.folder))
                    outcome = self._run_own_workers(plan)
                    if not outcome.status:
                        wait_until(lambda: self._has_heard("outcome"), pause=0.1)  # rank 0 still scores the test rows
                if self._wait_for(["outcome"], 2 * SECONDS_TO_REPORT):
                    outcome = self._get("outcome")
                elif outcome and not outcome.status:
                    outcome = None
                self.store.set(f"left/{self.member.rank}", "")
        return outcome or self._silent_peer() or Outcome(FAILED, self.peers.lost_store)

    def _wait_for_plan(self) -> None:
        try:
            self.preparation.follow(lambda: self._has_heard("plan", "outcome"))
        except JobStopped as stop:
            self._report(outcome_of(stop))
            raise

    def _has_heard(self, *keys: str) -> bool:
        """Whether the leader has set one of the keys, or any process has fallen silent."""
        return bool(self.peers.fault) or any(self.store.check([key]) for key in keys)

    def _run_own_workers(self, plan: JobPlan) -> Outcome:
        member = self.member
        count = plan.world_size // member.processes
        first = WorkerInfo(
            rank=member.rank * count,
            local_rank=member.local_rank,
            threads=_threads_under_srun(count),
            host=member.host,
            port=member.port,
        )
        signals: list[int] = []
        with on_signals(signals.append):
            try:
                plan.check_visible()
                if count == 1 and can_run_here(plan):
                    outcome = run_among_peers(plan, first, signals, self._is_abandoned)
                else:
                    outcome = run_workers(plan, first, count, signals, self._is_abandoned)
            except Exception as error:
                outcome = outcome_of(error)
            if outcome.secondary:
                outcome = self._silent_peer() or outcome
            self._report(outcome)
        return outcome

    def _silent_peer(self) -> Outcome | None:
        fault = self.peers.lost_store if self.store.is_silent else self.peers.fault
        return Outcome(FAILED, fault) if fault else None

    def _report(self, outcome: Outcome) -> None:
        with suppress(dist.DistError):
            self._put(f"outcome/{self.member.rank}", outcome)
            if outcome.failed or (outcome.status and not self.store.check(["plan"])):
                self.store.set("abandoned", "")

    def _is_abandoned(self) -> bool:
        try:
            return bool(self.peers.fault) or self.store.check(["abandoned"])
        except dist.DistError:
            return True

    def _followers_keys(self, topic: str) -> list[str]:
        return [f"{topic}/{rank}" for rank in range(1, self.member.processes)]

    def _put(self, key: str, outcome: Outcome) -> None:
        self.store.set(key, json.dumps(asdict(outcome)))

    def _get(self, key: str) -> Outcome:
        return Outcome(**json.loads(self.store.get(key)))

    def _wait_for(self, keys: list[str], seconds: float) -> bool:
        """Wait for the keys, and return whether all were set in time."""
        return wait_until(lambda: self.store.check(keys), seconds)


def _open_store(member: Membership, seconds: float) -> dist.Store:
    serves_store = member.rank == 0 and not member.hosted
    if not serves_store:
        _wait_until_reachable(member, seconds)
    try:
        return dist.TCPStore(member.host, member.port, is_master=serves_store, timeout=timedelta(seconds=seconds))
    except dist.DistError as error:
        cause = str(error).splitlines()[0]
        raise JobFailed(f"the rendezvous at {member.host}:{member.port} failed: {cause} Set MASTER_PORT.") from None


def _wait_until_reachable(member: Membership, seconds: float) -> None:
    """Wait until the rendezvous takes connections. torch would wait too, but its wait cannot be interrupted."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((member.host, member.port), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                raise InputError(
                    f"the job's first node, {member.host}:{member.port}, cannot be reached: {error}. "
                    "Set MASTER_ADDR and MASTER_PORT."
                ) from None
        time.sleep(0.2)


def _threads_under_srun(workers: int) -> int | None:
    """Each worker's threads under srun, which gives a task its own cores for that task's workers to share."""
    cpus = os.environ.get("SLURM_CPUS_PER_TASK")
    if not cpus or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    return max(1, int(cpus) // workers)
