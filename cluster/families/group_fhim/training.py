"""One worker's part in fitting Group FHIM, with the checkpoints between its steps.

Rank 0 decides everything, and the other workers add their rows to each gradient.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from math import prod
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from cluster.checkpoints import Checkpoint, opened, resume_step, write_checkpoint
from cluster.families.group_fhim.trained import Scorer
from cluster.outcomes import JobStopped
from cluster.run_folder import METRICS_FILE, read_groups
from cluster.scoring.table_model import TableModel
from cluster.worker.rendezvous import join_process_group
from cluster.worker.task import Cadence, TrainingTask
from data_pipeline.dataset.schema import refit_splits
from data_pipeline.progress import log, progress_bar
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE
from fhim.dataset.fitting import Fitting, streamed_sums
from fhim.dataset.stored_model import Model
from fhim.model.coding import Form, Sums
from fhim.model.fit import Fit
from fhim.options import FhimOptions
from fhim.solvers.proximal import own_threads
from fhim.solvers.search import outline
from t2g.explain.reference import write_reference
from t2g.metrics.definitions import LOSS
from t2g.tasks import Shrinkage, task_of
from t2g.training.calibration import needed_shrinkage

SECONDS_BETWEEN_RECORDS = 2
BAR = "{desc}: step {n:,}{postfix}, {elapsed}"


class Steps:
    """A runner that takes each named step of a search once, and saves the results as they come."""

    def __init__(self, task: TrainingTask, after_step: Callable[[], None]) -> None:
        """Start from the run's newest checkpoint, if it has one."""
        self.task = task
        self.record = task.record
        self.after_step = after_step
        self.done: dict[str, list[Fit]] = {}
        self.cadence = Cadence(task.options)
        self.started_at = perf_counter()
        self.recorded_at = 0.0
        if resume_step(task.run, self.record):
            log.info(f"resuming from step {self.record.step:,}.")
            with opened(task.run, self.record.step) as checkpoint:
                self._restore(checkpoint)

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
            self.record.save(self.task.run)
        self.after_step()
        return self.done[name]

    def save(self) -> None:
        """The weights of all fits are saved as one sparse vector."""
        record = self.record
        if record.step == (record.checkpoint_step or 0):
            return
        with self.cadence.saving(self.task.run, record):
            state = {
                "step": record.step,
                "fingerprint": record.fingerprint,
                "options": asdict(self.task.model_options),
                "fits": {name: [fit.facts() for fit in fits] for name, fits in self.done.items()},
                "seconds": record.seconds,
            }
            weights = np.concatenate([fit.weights.ravel() for fits in self.done.values() for fit in fits])
            nonzero = np.flatnonzero(weights)
            arrays = {"places": nonzero, "weights": weights[nonzero]}
            write_checkpoint(self.task.run, state, arrays, None, self.task.options.keep_checkpoints)

    def _restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.refuse_other_run(self.task.run, self.record.fingerprint, asdict(self.task.model_options))
        stored = [(name, facts) for name, fits in checkpoint.state["fits"].items() for facts in fits]
        ends = np.cumsum([prod(facts["shape"]) for _, facts in stored])
        arrays = checkpoint.arrays()
        weights = np.zeros(ends[-1])
        weights[arrays["places"]] = arrays["weights"]
        for (name, facts), own in zip(stored, np.split(weights, ends[:-1]), strict=True):
            self.done.setdefault(name, []).append(Fit.from_facts(facts, own.reshape(facts["shape"])))
        self.started_at -= checkpoint.state["seconds"]


class StreamingWorkers:
    """One worker's end of the process group. Rank 0 makes the requests, and every other rank calls `follow`."""

    def __init__(self, task: TrainingTask, threads: int) -> None:
        self.task = task
        self.threads = threads

    def request(self, splits: tuple[str, ...] = (), form: Form | None = None) -> Any:
        """Raise `JobStopped` if any worker has been told to stop, or else return the `Sums` over these splits."""
        # The layout of an array decides how its products round, so every worker gets the same.
        contiguous = form and Form(*(np.array(part, order="C") for part in form))
        signal, sums = self._answer(*self.broadcast((splits, contiguous)))
        if signal:
            raise JobStopped(signal)
        return sums

    def follow(self) -> None:
        """Answer requests until rank 0 broadcasts a number: that of the signal that stopped the job, or else 0."""
        message = self.broadcast(None)
        while isinstance(message, tuple):
            self._answer(*message)
            message = self.broadcast(None)
        if message:
            raise JobStopped(message)

    def broadcast(self, message: Any) -> Any:
        """Rank 0's message, on every rank."""
        messages = [message]
        if self.task.plan.world_size > 1:
            dist.broadcast_object_list(messages)
        return messages[0]

    def _answer(self, splits: tuple[str, ...], form: Form | None) -> tuple[int, Sums | None]:
        task = self.task
        signal = self._reduced(np.array(task.signals[:1] or [0]), dist.ReduceOp.MAX).item()
        if signal or not form:
            return signal, None
        dataset = task.dataset.training_on(*splits)
        own = streamed_sums(dataset, task.model_options, form, task.worker.rank, task.plan.world_size, self.threads)
        return 0, Sums(*(self._reduced(part, dist.ReduceOp.SUM) for part in own))

    def _reduced(self, values: np.ndarray, operation: Any) -> np.ndarray:
        if self.task.plan.world_size > 1 and values.size:
            dist.all_reduce(torch.from_numpy(values), operation)
        return values


