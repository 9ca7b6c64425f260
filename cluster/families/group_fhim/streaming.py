"""Group FHIM on several workers. Rank 0 decides everything, and the others add their rows to each gradient."""

from dataclasses import replace
from enum import IntEnum

import numpy as np
import torch
import torch.distributed as dist

from cluster.outcomes import JobStopped
from data_pipeline.dataset.schema import refit_splits
from fhim.dataset.fitting import Share
from fhim.model.coding import Form


class Request(IntEnum):
    """What rank 0 broadcasts to the others, together with one number."""

    REPORT_SIGNALS = 0
    SUM_ROWS = 1
    """A request whose number is that of the model's factors."""
    END = 2
    """A request whose number is that of the signal that stopped the job, or 0."""
    TAKE_HELD_OUT = 3


class StreamingWorkers:
    """One worker's end of the process group. Rank 0 gives the commands, and every other rank calls `follow`."""

    def __init__(self, share: Share, signals: list[int]) -> None:
        self.share = share
        self.signals = signals

    def stop_if_signalled(self) -> None:
        """Raise `JobStopped` if any worker has been told to stop."""
        self._send(Request.REPORT_SIGNALS)
        number = self._any_signal()
        if number:
            raise JobStopped(number)

    def total(self, form: Form) -> np.ndarray:
        """The sums of `Share.sums` over all workers."""
        self.stop_if_signalled()
        factors = len(form.signs)
        self._send(Request.SUM_ROWS, factors)
        packed = np.r_[form.constant, form.signs.ravel(), form.linear.ravel(), form.factors.ravel()]
        return self._sum_rows(packed, factors)

    def take_held_out(self) -> None:
        """Tell every worker to include the held-out rows in its sums from now on."""
        self._send(Request.TAKE_HELD_OUT)
        self._widen_share()

    def _widen_share(self) -> None:
        dataset = self.share.dataset
        self.share = replace(self.share, dataset=dataset.training_on("train", *refit_splits(dataset.options)))

    def end(self, signal: int = 0) -> None:
        self._send(Request.END, signal)

    def follow(self) -> None:
        """Carry out the commands of rank 0 until it ends the job."""
        while True:
            command, number = self._broadcast(np.zeros(2, dtype=np.int64)).tolist()
            if command == Request.REPORT_SIGNALS:
                self._any_signal()
            elif command == Request.SUM_ROWS:
                packed_size = (self.share.loss.outputs + number) * len(self.share.columns.fields)
                packed_size += self.share.loss.outputs * (1 + number)
                self._sum_rows(np.empty(packed_size), number)
            elif command == Request.TAKE_HELD_OUT:
                self._widen_share()
            elif number:
                raise JobStopped(number)
            else:
                return

    def _send(self, command: Request, number: int = 0) -> None:
        self._broadcast(np.array([command, number], dtype=np.int64))

    def _any_signal(self) -> int:
        number = np.array([self.signals[0] if self.signals else 0])
        if self.share.workers > 1:
            dist.all_reduce(torch.from_numpy(number), dist.ReduceOp.MAX)
        return int(number[0])

    def _sum_rows(self, packed: np.ndarray, factors: int) -> np.ndarray:
        """Sum over all workers' rows. packed: the model's numbers on rank 0, and a buffer for them on the others."""
        self._broadcast(packed)
        columns = len(self.share.columns.fields)
        shape = self.share.loss.shape
        ends = self.share.loss.outputs * np.cumsum([1, factors, columns])
        constant, signs, linear, weights = np.split(packed, ends)
        linear = linear.reshape(columns, *shape)
        signs = signs.reshape(factors, *shape)
        sums = self.share.sums(Form(constant.reshape(shape), linear, weights.reshape(columns, factors), signs))
        if self.share.workers > 1:
            dist.all_reduce(torch.from_numpy(sums))
        return sums

    def _broadcast(self, values: np.ndarray) -> np.ndarray:
        if self.share.workers > 1:
            dist.broadcast(torch.from_numpy(values), 0)
        return values
