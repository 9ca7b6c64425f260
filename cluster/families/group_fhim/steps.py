"""A search's finished steps. A checkpoint holds them, and a resumed job takes their results without the work."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from cluster.core.checkpoints import Checkpoint, write_checkpoint
from cluster.core.options import TrainOptions
from cluster.core.run_folder import RunRecord
from cluster.worker.cadence import Cadence
from fhim.model.problem import Fit
from fhim.options import FhimOptions

SECONDS_BETWEEN_RECORDS = 2


class Steps:
    def __init__(
        self, run: Path, record: RunRecord, model: FhimOptions, options: TrainOptions, after: Callable[[], None]
    ):
        """after: called at the end of each new step."""
        self.run, self.record, self.options, self.after = run, record, options, after
        self.fixed = asdict(model) | {"group": list(model.group), "through": list(model.through)}
        self.done: dict[str, list[Fit]] = {}
        self.cadence, self.started, self.recorded = Cadence(options), perf_counter(), 0.0

    def __call__(self, name: str, work: Callable[[], list[Fit]]) -> list[Fit]:
        if name not in self.done:
            self.done[name], record = work(), self.record
            record.step, record.seconds = len(self.done), perf_counter() - self.started
            if self.cadence.due(record.step):
                self.save()
            elif perf_counter() > self.recorded + SECONDS_BETWEEN_RECORDS:
                self.recorded = perf_counter()
                record.save(self.run)
            self.after()
        return self.done[name]

    def save(self) -> None:
        record = self.record
        if record.step == (record.checkpoint_step or 0):
            return
        with self.cadence.saving(self.run, record):
            facts = {name: list(map(_facts, fits)) for name, fits in self.done.items()}
            weights = np.concatenate([fit.weights.ravel() for fits in self.done.values() for fit in fits])
            arrays = {"places": np.flatnonzero(weights), "weights": weights[weights != 0]}
            state = {"step": record.step, "fingerprint": record.fingerprint, "options": self.fixed, "fits": facts}
            write_checkpoint(self.run, state | {"seconds": record.seconds}, arrays, None, self.options.keep_checkpoints)

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.refuse_other_run(self.run, self.record.fingerprint, self.fixed)
        arrays, start = checkpoint.arrays(), 0
        weights = np.zeros(sum(np.prod(fit["shape"]) for fits in checkpoint.state["fits"].values() for fit in fits))
        weights[arrays["places"]] = arrays["weights"]
        for name, fits in checkpoint.state["fits"].items():
            self.done[name] = []
            for facts in fits:
                own = weights[start : (start := start + np.prod(facts["shape"]))].reshape(facts["shape"])
                pairs = np.array(facts["promising"], dtype=np.intp).reshape(-1, 2)
                self.done[name].append(
                    Fit(facts["intercept"], own, np.array(facts["signs"]), facts["converged"], pairs, facts["scanned"])
                )
        self.started -= checkpoint.state["seconds"]


def _facts(fit: Fit) -> dict[str, Any]:
    lists = {"shape": fit.weights.shape, "signs": fit.signs.tolist(), "promising": fit.promising.tolist()}
    return lists | {"intercept": fit.intercept, "converged": fit.converged, "scanned": fit.scanned}
