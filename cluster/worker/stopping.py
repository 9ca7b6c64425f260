"""A clean stop: a signal to any one worker ends training on all of them, after the same step."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer

from cluster.core.outcomes import JobStopped
from cluster.worker.saving import Saving


class StopOnSignal(Callback):
    """A worker's wish to stop travels with the next step's gradients, so it costs no collective of its own.

    This raises `JobStopped`, since Lightning's `should_stop` validates once more, which would change what the resumed
    run decides.
    """

    def __init__(self, signals: list[int], saving: Saving, pause_at: int | None) -> None:
        self.signals = signals
        self.saving = saving
        self.pause_at = pause_at
        self.all_have_heard = False

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        module.wants_stop = bool(self.signals)
        pauses = self.pause_at and module.step >= self.pause_at
        if self.all_have_heard or pauses:
            self.saving.save(module)
            # This also keeps the others waiting until the checkpoint is complete.
            number = torch.tensor(self.signals[0] if self.signals else 0, device=module.device)
            dist.all_reduce(number, dist.ReduceOp.MAX)
            raise JobStopped(int(number))

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.all_have_heard = bool(outputs["stop"].any())
