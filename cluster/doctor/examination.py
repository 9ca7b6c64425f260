"""`t2g doctor` from outside: start its job under the launcher, and make one answer of what the workers found."""

import json
import os
import shlex
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from math import ceil
from pathlib import Path
from secrets import token_hex
from typing import Any, NoReturn

from cluster.launch import slurm
from cluster.launch.launcher import Launcher, launched, membership
from cluster.launch.machine import NETWORK_ADVICE
from cluster.launch.plan import SECONDS_TO_APPEAR, SHARING_ADVICE, DoctorPlan, LaunchOptions, job_folder
from cluster.options import DeviceOptions, JobOptions
from cluster.outcomes import FAILED, JobFailed, Outcome, outcome_of, wait_until
from data_pipeline.errors import InputError
from data_pipeline.options import option
from data_pipeline.progress import log
from data_pipeline.storage.atomic import make_folder, read_record, write_record
from data_pipeline.storage.locations import absolute, is_url, names_in, remove
from data_pipeline.storage.locks import holding
from t2g.devices import require_gpu_build

VERSION = 1
MUST_AGREE = ("table2graph", "torch")
NODE_ADVICE = "Check that node's installation and driver."
KERNEL_ADVICE = "A job with --kernel torch does without the kernel."
ANSWER_FILE = "answer.json"
LOG_FILE = "job.log"
QUEUED = ("PENDING", "CONFIGURING")
SPARE_MINUTES = 5
SECONDS_TO_REPORT = 15
SECONDS_BETWEEN_POLLS = 1
LOG_LINES_SHOWN = 8
MESSAGE_WIDTH = 100


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(DeviceOptions):
    """The shape of the job to try."""

    workers: int = option(1, "processes on each node, as for train", least=1)


@dataclass(frozen=True, kw_only=True)
class DoctorLaunchOptions(LaunchOptions):
    """A job's launcher options, with shorter waits and no restarts."""

    wait_minutes: float = option(0.9, "time for all checks, and as much again in SLURM's queue", least=0.01, most=1440)
    max_restarts: int = option(0, "Ray: restarts after a worker or a node is lost", least=0, on="ray")


@dataclass(frozen=True)
class Check:
    """The result of one check. The message of a failure names its remedy."""

    name: str
    ok: bool
    message: str


@dataclass
class WorkerChecks:
    """One worker's findings. They are saved before every check, so that a crash or a hang loses nothing."""

    rank: int
    host: str
    checks: list[Check] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    unfinished: str | None = None
    """The check that has begun and not ended. It is None once the worker has made them all."""

    def save(self, folder: Path, unfinished: str | None) -> None:
        self.unfinished = unfinished
        try:
            write_record(folder / f"rank-{self.rank}.json", "findings", VERSION, asdict(self))
        except OSError as error:
            raise InputError(f"node {self.host} cannot write to the folder: {error}. {SHARING_ADVICE}") from None


class ChecksFailed(JobFailed):
    """Some check has failed. That is an error, so that every process of the job ends with status 1."""

    def __init__(self, *checks: Check) -> None:
        failed = ", ".join(check.name for check in checks if not check.ok)
        super().__init__(f"these checks failed: {failed}. Fix them, and run 't2g doctor' again.")
        self.result: dict[str, Any] = {"ok": False, "checks": list(map(asdict, checks))}


def _verdict(checks: Sequence[Check]) -> dict[str, Any]:
    if not all(check.ok for check in checks):
        raise ChecksFailed(*checks)
    return {"ok": True, "checks": list(map(asdict, checks))}


@contextmanager
def _failing_as(name: str, advice: str = "") -> Iterator[None]:
    """An error in the block fails the check of this name, and the later checks are not made."""
    try:
        yield
    except Exception as error:
        raise ChecksFailed(Check(name, False, f"{outcome_of(error).message} {advice}".rstrip())) from None


def doctor(out: Path, options: DoctorOptions, launching: LaunchOptions, as_json: bool) -> dict[str, Any] | None:
    """Run the doctor's job. Return the checks if all pass, or None in a process that only follows another."""
    if launching.dry_run:
        return {"script": _batch_script(out, options, launching)}
    deadline = time.time() + launching.wait_seconds
    with _failing_as("folder"):  # a job would make the rest of the path in the nearest folder that exists
        out = out if is_url(out) else next(filter(Path.exists, (out.absolute(), *out.absolute().parents)))

    def work(launcher: Launcher) -> dict[str, Any]:
        return _verdict(_run_job(launcher, out, options, deadline))

    def give_up(message: str) -> NoReturn:
        result = ChecksFailed(Check("launcher", False, message)).result
        os.write(1, f"{json.dumps(result) if as_json else describe_checks(result)}\n".encode())
        os._exit(FAILED)

    try:
        if launching.launcher == "slurm":
            return _verdict(_run_batch_job(out, options, launching))
        return launched(launching, out, options.workers, work, give_up)
    except ChecksFailed:
        raise
    except (InputError, JobFailed) as error:
        member = membership() if launching.launcher == "local" else None
        if member and member.rank:
            raise  # the first process answers for all
        raise ChecksFailed(Check("launcher", False, str(error))) from None


