"""A run's rows of metrics, in metrics.csv and for TensorBoard."""

import csv
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger

from cluster.core.run_folder import METRICS_FILE, TENSORBOARD_FOLDER
from data_pipeline.core.progress import log
from data_pipeline.storage.atomic import copy_file, replacing, writing_in
from data_pipeline.storage.locations import is_url


class MetricsLog:
    """Starts from a checkpoint's rows, so that a step that is taken twice is logged once."""

    def __init__(self, run: Path, scratch: Path, names: list[str], rows: list[dict[str, Any]], step: int) -> None:
        """rows: those up to `step`. Each new row is appended to this list."""
        self.run = run
        self.rows = rows
        self.folder = scratch if is_url(run) else run  # an object in S3 cannot be appended to
        path = self.folder / METRICS_FILE
        with replacing(path) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows(rows)
        self.file = path.open("a", newline="", buffering=1)
        self.writer = csv.DictWriter(self.file, names)
        self.board = _open_tensorboard(self.folder, step)

    def write(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        with writing_in(self.folder):
            self.writer.writerow(row)
        if self.board:
            values = {name: value for name, value in row.items() if name != "step" and value is not None}
            self.board.log_metrics(values, row["step"])

    def publish(self) -> None:
        """Bring the run folder up to date."""
        if self.board:
            self.board.experiment.flush()
        if self.folder != self.run:
            for path in (self.folder / METRICS_FILE, *self.folder.glob(f"{TENSORBOARD_FOLDER}/events.*")):
                copy_file(path, self.run / path.relative_to(self.folder).as_posix())

    def close(self) -> None:
        with writing_in(self.folder):
            self.file.close()
        if self.board:
            self.board.finalize("success")
        self.board = None
        self.publish()


def _open_tensorboard(folder: Path, step: int) -> TensorBoardLogger | None:
    """TensorBoard hides what an earlier job logged after `step`."""
    try:
        board = TensorBoardLogger(
            folder, name=TENSORBOARD_FOLDER, version="", default_hp_metric=False, purge_step=step + 1
        )
        board.experiment.flush()  # which imports the writer
    except ModuleNotFoundError:
        log.warning(f"tensorboardX is not installed, so metrics go to {METRICS_FILE} alone.")
        return None
    return board
