"""What a worker relies on of Lightning: it starts no collective, and it leaves SIGTERM to the worker's handler."""

import signal

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule

from cluster.core.outcomes import on_signals
from cluster.worker.trainer import WorkerTrainer

STEPS = 4


class SignalsItself(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, index):
        if self.global_step == 0:
            signal.raise_signal(signal.SIGTERM)
        self.trainer.should_stop = self.global_step == STEPS - 1
        return self.weight.square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_sigterm_reaches_the_workers_handler_and_neither_ends_training_nor_starts_a_collective(tmp_path, monkeypatch):
    collectives = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda group=None: 2)
    for name in ("broadcast", "all_reduce", "barrier"):
        monkeypatch.setattr(dist, name, lambda *_, name=name, **__: collectives.append(name))
    signals = []
    trainer = WorkerTrainer(torch.device("cpu"), [], tmp_path)
    with on_signals(signals.append):
        try:
            trainer.fit(SignalsItself(), range(2))
        except SystemExit:
            pytest.fail("Lightning ended the worker")
    assert signals == [signal.SIGTERM]
    assert trainer.global_step == STEPS
    assert collectives == []
