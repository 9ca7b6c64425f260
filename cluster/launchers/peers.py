"""How the processes that torchrun or srun started notice that one of them is frozen, cut off or gone."""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

import torch.distributed as dist

from cluster.core.heartbeats import ADVICE, SECONDS_BETWEEN_BEATS, Silence
from cluster.launchers.membership import Membership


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
    """Each process counts heartbeats into the store, and watches those of the next rank, in a ring."""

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
