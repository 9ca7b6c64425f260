"""An sbatch script that runs a command on each node and requeues itself, and every call to SLURM's programs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from cluster.launch.plan import LaunchOptions
from cluster.outcomes import JobFailed
from data_pipeline.errors import InputError

LOG_FILE = "t2g-%j.out"
WARNING_SECONDS = 120
SECONDS_TO_ANSWER = 60
CORES_FOR_A_GPU = 4
"""They serve a GPU's loader threads, its checksums and NCCL."""
GIGABYTES_FOR_A_GPU = 8
WITHHELD = re.compile(r"SQUEUE_|SLURM_(PTY_|STEP_|CPU_BIND|MEM_PER_|CPUS_PER_|TRES_PER_|GPUS|NTASKS|NPROCS)")
"""The variables that squeue takes as filters, and those of an interactive job, which srun would take as options."""
TIME_UNITS = {
    r"(\d+)(?::(\d+))?": (60, 1),
    r"(\d+):(\d+):(\d+)": (3600, 60, 1),
    r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?": (86400, 3600, 60, 1),
}
BODY = """
# The tasks get the signals themselves, and save before they end. This shell must wait for them.
trap : TERM USR1
srun --kill-on-bad-exit=0 --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" {command}
status=$?

# 138 follows the warning of the time limit. SLURM itself requeues a preempted job, unless it is set to cancel it.
if [ "$status" = 138 ] || scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; then
    [ "$status" = 0 ] || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def limit_seconds(text: str) -> int:
    for pattern, units in TIME_UNITS.items():
        match = re.fullmatch(pattern, text, re.ASCII)
        if match:
            return sum(int(count or 0) * unit for count, unit in zip(match.groups(), units, strict=True))
    raise InputError(f"--time takes MINUTES, H:MM:SS or DAYS-H, not {text!r}.")


def _directive(name: str, value: object = None) -> str:
    """An #SBATCH line. sbatch reads these itself, and knows quotes but no other syntax of the shell."""
    text = "" if value is None else str(value)
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name) or not text.isprintable() or {'"', "\\"} & set(text):
        raise InputError(f"{name}={text} cannot stand in an sbatch script. Write NAME or NAME=VALUE, such as mem=64G.")
    if "export".startswith(name) and "=" in text:
        raise InputError("set variables in your shell, which passes them on, so that no value is stored in the script.")
    if value is None:
        return f"#SBATCH --{name}"
    needs_quotes = not re.fullmatch(r"[\w%@:,./=+-]+", text)
    return f'#SBATCH --{name}="{text}"' if needs_quotes else f"#SBATCH --{name}={text}"


def gpu_request(options: LaunchOptions, workers: int, device: str) -> str | None:
    """The GPUs to ask for on each node."""
    if 0 < options.gpu_count < workers:
        raise InputError(f"there are more workers ({workers}) than --gpus, and each needs its own.")
    if options.gpu_count:
        return options.gpus
    return str(workers) if device == "gpu" else None


