"""The doctor from outside: start its job under the launcher, and make one answer of what the workers found."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any, NoReturn

from cluster.core.options import JobOptions
from cluster.core.outcomes import FAILED, JobFailed, Outcome
from cluster.doctor.batch import batch_script, examine_in_batch_job
from cluster.doctor.findings import Findings, combined_checks, describe_workers, read_findings
from cluster.doctor.folder import CheckFailed, failing_as, held_folder, nearest_existing
from cluster.doctor.options import DoctorOptions
from cluster.doctor.report import Check, describe_checks, describe_failure, result_of
from cluster.launchers.choice import launched
from cluster.launchers.local import Launcher
from cluster.launchers.membership import membership
from cluster.launchers.options import LaunchOptions
from cluster.launchers.plan import SECONDS_TO_APPEAR, SHARING_ADVICE, DoctorPlan
from cluster.machine.network import network_advice
from data_pipeline.core.errors import InputError
from data_pipeline.storage.locations import absolute

NODE_ADVICE = "Check that node's installation and driver."
KERNEL_ADVICE = "A job with --kernel torch does without the kernel."


class ChecksFailed(JobFailed):
    """Some check has failed. That is an error, so that every process of the job ends with status 1."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self.result = result_of(checks)
        super().__init__(describe_failure(self.result))


def doctor(out: Path, options: DoctorOptions, launching: LaunchOptions, as_json: bool) -> dict[str, Any] | None:
    """None in a process that only follows another."""
    if launching.dry_run:
        return {"script": batch_script(out, options, launching)}
    try:
        return _examine(out, options, launching, as_json)
    except ChecksFailed as failure:
        if not as_json:
            print(describe_checks(failure.result or {}))
        raise


def _examine(out: Path, options: DoctorOptions, launching: LaunchOptions, as_json: bool) -> dict[str, Any] | None:
    deadline = time.time() + launching.wait_seconds

    def work(launcher: Launcher) -> dict[str, Any]:
        return _verdict(_run_job(launcher, place, options, deadline))

    try:
        with failing_as("folder"):
            place = nearest_existing(out)
        if launching.launcher == "slurm":
            return _verdict(examine_in_batch_job(place, options, launching))
        return launched(launching, place, options.workers, work, partial(_give_up, as_json))
    except CheckFailed as failure:
        raise ChecksFailed([failure.check]) from None
    except ChecksFailed:
        raise
    except (InputError, JobFailed) as error:
        member = membership() if launching.launcher == "local" else None
        if member and member.rank:
            raise  # the first process answers for all
        raise ChecksFailed([Check("launcher", False, str(error))]) from None


def _verdict(checks: Sequence[Check]) -> dict[str, Any]:
    if not all(check.ok for check in checks):
        raise ChecksFailed(checks)
    return result_of(checks)


def _give_up(as_json: bool, message: str) -> NoReturn:
    result = result_of([Check("launcher", False, message)])
    os.write(1, f"{json.dumps(result) if as_json else describe_checks(result)}\n".encode())
    os._exit(FAILED)


def _run_job(launcher: Launcher, place: Path, options: DoctorOptions, deadline: float) -> list[Check]:
    job = token_hex(8)
    try:
        with failing_as("resources"):
            layout = launcher.layout(JobOptions(device=options.device, workers=options.workers))
        shape = f"{layout.world_size} {layout.device.upper()} worker(s) on {layout.nodes} node(s)"
        with held_folder(place, job) as folder:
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
            by_worker = read_findings(folder) if outcome.failed else _await_findings(plan)
    except CheckFailed as failure:
        return [failure.check]
    checks = {check.name: check for check in [Check("resources", True, shape), *combined_checks(by_worker)]}
    unrecorded = _unrecorded_failure(plan, outcome, by_worker)
    if unrecorded and (unrecorded.name not in checks or checks[unrecorded.name].ok):
        checks[unrecorded.name] = unrecorded
    return list(checks.values())


def _await_findings(plan: DoctorPlan) -> list[Findings]:
    """All workers have ended well, but a network filesystem may show their last findings late."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while True:
        by_worker = read_findings(plan.folder)
        if _complete(plan, by_worker) or time.monotonic() > deadline:
            return by_worker
        time.sleep(0.5)


def _complete(plan: DoctorPlan, by_worker: Sequence[Findings]) -> bool:
    return len(by_worker) == plan.world_size and all(findings.done for findings in by_worker)


def _unrecorded_failure(plan: DoctorPlan, outcome: Outcome, by_worker: Sequence[Findings]) -> Check | None:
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
    workers = describe_workers([findings for findings in interrupted if findings.unfinished == name])
    advice = {"collective": network_advice(plan.device), "kernel": KERNEL_ADVICE}.get(name, NODE_ADVICE)
    if time.time() < plan.deadline:
        return Check(name, False, f"{workers} did not finish: {outcome.message}\n{advice}")
    return Check(name, False, f"{workers} ran out of time. If it is only slow, raise --wait-minutes. {advice}")
