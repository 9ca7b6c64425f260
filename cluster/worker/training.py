"""One worker's training under Lightning. The same code runs on one CPU process and on many nodes of GPUs."""

import logging
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from cluster.core.checkpoints import opened, resume_step
from cluster.core.outcomes import JobStopped
from cluster.worker.feeding import StepDataModule
from cluster.worker.monitor import Monitor
from cluster.worker.rendezvous import join_process_group
from cluster.worker.saving import Saving
from cluster.worker.selection import KeepBest
from cluster.worker.stopping import StopOnSignal
from cluster.worker.task import TrainingTask
from t2g.distributed.transports import SharedMemoryTransport


class SelfReducingStrategy(DDPStrategy):
    """DDP's processes and collectives without its wrapper, for a module that sums its gradients itself."""

    def configure_ddp(self) -> None:
        """Nothing is wrapped, and nothing broadcast: every worker builds the same weights from the seed."""


class Joined(LightningEnvironment):
    """The workers have met already. To Lightning each is a node of one device, so real nodes may differ in size."""

    creates_processes_externally = True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return dist.get_rank()


def train_module(task: TrainingTask, build_module: Callable[[StepDataModule], Any]) -> None:
    """Resume from the run's newest complete checkpoint, or start, and train to the end or to a signal."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    plan, worker, scratch, signals = task.plan, task.worker, task.scratch, task.signals
    run, options, record, dataset = task.run, task.options, task.record, task.dataset
    data = StepDataModule(dataset, options, task.model_options.seed, plan.pause_at)
    dataset.share_verification(worker.rank, plan.world_size, data.batch_size)
    module = build_module(data)
    module.steps = options.steps(module.rows)
    device, store = join_process_group(plan, worker, scratch)

    if plan.world_size > 1 and worker.host is None and device.type == "cpu":
        module.transport = SharedMemoryTransport(scratch, plan.wait_seconds)

    best = KeepBest(run, record, module.steps, options.patience)
    monitor = None if worker.rank else Monitor(run, record, scratch)
    saving = Saving(run, record, options, best, monitor)
    if monitor:
        store.set("step", str(resume_step(run, record)))
    if step := int(store.get("step")):
        with opened(run, step) as checkpoint:
            saving.restore(checkpoint, module)
    dist.barrier()  # no checkpoint is pruned while another worker still reads it

    try:
        if not best.ended and step < module.steps:
            callbacks: list[Callback] = [
                best,
                *filter(None, [monitor]),
                saving,
                StopOnSignal(signals, saving, plan.pause_at),
            ]
            _trainer(device, callbacks, scratch).fit(module, datamodule=data)
    except BaseException as error:
        # Recorded here too, since a scheduler may not leave the launching process the time.
        record.state = "stopped" if isinstance(error, JobStopped) else record.state
        if monitor:
            with suppress(OSError):
                monitor.close()
        raise
    finally:
        data.close()
    dist.barrier()
    dist.destroy_process_group()
    if monitor:
        monitor.close()


def _trainer(device: torch.device, callbacks: list[Callback], scratch: Path) -> Trainer:
    trainer = Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        num_nodes=dist.get_world_size(),
        strategy=SelfReducingStrategy(cluster_environment=Joined()),
        max_epochs=-1,
        reload_dataloaders_every_n_epochs=1,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=scratch,
    )
    # Lightning's own SIGTERM handler starts a collective, which hangs the workers that got no signal.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # Nor is its broadcast of that signal needed, which would be a second collective in every step.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer
