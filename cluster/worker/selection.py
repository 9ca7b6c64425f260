"""Early stopping on the validation loss, and the best model so far."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from cluster.core.run_folder import MODEL_FILE, RunRecord
from t2g.training.metrics import plain_scores
from t2g.training.schedule import Patience


def validation_scores(trainer: Trainer) -> dict[str, Any]:
    logged = trainer.callback_metrics
    return plain_scores({key.removeprefix("valid_"): logged[key] for key in logged if key.startswith("valid_")})


class KeepBest(Patience, Callback):
    """Runs on every worker, on the same scores, so all stop together. The first worker saves."""

    def __init__(self, run: Path, record: RunRecord, steps: int, patience: int) -> None:
        super().__init__(steps, patience)
        self.run, self.record = run, record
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
        if self.improves(float(trainer.callback_metrics["valid_loss"]), module.step):
            if trainer.is_global_zero:
                module.save_model(self.run / MODEL_FILE)
            self.record.best_step, self.record.valid = module.step, validation_scores(trainer)
        if module.provisional:
            self.loss = None
        trainer.should_stop = self.ended
