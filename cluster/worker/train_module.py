"""One worker's training of a LightningModule, with the `CheckpointIO` and the callback for a run's checkpoints.

The step's number stands for the position in the data, in the schedule and in every random stream. So any number of
workers can resume.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import lightning.pytorch
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import CheckpointIO

from cluster.checkpoints import (
    Checkpoint,
    checkpoint_path,
    files_of_model,
    opened,
    remove_unused_table_files,
    resume_step,
    write_checkpoint,
)
from cluster.outcomes import JobStopped
from cluster.run_folder import CHECKPOINT_FOLDER
from cluster.worker.monitor import Monitor
from cluster.worker.rendezvous import join_process_group
from cluster.worker.task import Cadence, TrainingTask
from data_pipeline.storage.archives import MODEL_FILE
from t2g.embeddings.transports import SharedMemoryTransport
from t2g.torch_devices import open_device
from t2g.training.fit import KeepBest, StepDataModule, fit
from t2g.training.module import AVERAGES_TABLE
from t2g.training.stepping import SteppedModule, WorkerGroup, WorkerStrategy

RUN_STATE = "run"
"""The key of Lightning's checkpoint that holds what only a run's has."""
LARGEST_HELD_BYTES = 1 << 29
FIXED_TRAINING_OPTIONS = ("batch_size", "validate_every", "first_validation", "best_by", "interleave")


@dataclass
class RunCheckpointIO(CheckpointIO):
    """Turns Lightning's checkpoint into the flat arrays and the JSON of `write_checkpoint`, and back."""

    run: Path
    keep: int
    resumed: Checkpoint | None
    """The checkpoint that is to be loaded, which is open and on this machine."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        tensors = {f"module/{name}": each for name, each in checkpoint["state_dict"].items() if name != AVERAGES_TABLE}
        for i, optimizer in enumerate(checkpoint["optimizer_states"]):
            for index, sums in optimizer["state"].items():
                tensors |= {f"optimizer{i}/{index}/{name}": values for name, values in sums.items()}
        state = {"step": checkpoint["global_step"]} | checkpoint[RUN_STATE] | checkpoint["callbacks"]
        arrays = {name: each.detach().cpu().numpy() for name, each in tensors.items() if name not in state["sharded"]}
        best_is_earlier = state["selection"]["step"] not in (None, state["step"])
        best_model = self.run / MODEL_FILE if best_is_earlier else None
        state["files"] = [entry for record in state["sharded"].values() for entry in record["files"]]
        state["files"] += files_of_model(best_model) if best_model else []
        write_checkpoint(self.run, state, arrays, best_model, self.keep)
        remove_unused_table_files(self.run)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        assert self.resumed
        weights = {}
        optimizers: list[dict[int, Any]] = [defaultdict(dict), defaultdict(dict)]
        for name, values in self.resumed.tensors().items():
            owner, *key = name.split("/")
            if owner == "module":
                weights[key[0]] = values
            else:
                optimizers[int(owner.removeprefix("optimizer"))][int(key[0])][key[1]] = values
        state = self.resumed.state
        return {
            "pytorch-lightning_version": lightning.pytorch.__version__,
            "global_step": state["step"],
            "state_dict": weights,
            "optimizer_states": [{"state": dict(each)} for each in optimizers],
            "lr_schedulers": [],
            "callbacks": {key: state[key] for key in (KeepBest.state_key, Monitor.state_key)},
        }

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Checkpointing(Callback):
    """Saves when that is due, and stops on a signal to any one worker, after the same step on all of them.

    A worker's wish to stop travels with the next step's gradients. Stopping raises `JobStopped`, since Lightning's
    `should_stop` validates once more, which would change what the resumed run decides.
    The best model waits on its device until the next checkpoint, so that no validation makes the workers wait.
    """

    def __init__(
        self, task: TrainingTask, group: WorkerGroup, steps: int, monitor: Monitor | None, resumed: Checkpoint | None
    ) -> None:
        """Set up the callback. monitor: rank 0's. The other ranks have none."""
        self.task = task
        self.group = group
        self.best = KeepBest(steps, task.options, self._hold_best_model)
        self.model_writer: Callable[[Path], None] | None = None
        self.monitor = monitor
        self.resumed = resumed
        self.saved_step = resumed.state["step"] if resumed else 0
        self.all_have_heard = False

    def _hold_best_model(self, module: SteppedModule) -> None:
        store = module.learner.store
        if self.group.rank == 0 or store.is_sharded:
            has_room = store.largest_share_bytes <= LARGEST_HELD_BYTES
            self.model_writer = None  # so that two copies are never held
            self.model_writer = module.model_writer(copied=has_room)
            if not has_room:
                self._write_best_model()
        self.task.record.best_step = self.best.step
        self.task.record.valid = self.best.scores

    def _write_best_model(self) -> None:
        """With a sharded table, all workers call this together."""
        if self.model_writer:
            self.model_writer(self.task.run / MODEL_FILE)
            self.model_writer = None
            if self.group.rank == 0:
                remove_unused_table_files(self.task.run)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if isinstance(exception, FloatingPointError):  # which all workers raise in the same step
            self._write_best_model()

    def _fixed_options(self, module: SteppedModule) -> dict[str, Any]:
        """The options that cannot change within a run."""
        return asdict(module.options) | {name: getattr(self.task.options, name) for name in FIXED_TRAINING_OPTIONS}

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if self.resumed:
            self.resumed.refuse_other_run(self.task.run, self.task.record.fingerprint, self._fixed_options(module))

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        """The run folder may hold a later model than the checkpoint's, from steps that are about to be taken again."""
        self.task.record.best_step = self.best.step
        self.task.record.valid = self.best.scores
        if self.best.step == module.step:
            self.best.keep(module)
            self._write_best_model()
        elif self.resumed and self.best.step and self.monitor:
            self.resumed.extract_model(self.task.run / MODEL_FILE)
        if not self.best.ended and module.step < self.best.steps:
            self.task.discard_refit()
            trainer.datamodule.start_fetching(module.step)  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.cadence = Cadence(self.task.options)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        """Save or stop if that is due. The last step is complete here, with its validation if it had one."""
        signals = self.task.signals
        pause_at = self.task.plan.pause_at
        module.learner.wants_stop = bool(signals)
        stops = self.all_have_heard or (pause_at and module.step >= pause_at)
        is_due = self.cadence.due(module.step)
        if self.cadence.follows_the_clock:
            is_due = bool(self.group.reduce(torch.tensor(int(is_due and not self.group.rank))))
        if is_due or stops:
            self._save(trainer, module)
        if stops:
            raise JobStopped(int(self.group.reduce(torch.tensor(signals[0] if signals else 0), dist.ReduceOp.MAX)))

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.all_have_heard = bool(outputs["stop"].any())

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save(trainer, module)

    def _save(self, trainer: Trainer, module: SteppedModule) -> None:
        if module.step == self.saved_step:
            return
        with self.cadence.saving(self.task.run, self.task.record) if self.monitor else nullcontext():
            self._write_best_model()
            trainer.save_checkpoint(str(checkpoint_path(self.task.run, module.step)), weights_only=False)
        self.saved_step = module.step

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[RUN_STATE] = {
            "fingerprint": self.task.record.fingerprint,
            "options": self._fixed_options(module),
            "sharded": module.write_sharded_state(self.task.run, CHECKPOINT_FOLDER),
        }
        if self.monitor:
            self.monitor.metrics.publish()


