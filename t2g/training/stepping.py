"""What the LightningModules of tables and of logs share, and the strategy that knows their workers' ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor

from data_pipeline.errors import InputError
from t2g.embeddings.replicated import ReplicatedStore
from t2g.embeddings.store import EmbeddingStore
from t2g.embeddings.transports import Transport
from t2g.learner import Learner
from t2g.metrics.scores import DETAILS

Value = TypeVar("Value")


@dataclass(frozen=True)
class WorkerGroup:
    """One worker's place among a job's workers. Several have formed torch's process group, and one needs none."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    transport: Transport = field(default_factory=Transport)
    """How they exchange their gradients."""

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier()

    def broadcast(self, value: Value, source: int = 0) -> Value:
        message = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(message, source)
        return message[0]

    def spread(self, function: Callable[[Sequence[Any]], list[Value]], items: Sequence[Any]) -> list[Value]:
        """Each worker calls the function on its share of the items, and all get every item's result."""
        own = items[self.rank :: self.world_size]
        results = function(own) if own else []
        shares = [self.broadcast(results, rank) for rank in range(min(len(items), self.world_size))]
        return [shares[i % self.world_size][i // self.world_size] for i in range(len(items))]

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        reduced = values.to(self.device, copy=True)
        if self.world_size > 1:
            dist.all_reduce(reduced, operation)
        return reduced


class WorkerStrategy(SingleDeviceStrategy):
    """A strategy that wraps nothing, since DDP can neither exchange a table's touched rows nor sum exactly."""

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


class SteppedModule(LightningModule):
    """A `Learner` under Lightning. The weights, the optimisers' state and the step's number decide all later steps."""

    learner: Learner
    options: Any
    network: Any
    scores: Any
    rows: int

    def __init__(self) -> None:
        super().__init__()
        self.details: dict[str, Any] = {}
        """The latest validation's scores that are no numbers, and so are not logged."""

    def use(self, learner: Learner) -> None:
        self.learner = learner
        self.reward = learner.reward
        self.network = learner.network
        self.options = learner.options

    @property  # type: ignore[misc]
    def automatic_optimization(self) -> bool:
        return False

    @property
    def provisional(self) -> bool:
        """Whether the model is still being pretrained, so that any later one replaces it, better or not."""
        return False

    @property
    def steps_at_once(self) -> int:
        """The steps in the `Batches` on which `training_step` is fastest, or 1. Known once `fit` has begun."""
        return 1

    @property
    def step(self) -> int:
        """Steps taken, those before resuming included."""
        return self.learner.step

    @property
    def is_sharded(self) -> bool:
        """Whether each worker holds only a share of the table. All of them then save together."""
        return self.learner.store.is_sharded

    def write_sharded_state(self, run: Path, folder: str) -> dict[str, Any]:
        """Write this worker's shares for a checkpoint. Returns each tensor's record for a `StoredTable`."""
        return {}

    def calibrate(self) -> None:
        """Set what no gradient trains, before the model is validated or kept."""

    def model_writer(self, copied: bool) -> Callable[[Path], None]:
        """A function that saves the model to use. copied: the model as it is now, from a copy on its device."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        """Refuse a Trainer under which the module would train wrongly."""
        trainer = self.trainer
        if trainer.precision != "32-true":
            raise InputError(f"Trainer(precision={trainer.precision!r}) is not supported. Set it in ModelOptions.")
        if type(trainer.strategy) not in (WorkerStrategy, SingleDeviceStrategy, DDPStrategy):
            raise InputError(f"{type(trainer.strategy).__name__} is not supported. Take one device, or strategy='ddp'.")
        if stage == "fit" and trainer.max_steps == -1 and trainer.max_epochs == -1:
            raise InputError("the learning rates follow the length of training, so set max_epochs or max_steps.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.learner.check_finite()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning itself loads the weights, the optimisers' state and the loader's place."""
        self.learner.step = checkpoint.get("global_step", 0)
        if self._trainer:
            self.count_steps()

    def count_steps(self) -> None:
        """Bring `global_step` up to date. Lightning sees no step that a kernel takes, and one call may take many."""
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = self.step

    def open_store(self) -> None:
        """Call this before the optimisers are made, by when the workers have formed their process group."""
        strategy = self.trainer.strategy
        transport = strategy.group.transport if isinstance(strategy, WorkerStrategy) else Transport()
        table = self.learner.store.table
        workers = self.trainer.world_size
        if not self.is_sharded:
            replicated = ReplicatedStore(table, self.global_rank, workers, transport)
            self.learner.store = replicated if workers > 1 else EmbeddingStore(table)

    def on_train_start(self) -> None:
        self.learner.step = self.global_step
        self.learner.schedule_steps = int(self.trainer.estimated_stepping_batches)

    def end_steps(self, loss: Tensor, steps: int = 1) -> None:
        """Count the steps. Log `train_loss` in the first step, and whenever the Trainer writes to its loggers.

        `log` is too slow for every step on a CPU. The loss stays out of the progress bar, which would fetch it from a
        GPU in every step. It is the global batch's, so it needs no reduction.
        steps: how many this call of `training_step` has taken.
        """
        self.count_steps()
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_due = interval > 0 and self.global_step % interval < steps
        if is_due or self.global_step <= steps:
            self.log("train_loss", loss, on_step=True, on_epoch=False)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("valid")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        scores = self.scores.compute()
        self.scores.reset()
        details = {name: scores.pop(name) for name in DETAILS if name in scores}
        if split == "valid":
            self.details = details
        self.log_dict({f"{split}_{name}": value for name, value in scores.items()}, sync_dist=True, reduce_fx="max")
