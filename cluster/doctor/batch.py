"""The doctor under SLURM: submit the script that a job would get, with the doctor as its command, and wait."""

import json
import shlex
import time
from dataclasses import replace
from math import ceil
from pathlib import Path
from secrets import token_hex

from cluster.doctor.folder import CheckFailed, failing_as, held_folder
from cluster.doctor.options import DoctorOptions
from cluster.doctor.report import Check
from cluster.launchers import slurm
from cluster.launchers.options import LaunchOptions
from data_pipeline.core.progress import log
from data_pipeline.storage.locations import absolute, is_url, names_in
from t2g.devices.wheels import require_gpu_build

ANSWER_FILE = "answer.json"
LOG_FILE = "job.log"
SPARE_MINUTES = 5
SECONDS_TO_REPORT = 15
SECONDS_BETWEEN_POLLS = 1
LOG_LINES_SHOWN = 8


def batch_script(out: Path, options: DoctorOptions, launching: LaunchOptions, *preamble: str) -> str:
    arguments = ["doctor", f"--out={absolute(out)}", f"--device={options.device}", f"--workers={options.workers}"]
    arguments += [f"--wait-minutes={launching.wait_minutes:g}", "--json"]
    gpus = slurm.gpu_request(launching, options.workers, options.device)
    return slurm.sbatch_script(arguments, launching, launching.nodes or 1, options.workers, gpus, *preamble)


def examine_in_batch_job(place: Path, options: DoctorOptions, launching: LaunchOptions) -> list[Check]:
    with failing_as("resources"):
        if options.device == "gpu":
            require_gpu_build()
    slurm.check(batch_script(place, options, launching))
    # A batch script cannot write to S3. A real job's log goes to the working directory too.
    with held_folder(Path.cwd() if is_url(place) else place, token_hex(8)) as folder:
        answer = shlex.quote(str(folder / ANSWER_FILE))
        log_file = shlex.quote(str(folder / LOG_FILE))
        # A short limit lets the job into gaps that the real one would not fit.
        minutes = ceil(launching.wait_minutes) + SPARE_MINUTES
        if launching.time and slurm.limit_seconds(launching.time):
            minutes = min(minutes, ceil(slurm.limit_seconds(launching.time) / 60))
        short = replace(launching, time=str(minutes), directive=(*launching.directive, "output=/dev/null"))
        job = slurm.submit(batch_script(place, options, short, f"exec >{answer} 2>{log_file}"))["slurm_job"]
        log.info(f"waiting for SLURM job {job}.")
        try:
            _await_job(job, folder, launching.wait_seconds)
        finally:
            slurm.cancel(job)
        return [Check("launcher", True, f"SLURM ran job {job}"), *_read_answer(job, folder)]


def _await_job(job: str, folder: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while slurm.queue_state(job) in ("PENDING", "CONFIGURING"):
        if time.monotonic() > deadline:
            raise CheckFailed(
                "launcher",
                f"SLURM accepts the job, but it was still queued after {seconds:.0f} s, so no node was checked. "
                "Raise --wait-minutes, or run 't2g doctor' under srun.",
            )
        time.sleep(SECONDS_BETWEEN_POLLS)
    deadline = time.monotonic() + seconds + SECONDS_TO_REPORT
    while slurm.queue_state(job) and time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_POLLS)


def _read_answer(job: str, folder: Path) -> list[Check]:
    if LOG_FILE not in names_in(folder):
        raise CheckFailed(
            "folder",
            f"SLURM job {job} wrote nothing to {folder.parent}. Name a folder that all nodes share, with --out.",
        )
    try:
        checks = json.loads((folder / ANSWER_FILE).read_text())["checks"]
    except ValueError:
        last_lines = (folder / LOG_FILE).read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        fault = f"SLURM job {job} gave no answer. Install table2graph where the nodes see it, or raise --wait-minutes."
        raise CheckFailed("launcher", "\n".join([fault, *last_lines])) from None
    return [Check(**check) for check in checks]
