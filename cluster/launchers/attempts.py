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
    """It holds no key of an earlier attempt."""
    restarted: bool


def join_attempt(shared: dist.Store, member: Membership, folder: str, seconds: float) -> Attempt:
    """Each other rank sets a fresh token, and rank 0 answers it with the attempt's name."""
    rendezvous = dist.PrefixStore("t2g", shared)
    deadline = time.monotonic() + seconds
    try:
        if member.rank:
            return _follow(rendezvous, member.rank, deadline)
        return _lead(rendezvous, member.processes, folder, deadline)
    except dist.DistError:
        raise JobFailed("the job's first node has gone. Its own log says why.") from None


def _lead(rendezvous: dist.Store, processes: int, folder: str, deadline: float) -> Attempt:
    name = token_hex(8)
    store = dist.PrefixStore(name, rendezvous)
    absent = list(range(1, processes))
    while absent:
        for rank in absent:
            # A token may be a dead process's. Its successor replaces it, and is answered in a later round.
            if rendezvous.check([f"token/{rank}"]):
                token = rendezvous.get(f"token/{rank}").decode()
                rendezvous.set(f"answer/{token}", name)
        _pause(deadline, f"process(es) {', '.join(map(str, absent))} of the job")
        absent = [rank for rank in absent if not store.check([f"joined/{rank}"])]
    attempts = rendezvous.add(f"attempts/{folder}", 1)
    restarted = attempts > 1 or is_restart() or store.check(["restarted"])
    return Attempt(store, restarted)


def _follow(rendezvous: dist.Store, rank: int, deadline: float) -> Attempt:
    token = token_hex(8)
    rendezvous.set(f"token/{rank}", token)
    while not rendezvous.check([f"answer/{token}"]):
        _pause(deadline, "the job's first process")
    store = dist.PrefixStore(rendezvous.get(f"answer/{token}").decode(), rendezvous)
    if is_restart():
        store.set("restarted", "")
    store.set(f"joined/{rank}", "")
    return Attempt(store, restarted=is_restart())


def _pause(deadline: float, awaited: str) -> None:
    if time.monotonic() > deadline:
        raise JobFailed(f"{awaited} did not reach the rendezvous in time. Check the nodes, or raise --wait-minutes.")
    time.sleep(SECONDS_BETWEEN_POLLS)
