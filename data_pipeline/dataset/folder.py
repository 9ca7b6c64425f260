"""A prepared dataset folder, and its shards as mapped arrays. Needs no Polars."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import copy
from dataclasses import asdict, dataclass
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.order import TILE
from data_pipeline.dataset.records import GROUP, RECORDS, Rows, as_bytes, of_batch, packed, taken, unpacked
from data_pipeline.dataset.schema import (
    ENCODER_FILE,
    FIRST_VALUE,
    SCHEMA_FILE,
    Schema,
    Split,
    refit_splits,
    split_of_options,
)
from data_pipeline.errors import InputError
from data_pipeline.migrations import dataset_options
from data_pipeline.options import CacheOptions
from data_pipeline.progress import InputWarning
from data_pipeline.randomness import permutation
from data_pipeline.storage.archives import MODEL_FILE
from data_pipeline.storage.atomic import read_record, write_record
from data_pipeline.storage.cache import ShardCache
from data_pipeline.storage.locations import is_url, location, open_bytes, sizes_in

MANIFEST_FILE = "manifest.json"
LOG_VERSION = 2
VERSION = 3
"""Version 2 is that of a log, whose rows are users' histories. In version 3 a table's shards hold packed records."""
SPLITS = ("train", "valid", "test")
REFIT_FOLDER = "refit"
"""The subfolder of a dataset that trains on its held-out rows, and that of a run which holds the run on those."""
SEEN_ROWS_FILE = "seen_rows.npz"
VERIFYING_THREADS = 4
"""Each thread has one shard mapped."""
WARNINGS_FILE = "warnings.json"
WARNINGS_VERSION = 1


@dataclass(frozen=True)
class Shard:
    """The manifest's entry for one file of encoded rows."""

    file: str
    rows: int
    bytes: int
    sha256: str


