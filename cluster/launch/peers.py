"""How the processes of torchrun or srun find each other, and notice that one of them is frozen, cut off or gone.

The restart count cannot name the attempt. An agent counts only the failures of its own processes, so one that
restarts because another node has failed, or has joined, stays at its old number.
"""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from secrets import token_hex
from threading import Event, Thread
from typing import Any

import torch.distributed as dist

from cluster.launch.membership import Membership, is_restart
from cluster.launch.node import SECONDS_BETWEEN_BEATS
from cluster.launch.watchdog import ADVICE, Silence
from cluster.outcomes import JobFailed, wait_until

TOO_LATE = "did not reach the rendezvous in time. Check the nodes, or raise --wait-minutes."


@dataclass(frozen=True)
class Attempt:
    """One start of the command on all nodes."""

    store: dist.Store
    """The attempt's own store, which holds no key of an earlier attempt."""
    restarted: bool


def join_attempt(shared: dist.Store, member: Membership, folder: str, seconds: float) -> Attempt:
    """Agree on the attempt: each other rank sets a fresh token, and rank 0 answers it with the attempt's name."""
    rendezvous = dist.PrefixStore("t2g", shared)
    try:
        if member.rank:
            return _follow(rendezvous, member.rank, seconds)
        return _lead(rendezvous, member.processes, folder, seconds)
    except dist.DistError:
        raise JobFailed("the job's first node has gone. Its own log says why.") from None


def _lead(rendezvous: dist.Store, processes: int, folder: str, seconds: float) -> Attempt:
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
    attempts = rendezvous.add(f"attempts/{folder}", 1)
    restarted = attempts > 1 or is_restart() or store.check(["restarted"])
    return Attempt(store, restarted)


def _follow(rendezvous: dist.Store, rank: int, seconds: float) -> Attempt:
    token = token_hex(8)
    rendezvous.set(f"token/{rank}", token)
    if not wait_until(lambda: rendezvous.check([f"answer/{token}"]), seconds):
        raise JobFailed(f"the job's first process {TOO_LATE}")
    store = dist.PrefixStore(rendezvous.get(f"answer/{token}").decode(), rendezvous)
    if is_restart():
        store.set("restarted", "")
    store.set(f"joined/{rank}", "")
    return Attempt(store, restarted=is_restart())


class TimedStore:
    """A store whose calls fail once it has not answered for `timeout` seconds. torch's own would wait for TCP."""

    def __init__(self, store: dist.Store, timeout: float) -> None:
        self.store = store
        self.timeout = timeout
        self.is_silent = False

    def set(self, key: str, value: str) -> None:
        self._call(self.store.set, key, value)

    def get(self, key: str) -> str:
        return self._call(self.store.get, key).decode()

    def add(self, key: str, amount: int) -> int:
        return self._call(self.store.add, key, amount)

    def check(self, keys: list[str]) -> bool:
        return self._call(self.store.check, keys)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        answer: Future[Any] = Future()

        def ask() -> None:
            try:
                answer.set_result(method(*arguments))
            except Exception as error:
                answer.set_exception(error)

        if not self.is_silent:
            Thread(target=ask, daemon=True).start()  # a pool's thread would hold up the exit
        silence = Silence(self.timeout)
        while not self.is_silent:
            if wait([answer], SECONDS_BETWEEN_BEATS).done:
                return answer.result()
            if silence.is_too_long():
                self.is_silent = True
        raise dist.DistError("the store does not answer")


class Peers:
    """A ring of heartbeats: each process counts its own into the store, and watches those of the next rank."""

    def __init__(self, store: TimedStore, member: Membership) -> None:
        self.store = store
        self.member = member
        self.fault: str | None = None
        """Names the process that has fallen silent, once any process has noticed one."""

    def name(self, rank: int) -> str:
        key = f"host/{rank}"
        return f"process {rank} on {self.store.get(key)}" if self.store.check([key]) else f"process {rank}"

    @property
    def lost_store(self) -> str:
        """The fault to report after the store has failed."""
        if not self.store.is_silent:
            return "the job's first process has gone."
        silence = f"has not answered {socket.gethostname()} for {self.store.timeout:.0f} s"
        return f"the job's first node, {self.member.host}, {silence}. One of the two is cut off or frozen."

    @contextmanager
    def watching(self) -> Iterator[None]:
        ended = Event()
        thread = Thread(target=self._watch, args=[ended], daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _watch(self, ended: Event) -> None:
        store = self.store
        rank = self.member.rank
        watched = (rank + 1) % self.member.processes
        silence = Silence(store.timeout)
        beats = 0
        try:
            store.set(f"host/{rank}", socket.gethostname())
            while not ended.wait(SECONDS_BETWEEN_BEATS):
                store.add(f"beats/{rank}", 1)
                beats_before, beats = beats, store.add(f"beats/{watched}", 0)
                if beats > beats_before:
                    silence.end()
                if store.check(["fault"]):
                    self.fault = store.get("fault")
                elif silence.is_too_long():
                    cause = f"it has sent no heartbeat for {store.timeout:.0f} s"
                    store.set("fault", f"{self.name(watched)} is cut off or frozen: {cause}. {ADVICE}")
        except dist.DistError:
            self.fault = self.fault or self.lost_store
