"""The process that a launcher starts for each worker: `python -m cluster.worker_main PLAN WORKER SCRATCH_FOLDER`."""

import json
import logging
import os
import shutil
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path
from threading import Thread

from cluster.core.outcomes import STOP_SIGNALS, JobStopped, Outcome, on_signals, outcome_of
from cluster.doctor.worker import examine
from cluster.families.training import train_worker
from cluster.launchers.plan import DoctorPlan, JobPlan, Plan, WorkerInfo, read_plan
from data_pipeline.core.progress import show_notes
from data_pipeline.core.warning import collected_warnings

LONGEST_MESSAGE = 5000
MOST_WARNINGS = 20
"""These two keep the outcome small. It has to fit a pipe that is read only after this process has ended."""


def _watch_launcher(signals: list[int], scratch: Path) -> None:
    """Each byte on stdin is the number of a signal. The end of stdin says that the launcher is gone."""
    while received := os.read(0, 1):
        signals.extend(received)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _work(plan: JobPlan, worker: WorkerInfo, scratch: Path, signals: list[int]) -> None:
    if isinstance(plan, Plan):
        train_worker(plan, worker, scratch, signals)
    else:
        assert isinstance(plan, DoctorPlan)
        examine(plan, worker, scratch, signals)


def main(plan: JobPlan, worker: WorkerInfo, scratch: Path) -> Outcome:
    signals: list[int] = []
    # This process is outside the terminal's foreground group, and still draws the progress bar.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    Thread(target=_watch_launcher, args=[signals, scratch], daemon=True).start()
    show_notes(logging.ERROR if worker.rank else logging.INFO)
    with on_signals(signals.append), collected_warnings() as warnings:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            _work(plan, worker, scratch, signals)
            return Outcome(warnings=warnings[:MOST_WARNINGS])
        except (Exception, JobStopped) as error:
            return outcome_of(error, f"worker {worker.rank}")


def _run_as_process() -> None:
    # Only the outcome goes to the launcher's pipe. Whatever a library prints goes to stderr.
    outcome_pipe = os.dup(1)
    os.dup2(2, 1)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    plan_text, worker_text, scratch = sys.argv[1:]
    outcome = main(read_plan(plan_text), WorkerInfo(**json.loads(worker_text)), Path(scratch))
    outcome = replace(outcome, message=outcome.message[-LONGEST_MESSAGE:])
    os.write(outcome_pipe, json.dumps(asdict(outcome)).encode())
    sys.stderr.flush()
    # After a failure, an orderly exit could wait for ever on the connections to the other workers.
    os._exit(outcome.status)


if __name__ == "__main__":
    _run_as_process()
