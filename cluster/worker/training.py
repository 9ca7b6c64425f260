"""One worker's training of a LightningModule. The same code runs on one CPU process and on many nodes of GPUs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from cluster.core.checkpoints import opened, resume_step
from cluster.core.outcomes import JobStopped
from cluster.worker.feeding import StepDataModule
from cluster.worker.monitor import Monitor
from cluster.worker.rendezvous import join_process_group
from cluster.worker.saving import Saving
from cluster.worker.selection import KeepBest, KeepLast
from cluster.worker.stopping import StopOnSignal
from cluster.worker.task import TrainingTask
from cluster.worker.trainer import WorkerTrainer
from t2g.distributed.transports import SharedMemoryTransport
from t2g.training.stepping import SteppedModule


class ProcessGroup(NamedTuple):
    """One worker's device, and the store by which the workers have met."""

    device: torch.device
    store: dist.Store


@contextmanager
def process_group(task: TrainingTask) -> Iterator[ProcessGroup]:
    """After a failure the group is left as it is, since another worker may be waiting in it."""
    yield ProcessGroup(*join_process_group(task.plan, task.worker, task.scratch))
    dist.destroy_process_group()


def train_module(
    task: TrainingTask, group: ProcessGroup, build_module: Callable[[StepDataModule, torch.device], SteppedModule]
) -> None:
    """Resume from the run's newest intact checkpoint, if there is one, and train to the end or to a signal."""
    plan = task.plan
    data = StepDataModule(task)
    if data.interleave == 1:
        task.dataset.share_verification(task.worker.rank, plan.world_size, data.batch_size)
    device, store = group
    module = build_module(data, device)
    module.steps = task.options.steps(module.rows)
    module.world_size = plan.world_size
    on_one_machine = task.worker.host is None
    if plan.world_size > 1 and on_one_machine and device.type == "cpu":
        module.transport = SharedMemoryTransport(task.scratch, plan.wait_seconds)

    keeping = KeepLast if task.is_refit else KeepBest
    best = keeping(task.run, task.record, module.steps, task.options, saves=task.worker.rank == 0)
    monitor = Monitor(task) if task.worker.rank == 0 else None
    saving = Saving(task, best, monitor)
    _resume(task, store, saving, module)

    callbacks: list[Callback] = [best, monitor] if monitor else [best]
    callbacks += [saving, StopOnSignal(task.signals, saving, plan.pause_at)]
    try:
        if not best.ended and module.step < module.steps:
            task.discard_refit()
            data.start_fetching(module.step, module.steps)
            WorkerTrainer(device, callbacks, task.scratch, validates=not task.is_refit).fit(module, datamodule=data)
    except BaseException as error:
        if isinstance(error, JobStopped):
            task.record.state = "stopped"
        if monitor:
            with suppress(OSError):
                monitor.close()
        raise
    finally:
        data.close()
    dist.barrier()
    if monitor:
        monitor.close()


def _resume(task: TrainingTask, store: dist.Store, saving: Saving, module: SteppedModule) -> None:
    """Rank 0 picks the checkpoint, and every worker loads it."""
    key = "refit step" if task.is_refit else "step"
    if task.worker.rank == 0:
        store.set(key, str(resume_step(task.run, task.record)))
    step = int(store.get(key))
    if step:
        with opened(task.run, step) as checkpoint:
            saving.restore(checkpoint, module)
    dist.barrier()  # so that no checkpoint is removed while another worker still reads it
