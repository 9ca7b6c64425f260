"""Copies of remote shards on a node's own disk, shared by its workers and kept under a limit."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import file_digest
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock

from data_pipeline.errors import InputError
from data_pipeline.options import CacheOptions
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.locations import download

SUFFIX = ".t2g-shard"
EVICTION_LOCK = "lock"
PARALLEL_DOWNLOADS = 8
"""The limit is for each process."""
_downloaders = ThreadPoolExecutor(PARALLEL_DOWNLOADS, "t2g-download")  # which starts no thread until it is used


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


class ShardCache:
    """Files are named by their checksums, so none goes stale. The one used longest ago is evicted first."""

    def __init__(self, options: CacheOptions) -> None:
        parent = Path(options.cache_folder or gettempdir()).expanduser()
        self.folder = parent / f"t2g-cache-{os.getuid()}"
        self.limit = options.cache_gigabytes * 1e9
        self._queued: set[str] = set()

    @contextmanager
    def fetched(self, remote: Path, sha256: str, size: int) -> Iterator[Path]:
        """A local copy. It stays while the block runs, and a mapping made there outlives it."""
        path = self._path(sha256)
        while True:
            self._fetch(remote, sha256, size)
            with FileLock(self.folder / EVICTION_LOCK):
                if path.exists():  # unless another process has evicted it meanwhile
                    with suppress(OSError):
                        path.touch()
                    yield path
                    return

    def prefetch(self, remote: Path, sha256: str, size: int) -> None:
        """Start the download on another thread. If that fails, `fetched` tries again, and raises the error."""
        if sha256 not in self._queued and not self._path(sha256).exists():
            self._queued.add(sha256)
            downloading = _downloaders.submit(self._fetch, remote, sha256, size)
            downloading.add_done_callback(lambda _: self._queued.discard(sha256))

    def _path(self, sha256: str) -> Path:
        return self.folder / f"{sha256}{SUFFIX}"

    def _fetch(self, remote: Path, sha256: str, size: int) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.folder.stat().st_uid != os.getuid():
            raise InputError(f"{self.folder} belongs to another user. Choose another --cache-folder.")
        if size > self.limit:
            raise InputError(f"--cache-gigabytes must hold at least one shard, which takes {size / 1e9:.2g}.")
        path = self._path(sha256)
        if path.exists():
            return
        # Shards share 256 locks, so that a node downloads each only once, and lock files do not pile up.
        prefix = sha256[:2]
        with FileLock(self.folder / f"lock-{prefix}"):
            if path.exists():
                return
            for abandoned in self.folder.glob(f".*.partial.{prefix}*"):
                abandoned.unlink()
            with replacing(path) as partial:
                download(remote, partial)
                if checksum(partial) != sha256:
                    raise InputError(f"{remote} has changed since it was prepared. Copy or prepare it again.")
        with FileLock(self.folder / EVICTION_LOCK):
            self._evict()

    def _evict(self) -> None:
        total_bytes = 0
        newest_first = sorted(self.folder.glob(f"[!.]*{SUFFIX}"), key=lambda path: -path.stat().st_mtime_ns)
        for path in newest_first:
            total_bytes += path.stat().st_size
            if total_bytes > self.limit:
                path.unlink()
