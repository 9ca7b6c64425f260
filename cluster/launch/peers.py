"""How the processes of torchrun or srun find each other, and notice that one of them is frozen, cut off or gone.

The restart count cannot name the attempt. An agent counts only the failures of its own processes, so one that
restarts because another node has failed, or has joined, stays at its old number.
"""

import socket
from collections.abc import Callable
from concurrent.futures import Future, wait
from secrets import token_hex
from threading import Thread
from typing import Any

import torch.distributed as dist

from cluster.launch.launcher import Membership, is_restart
from cluster.launch.node import SECONDS_BETWEEN_BEATS
from cluster.launch.watchdog import ADVICE, Silence
from cluster.outcomes import JobFailed, wait_until

LEADER_GONE = "the job's first process has gone."
TOO_LATE = "did not reach the rendezvous in time. Check the nodes, or raise --wait-minutes."


def join_attempt(shared: dist.Store, member: Membership, folder: str, seconds: float) -> dist.Store:
    """Agree on this start of the command on all nodes, and return a store that holds no key of an earlier one.

    Each other rank sets a fresh token, and rank 0 answers it with the attempt's name. After a restart, rank 0 finds
    the key `restarted` in the store.
    """
    rendezvous = dist.PrefixStore("t2g", shared)
    try:
        if member.rank:
            return _follow(rendezvous, member.rank, seconds)
        return _lead(rendezvous, member.processes, folder, seconds)
    except dist.DistError:
        raise JobFailed("the job's first node has gone. Its own log says why.") from None


def _lead(rendezvous: dist.Store, processes: int, folder: str, seconds: float) -> dist.Store:
    name = token_hex(8)
    store = dist.PrefixStore(name, rendezvous)
    absent = list(range(1, processes))

    def all_have_joined() -> bool:
        absent[:] = [rank for rank in absent if not store.check([f"joined/{rank}"])]
        for rank in absent:
            # A token may be a dead process's. Its successor replaces it, and is answered in a later round.
            if rendezvous.check([f"token/{rank}"]):
                token = rendezvous.get(f"token/{rank}").decode()
                rendezvous.set(f"answer/{token}", name)
        return not absent

    if not wait_until(all_have_joined, seconds):
        raise JobFailed(f"process(es) {', '.join(map(str, absent))} of the job {TOO_LATE}")
    if rendezvous.add(f"attempts/{folder}", 1) > 1 or is_restart():
        store.set("restarted", "")
    return store


def _follow(rendezvous: dist.Store, rank: int, seconds: float) -> dist.Store:
    token = token_hex(8)
    rendezvous.set(f"token/{rank}", token)
    if not wait_until(lambda: rendezvous.check([f"answer/{token}"]), seconds):
        raise JobFailed(f"the job's first process {TOO_LATE}")
    store = dist.PrefixStore(rendezvous.get(f"answer/{token}").decode(), rendezvous)
    if is_restart():
        store.set("restarted", "")
    store.set(f"joined/{rank}", "")
    return store


class Peers:
    """A job's processes, as one of them hears the others through the store.

    They form a ring of heartbeats: each counts its own into the store, and watches those of the next rank.
    A call fails once the store has not answered for `timeout` seconds, where torch's own would wait for TCP.
    """

    def __init__(self, store: dist.Store, member: Membership, timeout: float) -> None:
        self.store = store
        self.member = member
        self.timeout = timeout
        self.store_is_silent = False
        self.fault: str | None = None
        """Names the process that has fallen silent, once any process has noticed one."""
        self.beats = 0
        self.silence = Silence(timeout)
        store.set(f"host/{member.rank}", socket.gethostname())

    def set(self, key: str, value: str | bytes = "") -> None:
        self._call(self.store.set, key, value)

    def get(self, key: str) -> bytes:
        return self._call(self.store.get, key)

    def has(self, *keys: str) -> bool:
        return self._call(self.store.check, list(keys))

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        answer: Future[Any] = Future()

        def ask() -> None:
            try:
                answer.set_result(method(*arguments))
            except Exception as error:
                answer.set_exception(error)

        if not self.store_is_silent:
            Thread(target=ask, daemon=True).start()  # a pool's thread would hold up the exit
        silence = Silence(self.timeout)
        while not self.store_is_silent:
            if wait([answer], SECONDS_BETWEEN_BEATS).done:
                return answer.result()
            if silence.is_too_long():
                self.store_is_silent = True
                cause = f"has not answered {socket.gethostname()} for {self.timeout:.0f} s"
                self.fault = f"the job's first node, {self.member.host}, {cause}. One of the two is cut off or frozen."
        raise dist.DistError("the store does not answer")

    def name(self, rank: int) -> str:
        key = f"host/{rank}"
        return f"process {rank} on {self.get(key).decode()}" if self.has(key) else f"process {rank}"

    def beat(self) -> None:
        """Send one heartbeat, and listen for those of the next rank."""
        if self.fault:
            return
        watched = (self.member.rank + 1) % self.member.processes
        try:
            self._call(self.store.add, f"beats/{self.member.rank}", 1)
            beats_before, self.beats = self.beats, self._call(self.store.add, f"beats/{watched}", 0)
            if self.beats > beats_before:
                self.silence.end()
            if self.has("fault"):
                self.fault = self.get("fault").decode()
            elif self.silence.is_too_long():
                cause = f"it has sent no heartbeat for {self.timeout:.0f} s"
                self.set("fault", f"{self.name(watched)} is cut off or frozen: {cause}. {ADVICE}")
        except dist.DistError:
            self.fault = self.fault or LEADER_GONE
