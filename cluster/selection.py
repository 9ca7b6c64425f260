"""Early stopping on the validation loss, and the best model so far."""

from math import isfinite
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

    def __init__(self, run: Path, record: RunRecord, steps: int, patience: int) -> None:
        self.run, self.record, self.steps, self.patience = run, record, steps, patience
        self.loss: float | None = None
        self.waited, self.ended = 0, False
        record.best_step = record.valid = None

    @property
    def step(self) -> int | None:
        return self.record.best_step

    def state_dict(self) -> dict[str, Any]:
        best = {"step": self.step, "loss": self.loss, "scores": self.record.valid}
        return best | {"waited": self.waited, "ended": self.ended, "plan": [self.steps, self.patience]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record.best_step, self.loss, self.record.valid = state["step"], state["loss"], state["scores"]
        extended = state["ended"] and state["plan"] != [self.steps, self.patience]
        self.waited, self.ended = (0, False) if extended else (state["waited"], state["ended"])

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        loss = float(trainer.callback_metrics["valid_loss"])
        if not isfinite(loss):
            raise FloatingPointError(f"the validation loss is no longer finite at step {module.step:,}.")
        self.waited += 1
        if self.loss is None or loss < self.loss:
            if trainer.is_global_zero:
                save_network(self.run / MODEL_FILE, module.network, module.options)
            self.loss, self.waited = loss, 0
            self.record.best_step, self.record.valid = module.step, validation_scores(trainer)
        impatient = 0 < self.patience <= self.waited and module.step >= LEAST_STEPS
        trainer.should_stop = self.ended = impatient or module.step == self.steps
