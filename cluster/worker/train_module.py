"""One worker's training of a LightningModule. The same code runs on one CPU process and on many nodes of GPUs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import torch.distributed as dist

from cluster.checkpoints import opened, remove_unused_table_files, resume_step
from cluster.outcomes import JobStopped
from cluster.worker.checkpointing import Checkpointing, RunCheckpointIO
from cluster.worker.monitor import Monitor
from cluster.worker.rendezvous import join_process_group
from cluster.worker.task import TrainingTask
from data_pipeline.storage.archives import MODEL_FILE
from t2g.embeddings.transports import SharedMemoryTransport
from t2g.torch_devices import open_device
from t2g.training.feeding import StepDataModule
from t2g.training.fit import KeepBest, fit
from t2g.training.stepping import SteppedModule, WorkerGroup, WorkerStrategy


@contextmanager
def process_group(task: TrainingTask) -> Iterator[WorkerGroup]:
    """After a failure the group is left as it is, since another worker may be waiting in it."""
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

    def keep(module: SteppedModule) -> None:
        if group.rank == 0 or module.is_sharded:
            module.save_model(task.run / MODEL_FILE)
        if group.rank == 0:
            remove_unused_table_files(task.run)
        task.record.best_step = best.step
        task.record.valid = best.scores

    best = KeepBest(options.steps(module.rows), options, keep)
    monitor = Monitor(task) if group.rank == 0 else None
    step = group.broadcast(resume_step(task.run, task.record) if group.rank == 0 else 0)
    try:
        with opened(task.run, step) if step else nullcontext() as resumed:
            strategy = WorkerStrategy(group, RunCheckpointIO(task.run, options.keep_checkpoints, resumed))
            callbacks = [*filter(None, [monitor]), Checkpointing(task, group, best, monitor, resumed)]
            fit(module, data, strategy, best, callbacks, resumed.file if resumed else None)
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
