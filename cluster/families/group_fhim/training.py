"""One worker's part in fitting Group FHIM, with the checkpoints between its steps."""

from collections.abc import Callable
from dataclasses import asdict, replace
from math import prod
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from cluster.checkpoints import Checkpoint, opened, resume_step, write_checkpoint
from cluster.families.group_fhim.streaming import StreamingWorkers
from cluster.outcomes import JobStopped
from cluster.run_folder import METRICS_FILE, read_groups
from cluster.scoring.table_model import TableModel
from cluster.worker.rendezvous import join_process_group
from cluster.worker.task import Cadence, TrainingTask
from data_pipeline.progress import log, progress_bar
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE
from fhim.dataset.fitting import Fitting, Share
from fhim.dataset.scoring import Scorer
from fhim.dataset.stored_model import Columns, Model, loss_for
from fhim.model.coding import Form
from fhim.model.fit import Fit
from fhim.options import FhimOptions
from fhim.solvers.proximal import own_threads
from t2g.explain.reference import write_reference
from t2g.metrics.definitions import LOSS
from t2g.tasks import Shrinkage, task_of
from t2g.training.calibration import needed_shrinkage

SECONDS_BETWEEN_RECORDS = 2
BAR = "{desc}: step {n:,}{postfix}, {elapsed}"


class Steps:
    """A runner that takes each named step of a search once, and saves the results as they come."""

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


def train(task: TrainingTask) -> None:
    schema = task.dataset.schema
    if task.plan.world_size > 1:
        join_process_group(task.plan, task.worker, task.scratch)
    with own_threads() as threads:
        columns = Columns(schema, task.model_options.levels)
        loss = loss_for(task.model_options, schema)
        share = Share(task.dataset, columns, loss, task.worker.rank, task.plan.world_size, threads)
        workers = StreamingWorkers(share, task.signals)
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
        self._resume()
        self._take_warm_start()
        self.fitting = Fitting(task.dataset, self.options, self.groups, self.steps, workers.share.threads)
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
                    model = self.fitting.on_all_rows(model, self._sum_all_rows, self.task.dataset.rows["train"])
                    shrinkage = self._save_model(model)
                if self.task.refits:
                    self._refit(model, shrinkage)
        except JobStopped as stop:
            self.steps.save()
            self.workers.end(stop.number)
            raise
        self.steps.save()
        self.workers.end()
        self._leave_warm_start()
        if not model.fit.converged:
            log.warning("the fit did not converge. Raise --max-iterations, or the penalties.")

    def _resume(self) -> None:
        step = resume_step(self.task.run, self.record)
        if step:
            log.info(f"resuming from step {step:,}.")
            with opened(self.task.run, step) as checkpoint:
                self.steps.restore(checkpoint)

    def _warm_start_key(self, penalties: tuple[float | None, ...]) -> str:
        """Names the fit at the end of a path through these penalties on the factors."""
        other_options = replace(self.options, lambda_factors=None, through=())
        return repr((self.task.dataset.fingerprint, self.groups, other_options, penalties))

    def _take_warm_start(self) -> None:
        """Skip the path of `--through`, if the run before this one ended exactly there."""
        through = self.options.through
        fit = self.task.warm_starts.get(self._warm_start_key(through))
        if fit:
            self.steps.done.setdefault(f"through{len(through)}", [fit])

    def _leave_warm_start(self) -> None:
        self.task.warm_starts.clear()
        fits = self.steps.done.get("fit.0")
        if fits:
            key = self._warm_start_key((*self.options.through, self.options.lambda_factors))
            self.task.warm_starts[key] = fits[0]

    def _sum_all_rows(self, form: Form) -> np.ndarray:
        total = self.workers.total(form)
        self.fitting.problem.tally["rows"] += self.workers.share.dataset.rows["train"]
        self.bar.set_postfix_str(f"streaming, training loss {total[0]:.6f}", refresh=False)
        self.bar.update(0)
        return total

    def _after_step(self) -> None:
        self.record.rows_per_second = self.fitting.problem.tally["rows"] / (perf_counter() - self.started_at)
        losses = [point["valid_loss"] for point in self.fitting.search.path]
        if losses:
            self.bar.set_postfix_str(f"best held-out loss {min(losses):.4f}", refresh=False)
        self.bar.update()
        self.workers.stop_if_signalled()

    def _refit(self, model: Model, shrinkage: Shrinkage | None) -> None:
        """The chosen fit, continued on the training rows and the held-out ones together."""
        self.workers.take_held_out()
        dataset = self.workers.share.dataset
        model = self.fitting.on_all_rows(model, self._sum_all_rows, dataset.rows["train"], stage="refit ")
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
        write_tables(run / METRICS_FILE, [self._path_table()], replace=True)
        self.record.best_step = self.record.step
        self.record.valid = self._validate(_shrunk(model, shrinkage)) if shrinkage else scores
        self.record.fit = {
            "lambda_linear": model.penalties.linear,
            "lambda_factors": model.penalties.factors,
            "rank": model.fit.rank,
            "groups": int(model.groups.norms(model.fit.weights).any(axis=1).sum()),
            "converged": model.fit.converged,
        }
        self.record.save(run)
        return shrinkage

    def _path_table(self) -> pa.Table:
        """A table of the points that the search has tried, with the chosen one marked."""
        best = self.fitting.best
        chosen = (*best.penalties, best.reweighted)
        rows = []
        for point in self.fitting.search.path:
            setting = (point["lambda_linear"], point["lambda_factors"], point["reweighted"])
            rows.append(point | {"chosen": setting == chosen})
        return pa.Table.from_pylist(rows)
