"""What the first worker shows and records while it trains: the bar, the metrics and run.json."""

from pathlib import Path
from time import perf_counter
from typing import Any

from lightning.pytorch import Callback, Trainer

from cluster.core.run_folder import RunRecord
from cluster.worker.metrics_log import MetricsLog
from cluster.worker.selection import validation_scores
from data_pipeline.core.progress import log, progress_bar
from data_pipeline.loading.loader import Batches
from data_pipeline.storage.locations import is_url
from t2g.metrics import metric_names
from t2g.options import LARGE_ROWS

STEPS_IN_A_ROW = 20
SECONDS_BETWEEN_RECORDS = 2
SECONDS_BETWEEN_UPLOADS = 10
BAR = "{desc}: {percentage:3.0f}%|{bar}| step {n:,}/{total:,}{postfix}, {remaining} left"
KERNELS = {
    "torch": "in plain PyTorch",
    "compiled": "under torch.compile",
    "fused": "in the fused kernel",
    "triton": "in the Triton kernel",
}


class Monitor(Callback):
    def __init__(self, run: Path, record: RunRecord, scratch: Path) -> None:
        self.run, self.record, self.scratch = run, record, scratch
        self.rows, self.training_seconds = 0, 0.0
        """Of this job alone, which may have other workers than the one before."""
        self.load_state_dict({"history": [], "window": [], "seconds": 0.0, "earlier_rows": 0})
        self.unwritten: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        totals = {"seconds": self.record.seconds, "earlier_rows": self.earlier_rows + self.rows}
        return {"history": self.history, "window": self.window, **totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.window = state["history"], state["window"]
        self.record.seconds, self.earlier_rows = state["seconds"], state["earlier_rows"]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        record, self.table_rows = self.record, module.rows
        self.traffic, record.traffic = module.learner.store.traffic, None
        self._announce(trainer, module)
        self.scores = metric_names(module.network.schema.target.task)
        names = ["step", "epoch", "seconds", "rows_per_second", "loss", "reward", "reward_average"]
        names += [f"valid_{name}" for name in ("loss", *self.scores)]
        self.metrics = MetricsLog(self.run, self.scratch, names, self.history, module.step)
        self.bar = progress_bar("train", module.steps, initial=module.step, bar_format=BAR)
        self.next_record = 0.0

    def _announce(self, trainer: Trainer, module: Any) -> None:
        record, kernel = self.record, module.kernel_in_use
        if module.step and record.kernel not in (None, kernel):
            log.warning(f"the run was begun {KERNELS[record.kernel]}, so from here on its rounding differs.")
        record.precision, record.kernel = module.precision_in_use, kernel
        workers = f"{trainer.world_size} {record.device.upper()} worker(s)"
        nodes = f" on {record.nodes} nodes" if record.nodes > 1 else ""
        start = f"resuming from step {module.step:,}" if module.step else "training"
        # The kernels are made for large tables, so only there is it news that none is in use.
        reason = getattr(module, "fallback_reason", None) if module.rows >= LARGE_ROWS else None
        how = f"{KERNELS[kernel]}: {reason}" if reason else KERNELS[kernel]
        log.info(f"{start} with {workers}{nodes}, at precision {record.precision}, {how}.")

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        """The clock starts here, since the module builds its kernels after `on_train_start`."""
        if not self.rows:
            self.resumed = perf_counter()
            self.started = self.resumed - self.record.seconds

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        self._write_row()

    def _write_row(self) -> None:
        """A step's row waits until it is known whether a validation adds to it."""
        if self.unwritten:
            self.metrics.write(self.unwritten)
            self.unwritten = None

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        now, record = perf_counter(), self.record
        sizes = [place.size for place in batch.places] if isinstance(batch, Batches) else [batch.size]
        self.training_seconds += now - self.resumed
        self.resumed = now
        record.seconds = now - self.started
        record.rows_per_second = (self.rows + sum(sizes)) / self.training_seconds
        results = {name: values.reshape(-1).tolist() for name, values in outputs.items()}
        for nth, size in enumerate(sizes):
            self._write_row()
            self.rows += size
            record.step = module.step - len(sizes) + nth + 1
            self.window.append({name: values[nth] for name, values in results.items()})
            if record.step == 1 or record.step % STEPS_IN_A_ROW == 0:
                self.unwritten = self._summarise_window()
        if now > self.next_record:
            record.save(self.run)
            self.next_record = now + (SECONDS_BETWEEN_UPLOADS if is_url(self.run) else SECONDS_BETWEEN_RECORDS)
        self.bar.set_postfix_str(self._postfix(), refresh=False)
        self.bar.update(len(sizes))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        scores, row, self.unwritten = validation_scores(trainer), self.unwritten or self._summarise_window(), None
        self.metrics.write(row | {f"valid_{name}": scores[name] for name in ("loss", *self.scores)})
        self.resumed = perf_counter()
        self.record.seconds = self.resumed - self.started

    def close(self) -> None:
        if hasattr(self, "bar"):
            if self.record.state == "running":
                self.bar.total = self.bar.n  # early stopping leaves no time to wait for
            self.bar.close()
            self.metrics.close()
            if steps := self.traffic["steps"]:
                self.record.traffic = {name: self.traffic[name] / steps for name in ("collectives", "bytes")}
        self.record.save(self.run)

    def _summarise_window(self) -> dict[str, Any]:
        """The mean loss and reward of the steps since the last row."""
        record, window, self.window = self.record, self.window, []
        row = {"step": record.step, "epoch": round((self.earlier_rows + self.rows) / self.table_rows, 4)}
        row |= {"seconds": round(record.seconds, 2), "rows_per_second": round(record.rows_per_second)}
        row |= {key: sum(step[key] for step in window) / len(window) for key in ("loss", "reward") if key in window[0]}
        record.loss = row["loss"]
        return row | ({"reward_average": window[-1]["reward_average"]} if "reward" in row else {})

    def _postfix(self) -> str:
        record, name = self.record, self.scores[0]
        parts = [f"{record.rows_per_second:,.0f} rows/s"]
        if record.loss is not None:
            parts.append(f"loss {record.loss:.4f}")
        if record.valid and record.valid[name] is not None:
            parts.append(f"best {name} {record.valid[name]:#.4g}")
        return ", ".join(parts)
