"""Checkpoint files. Each is one NumPy archive, with a CRC-32 for every member, that loads without pickle.

The archive is written after any other files that it names, so a checkpoint is whole or absent.
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np

from cluster.migrations import current_names
from cluster.run_folder import CHECKPOINT_FOLDER, CONFIG_FILE, RunRecord
from data_pipeline.errors import InputError, newer_format
from data_pipeline.options import flag
from data_pipeline.progress import log
from data_pipeline.storage.archives import (
    MODEL_FILE,
    STORED_TABLE,
    TABLE_FILE,
    TABLE_FOLDER,
    TableFile,
    stored_options,
    verify_file,
)
from data_pipeline.storage.atomic import make_folder, remove_partials, replacing
from data_pipeline.storage.locations import download, is_url, names_in, refuse_if_fenced

VERSION = 2
"""The checkpoint format. In version 2 a sharded table has its own files. The state lists them, and its best model's."""
STATE_MEMBER = "state.json"


class Checkpoint(NamedTuple):
    """An open checkpoint. Its state has at least `step`, and its arrays are read on demand."""

    file: Path
    """The archive's path on this machine."""
    state: dict[str, Any]
    run: Path

    def tensors(self, *names: str) -> dict[str, Any]:
        """The named tensors, or all by default. A sharded one is a `StoredTable`, and has not been read."""
        import torch

        from t2g.embeddings.on_disk import StoredTable

        tensors = {name: torch.from_numpy(array) for name, array in self.arrays(*names).items()}
        return tensors | {name: StoredTable(self.run, record) for name, record in self.state.get("sharded", {}).items()}

    def arrays(self, *names: str) -> dict[str, np.ndarray]:
        """The named arrays of the archive itself, or all of them by default."""
        with np.load(self.file, allow_pickle=False) as archive:
            held = [name for name in archive.files if name not in (STATE_MEMBER, MODEL_FILE)]
            return {name: archive[name] for name in held if name in names or not names}

    def refuse_other_run(self, run: Path, fingerprint: str | None, fixed: Mapping[str, Any]) -> None:
        """Refuse a checkpoint of another dataset or other options. fixed: those that cannot change within a run."""
        if self.state["fingerprint"] != fingerprint:
            raise InputError(f"{self.file.name} in {run} belongs to a run on another dataset.")
        fixed = json.loads(json.dumps(fixed))  # as the state holds them, with lists for tuples
        for name, value in current_names(self.state["options"]).items():
            if fixed.get(name) != value:
                raise InputError(
                    f"the checkpoint was made with {flag(name)} {value}, but {run / CONFIG_FILE} now says "
                    f"{fixed.get(name)}. That cannot change within a run."
                )

    def extract_model(self, path: Path) -> None:
        """Write the best model of the checkpoint's time to `path`."""
        with ZipFile(self.file) as archive, replacing(path) as partial, partial.open("wb") as file:
            shutil.copyfileobj(archive.open(MODEL_FILE), file)


class Damaged(Exception):
    """A checkpoint cannot be read, or fails its checksums."""


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINT_FOLDER / f"step-{step:09}.npz"


def checkpoint_steps(run: Path) -> list[int]:
    """The steps of a run's checkpoints, newest first."""
    matches = [re.fullmatch(r"step-([0-9]{9,})\.npz", name) for name in names_in(run / CHECKPOINT_FOLDER)]
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def write_checkpoint(
    run: Path, state: dict[str, Any], arrays: Mapping[str, Any], model: Path | None, keep: int
) -> None:
    """Write a checkpoint, and only then remove older ones. model: the best model's file, to be kept inside."""
    make_folder(run / CHECKPOINT_FOLDER)
    with replacing(checkpoint_path(run, state["step"])) as partial:
        np.savez(partial, allow_pickle=False, **arrays)
        with ZipFile(partial, "a") as archive:
            if model:
                with model.open("rb") as source, archive.open(MODEL_FILE, "w", force_zip64=True) as member:
                    shutil.copyfileobj(source, member, 1 << 20)
            header = {"format": "table2graph checkpoint", "version": VERSION, "members": archive.namelist()}
            archive.writestr(STATE_MEMBER, json.dumps(header | state))
    for step in checkpoint_steps(run)[keep:]:
        checkpoint_path(run, step).unlink(missing_ok=True)


