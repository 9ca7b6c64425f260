"""The Lightning Trainer of one worker, built from Lightning's public interfaces alone."""

import logging
import warnings
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy


class WorkerTrainer(Trainer):
    """Drives one device, and leaves the process group to the module.

    The module sums its gradients and its scores over the workers itself. Under a distributed strategy, Lightning would
    add a broadcast to every step, and on SIGTERM it would start a collective that hangs the workers that got no signal.
    So `world_size` is always 1 here. The module and the data module are told the true one.
    """

    def __init__(self, device: torch.device, callbacks: list[Callback], scratch: Path, validates: bool = True) -> None:
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"lightning\.")
        super().__init__(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            strategy=SingleDeviceStrategy(device),
            # Otherwise Lightning would detect SLURM, and requeue the job in the middle of a step.
            plugins=[LightningEnvironment()],
            max_epochs=-1,
            reload_dataloaders_every_n_epochs=1,
            num_sanity_val_steps=0,
            limit_val_batches=None if validates else 0,
            use_distributed_sampler=False,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=scratch,
        )

    @property
    def received_sigterm(self) -> bool:
        """Lightning would end this worker alone, unsaved. It also calls our handler, and `StopOnSignal` stops all."""
        return False
