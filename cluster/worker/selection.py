"""Early stopping on a validation score, and the best model so far."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from cluster.core.run_folder import MODEL_FILE, RunRecord
from cluster.core.table_files import remove_unused_table_files
from t2g.judging.scores import validation_scores
from t2g.training.schedule import Patience, Schedule


class KeepBest(Patience, Callback):
    """Runs on every worker, on the same scores, so all stop together."""

    def __init__(self, run: Path, record: RunRecord, steps: int, schedule: Schedule, saves: bool) -> None:
        """saves: whether this worker writes the best model's file."""
        super().__init__(steps, schedule)
        self.run = run
        self.record = record
        self.saves = saves
        record.best_step = None
        record.valid = None

    @property
    def step(self) -> int | None:
        """That of the best model."""
        return self.record.best_step

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "loss": self.loss,
            "scores": self.record.valid,
            "waited": self.waited,
            "ended": self.ended,
            "plan": [self.steps, self.patience],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record.best_step = state["step"]
        self.record.valid = state["scores"]
        self.loss = state["loss"]
        is_extended = state["ended"] and state["plan"] != [self.steps, self.patience]
        self.waited = 0 if is_extended else state["waited"]
        self.ended = state["ended"] and not is_extended

    def save(self, module: Any) -> None:
        """As the best model. All workers call this together."""
        if self.saves or module.is_sharded:
            module.save_model(self.run / MODEL_FILE)
        if self.saves:
            remove_unused_table_files(self.run)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.improves(trainer.callback_metrics, module.step):
            self.save(module)
            self.record.best_step = module.step
            self.record.valid = validation_scores(trainer.callback_metrics, module.thresholds)
        if module.provisional:
            self.loss = None  # so that the next model replaces this one, better or not
        trainer.should_stop = self.ended


class KeepLast(KeepBest):
    """For the last pass, which has no rows left to validate on."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.step == self.steps:
            module.calibrate()
            self.save(module)
            self.record.best_step = module.step
            trainer.should_stop = self.ended = True