def describe_checks(result: dict[str, Any]) -> str:
    wrapper = textwrap.TextWrapper(MESSAGE_WIDTH, break_long_words=False, break_on_hyphens=False)
    lines = []
    for check in result["checks"]:
        label = f"{'ok' if check['ok'] else 'FAILED':8}{check['name']:12}"
        message = "\n".join(map(wrapper.fill, check["message"].splitlines()))
        lines.append(label + textwrap.indent(message, " " * len(label)).lstrip())
    if result["ok"]:
        lines.append("A job with these flags would run.")
    return "\n".join(lines)


@contextmanager
def _held_folder(parent: Path, job: str) -> Iterator[Path]:
    """The doctor's own folder, which is written and locked as a run folder is, and removed afterwards."""
    folder = job_folder(parent, job)
    with ExitStack() as stack:
        with _failing_as("folder", "Name a folder that you can write to, with --out."):
            make_folder(folder)
            write_record(folder / "doctor.json", "doctor", 1, {"job": job})
        stack.callback(remove, folder)
        with _failing_as("lock", "Use a filesystem with flock, or a store with conditional writes."):
            stack.enter_context(holding(folder))
        yield folder


def _run_job(launcher: Launcher, place: Path, options: DoctorOptions, deadline: float) -> list[Check]:
    job = token_hex(8)
    with _failing_as("resources"):
        layout = launcher.layout(JobOptions(device=options.device, workers=options.workers))
    shape = f"{layout.world_size} {layout.device.upper()} worker(s) on {layout.nodes} node(s)"
    with _held_folder(place, job) as folder:
        plan = DoctorPlan(
            **asdict(layout),
            run=absolute(place),
            job=job,
            wait_seconds=max(1, deadline - time.time()),
            asked_device=options.device,
            deadline=deadline,
        )
        outcome = launcher.run(plan)
        if not outcome.failed:
            outcome.raise_for_status()  # a signal stops the command
            # A network filesystem may show the workers' last findings late.
            wait_until(lambda: _complete(plan, _read_findings(folder)), SECONDS_TO_APPEAR, SECONDS_BETWEEN_POLLS)
        by_worker = _read_findings(folder)
    checks = {check.name: check for check in [Check("resources", True, shape), *combined_checks(by_worker)]}
    unrecorded = _unrecorded_failure(plan, outcome, by_worker)
    if unrecorded and (unrecorded.name not in checks or checks[unrecorded.name].ok):
        checks[unrecorded.name] = unrecorded
    return list(checks.values())


def _read_findings(folder: Path) -> list[WorkerChecks]:
    by_worker = []
    for name in names_in(folder):
        if name.startswith("rank-"):
            record = read_record(folder / name, "findings", VERSION)
            record["checks"] = [Check(**check) for check in record["checks"]]
            by_worker.append(WorkerChecks(**record))
    return sorted(by_worker, key=lambda findings: findings.rank)


def combined_checks(by_worker: Sequence[WorkerChecks]) -> list[Check]:
    """Merge the workers' checks by name. A check passes if it passed on every worker that reached it."""
    makers = defaultdict[Check, list[WorkerChecks]](list)
    for findings in by_worker:
        for check in findings.checks:
            makers[check].append(findings)
    failed = {check.name for check in makers if not check.ok}
    lines = defaultdict[str, list[str]](list)
    for check, workers in makers.items():
        if not check.ok or check.name not in failed:
            who = "" if len(workers) == len(by_worker) else f"{_describe_workers(workers)}: "
            lines[check.name].append(who + check.message)
    for package in MUST_AGREE:
        if len({findings.versions.get(package) for findings in by_worker}) > 1:
            failed.add("versions")
            lines["versions"].append(f"{package} differs between nodes. Install one version on every node.")
    return [Check(name, name not in failed, "\n".join(own)) for name, own in lines.items()]


def _describe_workers(workers: Sequence[WorkerChecks]) -> str:
    ranks_by_host = defaultdict[str, list[str]](list)
    for findings in workers:
        ranks_by_host[findings.host].append(str(findings.rank))
    return ", ".join(f"rank {','.join(ranks)} on {host}" for host, ranks in ranks_by_host.items())


