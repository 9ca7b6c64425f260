"""What each worker does, and the process around it where `cluster.launch.fork_server` forks one."""

import json
import logging
import os
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import Any

from cluster.doctor.worker import examine
from cluster.families.train_worker import load_trainer, train_worker
from cluster.launch.machine import threads
from cluster.launch.node import HEARTBEAT, name_process, start_heartbeat
from cluster.launch.plan import DoctorPlan, JobPlan, Plan, ScoringPlan, WorkerInfo, read_plan
from cluster.outcomes import STOP_SIGNALS, JobStopped, Outcome, outcome_of
from data_pipeline.progress import collected_warnings, show_notes

LONGEST_MESSAGE = 5000
MAX_WARNINGS = 20

Job = tuple[str, str]
"""The plan as JSON, and the node's scratch folder."""


def preload(job: Job) -> None:
    """Load what the job's workers share. The doctor's load their own libraries, since that is one of their checks."""
    plan = read_plan(job[0])
    if isinstance(plan, Plan):
        load_trainer(plan)
    elif isinstance(plan, ScoringPlan):
        import_module("torch")  # and not Polars, which has to start in the process that uses it


def run(job: Job, info: dict[str, Any], launcher: socket.socket) -> int:
    """Do one worker's part, and send its outcome to the launcher. Returns the exit status."""
    plan_text, scratch = job
    worker = WorkerInfo(**info)
    os.environ.update(RANK=str(worker.rank), LOCAL_RANK=str(worker.local_rank))
    name_process(worker.rank)
    outcome = _outcome(read_plan(plan_text), worker, Path(scratch), launcher)
    outcome = replace(outcome, message=outcome.message[-LONGEST_MESSAGE:])
    sys.stdout.flush()
    sys.stderr.flush()
    with suppress(ConnectionError):
        launcher.sendall(json.dumps(asdict(outcome)).encode())
    return outcome.status


def _outcome(plan: JobPlan, worker: WorkerInfo, scratch: Path, launcher: socket.socket) -> Outcome:
    signals: list[int] = []
    Thread(target=_watch_launcher, args=[launcher, signals, scratch], daemon=True).start()
    show_notes(logging.ERROR if worker.rank else logging.INFO)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return work(plan, worker, scratch, signals, lambda: start_heartbeat(lambda: _beat(launcher), plan.wait_seconds))


def work(
    plan: JobPlan, worker: WorkerInfo, scratch: Path, signals: list[int], on_loaded: Callable[[], None] = lambda: None
) -> Outcome:
    """Do one worker's part. on_loaded: is called once the libraries are loaded, which holds up all threads."""
    with collected_warnings() as warnings:
        try:
            if isinstance(plan, Plan):
                load_trainer(plan)
                on_loaded()
                train_worker(plan, worker, scratch, signals)
            elif isinstance(plan, ScoringPlan):
                os.environ.setdefault("POLARS_MAX_THREADS", str(threads()))
                from cluster.inference.distributed_predict import score_parts

                on_loaded()
                score_parts(plan, worker, signals)
            else:
                assert isinstance(plan, DoctorPlan)
                examine(plan, worker, scratch, signals)  # which keeps a deadline of its own
            return Outcome(warnings=warnings[:MAX_WARNINGS])
        except (Exception, JobStopped) as error:
            return outcome_of(error, f"worker {worker.rank}")


def _beat(launcher: socket.socket) -> None:
    with suppress(ConnectionError):
        launcher.send(HEARTBEAT)


def _watch_launcher(launcher: socket.socket, signals: list[int], scratch: Path) -> None:
    """Receive the launcher's signals, a byte each. Exit when the socket ends, since the launcher is then gone."""
    with suppress(ConnectionError):
        while received := launcher.recv(1):
            signals.extend(received)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)
