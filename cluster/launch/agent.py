"""A node's agent: the process in which torch's launcher starts the workers, after it has loaded their libraries once.

The command cannot call `start_processes` itself. A fork after Polars or Ray has started can deadlock, and the other
start methods would run the user's script again. This file is also the agent's program.
"""

import atexit
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, NoReturn

from cluster.launch.machine import python_environment
from cluster.launch.node import PROGRAM, given_up, run_watched, worker_variables
from cluster.launch.plan import DoctorPlan, JobPlan, WorkerInfo
from cluster.launch.watchdog import Silence
from cluster.outcomes import (
    FAILED,
    SIGNALLED,
    STOP_SIGNALS,
    Outcome,
    first_cause,
    interrupted_twice,
    on_signals,
    outcome_of,
)
from data_pipeline.progress import show_notes

SECONDS_BETWEEN_POLLS = 0.05
SECONDS_TO_DIE = 30
STARTED = "started"
"""What the agent sends once the workers exist. The job's outcome follows it."""


class Agent:
    """The command's end of an agent, which runs one job at a time. It shares a process group with its workers."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.connection, agents_end = Pipe()
        with agents_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(agents_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[agents_end.fileno()],
                env=environment,
                process_group=0,
            )

    def start(self, plan: JobPlan, workers: list[WorkerInfo], scratch: str) -> None:
        """Have the agent load the plan's libraries, and start these workers."""
        with suppress(ConnectionError):  # `outcome` tells of an agent that has died
            self.connection.send((plan, workers, scratch, Path.cwd()))
            send_handle(self.connection, 2, self.process.pid)

    def outcome(self, plan: JobPlan, signals: list[int], is_abandoned: Callable[[], bool]) -> Outcome:
        """Wait for the job's end, and pass on the first of the signals."""
        loading: Silence | None = Silence(plan.wait_seconds)
        has_signalled = False
        while self.process.poll() is None:
            with suppress(EOFError, ConnectionError):
                while self.connection.poll(SECONDS_BETWEEN_POLLS):
                    if (message := self.connection.recv()) != STARTED:
                        return message
                    loading = None
            if interrupted_twice(signals) or is_abandoned():
                return given_up(signals)
            if loading and signals:
                return Outcome(SIGNALLED + signals[0])
            if loading and loading.is_too_long():
                fault = f"the workers' libraries did not load on {socket.gethostname()} in time."
                return Outcome(FAILED, f"{fault} If it is only slow, raise --wait-minutes.")
            if signals and not has_signalled:
                self.process.send_signal(signals[0])
                has_signalled = True
        return _outcome_of_exit(f"the parent of the workers on {socket.gethostname()}", self.process.returncode)

    def kill(self) -> None:
        """End the agent and all that it has started. Forked workers hold its connection open until they have gone."""
        with suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        with self.connection, suppress(EOFError, ConnectionError):
            while self.connection.poll(SECONDS_TO_DIE):
                self.connection.recv_bytes()


_kept: dict[str, Agent] = {}
"""The agent that waits for the next job, under all that it has inherited."""


def _take_agent(plan: JobPlan, first: WorkerInfo) -> tuple[str, Agent]:
    """The kept agent if a new one would be the same, or else a new one. Also returns its key in `_kept`."""
    environment = python_environment() | worker_variables(plan.workers, first)
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
    inherited = repr((sorted(environment.items()), cores, os.getpid()))
    if inherited in _kept and _kept[inherited].process.poll() is None:
        return inherited, _kept.pop(inherited)
    end_kept_agent()
    return inherited, Agent(environment)


@atexit.register
def end_kept_agent() -> None:
    while _kept:
        _kept.popitem()[1].kill()


def load_ahead(plan: JobPlan) -> None:
    """Start the agent that `run_workers` will use, without waiting for it."""
    inherited, agent = _take_agent(plan, WorkerInfo())
    agent.start(plan, [], "")
    _kept[inherited] = agent


def run_workers(
    plan: JobPlan, first: WorkerInfo, count: int, signals: list[int], is_abandoned: Callable[[], bool] = lambda: False
) -> Outcome:
    """Run `count` workers, from the rank of `first` on, until all have ended, one has failed, or the job is abandoned.

    signals: a list that grows.
    """
    workers = [replace(first, rank=first.rank + i, local_rank=first.local_rank + i) for i in range(count)]
    inherited, agent = _take_agent(plan, first)
    with TemporaryDirectory(prefix="t2g-") as scratch:
        try:
            agent.start(plan, workers, scratch)
            outcome = agent.outcome(plan, signals, is_abandoned)
            if not outcome.status and not signals:
                end_kept_agent()
                _kept[inherited] = agent
            return outcome
        finally:
            if agent not in _kept.values():
                agent.kill()


