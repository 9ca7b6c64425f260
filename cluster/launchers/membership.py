"""This process's place in a job that torchrun or srun started, as their variables tell it."""

import os
import re
import subprocess
from dataclasses import dataclass

from data_pipeline.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Membership:
    rank: int
    local_rank: int
    processes: int
    nodes: int
    host: str
    port: int
    hosted: bool = False
    """torchrun's agent already serves a store at that address."""


def is_restart() -> bool:
    """Whether the scheduler has started this same command line before."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def membership() -> Membership | None:
    """None for a process that is on its own, as in an interactive shell under srun."""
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
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in env:
        # Below the ports that Linux hands out by itself, and apart for the steps and jobs that share a node.
        port = 20_000 + (int(env["SLURM_JOB_ID"]) * 17 + int(env["SLURM_STEP_ID"])) % 10_000
        return Membership(
            rank=int(env["SLURM_PROCID"]),
            local_rank=int(env["SLURM_LOCALID"]),
            processes=int(env["SLURM_STEP_NUM_TASKS"]),
            nodes=int(env["SLURM_STEP_NUM_NODES"]),
            host=env.get("MASTER_ADDR") or _first_node(env["SLURM_STEP_NODELIST"]),
            port=int(env.get("MASTER_PORT", port)),
        )
    return None


def _first_node(nodes: str) -> str:
    """SLURM's name for a node need not be one that DNS knows, so its address is asked for."""
    try:
        name = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
        address = re.search(r"NodeAddr=(\S+)", subprocess.check_output(["scontrol", "show", "node", name], text=True))
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"scontrol cannot name the job's first node ({error}). Set MASTER_ADDR.") from None
    return address[1] if address else name
