"""This process's rank in a job that torchrun or srun started, as their variables tell it."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from data_pipeline.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Membership:
    """The rank of one process that the scheduler started, and the address of the job's rendezvous."""

    rank: int
    local_rank: int
    processes: int
    """The number of processes in the whole job. It is the world size, unless each starts several workers."""
    nodes: int
    host: str
    port: int
    hosted: bool = False
    """Whether torchrun's agent already serves a store at `host` and `port`."""


def is_restart() -> bool:
    """Whether the scheduler counts a restart on this node. Each of torchrun's agents keeps a count of its own."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def membership() -> Membership | None:
    """This process's membership of a job, or None if it is on its own, as in an interactive shell under srun."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env and int(env["WORLD_SIZE"]) > 1:
        return Membership(
            rank=int(env["RANK"]),
            local_rank=int(env["LOCAL_RANK"]),
            processes=int(env["WORLD_SIZE"]),
            nodes=int(env["GROUP_WORLD_SIZE"]),
            host=env["MASTER_ADDR"],
            port=int(env["MASTER_PORT"]),
            hosted=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _inherits_step():
        # Below the ports that Linux hands out by itself, and apart for the steps and jobs that share a node.
        step_number = int(env["SLURM_JOB_ID"]) * 17 + int(env["SLURM_STEP_ID"])
        port = 20_000 + step_number % 10_000
        return Membership(
            rank=int(env["SLURM_PROCID"]),
            local_rank=int(env["SLURM_LOCALID"]),
            processes=int(env["SLURM_STEP_NUM_TASKS"]),
            nodes=int(env["SLURM_STEP_NUM_NODES"]),
            host=env.get("MASTER_ADDR") or node_addresses()[0],
            port=int(env.get("MASTER_PORT", port)),
        )
    return None


def _inherits_step() -> bool:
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