def _complete(plan: DoctorPlan, by_worker: Sequence[WorkerChecks]) -> bool:
    return len(by_worker) == plan.world_size and not any(findings.unfinished for findings in by_worker)


def _unrecorded_failure(plan: DoctorPlan, outcome: Outcome, by_worker: Sequence[WorkerChecks]) -> Check | None:
    """The failure that the workers could not record themselves, if there was one."""
    if not outcome.failed:
        lost = Check("folder", False, f"what a worker wrote does not show here. {SHARING_ADVICE}")
        return None if _complete(plan, by_worker) else lost
    if outcome.message.endswith(SHARING_ADVICE):
        return Check("folder", False, f"{outcome.message} Name it with --out.")
    interrupted = [findings for findings in by_worker if findings.unfinished]
    if not interrupted:
        return Check("launcher", False, outcome.message)
    # The others may only have been waiting for the worker that is furthest behind.
    name = min(interrupted, key=lambda findings: len(findings.checks)).unfinished
    assert name
    workers = _describe_workers([findings for findings in interrupted if findings.unfinished == name])
    advice = {"collective": NETWORK_ADVICE[plan.device], "kernel": KERNEL_ADVICE}.get(name, NODE_ADVICE)
    if time.time() < plan.deadline:
        return Check(name, False, f"{workers} did not finish: {outcome.message}\n{advice}")
    return Check(name, False, f"{workers} ran out of time. If it is only slow, raise --wait-minutes. {advice}")


def _batch_script(out: Path, options: DoctorOptions, launching: LaunchOptions, *preamble: str) -> str:
    arguments = ["doctor", f"--out={absolute(out)}", f"--device={options.device}", f"--workers={options.workers}"]
    arguments += [f"--wait-minutes={launching.wait_minutes:g}", "--json"]
    gpus = slurm.gpu_request(launching, options.workers, options.device)
    return slurm.sbatch_script(arguments, launching, options.workers, gpus, *preamble)


def _run_batch_job(place: Path, options: DoctorOptions, launching: LaunchOptions) -> list[Check]:
    """Submit the script that a job would get, with the doctor as its command, and wait for its answer."""
    with _failing_as("resources"):
        if options.device == "gpu":
            require_gpu_build()
    slurm.check(_batch_script(place, options, launching))
    # A batch script cannot write to S3. A real job's log goes to the working directory too.
    with _held_folder(Path.cwd() if is_url(place) else place, token_hex(8)) as folder:
        answer = shlex.quote(str(folder / ANSWER_FILE))
        log_file = shlex.quote(str(folder / LOG_FILE))
        # A short limit lets the job into gaps that the real one would not fit.
        minutes = ceil(launching.wait_minutes) + SPARE_MINUTES
        if launching.time and slurm.limit_seconds(launching.time):
            minutes = min(minutes, ceil(slurm.limit_seconds(launching.time) / 60))
        short = replace(launching, time=str(minutes), directive=(*launching.directive, "output=/dev/null"))
        job = slurm.submit(_batch_script(place, options, short, f"exec >{answer} 2>{log_file}"))["slurm_job"]
        log.info(f"waiting for SLURM job {job}.")
        seconds = launching.wait_seconds
        try:
            if not wait_until(lambda: slurm.queue_state(job) not in QUEUED, seconds, SECONDS_BETWEEN_POLLS):
                fault = f"SLURM accepts the job, but it was still queued after {seconds:.0f} s, so no node was checked."
                raise JobFailed(f"{fault} Raise --wait-minutes, or run 't2g doctor' under srun.")
            wait_until(lambda: not slurm.queue_state(job), seconds + SECONDS_TO_REPORT, SECONDS_BETWEEN_POLLS)
        finally:
            slurm.cancel(job)
        return [Check("launcher", True, f"SLURM ran job {job}"), *_read_answer(job, folder)]


def _read_answer(job: str, folder: Path) -> list[Check]:
    if LOG_FILE not in names_in(folder):
        fault = f"SLURM job {job} wrote nothing to {folder.parent}. Name a folder that all nodes share, with --out."
        raise ChecksFailed(Check("folder", False, fault))
    try:
        checks = json.loads((folder / ANSWER_FILE).read_text())["checks"]
    except ValueError:
        last_lines = (folder / LOG_FILE).read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        fault = f"SLURM job {job} gave no answer. Install table2graph where the nodes see it, or raise --wait-minutes."
        raise JobFailed("\n".join([fault, *last_lines])) from None
    return [Check(**check) for check in checks]
