"""One worker's training under Lightning. The same code runs on one CPU process and on many GPUs."""

import logging
import warnings
from dataclasses import fields
from pathlib import Path
from threading import Event

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from cluster.launch import cores
from cluster.monitor import Monitor
from cluster.options import TrainOptions
from cluster.results import write_results
from cluster.run_folder import CONFIG_FILE, RunRecord
from cluster.selection import KeepBest
from cluster.settings import build, read_config
from cluster.stopping import StopOnRequest
from data_pipeline.datamodule import TableDataModule
from data_pipeline.options import PrepareOptions
from t2g.module import Table2GraphModule
from t2g.options import ModelOptions


class SelfReducingStrategy(DDPStrategy):
    """DDP's processes and collectives without its wrapper, for a module that sums its gradients itself."""

    def configure_ddp(self) -> None:
        """Nothing is wrapped, and nothing broadcast: every worker builds the same weights from the seed."""


def train_worker(run: Path, rank: int, store: Path, stop: Event) -> bool:
    """Train as the run folder says. Returns False if a worker was asked to stop."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    record = RunRecord.load(run)
    known = {"source"} | {spec.name for group in (PrepareOptions, ModelOptions, TrainOptions) for spec in fields(group)}
    config = read_config(run / CONFIG_FILE, known)
    model, options = build(ModelOptions, config), build(TrainOptions, config)
    data = TableDataModule(run / record.dataset, options.batch_size, model.seed)
    module = Table2GraphModule(data, model)

    device = torch.device("cuda", rank) if record.device == "gpu" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Lightning would meet the others through a TCP store, which listens on every interface.
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(store), -1), rank=rank, world_size=options.workers)
    stopping = StopOnRequest(stop)
    callbacks = [stopping, KeepBest(run, record, options.patience)]
    trainer = Trainer(
        accelerator=device.type,
        devices=options.workers,
        strategy=SelfReducingStrategy(cluster_environment=LightningEnvironment()),
        max_epochs=-1,
        max_steps=options.steps(module.rows),
        val_check_interval=options.validate_every,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        callbacks=[*callbacks, Monitor(run, record)] if rank == 0 else callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=run,
    )
    trainer.fit(module, datamodule=data)
    dist.barrier()
    dist.destroy_process_group()
    if stopping.stopped:
        return False
    if rank == 0:
        torch.set_num_threads(min(cores(), torch.get_num_threads() * options.workers))
        record.test, record.state = write_results(run, data.dataset, device), "finished"
        record.save(run)
    return True
