"""Which files of sharded tables a run still needs."""

from contextlib import suppress
from pathlib import Path

from cluster.core.checkpoints import Damaged, checkpoint_path, checkpoint_steps, read_state
from cluster.core.run_folder import CHECKPOINT_FOLDER
from data_pipeline.storage.archives import MODEL_FILE, stored_options
from data_pipeline.storage.fence import refuse_if_fenced
from data_pipeline.storage.locations import names_in
from data_pipeline.storage.table_files import STORED_TABLE, TABLE_FILE, TABLE_FOLDER, TableFile


def files_of_model(path: Path) -> list[TableFile]:
    return stored_options(path).get(STORED_TABLE, {}).get("files", []) if path.exists() else []


def remove_unused_table_files(run: Path) -> None:
    """Those that neither the model nor a checkpoint names. No worker may be writing new ones meanwhile."""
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
