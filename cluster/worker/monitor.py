"""What rank 0 shows and records while it trains: the progress bar, metrics.csv, TensorBoard and run.json."""

import csv
from pathlib import Path
from time import perf_counter
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cluster.run_folder import METRICS_FILE, TENSORBOARD_FOLDER
from cluster.worker.task import TrainingTask
from data_pipeline.dataset.loader import Batches
from data_pipeline.progress import log, progress_bar
from data_pipeline.storage.atomic import copy_file, replacing, writing_in
from data_pipeline.storage.locations import is_url
from t2g.metrics.definitions import LOSS, extras_of, metric_names
from t2g.metrics.scores import validation_scores
from t2g.options import LARGE_ROWS

STEPS_PER_ROW = 20
SECONDS_BETWEEN_RECORDS = 2
SECONDS_BETWEEN_UPLOADS = 10
TRAINING_COLUMNS = ("step", "epoch", "seconds", "rows_per_second", "loss", "reward", "reward_average")
TRAFFIC = ("collectives", "bytes", "sent", "gradients")
BAR = "{desc}: {percentage:3.0f}%|{bar}| step {n:,}/{total:,}{postfix}, {remaining} left"
KERNELS = {
    "torch": "in plain PyTorch",
    "compiled": "under torch.compile",
    "fused": "in the fused kernel",
    "triton": "in the Triton kernel",
}


class MetricsLog:
    """The writer of metrics.csv. It starts from a checkpoint's rows, so a step that is taken twice is logged once."""

    def __init__(self, run: Path, scratch: Path, names: list[str], rows: list[dict[str, Any]], step: int) -> None:
        """Start the file with `rows`, those up to `step`. Each new row is appended to that list."""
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
        self.board: TensorBoardLogger | None = None
        try:  # the purge hides what an earlier job logged after `step`
            board = TensorBoardLogger(self.folder, TENSORBOARD_FOLDER, "", default_hp_metric=False, purge_step=step + 1)
            board.experiment.flush()  # which imports the writer
            self.board = board
        except ModuleNotFoundError:
            log.warning(f"tensorboardX is not installed, so metrics go to {METRICS_FILE} alone.")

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


