"""Run one node's workers, in this process or as children of a fork server, and watch their heartbeats."""

import atexit
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread, main_thread

from threadpoolctl import threadpool_limits

from cluster.launch import watchdog
from cluster.launch.fork_server import PROGRAM, ForkServer, fork_server
from cluster.launch.machine import ON_LOOPBACK, cores, python_environment
from cluster.launch.plan import DoctorPlan, JobPlan, WorkerInfo
from cluster.outcomes import (
    FAILED,
    SIGNALLED,
    STOP_SIGNALS,
    JobStopped,
    Outcome,
    first_cause,
    interrupted_twice,
    on_signals,
    outcome_of,
)
from data_pipeline.storage.locations import fence_off

SECONDS_BETWEEN_BEATS = 0.5
LONGEST_TICK = 1.0
ADVICE = "If it is only slow, raise --heartbeat-timeout."
MALLOC = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 256 << 20}
"""Settings for glibc, whose defaults map and unmap every large tensor. That costs more than the arithmetic on it."""
HEARTBEAT = b"\n"
SECONDS_TO_DIE = 30
MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
"""glibc's number for each of the settings in `MALLOC`."""
SECONDS_FOR_PEERS = 5
"""The watchdog waits this much longer than the other processes do, so that they can first name this one."""


class Silence:
    """The time since the last heartbeat, as far as this process has been awake to hear one.

    A job that is suspended as a whole, as by SLURM or a laptop's lid, is therefore not taken for frozen.
    """

    def __init__(self, timeout: float, grace: float = 0.0) -> None:
        """Start counting. grace: further seconds for the first heartbeat."""
        self.timeout = timeout
        self.seconds = 0.0
        self._limit = timeout + grace
        self._ticked_at = time.monotonic()

    def end(self) -> None:
        self.seconds = 0.0
        self._limit = self.timeout

    def is_too_long(self) -> bool:
        """Whether the silence has passed its limit. Call this at least once a second."""
        now = time.monotonic()
        self.seconds += min(now - self._ticked_at, LONGEST_TICK)
        self._ticked_at = now
        return self.seconds > self._limit


def start_heartbeat(beat: Callable[[], object], longest_wait: float) -> None:
    """Call `beat` on a thread, except while the main thread has been blocked for over `longest_wait` seconds."""

    def keep_beating() -> None:
        blocked = Silence(longest_wait)
        used = _main_threads_seconds()
        while True:
            used_before, used = used, _main_threads_seconds()
            if used > used_before:
                blocked.end()
            if not blocked.is_too_long():
                beat()
            time.sleep(SECONDS_BETWEEN_BEATS)

    Thread(target=keep_beating, daemon=True).start()


def _main_threads_seconds() -> float:
    """The main thread's CPU time. Only Linux tells that to another thread, so elsewhere it never seems blocked."""
    if sys.platform != "linux":
        return time.monotonic()
    return time.clock_gettime(time.pthread_getcpuclockid(main_thread().ident or 0))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def name_process(rank: int) -> None:
    with suppress(OSError):  # Linux alone lets a process choose the name that `top` shows
        Path("/proc/self/comm").write_text(f"t2g-rank-{rank}")


