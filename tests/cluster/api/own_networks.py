"""Classes as a user would write them."""

from threading import Event
from typing import ClassVar

import torch
from lightning.pytorch.loggers import Logger
from torch import nn

import t2g


class Gated(t2g.Network):
    def build(self):
        self.gate = nn.Linear(self.width, 1)
        self.head = nn.Linear(self.width, self.outputs)

    def read(self, nodes, graphs):
        return self.head((self.gate(nodes).sigmoid() * nodes).sum(dim=1))


class Subclassed(t2g.Table2GraphNetwork):
    pass


class UpperQuantile(t2g.Table2GraphNetwork):
    def row_losses(self, outputs, labels):
        errors = labels - self.schema.target.restore(outputs[..., 0])
        return torch.maximum(0.9 * errors, -0.1 * errors)


class ListLogger(Logger):
    name = version = "list"
    calls: ClassVar[list] = []
    has_metrics = Event()

    def log_hyperparams(self, params):
        assert params["batch_size"]

    def log_metrics(self, metrics, step):
        self.calls.append((step, metrics))
        self.has_metrics.set()

    def finalize(self, status):
        self.calls.append(status)


class WaitingForLogger(Gated):
    """It does not get past its first validation until the logger has heard of its first step."""

    def read(self, nodes, graphs):
        assert self.training or ListLogger.has_metrics.wait(60)
        return super().read(nodes, graphs)