def is_dataset(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file() and (folder / ENCODER_FILE).exists()


def shipped(run: Path) -> Path:
    """The folder of the model that a run predicts with: that of its last pass, once that has ended."""
    return run / REFIT_FOLDER if (run / REFIT_FOLDER / MODEL_FILE).exists() else run


def _fingerprint(folder: Path, shards: dict[str, list[Shard]]) -> str:
    digest = hashlib.sha256()
    for name in (SCHEMA_FILE, ENCODER_FILE):
        with (folder / name).open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    for split in SPLITS:
        digest.update("".join([split, *(shard.sha256 for shard in shards[split])]).encode())
    return digest.hexdigest()


def write_manifest(
    folder: Path,
    shards: dict[str, list[Shard]],
    options: dict[str, Any],
    version: int = VERSION,
    tables: Sequence[dict[str, Any]] = (),
    split: Split | None = None,
) -> None:
    """Write the manifest. tables: the Delta and Iceberg tables among the sources, each with the version read."""
    listed = {name: [asdict(shard) for shard in shards[name]] for name in SPLITS}
    content = {"fingerprint": _fingerprint(folder, shards), "options": options, "tables": tables, "shards": listed}
    write_record(folder / MANIFEST_FILE, "dataset", version, content | {"split": split})


class Dataset:
    """An open dataset folder. Opening it checks that it is whole, and reads no rows."""

    def __init__(self, folder: str | Path, cache: CacheOptions | None = None) -> None:
        self.folder = location(folder)
        self.cache = ShardCache(cache or CacheOptions()) if is_url(folder) else None
        manifest = read_record(self.folder / MANIFEST_FILE, "dataset", VERSION)
        try:
            self.fingerprint: str = manifest["fingerprint"]
            self.options: dict[str, Any] = dataset_options(manifest["options"])
            self.tables: list[dict[str, Any]] = manifest.get("tables", [])
            self.split: Split = manifest.get("split") or split_of_options(self.options)
            self.shards = {split: [Shard(**shard) for shard in manifest["shards"][split]] for split in SPLITS}
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.folder / MANIFEST_FILE} is damaged: {error!r}") from None
        self.rows = {split: sum(shard.rows for shard in shards) for split, shards in self.shards.items()}
        self.schema = Schema.load(self.folder)
        self.label = 0
        """The target whose rows `map` and `sample` give."""
        self._claimed: set[str] = set()
        """The shards that are verified, or that another thread or worker verifies."""
        self._refuse_unless_whole()

    def _refuse_unless_whole(self) -> None:
        sizes = sizes_in(self.folder)
        for shard in chain.from_iterable(self.shards.values()):
            if sizes.get(shard.file) != shard.bytes:
                path = self.folder / shard.file
                raise InputError(f"{path} is missing or cut off. Copy or prepare the dataset again.")
        if _fingerprint(self.folder, self.shards) != self.fingerprint:
            self.vocabulary()  # which names the encoder, where the schema has its checksum
            files = f"{ENCODER_FILE}, {SCHEMA_FILE} or {MANIFEST_FILE}"
            raise InputError(f"{files} in {self.folder} has changed since it was prepared. Copy or prepare it again.")

    def training_on(self, *splits: str) -> "Dataset":
        """A view that has these splits' rows as its training rows, and no others."""
        view = copy(self)
        view.shards = {"train": [shard for split in splits for shard in self.shards[split]], "valid": [], "test": []}
        view.rows = {"train": sum(self.rows[split] for split in splits), "valid": 0, "test": 0}
        return view

    def for_target(self, position: int) -> "Dataset":
        view = copy(self)
        view.label = position
        view.schema = self.schema.with_targets([self.schema.targets[position]])
        return view

    def held_out(self, cache: CacheOptions | None = None) -> "Dataset":
        """The dataset of the last pass. Without its folder, values that are new in those rows get no codes."""
        folder = self.folder / REFIT_FOLDER
        return Dataset(folder, cache) if is_dataset(folder) else self.training_on(*refit_splits(self.options))

    def verify(self, changed_since: float) -> None:
        """Check now the local shards whose files have changed since that time. Any shard is checked when first read."""
        shards = [
            (split, index)
            for split in SPLITS
            for index, shard in enumerate(self.shards[split])
            if not self.cache and (self.folder / shard.file).stat().st_ctime >= changed_since
        ]
        with ThreadPoolExecutor(VERIFYING_THREADS) as pool:
            list(pool.map(lambda shard: self.read(*shard).num_rows, shards))

    def share_verification(self, rank: int, workers: int, batch_size: int) -> None:
        """Verify only this worker's share of the training shards, if each worker is sure to read from all of them."""
        shards = self.shards["train"]
        all_have_rows = batch_size >= TILE * workers
        all_hold_a_batch = min(shard.rows for shard in shards) >= 2 * batch_size
        if all_have_rows and all_hold_a_batch:
            self._claimed.update(shard.file for i, shard in enumerate(shards) if i % workers != rank)

    def read(self, split: str, index: int) -> pa.RecordBatch:
        """One shard, as read-only views of its mapped file. The mapping ends when they are dropped.

        Its checksum is compared the first time.
        """
        shard = self.shards[split][index]
        path = self.folder / shard.file
        sha256 = None if shard.file in self._claimed else shard.sha256
        self._claimed.add(shard.file)
        try:
            with self.cache.fetched(path, shard.sha256, shard.bytes) if self.cache else nullcontext(path) as local:
                return read_mapped(local, sha256).to_batches()[0]
        except BaseException:
            self._claimed.discard(shard.file)
            raise

    def prefetch(self, split: str, indices: Iterable[int]) -> None:
        """Start to download those of a remote dataset's shards that this node lacks."""
        if self.cache:
            for index in indices:
                shard = self.shards[split][index]
                self.cache.prefetch(self.folder / shard.file, shard.sha256, shard.bytes)

    def records(self, split: str, index: int) -> np.ndarray:
        """A table's shard as packed records."""
        batch = self.read(split, index)
        if RECORDS in batch.schema.names:
            return of_batch(batch)
        columns = {name: as_array(batch[name]) for name in batch.schema.names}  # as version 1 has them
        absent = np.empty((batch.num_rows, 0), np.float32)
        return packed(Rows(*(columns.get(name, absent) for name in Rows._fields)), columns.get(GROUP))

    def map(self, split: str, index: int, rows: slice | np.ndarray = slice(None)) -> Rows:
        """A table's shard, or some of its rows, as arrays. Of several targets they have one, and no row lacks it."""
        return self._unpacked(self._labelled(split, index, rows))

    def _unpacked(self, records: np.ndarray) -> Rows:
        found = unpacked(records)
        return found._replace(target=found.target[:, self.label]) if found.target.ndim > 1 else found

    def _labelled(self, split: str, index: int, rows: slice | np.ndarray) -> np.ndarray:
        records = self.records(split, index)
        records = records[rows] if isinstance(rows, slice) else taken(records, rows)
        labels = records["target"]
        return taken(records, np.flatnonzero(~np.isnan(labels[:, self.label]))) if labels.ndim > 1 else records

    @property
    def stored(self) -> "Dataset":
        """The dataset whose shards hold this one's rows. For a view of some rows, that is another."""
        return self

    def stored_rows(self, split: str, index: int, rows: np.ndarray) -> np.ndarray:
        """Where these rows of a shard lie in the `stored` one."""
        return rows

    def sample(self, split: str, count: int, seed: int) -> Rows:
        """About `count` rows at most, in random order, from shards that span the split: 16, or as many as it takes."""
        return self._unpacked(self._sample(split, count, seed))

    def sample_groups(self, split: str, count: int, seed: int) -> np.ndarray:
        """The hash of the group of each row of that `sample`, as int64, if the target has a `group`."""
        return self._sample(split, count, seed)[GROUP].copy()

    def _sample(self, split: str, count: int, seed: int) -> np.ndarray:
        parts = [self._labelled(split, i, rows) for i, rows in self._sampled(split, count, seed)]
        whole = np.concatenate(list(map(as_bytes, parts))).view(parts[0].dtype)
        return taken(whole, permutation(len(whole), seed, "sample"))

    def _sampled(self, split: str, count: int, seed: int) -> Iterator[tuple[int, np.ndarray]]:
        """Shards, each with some of its rows."""
        shards = self.shards[split]
        taken = min(len(shards), max(16, ceil(count / shards[0].rows)))
        chosen = np.unique(np.linspace(0, len(shards) - 1, taken).round().astype(int)).tolist()
        share = count / sum(shards[i].rows for i in chosen)
        if self.cache and sum(shards[i].bytes for i in chosen) <= self.cache.limit:
            self.prefetch(split, chosen)
        for i in chosen:
            yield i, np.sort(permutation(shards[i].rows, seed, "sample", i)[: ceil(share * shards[i].rows)])

    def vocabulary(self) -> pa.Table:
        """The `value` and `count` of each feature's own values, feature after feature, in code order."""
        return read_mapped(self.folder / ENCODER_FILE, self.schema.encoder_sha256)

    def code_counts(self) -> np.ndarray:
        """How many training rows hold each code, feature after feature. Infinite for a code that values share."""
        vocabulary = read_mapped(self.folder / ENCODER_FILE)  # the fingerprint has vouched for the file
        counts = [np.full(feature.codes, np.inf, np.float32) for feature in self.schema.features]
        for of_codes, own in zip(counts, self.schema.by_feature(vocabulary), strict=True):
            of_codes[FIRST_VALUE:][: own.num_rows] = own["count"].to_numpy()
        return np.concatenate(counts)


def as_array(column: pa.Array) -> np.ndarray:
    """A view of a shard's column. One of lists is a matrix."""
    if pa.types.is_nested(column.type):
        return column.flatten().to_numpy().reshape(len(column), -1)
    return column.to_numpy()


def read_mapped(path: Path, sha256: str | None = None) -> pa.Table:
    """An Arrow file. With its checksum given, any change to its bytes is refused."""
    try:
        with open_bytes(path) if is_url(path) else pa.memory_map(str(path)) as file:
            content = file.read_buffer(file.size())
        if sha256 and hashlib.sha256(content).hexdigest() != sha256:
            raise InputError(f"{path} has changed since it was prepared: it is damaged. Restore it from a copy.")
        return pa.ipc.open_file(content).read_all()
    except (FileNotFoundError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from None


def write_warnings(folder: Path, warnings: list[InputWarning]) -> None:
    write_record(folder / WARNINGS_FILE, "warnings", WARNINGS_VERSION, {"warnings": warnings})


def read_warnings(folder: Path) -> list[InputWarning] | None:
    """The preparation's warnings, or None if the release that prepared the data kept no record."""
    path = folder / WARNINGS_FILE
    return read_record(path, "warnings", WARNINGS_VERSION)["warnings"] if path.exists() else None
