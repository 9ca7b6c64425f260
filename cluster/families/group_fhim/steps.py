"""A search's finished steps. A checkpoint holds them, and a resumed job takes their results without the work."""

from collections.abc import Callable
from dataclasses import asdict
from math import prod
from time import perf_counter

import numpy as np

from cluster.core.checkpoints import Checkpoint, write_checkpoint
from cluster.worker.cadence import Cadence
from cluster.worker.task import TrainingTask
from fhim.model.fit import Fit

SECONDS_BETWEEN_RECORDS = 2


class Steps:
    """Runs each named step of a search once, and saves the results as they come."""

    def __init__(self, task: TrainingTask, after_step: Callable[[], None]) -> None:
        self.run = task.run
        self.record = task.record
        self.keep_checkpoints = task.options.keep_checkpoints
        self.fixed_options = asdict(task.model_options)
        self.after_step = after_step
        self.done: dict[str, list[Fit]] = {}
        self.cadence = Cadence(task.options)
        self.started_at = perf_counter()
        self.recorded_at = 0.0

    def __call__(self, name: str, work: Callable[[], list[Fit]]) -> list[Fit]:
        if name in self.done:
            return self.done[name]
        self.done[name] = work()
        self.record.step = len(self.done)
        self.record.seconds = perf_counter() - self.started_at
        if self.cadence.due(self.record.step):
            self.save()
        elif perf_counter() > self.recorded_at + SECONDS_BETWEEN_RECORDS:
            self.recorded_at = perf_counter()
            self.record.save(self.run)
        self.after_step()
        return self.done[name]

    def save(self) -> None:
        """The weights of all fits are saved as one sparse vector."""
        record = self.record
        if record.step == (record.checkpoint_step or 0):
            return
        with self.cadence.saving(self.run, record):
            state = {
                "step": record.step,
                "fingerprint": record.fingerprint,
                "options": self.fixed_options,
                "fits": {name: [_stored(fit) for fit in fits] for name, fits in self.done.items()},
                "seconds": record.seconds,
            }
            weights = np.concatenate([fit.weights.ravel() for fits in self.done.values() for fit in fits])
            nonzero = np.flatnonzero(weights)
            arrays = {"places": nonzero, "weights": weights[nonzero]}
            write_checkpoint(self.run, state, arrays, None, self.keep_checkpoints)

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.refuse_other_run(self.run, self.record.fingerprint, self.fixed_options)
        stored_fits = checkpoint.state["fits"]
        arrays = checkpoint.arrays()
        weights = np.zeros(sum(prod(fit["shape"]) for fits in stored_fits.values() for fit in fits))
        weights[arrays["places"]] = arrays["weights"]
        start = 0
        for name, fits in stored_fits.items():
            self.done[name] = []
            for stored in fits:
                stop = start + prod(stored["shape"])
                self.done[name].append(Fit.from_facts(stored, weights[start:stop].reshape(stored["shape"])))
                start = stop
        self.started_at -= checkpoint.state["seconds"]


def _stored(fit: Fit) -> dict[str, object]:
    return fit.facts() | {"shape": fit.weights.shape}
