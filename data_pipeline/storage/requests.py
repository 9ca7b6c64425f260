"""Small requests about many files, made together, since each takes a round trip to a store."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from data_pipeline.storage.locations import is_url

Item = TypeVar("Item")
Answer = TypeVar("Answer")
PARALLEL_REQUESTS = 32


def ask_each(question: Callable[[Item], Answer], items: Iterable[Item], place: object) -> list[Answer]:
    """The answers in order, or the first error in that order. place: where the files are. A disk needs no threads."""
    if not is_url(place):
        return list(map(question, items))
    pool = ThreadPoolExecutor(PARALLEL_REQUESTS, "t2g-request")
    try:
        answers = [pool.submit(copy_context().run, question, item) for item in items]
        return [answer.result() for answer in answers]
    finally:
        pool.shutdown(cancel_futures=True)
