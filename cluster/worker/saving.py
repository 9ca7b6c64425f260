"""What goes into a checkpoint, when one is taken, and how a worker goes on from it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from cluster.core.checkpoints import Checkpoint, write_checkpoint
from cluster.core.options import TrainOptions
from cluster.core.run_folder import MODEL_FILE, RunRecord
from cluster.worker.cadence import Cadence
from cluster.worker.monitor import Monitor
from cluster.worker.selection import KeepBest
from t2g.training.stepping import SteppedModule


class Saving(Callback):
    """All workers hold the same state, so the first alone saves it, and any number can load it.

    The step's number stands for the place in the data, in the schedule and in every random stream.
    """

    def __init__(
        self, run: Path, record: RunRecord, options: TrainOptions, best: KeepBest, monitor: Monitor | None
    ) -> None:
        """monitor: the first worker's; the others have none."""
        self.run, self.record, self.options, self.best, self.monitor = run, record, options, best, monitor
        self.saved_step = 0

    def _fixed(self, module: SteppedModule) -> dict[str, Any]:
        own = {name: list(x) if isinstance(x, tuple) else x for name, x in asdict(module.options).items()}
        return own | {name: getattr(self.options, name) for name in ("batch_size", "validate_every")}

    def restore(self, checkpoint: Checkpoint, module: SteppedModule) -> None:
        state = checkpoint.state
        checkpoint.refuse_other_run(self.run, self.record.fingerprint, self._fixed(module))
        module.restore(state["step"], {name: torch.from_numpy(each) for name, each in checkpoint.arrays().items()})
        self.best.load_state_dict(state["selection"])
        self.saved_step = state["step"]
        if self.monitor:
            self.monitor.load_state_dict(state["monitor"])
            # The folder may hold a later model, from steps that are about to be taken again.
            if self.best.step == module.step:
                module.save_model(self.run / MODEL_FILE)
            elif self.best.step:
                checkpoint.extract_model(self.run / MODEL_FILE)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.cadence = Cadence(self.options)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        """Here the last step is complete, with its validation if it had one."""
        if self.cadence.due(module.step):
            self.save(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.save(module)

    def save(self, module: SteppedModule) -> None:
        if not self.monitor or module.step == self.saved_step:
            return
        with self.cadence.saving(self.run, self.record):
            state = {"step": module.step, "fingerprint": self.record.fingerprint, "options": self._fixed(module)}
            state |= {"selection": self.best.state_dict(), "monitor": self.monitor.state_dict()}
            arrays = {name: values.detach().cpu().numpy() for name, values in module.training_state().items()}
            model = self.run / MODEL_FILE if self.best.step not in (None, module.step) else None
            self.monitor.metrics.publish()
            write_checkpoint(self.run, state, arrays, model, self.options.keep_checkpoints)
        self.saved_step = module.step