def _outcome_of_exit(name: str, code: int) -> Outcome:
    if code - SIGNALLED in STOP_SIGNALS or -code in STOP_SIGNALS:
        return Outcome(code if code > 0 else SIGNALLED - code)
    if code < 0:
        hint = " Did the machine run out of memory?" if code == -signal.SIGKILL else ""
        return Outcome(FAILED, f"{name} died of {signal.Signals(-code).name}.{hint}")
    return Outcome(FAILED, f"{name} ended with status {code}.")


def _serve(command: Connection) -> NoReturn:
    # The libraries' only threads at a fork are those of BLAS and of Arrow's allocator, which provide for it.
    warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
    # These processes are outside the terminal's foreground group, and still draw the progress bar.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        while True:
            plan, workers, scratch, folder = command.recv()
            stderr = recv_handle(command)
            for stream in (1, 2):  # the command's stdout is for its result alone
                os.dup2(stderr, stream)
            os.close(stderr)
            os.chdir(folder)
            with suppress(Exception):  # the same error comes again below, or in each worker, and is reported there
                import_module("torch")
                if _forks(plan):
                    import_module(PROGRAM).preload(plan)
            if workers:
                try:
                    outcome = _supervise(plan, workers, scratch, command)
                except Exception as error:
                    outcome = outcome_of(error)
                command.send(outcome)
    os._exit(0)  # an orderly exit would take a second to unload the libraries


def _forks(plan: JobPlan) -> bool:
    """Whether workers are forked. Neither CUDA nor macOS survives that, and a doctor's workers check their loading."""
    return plan.device == "cpu" and sys.platform == "linux" and not isinstance(plan, DoctorPlan)


def _supervise(plan: JobPlan, workers: list[WorkerInfo], scratch: str, command: Connection) -> Outcome:
    """Start the workers, pass signals on to them, and end them all once one has failed or the command has gone."""
    from torch.multiprocessing import ProcessExitedException, start_processes

    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    method = "fork" if _forks(plan) else "spawn"
    reports = multiprocessing.get_context(method).SimpleQueue()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a worker unblocks them once it has its handlers
    context = start_processes(_work, (plan, workers, scratch, reports), len(workers), join=False, start_method=method)

    def pass_on(number: int) -> None:
        for process in context.processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    outcomes: list[Outcome] = []
    with on_signals(pass_on):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        with suppress(ConnectionError):
            command.send(STARTED)
        has_ended = False
        while not has_ended:
            try:
                has_ended = context.join(SECONDS_BETWEEN_POLLS, grace_period=0) or any(x.failed for x in outcomes)
            except ProcessExitedException as death:
                has_ended = True
                outcomes.append(_outcome_of_death(workers[death.error_index], death.exit_code, scratch))
            while not reports.empty():
                outcomes.append(reports.get())
            if command.poll():  # which sends nothing during a job, so it has gone
                shutil.rmtree(scratch, ignore_errors=True)
                os.killpg(0, signal.SIGKILL)
    return first_cause(outcomes)


def _verdict_file(worker: WorkerInfo, scratch: str) -> Path:
    return Path(scratch, f"verdict-{worker.rank}")


def _outcome_of_death(worker: WorkerInfo, code: int, scratch: str) -> Outcome:
    with suppress(FileNotFoundError):
        if verdict := _verdict_file(worker, scratch).read_text().strip():
            return Outcome(FAILED, verdict)
    return _outcome_of_exit(f"worker {worker.rank}", code)


def _work(index: int, plan: JobPlan, workers: list[WorkerInfo], scratch: str, reports: Any) -> NoReturn:
    """Be one worker, and put its outcome into the queue `reports`."""
    worker = workers[index]
    Thread(target=_exit_with_agent, daemon=True).start()
    show_notes(logging.ERROR if worker.rank else logging.INFO)
    with on_signals() as signals, _verdict_file(worker, scratch).open("w") as verdict:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        reports.put(run_watched(plan, worker, scratch, signals, verdict.fileno()))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)  # after a failure, an orderly exit could wait for ever on the connections to the others


def _exit_with_agent() -> NoReturn:
    """Exit without saving if the agent is killed, since the run's lock may have gone too."""
    agent = multiprocessing.parent_process()
    assert agent
    agent.join()
    os._exit(FAILED)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
