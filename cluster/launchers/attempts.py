"""The processes of one attempt find each other, in a store that torchrun keeps across restarts.

The restart count cannot name the attempt. An agent counts only the failures of its own processes, so one that
restarts because another node has failed, or has joined, stays at its old number.
"""

import time
from dataclasses import dataclass
from secrets import token_hex

import torch.distributed as dist

from cluster.core.outcomes import JobFailed
from cluster.launchers.membership import Membership, is_restart

SECONDS_BETWEEN_POLLS = 0.05


@dataclass(frozen=True)
class Attempt:
    """One start of the command on all nodes."""

    store: dist.Store
    """Holds no key of an earlier attempt."""
    restarted: bool


def join_attempt(shared: dist.Store, member: Membership, folder: str, seconds: float) -> Attempt:
    """Each follower posts a fresh token, and the leader answers it with the attempt's name."""
    lobby = dist.PrefixStore("t2g", shared)
    deadline = time.monotonic() + seconds
    try:
        if member.rank:
            return _follow(lobby, member.rank, deadline)
        return _lead(lobby, member.processes, folder, deadline)
    except dist.DistError:
        raise JobFailed("the job's first node has gone. Its own log says why.") from None


def _lead(lobby: dist.Store, processes: int, folder: str, deadline: float) -> Attempt:
    name = token_hex(8)
    store = dist.PrefixStore(name, lobby)
    absent = list(range(1, processes))
    while absent:
        for rank in absent:
            # A token may be a dead process's. Its successor replaces it, and is answered in a later round.
            if lobby.check([f"token/{rank}"]):
                token = lobby.get(f"token/{rank}").decode()
                lobby.set(f"answer/{token}", name)
        _pause(deadline, f"process(es) {', '.join(map(str, absent))} of the job")
        absent = [rank for rank in absent if not store.check([f"joined/{rank}"])]
    attempts = lobby.add(f"attempts/{folder}", 1)
    return Attempt(store, restarted=attempts > 1 or is_restart() or store.check(["restarted"]))


def _follow(lobby: dist.Store, rank: int, deadline: float) -> Attempt:
    token = token_hex(8)
    lobby.set(f"token/{rank}", token)
    while not lobby.check([f"answer/{token}"]):
        _pause(deadline, "the job's first process")
    store = dist.PrefixStore(lobby.get(f"answer/{token}").decode(), lobby)
    if is_restart():
        store.set("restarted", "")
    store.set(f"joined/{rank}", "")
    return Attempt(store, restarted=is_restart())


def _pause(deadline: float, awaited: str) -> None:
    if time.monotonic() > deadline:
        raise JobFailed(f"{awaited} did not reach the rendezvous in time. Check the nodes, or raise --wait-minutes.")
    time.sleep(SECONDS_BETWEEN_POLLS)