class Monitor(Callback):
    """Turns the results of the steps into rows of metrics.csv, and keeps the run's record up to date."""

    state_key = "monitor"

    def __init__(self, task: TrainingTask) -> None:
        self.task = task
        self.record = task.record
        self.record.seconds = 0.0
        self.history: list[dict[str, Any]] = []
        """The rows of metrics.csv so far."""
        self.window: list[dict[str, float]] = []
        """The results of the steps since the last of those rows."""
        self.earlier_rows = 0
        """The training rows that earlier jobs have taken."""
        # The speed is that of this job alone, which may have other workers than the one before.
        self.rows = 0
        self.training_seconds = 0.0
        self.earlier_saving_seconds = self.record.checkpoint_seconds
        self.has_started = False
        self.next_record_at = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history,
            "window": self.window,
            "seconds": self.record.seconds,
            "earlier_rows": self.earlier_rows + self.rows,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
        self.window = state["window"]
        self.record.seconds = state["seconds"]
        self.earlier_rows = state["earlier_rows"]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.rows_per_epoch = module.rows
        self.traffic = module.learner.store.traffic
        self.record.traffic = None
        if self.task.is_refit:
            log.info(f"a last pass over the {module.rows:,} held-out rows, for the model that is shipped.")
        else:
            self._announce(module)
        target = self.task.dataset.schema.target
        self.score_names = metric_names(target.task, extras_of(target))
        columns = [*TRAINING_COLUMNS, *(f"valid_{name}" for name in ("loss", *self.score_names))]
        self.metrics = MetricsLog(self.task.run, self.task.scratch, columns, self.history, module.step)
        self.bar = progress_bar(
            "refit" if self.task.is_refit else "train", trainer.max_steps, initial=module.step, bar_format=BAR
        )
        self.has_started = True

    def _announce(self, module: Any) -> None:
        record = self.record
        kernel = module.kernel_in_use
        if module.step and record.kernel not in (None, kernel):
            log.warning(f"the run was begun {KERNELS[record.kernel]}, so from here on its rounding differs.")
        record.kernel = kernel
        record.embeddings = "sharded" if module.is_sharded else "replicated"
        record.precision = module.precision_in_use
        start = f"resuming from step {module.step:,}" if module.step else "training"
        workers = f"{self.task.plan.world_size} {record.device.upper()} worker(s)"
        nodes = f" on {record.nodes} nodes" if record.nodes > 1 else ""
        # The kernels are made for large tables, so only there is it news that none is in use.
        reason = getattr(module, "fallback_reason", None) if module.rows >= LARGE_ROWS else None
        how = f"{KERNELS[kernel]}: {reason}" if reason else KERNELS[kernel]
        log.info(f"{start} with {workers}{nodes}, at precision {record.precision}, {how}.")

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        """The clock starts here, since the module builds its kernels after `on_train_start`."""
        if not self.rows:
            self.timed_until = perf_counter()
            self.started_at = self.timed_until - self.record.seconds

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        self._write_row_if_due()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        """Record a step, or several if one call took them. Each of `outputs` then has a value for each step."""
        now = perf_counter()
        batch_sizes = [place.size for place in batch.places] if isinstance(batch, Batches) else [batch.size]
        self.training_seconds += now - self.timed_until
        saving_seconds = self.record.checkpoint_seconds - self.earlier_saving_seconds
        self.earlier_saving_seconds += saving_seconds
        self.record.add_time("steps", now - self.timed_until - saving_seconds)
        self.timed_until = now
        self.record.seconds = now - self.started_at
        self.record.rows_per_second = (self.rows + sum(batch_sizes)) / self.training_seconds

        results = {name: values.reshape(-1).tolist() for name, values in outputs.items()}
        first_step = module.step - len(batch_sizes) + 1
        for offset, batch_size in enumerate(batch_sizes):
            self._write_row_if_due()
            self.rows += batch_size
            self.record.step = first_step + offset
            self.window.append({name: values[offset] for name, values in results.items()})

        if now > self.next_record_at:
            self.record.save(self.task.run)
            self.next_record_at = now + (SECONDS_BETWEEN_UPLOADS if is_url(self.task.run) else SECONDS_BETWEEN_RECORDS)
        self.bar.set_postfix_str(self._postfix(), refresh=False)
        self.bar.update(len(batch_sizes))

    def _write_row_if_due(self) -> None:
        """Write the last step's row. That waits for the next step, since a validation would have added to it."""
        step = self.record.step
        if self.window and (step == 1 or step % STEPS_PER_ROW == 0):
            self.metrics.write(self._summarise_window())

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        scores = validation_scores(trainer.callback_metrics)
        row = self._summarise_window()
        self.metrics.write(row | {f"valid_{name}": scores[name] for name in ("loss", *self.score_names)})
        self.record.add_time("validation", perf_counter() - self.timed_until)
        self.timed_until = perf_counter()  # validation does not count as training time
        self.record.seconds = self.timed_until - self.started_at

    def close(self) -> None:
        if self.has_started:
            if self.record.state == "running":
                self.bar.total = self.bar.n  # early stopping leaves no time to wait for
            self.bar.close()
            self.metrics.close()
            steps = self.traffic["steps"]
            if steps:
                self.record.traffic = {name: self.traffic[name] / steps for name in TRAFFIC}
        self.record.save(self.task.run)

    def _summarise_window(self) -> dict[str, Any]:
        """A row with the mean loss and reward of the steps since the last one."""
        record = self.record
        window = self.window
        self.window = []
        record.loss = sum(step["loss"] for step in window) / len(window)
        row = {
            "step": record.step,
            "epoch": round((self.earlier_rows + self.rows) / self.rows_per_epoch, 4),
            "seconds": round(record.seconds, 2),
            "rows_per_second": round(record.rows_per_second),
            "loss": record.loss,
        }
        if "reward" in window[-1]:
            row["reward"] = sum(step["reward"] for step in window) / len(window)
            row["reward_average"] = window[-1]["reward_average"]
        return row

    def _postfix(self) -> str:
        record = self.record
        best_by = self.task.options.best_by
        main_score = self.score_names[0] if best_by == LOSS else best_by
        parts = [f"{record.rows_per_second:,.0f} rows/s"]
        if record.loss is not None:
            parts.append(f"loss {record.loss:.4f}")
        if record.valid and record.valid.get(main_score) is not None:
            parts.append(f"best {main_score} {record.valid[main_score]:#.4g}")
        return ", ".join(parts)