def train(task: TrainingTask) -> None:
    if task.plan.world_size > 1:
        join_process_group(task.plan, task.worker, task.scratch)
    with own_threads() as threads:
        workers = StreamingWorkers(task, threads)
        if task.worker.rank == 0:
            _Leader(task, workers).fit()
        else:
            workers.follow()


def _shrunk(model: Model, shrinkage: Shrinkage | None) -> Model:
    if shrinkage is None:
        return model
    slope, offset = model.calibration
    offsets = shrinkage.trust * np.asarray(offset) + np.reshape(shrinkage.offsets, np.shape(model.fit.intercept))
    return replace(model, calibration=(shrinkage.trust * slope, offsets.tolist()))


class _Leader:
    """The work of rank 0: it searches on a sample in memory, and then streams all rows if there are more."""

    def __init__(self, task: TrainingTask, workers: StreamingWorkers) -> None:
        self.task = task
        self.record = task.record
        self.options: FhimOptions = task.model_options
        self.workers = workers
        self.groups = read_groups(task.run)["groups"]
        self.steps = Steps(task, self._after_step)
        through = self.options.through
        fit = task.warm_starts.get(self._warm_start_key(through))
        if fit:  # the run before this one ended exactly there, so the path of --through is skipped
            self.steps.done.setdefault(f"through{len(through)}", [fit])
        self.fitting = Fitting(task.dataset, self.options, self.groups, self.steps, workers.threads)
        self.started_at = perf_counter()
        self.bar = progress_bar("fit", 0, initial=self.record.step, bar_format=BAR)

    def fit(self) -> None:
        if self.task.plan.world_size > 1 and not self.fitting.streams:
            log.info("these rows fit in memory, so the first worker fits them alone.")
        try:
            with self.bar:
                model = self.fitting.on_sample()
                shrinkage = self._save_model(model)
                if self.fitting.streams:
                    model = self._stream(model, ("train",))
                    shrinkage = self._save_model(model)
                if self.task.refits:
                    self._refit(model, shrinkage)
        except JobStopped as stop:
            self.steps.save()
            self.workers.broadcast(stop.number)
            raise
        self.steps.save()
        self.workers.broadcast(0)
        self.task.warm_starts.clear()
        if fits := self.steps.done.get("fit.0"):
            self.task.warm_starts[self._warm_start_key((*self.options.through, self.options.lambda_factors))] = fits[0]
        if not model.fit.converged:
            log.warning("the fit did not converge. Raise --max-iterations, or the penalties.")

    def _warm_start_key(self, penalties: tuple[float | None, ...]) -> str:
        """Names the fit at the end of a path through these penalties on the factors."""
        other_options = replace(self.options, lambda_factors=None, through=())
        return repr((self.task.dataset.fingerprint, self.groups, other_options, penalties))

    def _stream(self, model: Model, splits: tuple[str, ...], stage: str = "") -> Model:
        """Continue a fit on all rows of these splits."""
        rows = sum(self.task.dataset.rows[split] for split in splits)
        self.bar.set_postfix_str("streaming")
        return self.fitting.on_all_rows(model, partial(self.workers.request, splits), rows, stage)

    def _after_step(self) -> None:
        self.record.rows_per_second = self.fitting.problem.tally["rows"] / (perf_counter() - self.started_at)
        self.bar.update()
        self.workers.request()

    def _refit(self, model: Model, shrinkage: Shrinkage | None) -> None:
        """The chosen fit, continued on the training rows and the held-out ones together."""
        splits = ("train", *refit_splits(self.task.dataset.options))
        model = self._stream(model, splits, stage="refit ")
        dataset = self.task.dataset.training_on(*splits)
        folder = self.task.for_refit(dataset).run
        write_reference(folder, dataset)
        _shrunk(model, shrinkage).save(folder / MODEL_FILE)
        self.record.refit_rows = dataset.rows["train"] - self.task.dataset.rows["train"]

    def _validate(self, model: Model) -> dict[str, Any]:
        return TableModel(self.task.run, Scorer(model), torch.device("cpu")).validation_scores(self.task.dataset)

    def _save_model(self, model: Model) -> Shrinkage | None:
        """Save the model, and return the shrinkage that it needed to be no worse than the base rate."""
        run = self.task.run
        target = task_of(self.task.dataset.schema.target)
        scores = self._validate(model)
        shrinkage = needed_shrinkage(Scorer(model), target, target.losses, self.task.dataset, scores[LOSS])
        _shrunk(model, shrinkage).save(run / MODEL_FILE)
        path = [point | {"chosen": point is self.fitting.best.point} for point in self.fitting.search.path]
        write_tables(run / METRICS_FILE, [pa.Table.from_pylist(path)], replace=True)
        self.record.best_step = self.record.step
        self.record.valid = self._validate(_shrunk(model, shrinkage)) if shrinkage else scores
        self.record.fit = outline(model.groups, model.penalties, model.fit)
        self.record.save(run)
        return shrinkage
