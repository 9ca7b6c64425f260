"""Open a preparation's files, and raise the errors that their first lines show."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

import polars as pl

from data_pipeline.dataset.folder import shipped
from data_pipeline.dataset.schema import Schema
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.errors import listing
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.event_time import has_time_name
from data_pipeline.preparation.roles import Roles, assign_roles
from data_pipeline.preparation.splitters import TEST, TRAIN, VALID
from data_pipeline.preparation.warm_start import continued_roles, former_schema
from data_pipeline.progress import log
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.sources import refuse_repeats
from data_pipeline.readers.table import Table, match_name
from data_pipeline.storage.atomic import SCRATCH
from data_pipeline.storage.locations import absolute, location

SCRATCH_VERSION = 10
"""Unfinished work in another form is begun afresh."""
Tables = dict[int, Table]
"""Under TRAIN the main source, which is split. Under VALID and TEST any sources that go there whole."""


@dataclass(frozen=True)
class Job:
    """What every task of a preparation knows. It is small, since a cluster sends it with each task."""

    options: PrepareOptions
    roles: Roles
    source_name: str
    """What messages call the main source."""
    out: Path
    identity: str
    """A key that differs between preparations whose results could differ."""
    is_refit: bool = False
    """Whether it writes the dataset of the last pass, which continues the encoder in `options.init`."""

    @property
    def scratch(self) -> Path:
        return self.out / SCRATCH

    @property
    def former(self) -> Encoder | None:
        """The encoder of the run which `--init` names."""
        return load_encoder(self.options.init, self.identity) if self.options.init else None

    @property
    def encoder(self) -> Encoder:
        """The dataset's own encoder, once it is fitted."""
        return load_encoder(str(self.out), self.identity)


@lru_cache(maxsize=2)
def load_encoder(folder: str, identity: str) -> Encoder:
    """Load an encoder once for each process. The identity keeps preparations in one folder apart."""
    return Encoder.load(shipped(location(folder)))


def open_inputs(sources: Sequence[str | Path], out: Path, options: PrepareOptions) -> tuple[Job, Tables]:
    former = former_schema(options)
    expected = Expected(options.target)
    if former:
        expected = Expected((*former.columns, *(target.name for target in former.targets)), former.positional)
    main = Table(sources, options, expected)
    roles = continued_roles(main, options, former) if former else assign_roles(main, options)

    tables = {TRAIN: main}
    for split, separate in ((VALID, options.valid), (TEST, options.test)):
        if separate:
            tables[split] = Table(separate, options, Expected(tuple(main.names), positional_names(main)))

    files = [file for table in tables.values() for file in table.files]
    refuse_repeats([file.source for file in files])
    if options.split in ("auto", "time") and not roles.time:
        named = [name for name in dict.fromkeys([*roles.features, *main.names]) if has_time_name(name)]
        usable = [name for name in named if name not in roles.targets and name not in main.unreadable]
        # A feature may be spelled as an earlier run did, and must not be read twice.
        own = [name for name in usable if name in roles.features or not match_name(name, roles.features)]
        roles = replace(roles, clocks=tuple(name for name in own if all(match_name(name, x.names) for x in files)))
    for table in tables.values():
        table.require(roles.columns, in_every_file=[*roles.targets, *filter(None, [roles.time, roles.weight])])
        extra = [name for name in table.names if match_name(name, main.names) is None and name not in table.incidental]
        if extra:
            log.warning(f"{table.name}: left out {listing(extra)}, which {main.name} lacks.")
    return Job(options, roles, main.name, location(absolute(out)), _identity(tables, options, former)), tables


def positional_names(table: Table) -> tuple[str, ...]:
    """The order of the columns, if the first file has no header."""
    return () if table.files[0].has_header else tuple(table.files[0].own_names)


def _identity(tables: Tables, options: PrepareOptions, former: Schema | None) -> str:
    files = [
        (split, absolute(file.path), file.source.size, file.source.modified, file.source.partition, file.source.table)
        for split, table in tables.items()
        for file in table.files
    ]
    # Polars's version counts, because its hash decides which counts are totalled together.
    versions = (version("table2graph"), pl.__version__, SCRATCH_VERSION)
    facts = (files, replace(options, valid=(), test=()), versions, former and former.digest)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
