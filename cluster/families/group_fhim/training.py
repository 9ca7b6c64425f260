"""One worker's part in fitting Group FHIM."""

from dataclasses import replace
from time import perf_counter

import numpy as np
import pyarrow as pa
import torch

from cluster.core.checkpoints import opened, resume_step
from cluster.core.outcomes import JobStopped
from cluster.core.run_folder import METRICS_FILE, MODEL_FILE, read_groups
from cluster.families.group_fhim.steps import Steps
from cluster.families.group_fhim.workers import Team
from cluster.scoring.table_model import TableModel
from cluster.worker.rendezvous import join_process_group
from cluster.worker.task import TrainingTask
from data_pipeline.core.progress import log, progress_bar
from data_pipeline.readers.writing import write_tables
from fhim.dataset.columns import Columns
from fhim.dataset.fitting import Fitting
from fhim.dataset.model import Model, loss_for
from fhim.dataset.scoring import Scorer
from fhim.dataset.streaming import Share
from fhim.model.coding import Form
from fhim.solvers.threads import own_threads


def train(task: TrainingTask) -> None:
    plan, worker, model, dataset = task.plan, task.worker, task.model_options, task.dataset
    if plan.world_size > 1:
        join_process_group(plan, worker, task.scratch)
    with own_threads() as threads:
        columns, loss = Columns(dataset.schema, model.levels), loss_for(model, dataset.schema)
        team = Team(Share(dataset, columns, loss, worker.rank, plan.world_size, threads), task.signals)
        if worker.rank:
            return team.follow()
        _Leader(task, team).lead()


class _Leader:
    def __init__(self, task: TrainingTask, team: Team) -> None:
        run, model, options = task.run, task.model_options, task.options
        self.run, self.team, self.dataset, self.record = run, team, task.dataset, task.record
        self.warm_starts = task.warm_starts
        self.steps = Steps(run, self.record, model, options, self._stepped)
        if step := resume_step(run, self.record):
            log.info(f"resuming from step {step:,}.")
            with opened(run, step) as checkpoint:
                self.steps.restore(checkpoint)
        groups = read_groups(run)["groups"]
        self.path = repr((self.dataset.fingerprint, groups, replace(model, lambda_factors=None, through=())))
        if model.through and (known := self.warm_starts.get((self.path, model.through))):
            self.steps.done.setdefault(f"through{len(model.through)}", [known])
        self.fitting = Fitting(self.dataset, model, groups, self.steps, team.share.threads)
        self.started = perf_counter()
        self.bar = progress_bar("fit", 0, initial=self.record.step, bar_format="{desc}: step {n:,}{postfix}, {elapsed}")

    def lead(self) -> None:
        record, fitting = self.record, self.fitting
        if self.team.share.workers > 1 and not fitting.streams:
            log.info("these rows fit in memory, so the first worker fits them alone.")
        try:
            with self.bar:
                self._keep(model := fitting.on_sample())
                if fitting.streams:
                    self._keep(model := fitting.on_all_rows(model, self._total))
        except JobStopped as stop:
            self.steps.save()
            record.state = "stopped"
            record.save(self.run)
            self.team.dismiss(stop.number)
            raise
        self.steps.save()
        self.team.dismiss()
        self.warm_starts.clear()
        if fits := self.steps.done.get("fit.0"):
            self.warm_starts[self.path, (*model.options.through, model.options.lambda_factors)] = fits[0]
        if not model.fit.converged:
            log.warning("the fit did not converge. Raise --max-iterations, or the penalties.")

    def _total(self, form: Form) -> np.ndarray:
        total = self.team.total(form)
        self.fitting.problem.tally["rows"] += self.dataset.rows["train"]
        self.bar.set_postfix_str(f"streaming, training loss {total[0]:.6f}", refresh=False)
        self.bar.update(0)
        return total

    def _stepped(self) -> None:
        self.record.rows_per_second = self.fitting.problem.tally["rows"] / (perf_counter() - self.started)
        if path := self.fitting.search.path:
            self.bar.set_postfix_str(f"best held-out loss {min(row['valid_loss'] for row in path):.4f}", refresh=False)
        self.bar.update()
        self.team.check_signals()

    def _keep(self, model: Model) -> None:
        record, best = self.record, self.fitting.best
        model.save(self.run / MODEL_FILE)
        chosen = (*best.penalties, best.reweighted)
        rows = [
            row | {"chosen": (row["lambda_linear"], row["lambda_factors"], row["reweighted"]) == chosen}
            for row in self.fitting.search.path
        ]
        write_tables(self.run / METRICS_FILE, [pa.Table.from_pylist(rows)], replace=True)
        record.best_step, record.valid = (
            record.step,
            TableModel(self.run, Scorer(model), torch.device("cpu")).validation_scores(self.dataset),
        )
        record.fit = {"lambda_linear": model.penalties.linear, "lambda_factors": model.penalties.factors}
        record.fit |= {"rank": model.fit.rank, "groups": int(model.groups.norms(model.fit.weights).any(axis=1).sum())}
        record.fit["converged"] = model.fit.converged
        record.save(self.run)
