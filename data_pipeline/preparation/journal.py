"""Run the tasks of a step and keep each one's result, so that an interrupted preparation resumes where it was."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import pyarrow as pa

from data_pipeline.core.progress import log, progress_bar
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.locations import names_in

Advance = Callable[[int], object]
"""Takes the bytes that a task has got through since its last call."""
PreparationTask = Callable[[Advance], Any]
"""Gives plain JSON values. It may run twice, and in another process."""
Spread = Callable[[Sequence[PreparationTask], Advance], Iterator[Any]]
"""Runs tasks, here or elsewhere, and gives their results in order."""
MOST_THREADS = 4
"""Each holds a file split in memory."""


def in_turn(tasks: Sequence[PreparationTask], advance: Advance) -> Iterator[Any]:
    return (task(advance) for task in tasks)


def in_threads(tasks: Sequence[PreparationTask], advance: Advance) -> Iterator[Any]:
    """When one fails or the caller gives up, the others end at their next report, and before this does."""
    if min(len(tasks), pa.cpu_count()) < 2:
        yield from in_turn(tasks, advance)
        return
    ended = Event()

    def report(count: int) -> None:
        if ended.is_set():
            raise CancelledError
        advance(count)

    pool = ThreadPoolExecutor(min(pa.cpu_count() + 1, MOST_THREADS))  # one is mostly waiting for the disk
    try:
        yield from pool.map(lambda task: task(report), tasks)
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)


def _run_and_keep(task: PreparationTask, path: Path, advance: Advance) -> Any:
    """The result goes through JSON at once, so that a resumed preparation sees the same values."""
    text = json.dumps(task(advance))
    with replacing(path) as file:
        file.write_text(text)
    return json.loads(text)


class Journal:
    """A folder with one JSON file for each finished task."""

    def __init__(self, folder: Path, spread: Spread) -> None:
        self.folder = folder
        self.spread = spread

    def run(self, activity: str, tasks: Sequence[PreparationTask], sizes: Sequence[int] | None = None) -> Iterator[Any]:
        """Each task's result, in order. With the bytes of each in `sizes`, a bar shows the progress."""
        stored = set(names_in(self.folder))
        paths = [self.folder / f"{activity}-{i}.json" for i in range(len(tasks))]
        waiting = [
            partial(_run_and_keep, task, path)
            for task, path in zip(tasks, paths, strict=True)
            if path.name not in stored
        ]
        if sizes and len(waiting) < len(tasks):
            log.info(f"{activity}: {len(tasks) - len(waiting):,} of {len(tasks):,} task(s) are already done.")
        shows_bar = bool(sizes and waiting)
        done_bytes = 0
        with progress_bar(activity, sum(sizes or ()), unit="B", unit_scale=True, disable=not shows_bar) as bar:
            results = self.spread(waiting, bar.update)
            for i, path in enumerate(paths):
                yield json.loads(path.read_bytes()) if path.name in stored else next(results)
                done_bytes += sizes[i] if sizes else 0
                bar.update(max(0, done_bytes - bar.n))
