"""A clean stop: a signal to any one worker ends training on all of them, after the same step."""

import signal
from threading import Event
from typing import Any

from lightning.pytorch import Callback, Trainer


class StopOnRequest(Callback):
    def __init__(self, request: Event) -> None:
        self.request, self.stopped = request, False
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # Lightning's own handler starts a collective, which hangs the workers that got no signal.
        signal.signal(signal.SIGTERM, self.handler)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        module.wants_stop = self.request.is_set()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.stopped = bool(outputs["stop"])
