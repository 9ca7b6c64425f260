"""A dataset folder while it is being prepared. It becomes a dataset when its manifest is written.

Its journal keeps the result of each task, so that an interrupted preparation resumes where it was.
"""

import gc
import json
import math
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import Any

import pyarrow as pa

from data_pipeline.dataset.folder import MANIFEST_FILE, REFIT_FOLDER, SEEN_ROWS_FILE
from data_pipeline.dataset.prefetch import results_in_order
from data_pipeline.dataset.schema import ENCODER_FILE, SCHEMA_FILE
from data_pipeline.errors import InputError
from data_pipeline.progress import log, progress_bar
from data_pipeline.storage.atomic import (
    PARTIAL,
    SCRATCH,
    make_folder,
    new_folder,
    refuse_used,
    remove_partials,
    replacing,
)
from data_pipeline.storage.locations import names_in, remove

IDENTITY_FILE = "identity"
Advance = Callable[[int], object]
"""A callback that takes the bytes that a task has got through since its last call."""
PreparationTask = Callable[[Advance], Any]
"""A task returns plain JSON values. It may run twice, and in another process."""
Spread = Callable[[Sequence[PreparationTask], Advance], Iterator[Any]]
"""A function that runs tasks, here or elsewhere, and gives their results in order."""
Joining = Callable[[], AbstractContextManager[Spread]]
"""What another process calls to take part. It fails there if that one does not see the same sources."""
Share = Callable[[Spread, Joining], Spread]
"""A function that makes other processes take part, beside this one's own `Spread`."""
MAX_THREADS = 4
"""More threads would only wait for Python's lock."""
MAX_PROCESSES = 32
"""Each process holds a file split and the vocabularies in memory, which takes about 0.7 GB."""
ALLOCATORS = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:-1,muzzy_decay_ms:-1",
}
"""A process keeps the memory of one task for the next. Faulting it in again would take a tenth of the time."""
IDLE_SECONDS = 60
"""A process that has had no task for so long ends, as it must if the command was killed."""


def _is_own(name: str) -> bool:
    shard = re.fullmatch(r"(train|valid|test)-\d{5,}\.arrow", name)
    is_named = name in (SCHEMA_FILE, ENCODER_FILE, SEEN_ROWS_FILE, SCRATCH, REFIT_FOLDER)
    return bool(shard or is_named or PARTIAL.fullmatch(name))


def refuse_unless_unfinished(out: Path) -> None:
    """Refuse a folder that holds anything but the work of an unfinished preparation."""
    if SCRATCH in names_in(out):
        refuse_used(out, _is_own)
    else:
        refuse_used(out)


def discard(out: Path) -> None:
    """Remove an unfinished preparation's work. The scratch folder goes last, since it marks the rest as such."""
    remove(out / SCRATCH / IDENTITY_FILE)
    for name in sorted(filter(_is_own, names_in(out)), key=lambda name: name == SCRATCH):
        remove(out / name)


def begin(out: Path, identity: str) -> Path:
    """The scratch folder, with the finished work of an earlier attempt if that had the same identity."""
    scratch = out / SCRATCH
    marker = scratch / IDENTITY_FILE
    if marker.exists() and marker.read_text() == identity:
        remove_partials(out)
        return scratch
    if marker.exists():
        log.warning(f"the sources or options have changed since {out} was begun, so its preparation starts afresh.")
    discard(out)
    make_folder(scratch)
    with replacing(marker) as partial:
        partial.write_text(identity)
    return scratch


@contextmanager
def preparing_in(out: Path) -> Iterator[None]:
    """Holds the folder. Bad input leaves nothing in it; any other ending leaves the work done so far."""
    with new_folder(out, refuse_unless_unfinished):
        try:
            yield
        except InputError:
            discard(out)
            raise
        assert (out / MANIFEST_FILE).exists()
        remove(out / SCRATCH)


def in_turn(tasks: Sequence[PreparationTask], advance: Advance) -> Iterator[Any]:
    return (task(advance) for task in tasks)


def in_threads(tasks: Sequence[PreparationTask], advance: Advance) -> Iterator[Any]:
    """Run tasks in threads. If one fails or the caller gives up, the rest end at their next report, and then this."""
    if min(len(tasks), pa.cpu_count()) < 2:
        yield from in_turn(tasks, advance)
        return
    ended = Event()

    def report(count: int) -> None:
        if ended.is_set():
            raise CancelledError
        advance(count)

    pool = ThreadPoolExecutor(min(pa.cpu_count(), MAX_THREADS))
    try:
        yield from pool.map(lambda task: task(report), tasks)
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)


@contextmanager
def in_processes() -> Iterator[Spread]:
    """Yield a `Spread` with a process for each core. Loky starts them without running the user's script again."""
    from joblib.externals.loky import ProcessPoolExecutor

    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    count = min(pa.cpu_count(), MAX_PROCESSES)
    pool = ProcessPoolExecutor(count, timeout=IDLE_SECONDS, initializer=_become_worker, env=one_thread | ALLOCATORS)

    def spread(tasks: Sequence[PreparationTask], advance: Advance) -> Iterator[Any]:
        """Few tasks wait in the pool. It cannot cancel them after an error, or Loky would fail to end its processes."""
        futures = (pool.submit(task, abs) for task in tasks)
        return results_in_order(futures, 4 * count) if len(tasks) > 1 else in_turn(tasks, advance)

    try:
        pool.submit(int)  # which starts the processes, so that they load their libraries meanwhile
        yield spread
    finally:
        pool.shutdown(kill_workers=True)


def _become_worker() -> None:
    from joblib.externals.loky import process_executor

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends them
    gc.set_threshold(50_000)
    # Loky would take the vocabularies for a leak, replace the process, and warn the user.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    import_module("data_pipeline.preparation.pipeline")


def _run_and_keep(task: PreparationTask, path: Path, advance: Advance) -> Any:
    """The result goes through JSON at once, so that a resumed preparation sees the same values."""
    if not path.exists():  # another process may have run it meanwhile
        text = json.dumps(task(advance))
        with replacing(path) as file:
            file.write_text(text)
    return json.loads(path.read_bytes())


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
