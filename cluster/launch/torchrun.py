"""A job under torchrun or srun. Rank 0 leads: it holds the run folder, and the other processes follow its plan.

They talk through a key-value store. The leader sets `plan`, and at the end `outcome`. Each process sets
`outcome/RANK` when its workers have ended, `abandoned` if they failed, and `left/RANK` once it has read `outcome`.
Before the plan, the leader may hand out a preparation's `tasks/ROUND/RANK`, which are answered by `done/ROUND/RANK`.
"""

import json
import logging
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import torch.distributed as dist

from cluster.launch.agent import run_workers
from cluster.launch.launcher import Launcher, Membership
from cluster.launch.machine import device_for_workers
from cluster.launch.node import SECONDS_BETWEEN_BEATS, can_run_here, run_among_peers
from cluster.launch.peers import LEADER_GONE, Peers, join_attempt
from cluster.launch.plan import JobPlan, LaunchOptions, Layout, WorkerInfo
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
    repeating,
    wait_until,
)
from data_pipeline.errors import InputError
from data_pipeline.preparation.journal import Advance, Joining, PreparationTask, Spread
from data_pipeline.progress import log, show_notes
from data_pipeline.storage.locations import absolute

SECONDS_TO_REPORT = 5
"""The longest wait for another process once the job is over, since that one may be dead."""
MAX_MESSAGE_BYTES = 8_000_000
"""The largest value that torch's store takes."""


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
        store = join_attempt(store, member, absolute(folder), options.wait_seconds)
        self.peers = Peers(store, member, options.heartbeat_timeout)
        self.followers = range(1, member.processes)
        self.restarted = self.peers.has("restarted")
        self.share = lambda own, joining: partial(self._share_tasks, own, joining)
        self.round = 0
        """How often the tasks of a preparation have been handed out."""

    def take_part(self, lead: Callable[[Launcher], dict[str, Any]]) -> dict[str, Any] | None:
        """Lead or follow. Every process ends with the leader's exit status, and only the leader has a result."""
        with repeating(self.peers.beat, SECONDS_BETWEEN_BEATS):
            if self.member.rank:
                self._follow().raise_for_status()
                return None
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
                    wait_until(lambda: self._all_have_set("left"), SECONDS_TO_REPORT)

    def layout(self, training: JobOptions) -> Layout:
        member = self.member
        if self.options.nodes not in (None, member.nodes):
            raise InputError(f"--nodes is {self.options.nodes}, but the job was started on {member.nodes}.")
        # A node's only process starts all of that node's workers.
        of_a_process = training.workers if member.processes == member.nodes else 1
        device = device_for_workers(training.device, of_a_process, self.options.wait_seconds)
        workers = of_a_process * ceil(member.processes / member.nodes)
        if training.workers not in (1, workers):
            log.info(f"each of the job's {member.processes} processes is one worker, so --workers is left aside.")
        return Layout(nodes=member.nodes, workers=workers, world_size=of_a_process * member.processes, device=device)

    def run(self, plan: JobPlan) -> Outcome:
        self.peers.set("plan", pickle.dumps(plan))
        outcomes = [self._run_own_workers(plan)]
        if not outcomes[0].status and not plan.ends_with_rank_0:
            try:
                wait_until(lambda: self._is_abandoned() or self._all_have_set("outcome"))
            except JobStopped:
                self.peers.set("abandoned")
                raise
            outcomes += self._followers_outcomes()
        elif outcomes[0].failed:
            # The cause may lie with another process.
            with suppress(dist.DistError), ignoring_signals():
                outcomes += self._followers_outcomes()
        return first_cause(outcomes)

    def _followers_outcomes(self) -> Iterator[Outcome]:
        wait_until(lambda: self._all_have_set("outcome"), SECONDS_TO_REPORT)
        for rank in self.followers:
            gone = Outcome(FAILED, f"{self.peers.name(rank)} has gone, or does not answer.")
            yield self._get(f"outcome/{rank}") if self.peers.has(f"outcome/{rank}") else gone

    def _follow(self) -> Outcome:
        outcome = None
        with suppress(dist.DistError):
            try:
                self._take_tasks(until=lambda: self._has_heard("plan", "outcome"))
            except JobStopped as stop:
                self._report(outcome_of(stop))
                raise
            with ignoring_signals():
                if self.peers.has("plan") and not self.peers.has("outcome"):
                    plan = replace(pickle.loads(self.peers.get("plan")), run=absolute(self.folder))
                    outcome = self._run_own_workers(plan)
                    if not outcome.status:
                        wait_until(lambda: self._has_heard("outcome"), pause=0.1)  # rank 0 still scores the test rows
                if wait_until(lambda: self.peers.has("outcome"), 2 * SECONDS_TO_REPORT):
                    outcome = self._get("outcome")
                elif outcome and not outcome.status:
                    outcome = None
                self.peers.set(f"left/{self.member.rank}")
        return outcome or Outcome(FAILED, self.peers.fault or LEADER_GONE)

    def _share_tasks(self, own: Spread, joining: Joining, tasks: Sequence[PreparationTask], advance: Advance) -> Any:
        """Have every process run its share of a preparation's tasks, then run here whichever are still to do.

        No result travels, since each task leaves its own in the journal. So a follower that fails, or does not see
        the same files, only costs time, and every error is raised by the leader.
        """
        processes = self.member.processes
        messages = {rank: pickle.dumps((joining, tasks[rank::processes])) for rank in self.followers}
        if len(tasks) > 1 and max(map(len, messages.values())) <= MAX_MESSAGE_BYTES and not self._is_abandoned():
            for rank, message in messages.items():
                self.peers.set(f"tasks/{self.round}/{rank}", message)
            with suppress(Exception):
                _run_until(self._is_abandoned, own(tasks[::processes], advance))
            # None may still write once an error has cleared the folder.
            answers = [f"done/{self.round}/{rank}" for rank in self.followers if rank < len(tasks)]
            self.round += 1
            wait_until(lambda: self._is_abandoned() or self.peers.has(*answers))
        return own(tasks, advance)

    def _take_tasks(self, until: Callable[[], bool]) -> None:
        """Run this follower's share of each round of a preparation."""
        rank = self.member.rank
        spread = None
        with ExitStack() as stack:
            while True:
                wait_until(lambda: until() or self.peers.has(f"tasks/{self.round}/{rank}"), pause=0.1)
                if until():
                    return
                try:
                    joining, tasks = pickle.loads(self.peers.get(f"tasks/{self.round}/{rank}"))
                    spread = spread or stack.enter_context(joining())
                    _run_until(until, spread(tasks, abs))
                except Exception:
                    stack.close()  # which ends the tasks that still run
                    spread = None
                self.peers.set(f"done/{self.round}/{rank}")
                self.round += 1

    def _run_own_workers(self, plan: JobPlan) -> Outcome:
        member = self.member
        count = plan.world_size // member.processes
        # srun gives a task its own cores, which that task's workers share.
        cpus = None if "TORCHELASTIC_RUN_ID" in os.environ else os.environ.get("SLURM_CPUS_PER_TASK")
        first = WorkerInfo(
            rank=member.rank * count,
            local_rank=member.local_rank,
            threads=max(1, int(cpus) // count) if cpus else None,
            host=member.host,
            port=member.port,
        )
        with on_signals() as signals:
            try:
                plan.check_visible()
                if count == 1 and can_run_here(plan):
                    outcome = run_among_peers(plan, first, signals, self._is_abandoned)
                else:
                    outcome = run_workers(plan, first, count, signals, self._is_abandoned)
            except Exception as error:
                outcome = outcome_of(error)
            if outcome.secondary and self.peers.fault:
                outcome = Outcome(FAILED, self.peers.fault)
            self._report(outcome)
        return outcome

    def _report(self, outcome: Outcome) -> None:
        with suppress(dist.DistError):
            self._put(f"outcome/{self.member.rank}", outcome)
            if outcome.failed or (outcome.status and not self.peers.has("plan")):
                self.peers.set("abandoned")

    def _has_heard(self, *keys: str) -> bool:
        """Whether one of the keys is set, or any process has fallen silent."""
        return bool(self.peers.fault) or any(map(self.peers.has, keys))

    def _is_abandoned(self) -> bool:
        try:
            return self._has_heard("abandoned")
        except dist.DistError:
            return True

    def _all_have_set(self, topic: str) -> bool:
        return self.peers.has(*(f"{topic}/{rank}" for rank in self.followers))

    def _put(self, key: str, outcome: Outcome) -> None:
        self.peers.set(key, json.dumps(asdict(outcome)))

    def _get(self, key: str) -> Outcome:
        return Outcome(**json.loads(self.peers.get(key)))


def _run_until(ends: Callable[[], bool], results: Iterator[Any]) -> None:
    for _ in results:
        if ends():
            return


def _open_store(member: Membership, seconds: float) -> dist.Store:
    serves_store = member.rank == 0 and not member.hosted
    deadline = time.monotonic() + seconds
    while not serves_store:  # torch would wait for the store too, but its wait cannot be interrupted
        try:
            socket.create_connection((member.host, member.port), timeout=5).close()
            break
        except OSError as error:
            if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                fault = f"the job's first node, {member.host}:{member.port}, cannot be reached: {error}."
                raise InputError(f"{fault} Set MASTER_ADDR and MASTER_PORT.") from None
        time.sleep(0.2)
    try:
        return dist.TCPStore(member.host, member.port, is_master=serves_store, timeout=timedelta(seconds=seconds))
    except dist.DistError as error:
        cause = str(error).splitlines()[0]
        raise JobFailed(f"the rendezvous at {member.host}:{member.port} failed: {cause} Set MASTER_PORT.") from None
