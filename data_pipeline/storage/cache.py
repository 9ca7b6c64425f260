"""Copies of remote shards on a node's own disk, shared by its workers and kept under a limit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import CacheOptions
from data_pipeline.storage.atomic import remove_partials, replacing
from data_pipeline.storage.locations import download

SUFFIX = ".t2g-shard"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


class ShardCache:
    """Files are named by their checksums, so none goes stale. The one used longest ago is evicted first."""

    def __init__(self, options: CacheOptions) -> None:
        parent = Path(options.cache_folder or gettempdir()).expanduser()
        self.folder = parent / f"t2g-cache-{os.getuid()}"
        self.limit = options.cache_gigabytes * 1e9

    @contextmanager
    def fetched(self, remote: Path, sha256: str, size: int) -> Iterator[Path]:
        """A local copy. It stays while the block runs, and a mapping made there outlives it."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.folder.stat().st_uid != os.getuid():
            raise InputError(f"{self.folder} belongs to another user. Choose another --cache-folder.")
        if size > self.limit:
            raise InputError(f"--cache-gigabytes must hold at least one shard, which takes {size / 1e9:.2g}.")
        path = self.folder / f"{sha256}{SUFFIX}"
        with FileLock(self.folder / "lock"):
            if not path.exists():
                self._evict(size)
                with replacing(path) as partial:
                    download(remote, partial)
                    if checksum(partial) != sha256:
                        raise InputError(f"{remote} has changed since it was prepared. Copy or prepare it again.")
            with suppress(OSError):
                path.touch()
            yield path

    def _evict(self, needed_bytes: int) -> None:
        remove_partials(self.folder)
        total_bytes = needed_bytes
        newest_first = sorted(self.folder.glob(f"*{SUFFIX}"), key=lambda path: -path.stat().st_mtime_ns)
        for path in newest_first:
            total_bytes += path.stat().st_size
            if total_bytes > self.limit:
                path.unlink()
