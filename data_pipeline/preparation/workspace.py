"""A dataset folder while it is being prepared. It becomes a dataset when its manifest is written."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.dataset.folder import MANIFEST_FILE, REFIT_FOLDER, SEEN_ROWS_FILE
from data_pipeline.dataset.schema import ENCODER_FILE, SCHEMA_FILE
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


def _is_own(name: str) -> bool:
    shard = re.fullmatch(r"(train|valid|test)-\d{5,}\.arrow", name)
    return bool(shard or PARTIAL.fullmatch(name)) or name in (
        SCHEMA_FILE,
        ENCODER_FILE,
        SEEN_ROWS_FILE,
        SCRATCH,
        REFIT_FOLDER,
    )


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
