"""What goes into a LightningModule's checkpoint, when one is taken, and how a worker resumes from it."""

from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer

from cluster.core.checkpoints import Checkpoint, write_checkpoint
from cluster.core.run_folder import CHECKPOINT_FOLDER, MODEL_FILE
from cluster.core.table_files import files_of_model, remove_unused_table_files
from cluster.worker.cadence import Cadence
from cluster.worker.monitor import Monitor
from cluster.worker.selection import KeepBest
from cluster.worker.task import TrainingTask
from t2g.training.stepping import SteppedModule


class Saving(Callback):
    """Rank 0 saves what all workers hold, and each its share of a sharded table. Any number of workers can load that.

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
        fixed["first_validation"] = self.options.first_validation
        fixed["best_by"] = self.options.best_by
        fixed["interleave"] = self.options.interleave
        return fixed

    def restore(self, checkpoint: Checkpoint, module: SteppedModule) -> None:
        state = checkpoint.state
        checkpoint.refuse_other_run(self.run, self.record.fingerprint, self._fixed_options(module))
        module.restore(state["step"], checkpoint.tensors())
        self.best.load_state_dict(state["selection"])
        self.saved_step = state["step"]
        if self.monitor:
            self.monitor.load_state_dict(state["monitor"])
        self._restore_best_model(checkpoint, module)

    def _restore_best_model(self, checkpoint: Checkpoint, module: SteppedModule) -> None:
        """The run folder may hold a later model, from steps that are about to be taken again."""
        if self.best.step == module.step:
            self.best.save(module)
        elif self.best.step and self.monitor:
            checkpoint.extract_model(self.run / MODEL_FILE)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.cadence = Cadence(self.options)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        """Here the last step is complete, with its validation if it had one."""
        is_due = self.cadence.due(module.step)
        if module.is_sharded and self.cadence.follows_the_clock:
            rank_0_says = torch.tensor(int(is_due), device=module.device)
            dist.broadcast(rank_0_says, 0)
            is_due = bool(rank_0_says)
        if is_due:
            self.save(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.save(module)

    def save(self, module: SteppedModule) -> None:
        if module.step == self.saved_step:
            return
        if self.monitor:
            with self.cadence.saving(self.run, self.record):
                self._write(module, self.monitor)
        else:
            module.write_sharded_state(self.run, CHECKPOINT_FOLDER)
        self.saved_step = module.step

    def _write(self, module: SteppedModule, monitor: Monitor) -> None:
        arrays = {name: values.detach().cpu().numpy() for name, values in module.training_state().items()}
        sharded = module.write_sharded_state(self.run, CHECKPOINT_FOLDER)
        files = [entry for record in sharded.values() for entry in record["files"]]
        best_is_earlier = self.best.step not in (None, module.step)
        best_model = self.run / MODEL_FILE if best_is_earlier else None
        state = {
            "step": module.step,
            "fingerprint": self.record.fingerprint,
            "options": self._fixed_options(module),
            "selection": self.best.state_dict(),
            "monitor": monitor.state_dict(),
            "sharded": sharded,
            "files": files + (files_of_model(best_model) if best_model else []),
        }
        monitor.metrics.publish()
        write_checkpoint(self.run, state, arrays, best_model, self.options.keep_checkpoints)
        remove_unused_table_files(self.run)
