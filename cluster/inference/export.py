"""`t2g export`: a run's best model, in a form that scores rows without this package."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cluster.inference.loading import load_shipped
from data_pipeline.storage.atomic import copy_all_or_none, new_folder


def export(run: Path, out: Path) -> dict[str, Any]:
    model = load_shipped(run, "cpu")
    with new_folder(out), TemporaryDirectory(prefix="t2g-") as temporary:
        staging = Path(temporary)
        model.export(staging)
        # The description comes last, so a folder that has it is complete.
        files = sorted(staging.iterdir(), key=lambda file: file.suffix == ".json")
        copy_all_or_none(files, out)
    return {"out": str(out), "files": sorted(file.name for file in files)}
