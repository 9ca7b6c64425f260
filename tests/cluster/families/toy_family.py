"""A whole model family in one file: linear regression on the numeric columns, by gradient descent on one worker."""

from dataclasses import asdict, dataclass

import numpy as np

from cluster.checkpoints import opened, resume_step, write_checkpoint
from cluster.families.family import ModelFamily
from cluster.outcomes import JobStopped
from cluster.run_folder import METRICS_FILE
from data_pipeline.options import SeedOptions, option
from data_pipeline.storage.archives import MODEL_FILE, read_archive, write_archive

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ToyOptions(SeedOptions):
    model: str = option("toy", "the model to train", choices=("toy",))
    step_size: float = option(0.1, "how far a step follows the gradient", least=0)


class ToyFamily(ModelFamily[ToyOptions]):
    title = "the toy model"
    models = ("toy",)
    options = ToyOptions
    uses_gpus = False

    def load_trainer(self):
        return train

    def load(self, run, device):
        return load(run, device)

    def default_grid(self, model):
        return {"step_size": [0.001, 0.1]}


def load(run, device):
    import torch

    from cluster.scoring.table_model import TableModel

    class Linear(torch.nn.Linear):
        def forward(self, codes, numbers):
            return super().forward(numbers.double())

    with read_archive(run / MODEL_FILE, VERSION) as (_, arrays):
        weights = torch.from_numpy(arrays["weights"])
    module = Linear(len(weights) - 1, 1, dtype=torch.float64).requires_grad_(False)
    module.load_state_dict({"bias": weights[:1], "weight": weights[None, 1:]})
    return TableModel(run, module, device)


def train(task):
    if task.worker.rank:
        return
    record = task.record
    target = task.dataset.schema.target
    weights = np.zeros(1 + len(task.dataset.schema.numeric))
    if resume_step(task.run, record):
        with opened(task.run, record.step) as checkpoint:
            weights = checkpoint.arrays()["weights"]

    while record.step < (task.plan.pause_at or record.steps) and not task.signals:
        rows = task.dataset.sample("train", task.options.batch_size, task.model_options.seed + record.step)
        inputs = np.column_stack([np.ones(len(rows.target)), rows.numbers])
        errors = inputs @ weights - (rows.target - target.mean) / target.deviation
        weights -= task.model_options.step_size * inputs.T @ errors / len(errors)
        record.step += 1

    save(task, weights)
    if record.step < record.steps:
        raise JobStopped(task.signals[0] if task.signals else 0)


def save(task, weights):
    record = task.record
    write_checkpoint(task.run, {"step": record.step}, {"weights": weights}, None, task.options.keep_checkpoints)
    write_archive(task.run / MODEL_FILE, VERSION, asdict(task.model_options), {"weights": weights})
    record.checkpoint_step = record.step
    record.best_step = record.step
    record.valid = load(task.run, "cpu").validation_scores(task.dataset)
    (task.run / METRICS_FILE).write_text(f"step,valid_r2\n{record.step},{record.valid['r2']}\n")
    record.save(task.run)
