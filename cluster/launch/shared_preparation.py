"""Under torchrun or srun, the processes that wait for a large source to be prepared take their shares of its tasks.

No result travels. Each task leaves its own in the journal, and the leader then runs whichever have none. So a follower
that fails, or does not see the same files, only costs time, and every error is raised by the leader.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from cluster.launch.membership import Membership
from cluster.launch.peers import TimedStore
from cluster.outcomes import wait_until
from data_pipeline.preparation.journal import Advance, Joining, PreparationTask, Spread

LARGEST_MESSAGE = 4_000_000
"""torch's store takes values of 8 MB at most, and these are sent as hexadecimal text."""


class SharedPreparation:
    """The leader sets `tasks/ROUND/RANK`, and each follower answers with `done/ROUND/RANK`."""

    def __init__(self, store: TimedStore, member: Membership, is_abandoned: Callable[[], bool]) -> None:
        self.store = store
        self.member = member
        self.is_abandoned = is_abandoned
        self.rounds = 0

    def share(self, own: Spread, joining: Joining) -> Spread:
        return partial(self._lead, own, joining)

    def _lead(self, own: Spread, joining: Joining, tasks: Sequence[PreparationTask], advance: Advance) -> Iterator[Any]:
        processes = self.member.processes
        followers = range(1, min(processes, len(tasks)))
        messages = [pickle.dumps((joining, tasks[rank::processes])) for rank in range(1, processes)]
        if followers and max(map(len, messages)) <= LARGEST_MESSAGE and not self.is_abandoned():
            for rank, message in enumerate(messages, 1):
                self.store.set(f"tasks/{self.rounds}/{rank}", message.hex())
            with suppress(Exception):
                _run_until(self.is_abandoned, own(tasks[::processes], advance))
            # None may still write once an error has cleared the folder.
            answers = [f"done/{self.rounds}/{rank}" for rank in followers]
            self.rounds += 1
            wait_until(lambda: self.is_abandoned() or self.store.check(answers))
        return own(tasks, advance)

    def follow(self, is_over: Callable[[], bool]) -> None:
        """Take this process's share of each round, until the leader has a plan or an outcome."""
        spread = None
        with ExitStack() as stack:
            while wait_until(lambda: is_over() or self.store.check([self._key("tasks")]), pause=0.1) and not is_over():
                try:
                    joining, tasks = pickle.loads(bytes.fromhex(self.store.get(self._key("tasks"))))
                    spread = spread or stack.enter_context(joining())
                    _run_until(is_over, spread(tasks, abs))
                except Exception:
                    stack.close()  # which ends the tasks that still run
                    spread = None
                self.store.set(self._key("done"), "")
                self.rounds += 1

    def _key(self, topic: str) -> str:
        return f"{topic}/{self.rounds}/{self.member.rank}"


def _run_until(ends: Callable[[], bool], results: Iterator[Any]) -> None:
    for _ in results:
        if ends():
            return