def worker_environment(workers: int, worker: WorkerInfo) -> dict[str, str]:
    """The variables that a node's `workers` share."""
    defaults = {name: str(size) for name, size in MALLOC.items()}
    defaults["OMP_NUM_THREADS"] = str(max(1, cores() // workers))
    fixed = {"OMP_NUM_THREADS": str(worker.threads)} if worker.threads else {}
    if worker.host is None:
        fixed |= ON_LOOPBACK  # a local run listens nowhere else
    return defaults | python_environment() | fixed


class _Worker:
    """The launcher's end of a worker's socket. Signals go out, and heartbeats and one outcome come in."""

    def __init__(self, rank: int, connection: socket.socket, plan: JobPlan) -> None:
        self.rank = rank
        self.connection = connection
        self.connection.setblocking(False)
        # Loading a library from a slow filesystem holds up all of a process's threads.
        self.silence = Silence(plan.heartbeat_timeout, grace=plan.wait_seconds)
        self.is_frozen = False
        self.report = b""

    def listen(self) -> None:
        self._receive()
        self.is_frozen = self.silence.is_too_long()

    def _receive(self) -> None:
        with suppress(OSError):
            while received := self.connection.recv(1 << 16):
                self.silence.end()
                self.report += received.replace(HEARTBEAT, b"")

    def send_signal(self, number: int) -> None:
        with suppress(OSError):
            self.connection.send(bytes([number]))

    def close(self) -> None:
        """Wait for the end of the socket, which comes once the worker has exited."""
        self.connection.settimeout(SECONDS_TO_DIE)
        self._receive()
        self.connection.close()

    def outcome(self, code: int | None) -> Outcome:
        """The worker's own report, or else what its silence or its exit code tells."""
        with suppress(ValueError):
            return Outcome(**json.loads(self.report))
        if code is not None:
            return _outcome_of_exit(f"worker {self.rank}", code)
        if self.is_frozen:
            silence = f"it has sent no heartbeat for {self.silence.seconds:.0f} s"
            name = f"worker {self.rank} on {socket.gethostname()}"
            return Outcome(FAILED, f"{name} is frozen: {silence}. {ADVICE}")
        return Outcome(FAILED, f"worker {self.rank} was ended, since another part of the job had gone.", secondary=True)


def _preloads(plan: JobPlan) -> bool:
    """Whether the fork server loads the libraries. Neither CUDA nor the frameworks of macOS survive a fork."""
    return plan.device == "cpu" and sys.platform == "linux"


def load_ahead(plan: JobPlan, first: WorkerInfo) -> None:
    """Start the fork server that `run_workers` will use, without waiting for it."""
    if _preloads(plan):
        with fork_server(worker_environment(plan.workers, first), True, STOP_SIGNALS) as server:
            server.fork((plan.to_json(), ""), [], stderr=2)


def run_workers(
    plan: JobPlan,
    first: WorkerInfo,
    count: int,
    signals: list[int],
    is_abandoned: Callable[[], bool] = lambda: False,
    stderr: int = 2,
) -> Outcome:
    """Run `count` workers, from the rank of `first` on, until all have ended, one has failed, or the job is abandoned.

    signals: a list that grows. Each is passed on to the workers.
    """
    infos = [replace(first, rank=first.rank + i, local_rank=first.local_rank + i) for i in range(count)]
    environment = worker_environment(plan.workers, first)
    workers: list[_Worker] = []
    with TemporaryDirectory(prefix="t2g-") as scratch:
        try:
            with fork_server(environment, _preloads(plan), STOP_SIGNALS) as server:
                connections = server.fork((plan.to_json(), scratch), [asdict(info) for info in infos], stderr)
                workers = [_Worker(info.rank, each, plan) for info, each in zip(infos, connections, strict=True)]
                exit_codes, servers_code = _supervise(server, workers, signals, is_abandoned)
        finally:
            for worker in workers:
                worker.close()
    if interrupted_twice(signals) and None in exit_codes:
        return Outcome(SIGNALLED + signal.SIGINT)
    if servers_code is not None and None in exit_codes:
        return _outcome_of_exit(f"the parent of the workers on {socket.gethostname()}", servers_code)
    return first_cause(worker.outcome(code) for worker, code in zip(workers, exit_codes, strict=True))


def _supervise(
    server: ForkServer, workers: list[_Worker], signals: list[int], is_abandoned: Callable[[], bool]
) -> tuple[list[int | None], int | None]:
    """Watch the workers, and return their exit codes and the server's, with None for a process that still runs."""
    forwarded = 0
    while True:
        servers_code = server.poll()
        exit_codes = list(server.exit_codes)
        running = [worker for worker, code in zip(workers, exit_codes, strict=True) if code is None]
        for worker in running:
            worker.listen()
        one_failed = servers_code is not None or any(code and code < SIGNALLED for code in exit_codes)
        one_froze = any(worker.is_frozen for worker in running)
        if not running or one_failed or one_froze or interrupted_twice(signals) or is_abandoned():
            return exit_codes, servers_code
        for number in signals[forwarded:]:
            for worker in running:
                worker.send_signal(number)
            forwarded += 1
        time.sleep(0.05)


def _outcome_of_exit(name: str, code: int) -> Outcome:
    if code - SIGNALLED in STOP_SIGNALS:
        return Outcome(code)
    if code < 0:
        hint = " Did the machine run out of memory?" if code == -signal.SIGKILL else ""
        return Outcome(FAILED, f"{name} died of {signal.Signals(-code).name}.{hint}")
    return Outcome(FAILED, f"{name} ended with status {code}.")


def can_run_here(plan: JobPlan) -> bool:
    """Whether the job can run in this process. A doctor's worker would end it, and it can have one default group."""
    distributed = sys.modules.get("torch.distributed")
    return not isinstance(plan, DoctorPlan) and not (distributed and distributed.is_initialized())


def tune_malloc() -> None:
    """Give this process the settings that a new worker gets as variables."""
    with suppress(AttributeError):  # only glibc has it
        for name, number in MALLOPT.items():
            ctypes.CDLL(None).mallopt(number, int(os.environ.get(name, MALLOC[name])))


def _work(plan: JobPlan, worker: WorkerInfo, signals: list[int]) -> Outcome:
    tune_malloc()
    with TemporaryDirectory(prefix="t2g-") as scratch:
        return import_module(PROGRAM).work(plan, worker, Path(scratch), signals)


def run_alone(plan: JobPlan) -> Outcome:
    """Be a job's only worker, on the caller's own thread."""
    signals: list[int] = []

    def hear(number: int) -> None:
        signals.append(number)
        if interrupted_twice(signals):
            raise JobStopped(signal.SIGINT)

    with on_signals(hear):
        return _work(plan, WorkerInfo(), signals)


def run_among_peers(plan: JobPlan, worker: WorkerInfo, signals: list[int], is_abandoned: Callable[[], bool]) -> Outcome:
    """Be one of a job's workers. That takes a thread, since no collective can be called off when a peer is lost."""
    import torch
    import torch.distributed as dist

    name_process(worker.rank)
    threads = os.environ["OMP_NUM_THREADS"] = worker_environment(plan.workers, worker)["OMP_NUM_THREADS"]
    result: Future[Outcome] = Future()

    def work() -> None:
        try:
            torch.set_num_threads(int(threads))
            with threadpool_limits(int(threads), "blas"):
                outcome = _work(plan, worker, signals)
            if not outcome.failed and dist.is_initialized():
                dist.destroy_process_group()
        except BaseException as error:
            outcome = outcome_of(error)
        result.set_result(outcome)

    thread = Thread(target=work, daemon=True)
    with _watched(plan.heartbeat_timeout + SECONDS_FOR_PEERS) as beat:
        thread.start()
        while not (wait([result], SECONDS_BETWEEN_BEATS).done or interrupted_twice(signals) or is_abandoned()):
            beat()
    if not result.done() or result.result().failed:
        fence_off(thread)
        atexit.register(os._exit, FAILED)  # an orderly exit could wait for ever on the connections to the others
    if result.done():
        return result.result()
    if interrupted_twice(signals):
        return Outcome(SIGNALLED + signal.SIGINT)
    return Outcome(FAILED, f"worker {worker.rank} was ended, since another part of the job had gone.", secondary=True)


@contextmanager
def _watched(timeout: float) -> Iterator[Callable[[], object]]:
    """Start the watchdog, and yield the function that sends it a heartbeat."""
    command = [sys.executable, "-I", "-S", watchdog.__file__, str(timeout)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as process:
        assert process.stdin
        yield partial(process.stdin.write, HEARTBEAT)