def sbatch_script(arguments: list[str], options: LaunchOptions, workers: int, gpus: str | None, *preamble: str) -> str:
    """The batch script, which runs the shell lines of `preamble`, then `t2g` with `arguments` once on each node."""
    limit = limit_seconds(options.time) if options.time is not None else 0
    warning_seconds = min(WARNING_SECONDS, limit // 4 or WARNING_SECONDS)
    gpu_count = int(gpus.rpartition(":")[2]) if gpus else 0
    cores = workers * options.cpus
    directives = [re.split("[= ]", text.strip().lstrip("-"), maxsplit=1) for text in options.directive]
    has_memory = any(name in ("mem", "mem-per-cpu", "mem-per-gpu") for name, *_ in directives)
    settings = {
        "job-name": "t2g",
        "nodes": options.nodes or 1,
        "ntasks-per-node": 1,
        "cpus-per-task": cores if options.cpus_per_worker else max(cores, CORES_FOR_A_GPU * gpu_count),
        "mem": f"{GIGABYTES_FOR_A_GPU * gpu_count}G" if gpu_count and not has_memory else None,
        "gres": gpus and f"gpu:{gpus}",
        "partition": options.partition,
        "time": options.time,
        "account": options.account,
        "signal": f"USR1@{warning_seconds}",
        "output": LOG_FILE,
        "open-mode": "append",
    }
    lines = [_directive(name, value) for name, value in settings.items() if value is not None]
    lines.append(_directive("requeue"))
    lines += [_directive(*name_and_value) for name_and_value in directives]
    command = shlex.join([sys.executable, "-P", "-m", "cluster", *arguments])
    return "\n".join(["#!/bin/bash", *lines, *preamble, BODY.format(command=command)])


def _call(*command: str, script: str | None = None) -> subprocess.CompletedProcess[str]:
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} is not on this machine's PATH. Submit from a login node, or use --dry-run.")
    environment = {name: value for name, value in os.environ.items() if not WITHHELD.match(name)}
    run = partial(subprocess.run, capture_output=True, errors="surrogateescape", check=False)
    try:
        return run(command, input=script, env=environment, timeout=SECONDS_TO_ANSWER)
    except subprocess.TimeoutExpired:
        raise JobFailed(f"SLURM did not answer {command[0]} within {SECONDS_TO_ANSWER} s.") from None


def _sbatch(script: str, *flags: str) -> str:
    done = _call("sbatch", *flags, script=script)
    if done.returncode:
        cause = " ".join(done.stderr.split()).rstrip(".")
        raise InputError(f"SLURM refuses the job: {cause}. Compare the flags with what 'sinfo' lists.")
    return done.stdout


def check(script: str) -> None:
    """Ask SLURM whether it can ever run the job, which it might otherwise queue for ever."""
    _sbatch(script, "--test-only")


def submit(script: str, *flags: str) -> dict[str, str]:
    job = _sbatch(script, "--parsable", *flags).strip().split(";")[0]
    log_pattern = re.findall(r'^#SBATCH --output="?(.*?)"?$', script, re.MULTILINE)[-1]
    return {"slurm_job": job, "log": str(Path(log_pattern.replace("%j", job)).absolute())}


def cancel(job: str) -> None:
    """Cancel a SLURM job, unless it has ended."""
    _call("scancel", "--quiet", job)


def queue_state(job: str) -> str | None:
    """A job's state, such as PENDING or RUNNING; None once it has ended; UNKNOWN where SLURM cannot be asked."""
    try:
        done = _call("squeue", "--noheader", "--format=%T", f"--jobs={job}")
    except (InputError, JobFailed):
        return "UNKNOWN"
    if done.returncode:
        return None if "Invalid job id" in done.stderr else "UNKNOWN"
    return done.stdout.strip() or None


def inherits_step() -> bool:
    """Whether the step's variables are those of an interactive shell, which passes them on to all that it starts.

    The tasks of a step have no terminal, and a batch script is in no step.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(OSError), Path(os.ctermid()).open("rb"):
        return True
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    with suppress(OSError):
        listed = subprocess.run(["squeue", "--noheader", f"--steps={step}"], capture_output=True, check=False)
        return listed.returncode == 0 and not listed.stdout.strip()
    return False


def node_addresses() -> list[str]:
    """The addresses of this SLURM step's nodes, in order.

    SLURM's name for a node need not be one that DNS knows.
    """
    nodes = os.environ["SLURM_STEP_NODELIST"]
    try:
        names = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()
        records = subprocess.check_output(["scontrol", "--oneliner", "show", "node", nodes], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"scontrol cannot name the job's nodes ({error}). Set MASTER_ADDR.") from None
    addresses = dict(re.findall(r"^NodeName=(\S+).*? NodeAddr=(\S+)", records, re.MULTILINE))
    return [addresses.get(name, name) for name in names]
