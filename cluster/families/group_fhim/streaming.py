"""Group FHIM on several workers. Rank 0 decides everything, and the others add their rows to each gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from cluster.outcomes import JobStopped
from data_pipeline.dataset.schema import refit_splits
from fhim.dataset.fitting import Share
from fhim.model.coding import Form

END = "end"


class StreamingWorkers:
    """One worker's end of the process group. Rank 0 gives the commands, and every other rank calls `follow`."""

    def __init__(self, share: Share, signals: list[int]) -> None:
        self.share = share
        self.signals = signals

    def stop_if_signalled(self) -> None:
        """Raise `JobStopped` if any worker has been told to stop."""
        number = self._on_all_workers(self._any_signal)
        if number:
            raise JobStopped(number)

    def total(self, form: Form) -> np.ndarray:
        """The sums of `Share.sums` over all workers."""
        self.stop_if_signalled()
        # The layout of an array decides how its products round, so every worker gets the same.
        contiguous = Form(*(np.array(part, order="C") for part in form))
        return self._on_all_workers(self._sum_rows, contiguous)

    def take_held_out(self) -> None:
        """Tell every worker to include the held-out rows in its sums from now on."""
        self._on_all_workers(self._widen_share)

    def end(self, signal: int = 0) -> None:
        """End the other workers. signal: the number of the one that stopped the job, if any did."""
        self._broadcast([END, signal])

    def follow(self) -> None:
        """Call the methods that rank 0 names, until it ends the job."""
        name, *arguments = self._broadcast(None)
        while name != END:
            getattr(self, name)(*arguments)
            name, *arguments = self._broadcast(None)
        (signal,) = arguments
        if signal:
            raise JobStopped(signal)

    def _on_all_workers(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._broadcast([method.__name__, *arguments])
        return method(*arguments)

    def _broadcast(self, command: Any) -> Any:
        """Rank 0's command, on every rank."""
        message = [command]
        if self.share.workers > 1:
            dist.broadcast_object_list(message)
        return message[0]

    def _any_signal(self) -> int:
        number = np.array([self.signals[0] if self.signals else 0])
        if self.share.workers > 1:
            dist.all_reduce(torch.from_numpy(number), dist.ReduceOp.MAX)
        return int(number[0])

    def _sum_rows(self, form: Form) -> np.ndarray:
        sums = self.share.sums(form)
        if self.share.workers > 1:
            dist.all_reduce(torch.from_numpy(sums))
        return sums

    def _widen_share(self) -> None:
        dataset = self.share.dataset
        self.share = replace(self.share, dataset=dataset.training_on("train", *refit_splits(dataset.options)))