@contextmanager
def process_group(task: TrainingTask) -> Iterator[WorkerGroup]:
    """Join the process group. After a failure it is left as it is, since another worker may be waiting in it."""
    plan = task.plan
    if plan.world_size == 1:
        yield WorkerGroup(open_device(plan.device, task.worker.local_rank))
        return
    group = WorkerGroup(join_process_group(plan, task.worker, task.scratch), task.worker.rank, plan.world_size)
    if task.worker.host is None and group.device.type == "cpu":
        group = replace(group, transport=SharedMemoryTransport(task.scratch, plan.wait_seconds))
    yield group
    dist.destroy_process_group()


def train_module(
    task: TrainingTask, group: WorkerGroup, build_module: Callable[[StepDataModule], SteppedModule]
) -> None:
    """Resume from the run's newest intact checkpoint, if there is one, and train to the end or to a signal."""
    options = task.options
    intervals = (options.checkpoint_every, task.plan.pause_at)
    data = StepDataModule(task.dataset, options, task.model_options.seed, intervals)
    data.interleave = options.interleave or 1
    if data.interleave == 1:
        task.dataset.share_verification(group.rank, group.world_size, data.batch_size)
    module = build_module(data)
    monitor = Monitor(task) if group.rank == 0 else None
    step = group.broadcast(resume_step(task.run, task.record) if group.rank == 0 else 0)
    try:
        with opened(task.run, step) if step else nullcontext() as resumed:
            strategy = WorkerStrategy(group, RunCheckpointIO(task.run, options.keep_checkpoints, resumed))
            checkpointing = Checkpointing(task, group, options.steps(module.rows), monitor, resumed)
            callbacks = [monitor, checkpointing] if monitor else [checkpointing]
            fit(module, data, strategy, checkpointing.best, callbacks, resumed.file if resumed else None)
    except BaseException as error:
        if isinstance(error, JobStopped):
            task.record.state = "stopped"
        if monitor:
            with suppress(OSError):
                monitor.close()
        raise
    group.barrier()
    if monitor:
        monitor.close()
