"""What the first worker shows and logs while it trains: the bar, metrics.csv, TensorBoard and run.json."""

import csv
from pathlib import Path
from time import perf_counter
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cluster.run_folder import METRICS_FILE, TENSORBOARD_FOLDER, RunRecord
from cluster.selection import validation_scores
from data_pipeline.progress import log, progress_bar
from t2g.metrics import SCORE_NAMES

STEPS_IN_A_ROW = 20
SECONDS_BETWEEN_RECORDS = 2
BAR = "{desc}: {percentage:3.0f}%|{bar}| step {n:,}/{total:,}{postfix}, {remaining} left"


class Monitor(Callback):
    def __init__(self, run: Path, record: RunRecord) -> None:
        self.run, self.record = run, record
        self.rows, self.training_seconds = 0, 0.0
        self.window: list[Any] = []
        self.latest: dict[str, Any] = {}
        self.board: TensorBoardLogger | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        record, self.table_rows = self.record, module.rows
        record.precision = module.precision_in_use
        log.info(f"training with {record.workers} {record.device.upper()} worker(s), at precision {record.precision}.")
        try:
            self.board = TensorBoardLogger(self.run, name=TENSORBOARD_FOLDER, version="", default_hp_metric=False)
        except ModuleNotFoundError:
            log.warning(f"tensorboardX is not installed, so metrics go to {METRICS_FILE} alone.")
        self.scores = SCORE_NAMES[module.network.schema.target.task]
        names = ["step", "epoch", "seconds", "rows_per_second", "loss", "reward", "reward_average"]
        self.file = (self.run / METRICS_FILE).open("w", newline="", buffering=1)
        self.table = csv.DictWriter(self.file, [*names, *(f"valid_{name}" for name in ("loss", *self.scores))])
        self.table.writeheader()
        self.bar = progress_bar("train", trainer.max_steps, bar_format=BAR)
        self.started = self.resumed = self.recorded = perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        now, record = perf_counter(), self.record
        self.rows, self.training_seconds, self.resumed = (
            self.rows + batch.size,
            self.training_seconds + now - self.resumed,
            now,
        )
        record.step, record.seconds = trainer.global_step, now - self.started
        record.rows_per_second = self.rows / self.training_seconds
        self.window.append(outputs)
        if record.step == 1 or record.step % STEPS_IN_A_ROW == 0:
            self.latest = self._summarise_window()
            self.unwritten = True
        if now - self.recorded > SECONDS_BETWEEN_RECORDS:
            record.save(self.run)
            self.recorded = now
        self.bar.set_postfix_str(self._postfix(), refresh=False)
        self.bar.update()

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        if self.latest and self.unwritten:
            self._write(self.latest)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        scores = validation_scores(trainer)
        self.latest = self._summarise_window() if self.window else self.latest
        self._write(self.latest | {f"valid_{name}": scores[name] for name in ("loss", *self.scores)})
        self.resumed = perf_counter()
        self.record.seconds = self.resumed - self.started

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._close()

    def _summarise_window(self) -> dict[str, Any]:
        """The mean loss and reward of the steps since the last row."""
        record, window, self.window = self.record, self.window, []
        row = {"step": record.step, "epoch": round(self.rows / self.table_rows, 4), "seconds": round(record.seconds, 2)}
        row["rows_per_second"] = round(record.rows_per_second)
        row |= {
            key: float(sum(step[key] for step in window)) / len(window)
            for key in ("loss", "reward")
            if key in window[0]
        }
        return row | ({"reward_average": float(window[-1]["reward_average"])} if "reward" in row else {})

    def _postfix(self) -> str:
        text, valid, name = (
            f"{self.record.rows_per_second:,.0f} rows/s, loss {self.latest['loss']:.4f}",
            self.record.valid,
            self.scores[0],
        )
        return f"{text}, best {name} {valid[name]:#.4g}" if valid and valid[name] is not None else text

    def _write(self, row: dict[str, Any]) -> None:
        self.table.writerow(row)
        self.unwritten = False
        if self.board:
            self.board.log_metrics({k: v for k, v in row.items() if k != "step" and v is not None}, row["step"])

    def _close(self) -> None:
        if hasattr(self, "bar"):
            self.bar.total = self.bar.n  # early stopping leaves no time to wait for
            self.bar.close()
            self.file.close()
            if self.board:
                self.board.finalize("success")
            self.record.save(self.run)
