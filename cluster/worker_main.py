"""The process that `launch` starts for each worker: `python -m cluster.worker_main PLAN WORKER SCRATCH_FOLDER`."""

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

LONGEST_MESSAGE, MOST_WARNINGS = 5000, 20
"""The report has to fit a pipe that is read only after this process has ended."""


def _watch_launcher(signals: list[int], scratch: Path) -> None:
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


if __name__ == "__main__":
    report = os.dup(1)
    os.dup2(2, 1)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    ending = main(read_plan(sys.argv[1]), WorkerInfo(**json.loads(sys.argv[2])), Path(sys.argv[3]))
    os.write(report, json.dumps(asdict(replace(ending, message=ending.message[-LONGEST_MESSAGE:]))).encode())
    # After a failure, an orderly exit could wait for ever on the connections to the other workers.
    sys.stderr.flush()
    os._exit(ending.status)