def read_state(file: Path, verify: bool = False, copy_of: Path | None = None) -> dict[str, Any]:
    """Read a checkpoint's state, without its weights. copy_of: the path that messages name, if it is another."""
    shown_as = copy_of or file
    with file.open("rb") as stream:
        try:
            archive = ZipFile(stream)
            state = json.loads(archive.read(STATE_MEMBER))
            is_newer = state["version"] > VERSION
            if verify and not is_newer:
                if archive.namelist() != [*state["members"], STATE_MEMBER]:
                    raise BadZipFile("a part of it is missing")
                if wrong_member := archive.testzip():
                    raise BadZipFile(f"the checksum of {wrong_member} is wrong")
        except MemoryError:
            raise
        except Exception as error:  # a wrong byte in an archive can raise almost anything
            raise Damaged(f"{shown_as} is damaged ({error})") from None
    if is_newer:
        raise newer_format(shown_as, state["version"], VERSION)
    return state


def newest_state(run: Path) -> dict[str, Any] | None:
    for step in checkpoint_steps(run):
        with suppress(Damaged):
            return read_state(checkpoint_path(run, step))
    return None


@contextmanager
def opened(run: Path, step: int, check: bool = False) -> Iterator[Checkpoint]:
    """Open the checkpoint of a step. check: raise `Damaged` unless every checksum is right."""
    path = checkpoint_path(run, step)
    with TemporaryDirectory(prefix="t2g-") as folder:
        local_file = path
        if is_url(path):
            local_file = Path(folder) / path.name
            download(path, local_file)
        state = read_state(local_file, check, copy_of=path)
        for entry in state.get("files", []) if check else []:
            if fault := verify_file(run / entry["file"], entry):
                raise Damaged(f"{path} is damaged ({entry['file']} {fault})")
        yield Checkpoint(local_file, state, run)


def newest_intact(run: Path) -> int | None:
    """The step to resume from, if any was saved. Damaged checkpoints after it are set aside."""
    damaged: dict[Path, Damaged] = {}
    for step in checkpoint_steps(run):
        try:
            with opened(run, step, check=True):
                pass
        except Damaged as error:
            damaged[checkpoint_path(run, step)] = error
            continue
        for path, fault in damaged.items():
            log.warning(f"{fault}, so the run falls back to the checkpoint of step {step:,}.")
            path.rename(path.with_suffix(".damaged"))
        return step
    if damaged:
        newest_fault = next(iter(damaged.values()))
        raise InputError(f"{newest_fault}, and no earlier checkpoint is intact. Restore one from a copy.")
    return None


def resume_step(run: Path, record: RunRecord) -> int:
    """Clear what a killed job left, and set the record back to the newest intact checkpoint. Returns its step, or 0."""
    for folder in (run, run / CHECKPOINT_FOLDER, run / TABLE_FOLDER):
        remove_partials(folder)
    record.checkpoint_step = newest_intact(run)
    record.step = record.checkpoint_step or 0
    return record.step


def files_of_model(path: Path) -> list[TableFile]:
    return stored_options(path).get(STORED_TABLE, {}).get("files", []) if path.exists() else []


def remove_unused_table_files(run: Path) -> None:
    """Delete the table files that neither the model nor a checkpoint names. No worker may be writing any meanwhile."""
    present = {
        f"{folder}/{name}"
        for folder in (TABLE_FOLDER, CHECKPOINT_FOLDER)
        for name in filter(TABLE_FILE.fullmatch, names_in(run / folder))
    }
    if not present:
        return
    needed = files_of_model(run / MODEL_FILE)
    for step in checkpoint_steps(run):
        with suppress(Damaged):
            needed += read_state(checkpoint_path(run, step)).get("files", [])
    refuse_if_fenced(run)
    for name in present - {entry["file"] for entry in needed}:
        (run / name).unlink(missing_ok=True)
