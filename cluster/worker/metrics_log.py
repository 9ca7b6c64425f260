"""A run's rows of metrics, in metrics.csv and for TensorBoard."""

import csv
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger

from cluster.core.run_folder import METRICS_FILE, TENSORBOARD_FOLDER
from data_pipeline.core.progress import log
from data_pipeline.storage.atomic import copy_file, replacing
from data_pipeline.storage.locations import is_url


class MetricsLog:
    """Starts from a checkpoint's rows, so that a step taken twice is logged once."""

    def __init__(self, run: Path, scratch: Path, names: list[str], rows: list[dict[str, Any]], step: int) -> None:
        self.run, self.rows = run, rows
        self.folder = scratch if is_url(run) else run  # an object in a store cannot be appended to
        with replacing(self.folder / METRICS_FILE) as partial, partial.open("w", newline="") as file:
            earlier = csv.DictWriter(file, names)
            earlier.writeheader()
            earlier.writerows(rows)
        self.file = (self.folder / METRICS_FILE).open("a", newline="", buffering=1)
        self.table = csv.DictWriter(self.file, names)
        self.board: TensorBoardLogger | None = None
        try:
            board = TensorBoardLogger(
                self.folder, name=TENSORBOARD_FOLDER, version="", default_hp_metric=False, purge_step=step + 1
            )
            board.experiment.flush()  # which imports the writer
            self.board = board
        except ModuleNotFoundError:
            log.warning(f"tensorboardX is not installed, so metrics go to {METRICS_FILE} alone.")

    def write(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.table.writerow(row)
        if self.board:
            self.board.log_metrics({k: v for k, v in row.items() if k != "step" and v is not None}, row["step"])

    def publish(self) -> None:
        """Bring the run folder up to date."""
        if self.board:
            self.board.experiment.flush()
        if self.folder != self.run:
            for path in (self.folder / METRICS_FILE, *self.folder.glob(f"{TENSORBOARD_FOLDER}/events.*")):
                copy_file(path, self.run / path.relative_to(self.folder).as_posix())

    def close(self) -> None:
        self.file.close()
        if self.board:
            self.board.finalize("success")
        self.board = None
        self.publish()
