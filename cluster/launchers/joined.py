"""A job under torchrun or srun. The first process leads: it holds the run folder, and the others follow its plan."""

import json
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from cluster.core.options import JobOptions
from cluster.core.outcomes import FAILED, JobFailed, JobStopped, Outcome, first_cause, on_signals, outcome_of
from cluster.launchers.attempts import join_attempt
from cluster.launchers.local import Launcher
from cluster.launchers.membership import Membership
from cluster.launchers.node import run_workers
from cluster.launchers.options import LaunchOptions
from cluster.launchers.plan import JobPlan, Layout, WorkerInfo, read_plan
from cluster.machine.devices import device_for_workers
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log, show_notes
from data_pipeline.storage.locations import absolute

SECONDS_TO_REPORT = 5
"""Once the job is over, no process waits longer than this for another, which may be dead."""


class JoinedLauncher(Launcher):
    """One process's part in the job. folder: what the job writes, as this process names it."""

    def __init__(self, options: LaunchOptions, member: Membership, folder: Path) -> None:
        super().__init__(options)
        self.member = member
        self.folder = folder
        if member.rank:
            show_notes(logging.CRITICAL if member.local_rank else logging.ERROR)
        serves, timeout = member.rank == 0 and not member.hosted, timedelta(minutes=options.wait_minutes)
        if not serves:
            self._reach(timeout.total_seconds())
        try:
            store = dist.TCPStore(member.host, member.port, is_master=serves, timeout=timeout)
        except dist.DistError as error:
            cause = str(error).splitlines()[0]
            raise JobFailed(f"the job cannot meet at {member.host}:{member.port}: {cause} Set MASTER_PORT.") from None
        attempt = join_attempt(store, member, absolute(folder), timeout.total_seconds())
        self.store = attempt.store
        self.restarted = attempt.restarted

    def _reach(self, seconds: float) -> None:
        """Waits here, since torch's own wait cannot be interrupted."""
        member, deadline = self.member, time.monotonic() + seconds
        while True:
            try:
                return socket.create_connection((member.host, member.port), timeout=5).close()
            except OSError as error:
                if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                    raise InputError(
                        f"the job's first node, {member.host}:{member.port}, cannot be reached: {error}. "
                        "Set MASTER_ADDR and MASTER_PORT."
                    ) from None
            time.sleep(0.2)

    def take_part(self, lead: Callable[[Launcher], dict[str, Any]]) -> dict[str, Any] | None:
        """Every process ends with the leader's exit status. Only the leader has a result."""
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
            with suppress(dist.DistError), on_signals(bool):
                self._put("outcome", outcome)
                # The store may live in this process.
                self._await([f"left/{rank}" for rank in range(1, self.member.processes)], SECONDS_TO_REPORT)

    def layout(self, training: JobOptions) -> Layout:
        member = self.member
        if self.options.nodes not in (None, member.nodes):
            raise InputError(f"--nodes is {self.options.nodes}, but the job was started on {member.nodes}.")
        if member.processes == member.nodes:
            workers, size = training.workers, training.workers * member.nodes
            device = device_for_workers(training.device, workers, self.options.wait_seconds)
        else:
            workers, size = -(-member.processes // member.nodes), member.processes
            device = device_for_workers(training.device, 1, self.options.wait_seconds)
            if training.workers not in (1, workers):
                log.info(f"each of the job's {size} processes is one worker, so --workers is left aside.")
        return Layout(nodes=member.nodes, workers=workers, world_size=size, device=device)

    def run(self, plan: JobPlan) -> Outcome:
        self.store.set("plan", plan.to_json())
        endings = [self._work(plan)]
        with suppress(dist.DistError), on_signals(bool):
            keys = [f"ending/{rank}" for rank in range(1, self.member.processes)]
            if endings[0].failed:
                self._await(keys, SECONDS_TO_REPORT)
                endings += [Outcome(**self._get(key)) for key in keys if self.store.check([key])]
        return first_cause(endings)

    def _follow(self) -> Outcome:
        ending = Outcome(FAILED, "the job's first process has gone.")
        with suppress(dist.DistError):
            try:
                while not any(self.store.check([key]) for key in ("plan", "outcome")):
                    time.sleep(0.1)
            except JobStopped as stop:
                self._report(outcome_of(stop))
                raise
            with on_signals(bool):
                if not self.store.check(["outcome"]):
                    ending = self._work(replace(read_plan(self.store.get("plan")), run=absolute(self.folder)))
                # After a success the leader's worker still scores the test rows.
                if self._await(["outcome"], 2 * SECONDS_TO_REPORT if ending.status else float("inf")):
                    ending = Outcome(**self._get("outcome"))
                self.store.set(f"left/{self.member.rank}", "")
        return ending

    def _work(self, plan: JobPlan) -> Outcome:
        member, count = self.member, plan.world_size // self.member.processes
        worker = WorkerInfo(rank=member.rank * count, local_rank=member.local_rank, host=member.host, port=member.port)
        signals: list[int] = []
        with on_signals(signals.append):
            try:
                plan.check_visible()
                ending = run_workers(plan, _with_threads(worker, count), count, signals, self._abandoned)
            except Exception as error:
                ending = outcome_of(error)
            self._report(ending)
        return ending

    def _report(self, ending: Outcome) -> None:
        with suppress(dist.DistError):
            self._put(f"ending/{self.member.rank}", ending)
            if ending.failed or (ending.status and not self.store.check(["plan"])):
                self.store.set("abandoned", "")

    def _abandoned(self) -> bool:
        try:
            return self.store.check(["abandoned"])
        except dist.DistError:
            return True

    def _put(self, key: str, ending: Outcome) -> None:
        self.store.set(key, json.dumps(asdict(ending)))

    def _get(self, key: str) -> dict[str, Any]:
        return json.loads(self.store.get(key))

    def _await(self, keys: list[str], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (found := self.store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return found


def _with_threads(worker: WorkerInfo, count: int) -> WorkerInfo:
    """srun gives a task its own cores, which that task's workers share."""
    if "TORCHELASTIC_RUN_ID" in os.environ or not (cpus := os.environ.get("SLURM_CPUS_PER_TASK")):
        return worker
    return replace(worker, threads=max(1, int(cpus) // count))
