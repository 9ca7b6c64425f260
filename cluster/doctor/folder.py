"""The doctor's own folder, in the place where the runs will go."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cluster.core.outcomes import outcome_of
from cluster.doctor.report import Check
from cluster.launchers.plan import doctor_folder
from data_pipeline.storage.atomic import make_folder, write_record
from data_pipeline.storage.locations import is_url, remove
from data_pipeline.storage.locks import holding


class CheckFailed(Exception):
    """A check has failed, and the later ones cannot be made without it."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.check = Check(name, False, message)


@contextmanager
def failing_as(name: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except CheckFailed:
        raise
    except Exception as error:
        raise CheckFailed(name, f"{outcome_of(error).message} {advice}".rstrip()) from None


def nearest_existing(folder: Path) -> Path:
    """A job would make the rest of the path there."""
    if is_url(folder):
        return folder
    folder = folder.absolute()
    return next(place for place in (folder, *folder.parents) if place.exists())


@contextmanager
def held_folder(parent: Path, job: str) -> Iterator[Path]:
    """Written and locked as a run folder is, and removed afterwards."""
    folder = doctor_folder(parent, job)
    with ExitStack() as stack:
        with failing_as("folder", "Name a folder that you can write to, with --out."):
            make_folder(folder)
            write_record(folder / "doctor.json", "doctor", 1, {"job": job})
        stack.callback(remove, folder)
        with failing_as("lock", "Use a filesystem with flock, or a store with conditional writes."):
            stack.enter_context(holding(folder))
        yield folder
