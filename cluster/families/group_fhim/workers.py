"""The first worker decides everything. The others only add their share of the rows to each gradient."""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from cluster.core.outcomes import JobStopped
from fhim.dataset.streaming import Share
from fhim.model.coding import Form

ASK, SUM, END = range(3)


class Team:
    def __init__(self, share: Share, signals: list[int]) -> None:
        self.share, self.signals = share, signals

    def _shared(self, values: np.ndarray, how: Callable[[torch.Tensor], object]) -> np.ndarray:
        if self.share.workers > 1:
            how(torch.from_numpy(values))
        return values

    def _order(self, order: int = 0, detail: int = 0) -> list[int]:
        return self._shared(np.array([order, detail]), lambda values: dist.broadcast(values, 0)).tolist()

    def _signal(self) -> int:
        number = np.array([self.signals[0] if self.signals else 0])
        return int(self._shared(number, lambda values: dist.all_reduce(values, dist.ReduceOp.MAX))[0])

    def _sum(self, flat: np.ndarray, rank: int) -> np.ndarray:
        self._shared(flat, lambda values: dist.broadcast(values, 0))
        constant, signs, linear, factors = np.split(flat, np.cumsum([1, rank, len(self.share.columns.fields)]))
        form = Form(constant[0], linear, factors.reshape(len(linear), rank), signs)
        return self._shared(self.share.sums(form), dist.all_reduce)

    def check_signals(self) -> None:
        """Raises if any worker has been told to stop."""
        self._order(ASK)
        if number := self._signal():
            raise JobStopped(number)

    def total(self, form: Form) -> np.ndarray:
        self.check_signals()
        self._order(SUM, len(form.signs))
        return self._sum(np.r_[form.constant, form.signs, form.linear, form.factors.ravel()], len(form.signs))

    def dismiss(self, number: int = 0) -> None:
        """number: the signal that ends the job, if one does."""
        self._order(END, number)

    def follow(self) -> None:
        while True:
            order, detail = self._order()
            if order == ASK:
                self._signal()
            elif order == SUM:
                self._sum(np.empty((1 + len(self.share.columns.fields)) * (1 + detail)), detail)
            elif detail:
                raise JobStopped(detail)
            else:
                return
