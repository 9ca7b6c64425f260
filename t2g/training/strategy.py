"""The Lightning strategy of a job's workers. It knows their ranks, and leaves their gradients to the module."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from t2g.distributed.transports import ProcessGroupTransport, Transport

Value = TypeVar("Value")


@dataclass(frozen=True)
class WorkerGroup:
    """One worker's place among a job's workers. Several have formed torch's process group, and one needs none."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    transport: Transport = field(default_factory=ProcessGroupTransport)
    """How they exchange their gradients."""

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier()

    def broadcast(self, value: Value, source: int = 0) -> Value:
        message = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(message, source)
        return message[0]

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        reduced = values.to(self.device, copy=True)
        if self.world_size > 1:
            dist.all_reduce(reduced, operation)
        return reduced


class WorkerStrategy(SingleDeviceStrategy):
    """Unlike DDP it wraps nothing, since DDP can neither exchange a table's touched rows nor sum exactly."""

    def __init__(self, group: WorkerGroup, checkpoint_io: CheckpointIO | None = None) -> None:
        super().__init__(group.device, checkpoint_io=checkpoint_io)
        self.group = group
        self.global_rank = group.rank
        self.world_size = group.world_size

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def barrier(self, *_: Any, **__: Any) -> None:
        self.group.barrier()

    def broadcast(self, obj: Value, src: int = 0) -> Value:
        return self.group.broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean", *_: Any, **__: Any) -> Any:
        name = str(reduce_op).upper()
        if name in ("MEAN", "AVG"):
            return self.group.reduce(tensor) / self.world_size
        return self.group.reduce(tensor, getattr(dist.ReduceOp, name))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """A run's checkpoint has no parameter groups, since the options and the step decide those."""
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | saved)
