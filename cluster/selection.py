"""Early stopping on the validation loss, and the best model so far."""

from math import inf, isfinite
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from cluster.run_folder import MODEL_FILE, RunRecord
from t2g.metrics import plain_scores
from t2g.weights import save_network

LEAST_STEPS = 200
"""The loss often stands still for a while before an interaction is found, so no run stops sooner."""


def validation_scores(trainer: Trainer) -> dict[str, Any]:
    logged = trainer.callback_metrics
    return plain_scores({key.removeprefix("valid_"): logged[key] for key in logged if key.startswith("valid_")})


class KeepBest(Callback):
    """Runs on every worker, on the same scores, so all stop together. The first worker saves."""

    def __init__(self, run: Path, record: RunRecord, patience: int) -> None:
        self.run, self.record, self.patience = run, record, patience
        self.best, self.waited = inf, 0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate the last step too

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        loss, record = float(trainer.callback_metrics["valid_loss"]), self.record
        if not isfinite(loss):
            raise FloatingPointError(f"the validation loss is no longer finite at step {trainer.global_step:,}.")
        if loss >= self.best:
            self.waited += 1
            trainer.should_stop |= 0 < self.patience <= self.waited and trainer.global_step >= LEAST_STEPS
            return
        self.best, self.waited = loss, 0
        if trainer.is_global_zero:
            save_network(self.run / MODEL_FILE, module.network, module.options)
            record.step = record.best_step = record.checkpoint_step = trainer.global_step
            record.valid = validation_scores(trainer)
            record.save(self.run)
