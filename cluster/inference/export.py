"""`t2g export`: a run's best model, in a form that scores rows without this package."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cluster.inference.loading import load_best
from cluster.scoring.trained import EXPORTED_ENCODER_FILE
from data_pipeline.storage.atomic import copy_all_or_none, new_folder


def export(run: Path, out: Path) -> dict[str, Any]:
    model = load_best(run, "cpu")
    with new_folder(out), TemporaryDirectory(prefix="t2g-") as temporary:
        staging = Path(temporary)
        model.export(staging)
        encoder_last = sorted(staging.iterdir(), key=lambda file: file.name == EXPORTED_ENCODER_FILE)
        copy_all_or_none(encoder_last, out)
    return {"out": str(out), "files": sorted(file.name for file in encoder_last)}
