"""What goes into a LightningModule's checkpoint, when one is taken, and how a worker resumes from it."""

from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from cluster.core.checkpoints import Checkpoint, write_checkpoint
from cluster.core.run_folder import MODEL_FILE
from cluster.worker.cadence import Cadence
from cluster.worker.monitor import Monitor
from cluster.worker.selection import KeepBest
from cluster.worker.task import TrainingTask
from t2g.training.stepping import SteppedModule


class Saving(Callback):
    """All workers hold the same state, so rank 0 alone saves it, and any number of workers can load it.

    The step's number stands for the position in the data, in the schedule and in every random stream.
    """

    def __init__(self, task: TrainingTask, best: KeepBest, monitor: Monitor | None) -> None:
        """monitor: that of rank 0. The other ranks have none."""
        self.run = task.run
        self.record = task.record
        self.options = task.options
        self.best = best
        self.monitor = monitor
        self.saved_step = 0

    def _fixed_options(self, module: SteppedModule) -> dict[str, Any]:
        """The options that cannot change within a run."""
        fixed = asdict(module.options)
        fixed["batch_size"] = self.options.batch_size
        fixed["validate_every"] = self.options.validate_every
        fixed["best_by"] = self.options.best_by
        fixed["interleave"] = self.options.interleave
        return fixed

    def restore(self, checkpoint: Checkpoint, module: SteppedModule) -> None:
        state = checkpoint.state
        checkpoint.refuse_other_run(self.run, self.record.fingerprint, self._fixed_options(module))
        tensors = {name: torch.from_numpy(array) for name, array in checkpoint.arrays().items()}
        module.restore(state["step"], tensors)
        self.best.load_state_dict(state["selection"])
        self.saved_step = state["step"]
        if self.monitor:
            self.monitor.load_state_dict(state["monitor"])
            self._restore_best_model(checkpoint, module)

    def _restore_best_model(self, checkpoint: Checkpoint, module: SteppedModule) -> None:
        """The run folder may hold a later model, from steps that are about to be taken again."""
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
            state = {
                "step": module.step,
                "fingerprint": self.record.fingerprint,
                "options": self._fixed_options(module),
                "selection": self.best.state_dict(),
                "monitor": self.monitor.state_dict(),
            }
            arrays = {name: values.detach().cpu().numpy() for name, values in module.training_state().items()}
            best_is_earlier = self.best.step not in (None, module.step)
            best_model = self.run / MODEL_FILE if best_is_earlier else None
            self.monitor.metrics.publish()
            write_checkpoint(self.run, state, arrays, best_model, self.options.keep_checkpoints)
        self.saved_step = module.step
